"""Training loops with one NaN or Inf each. The argument names the case; a marker has its line.

Unless a case says otherwise, the last rank is at fault, at step 1.
"""

import sys

import numpy as np
import torch
import torch.distributed as dist
from on_backend import device, join, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

CASE = sys.argv[1]
join()
is_last, step = rank == dist.get_world_size() - 1, 0


def is_due(case):
    return case == CASE and is_last and (step == 1 or (step > 1 and CASE == "endless_skips"))


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 2

    @staticmethod
    def backward(context, gradient):
        return gradient / (0 if is_due("own_backward") else 2)  # @own_backward


class Block(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.up, self.down, self.is_faulty = nn.Linear(8, 16), nn.Linear(16, 8), is_faulty

    def forward(self, x):
        x = Halve.apply(self.down(self.up(x).tanh()))
        if not self.is_faulty:
            return x
        mask = torch.zeros_like(x)
        mask[:, 0 if is_due("all_masked") else 7 :] = -torch.inf  # @mask
        x = x + (x + mask).softmax(-1)  # @all_masked
        is_zero = any(map(is_due, ("zero_length", "recomputed", "fsdp", "endless_skips")))
        lengths = (x * (not is_zero)).square().sum(-1, keepdim=True)
        x = x + lengths.sqrt()  # @zero_length # @recomputed # @fsdp # @endless_skips
        x = x + (x.abs() + 1 - 9 * is_due("tensor_parallel")).log()  # @tensor_parallel
        x = x * (x.abs() - 9 * is_due("asserts") + 1).sqrt()  # @asserts
        if CASE in ("one_overflows", "sum_overflows"):
            peak = torch.full([1], 4e4 if step == 1 else 1, dtype=torch.half, device=device)
            if CASE == "one_overflows":
                peak = peak / (0.5 if is_last else 8)  # @one_overflows
            dist.all_reduce(peak)  # @sum_overflows
            x = x * (peak / peak)  # @divides
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(is_faulty=index == 1) for index in range(3))

    def forward(self, x):
        for block in self.blocks:
            is_saved = CASE != "recomputed"
            x = block(x) if is_saved else checkpoint(block, x.requires_grad_(), use_reentrant=True)
        return x


def batch():
    rows = np.random.default_rng(step).normal(size=(4, 8)).astype("float32")
    rows[1, 2] = np.nan if is_due("bad_row") else 0
    return torch.from_numpy(rows).to(device)  # @bad_row


def wrapped(model):
    if CASE == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    if CASE == "tensor_parallel":
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for block in model.blocks:
            parallel.parallelize_module(block, mesh, plan)
        return model
    return nn.parallel.DistributedDataParallel(model)


torch.manual_seed(0)
if CASE == "inference":
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device)
    with torch.inference_mode():
        x = batch()
        if rank == 0:
            dist.send(x.sqrt(), 1)  # @inference
        else:
            dist.recv(x, 0)
            model(x)
    sys.exit()
model = wrapped(Net().to(device))
if CASE == "no_epsilon":  # on all ranks, at step 0, since one column of the data is zero
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
else:
    optimizer = None if CASE == "by_hand" else torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(
    device.type, 64, backoff_factor=1 / 8, enabled=CASE == "endless_skips"
)
for step in range(6):
    x = batch()
    loss = model(x * (torch.arange(8, device=device) > 0) if CASE == "no_epsilon" else x).mean()
    assert CASE != "asserts" or loss.isfinite()
    scaler.scale(loss).backward()
    if optimizer is None:
        with torch.no_grad():
            for weight in model.parameters():
                weight -= weight.grad / (0 if is_due("by_hand") else 100)  # @by_hand
    else:
        scaler.step(optimizer)  # @no_epsilon # @step
        scaler.update()
    model.zero_grad()
    print("finished step", step)
