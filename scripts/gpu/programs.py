"""The jobs that the GPU check debugs: `programs.py NAME`."""

import os
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

RANK = int(os.environ["RANK"])
TIMEOUT_SECONDS = 5


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x  # @forward

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad  # @backward


def hook(grad):
    return grad  # @hook


def autograd(device):
    x = torch.full((1,), 3.0, device=device, requires_grad=True)
    x.register_hook(hook)
    Square.apply(x).sum().backward()
    print("gradient", x.grad.item())


def join(device):
    dist.init_process_group("nccl", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    dist.all_reduce(torch.ones(1, device=device))  # NCCL connects at the first call


def pause(device):
    join(device)
    x = torch.ones(1, device=device)
    if RANK == 1:
        threading.Timer(3 * TIMEOUT_SECONDS, print, ["waited past the timeout"]).start()
    dist.all_reduce(x)  # @paused
    print("sum", x.item())
    dist.destroy_process_group()


def branch(device):
    join(device)
    x = torch.ones(1, device=device)
    if RANK == 0:  # @branch
        x += 1
    dist.all_reduce(x)
    total = x.item()
    print("sum", total)  # @rejoined
    dist.destroy_process_group()


def shards(device):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    join(device)
    mesh = init_device_mesh(device.type, (4,))
    sharded = distribute_tensor(torch.arange(8.0, device=device), mesh, [Shard(0)])
    x = torch.full((100,), float(RANK), device=device)
    dist.all_reduce(x)  # @reduce
    print("sum", x[0].item(), sharded.shape)  # @reduced
    dist.destroy_process_group()


def busy(device):
    x = torch.arange(100.0, device=device)
    print("sum", x.sum().item())  # @idle
    torch.cuda._sleep(12 * 10**9)  # several seconds of clock cycles
    print("sum", x.sum().item())  # @busy


def behind(device):
    join(device)
    x = torch.ones(100, device=device)
    if RANK == 1:
        x += 1  # @behind
    result = all_reduce(x, "sum", dist.group.WORLD)
    result = result + 0  # makes the stream wait, and not the thread
    print("mean", result.mean().item())  # @ahead
    dist.destroy_process_group()


def hang(device):
    join(device)
    x = torch.ones(1, device=device)
    if RANK == 1:
        threading.Event().wait()
    dist.all_reduce(x)  # @started
    print("sum", x.item())


def memory(device):
    block = torch.ones(1 << 28, device=device)  # 1 GiB
    print("holding", block.numel())  # @holding


if __name__ == "__main__":
    device = torch.device("cuda", RANK)
    torch.cuda.set_device(device)
    globals()[sys.argv[1]](device)
