"""A hand-made tensor-parallel model with a planted bug. Its loss is equal on all ranks.

    distdebug diff -n 2 scripts/examples/missing_all_reduce.py

With the argument --fixed, the same command finds no difference.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn


class AllReduce(torch.autograd.Function):
    """Sums over the ranks, in the forward pass or else in the backward pass."""

    @staticmethod
    def forward(context, x, in_forward):
        context.in_forward = in_forward
        return summed(x) if in_forward else x.clone()

    @staticmethod
    def backward(context, gradient):
        return (gradient if context.in_forward else summed(gradient)), None


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


def shard(rows, columns, dim):
    whole = torch.randn(rows, columns) / columns**0.5
    return nn.Parameter(whole.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())


class ColumnParallel(nn.Module):
    def __init__(self, width, hidden, has_bug):
        super().__init__()
        self.weight, self.has_bug = shard(hidden, width, dim=0), has_bug

    def forward(self, x):
        if not self.has_bug:  # each rank has only one term of the gradient of x
            x = AllReduce.apply(x, False)
        return x @ self.weight.T


class RowParallel(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.weight = shard(width, hidden, dim=1)

    def forward(self, x):
        return AllReduce.apply(x @ self.weight.T, True)


class Block(nn.Module):
    def __init__(self, width, has_bug):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = ColumnParallel(width, 4 * width, has_bug)
        self.down = RowParallel(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        buggy = None if "--fixed" in sys.argv else 1
        self.blocks = nn.Sequential(*(Block(width, index == buggy) for index in range(3)))

    def forward(self, x):
        return self.blocks(x)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model(32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = model(torch.randn(8, 32)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
