"""An MLP trained with torch's own tensor parallelism, and checked against the unsharded model.

    distdebug run -n 4 --debug-rank all scripts/examples/dtensor_mlp.py

The collectives are hidden inside the layers and in backward. Stepping gets through them because
every rank steps.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None


def main():
    world_size = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= world_size else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (world_size,))

    torch.manual_seed(0)
    hidden = 4 * world_size
    whole = nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 8)).to(device)
    x, target = torch.randn(2, 4, 8).to(device)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)

    output = model(x)  # break here
    loss = (output - target).square().mean()
    loss.backward()
    descend(model)
    (whole(x) - target).square().mean().backward()
    descend(whole)
    error = (model(x) - whole(x)).abs().max().item()
    if not error < 1e-4:
        raise SystemExit(f"after one step the output is {error} away from the unsharded model's")
    print(f"loss {loss.item():.4f}; after one step the output matches the unsharded model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
