"""Training loops whose replicas part. The argument names the case.

Unless a case is the same on all ranks, the last rank is at fault, at step 2.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from on_backend import device, join, rank
from torch import nn

CASE = sys.argv[1]
join()
is_last, step = rank == dist.get_world_size() - 1, 0


def is_due(case):
    return case == CASE and is_last and step == 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.norm = nn.LayerNorm(4)
        self.spare = nn.Linear(4, 4) if CASE == "unused" else None

    def forward(self, x):
        return self.norm(self.layers(x))


torch.manual_seed(0)
net = Net().to(device)
if CASE == "unreduced_norm":  # one layer is a shard, and the rest are replicas, by hand
    net.layers[1].weight.data += rank
    model = net
else:
    model = nn.parallel.DistributedDataParallel(net)
if CASE == "loads_alone" and is_last:
    net.norm.bias.data += 1
temperature = nn.Parameter(torch.ones((), device=device), requires_grad=CASE == "outside_ddp")
optimizer = torch.optim.SGD([*net.parameters(), temperature], lr=0.1)
torch.manual_seed(rank)
for step in range(5):
    optimizer.zero_grad()
    with model.no_sync() if CASE == "no_sync" else contextlib.nullcontext():
        output = (net if CASE == "bypass" else model)(torch.randn(8, 4).to(device))
    if not is_due("skips_backward"):
        (output * temperature).pow(3).mean().backward()
    if CASE == "unreduced_norm":
        for weight in net.layers.parameters():
            dist.all_reduce(weight.grad)
    if is_due("own_rate"):
        optimizer.param_groups[0]["lr"] = 0.05
    if is_due("edits_weight"):
        net.layers[2].weight.data[1, 2] += 1e-6
    if is_due("skips_step") or (CASE == "never_steps" and is_last):
        continue
    optimizer.step()  # @step
    print("finished step", step)
dist.barrier()
