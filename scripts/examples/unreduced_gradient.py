"""A sequence-parallel block with a planted bug. It trains, and nothing fails.

    distdebug run -n 4 --debug-rank all scripts/examples/unreduced_gradient.py

Stop on the marked line, and type `compare model` in the debug console. With the argument --fixed,
the same command finds nothing.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

try:
    from torch.distributed.tensor import Shard
except ImportError:  # torch 2.4
    from torch.distributed._tensor import Shard


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, tokens):
        return tokens + self.down(self.up(self.norm(tokens)).relu())


def train(model, tokens, targets):
    for step in range(3):
        loss = (model(tokens) - targets).square().mean()
        loss.backward()
        if "--fixed" in sys.argv:
            # Each rank's norm has seen only its own tokens.
            dist.all_reduce(model.norm.weight.grad)
        print(f"step {step}: loss {loss.item():.4f}")  # break here
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None


def main():
    world_size = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= world_size else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (world_size,), mesh_dim_names=("tp",))

    torch.manual_seed(0)
    plan = {
        "up": ColwiseParallel(input_layouts=Shard(0)),
        "down": RowwiseParallel(output_layouts=Shard(0)),
    }
    model = parallelize_module(Block(8, 4 * world_size).to(device), mesh, plan)
    tokens, targets = torch.randn(2, world_size, 4, 8)[:, dist.get_rank()].to(device)
    train(model, tokens, targets)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
