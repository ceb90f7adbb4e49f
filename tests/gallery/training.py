"""Ordinary ways to train on two ranks. Each prints its losses and a hash of its final weights.

The arguments name the cases to run; the default is all. With TEST_EAGER set, the script compiles
nothing itself. With TEST_ROUNDED set, it prints the losses alone, to four digits.
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from on_backend import device, join, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def compiled(model):
    return torch.compile(model, backend="aot_eager", disable="TEST_EAGER" in os.environ)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device)


def batch(step, seed=rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + seed)).to(device)


def train(model, loss_of=None, seed=rank):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for step in range(2):
        x = batch(step, seed)
        loss = loss_of(x) if loss_of else model(x).square().mean()
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


@case
def ddp():
    return train(nn.parallel.DistributedDataParallel(mlp()))


@case
def fsdp2():
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard(mlp(), mesh=init_device_mesh(device.type, (2,))))


@case
def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return train(
        parallel.parallelize_module(mlp(), init_device_mesh(device.type, (2,)), plan), seed=0
    )


@case
def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = mlp()[:2] if rank == 0 else mlp()[2:]
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, device), 2, loss_fn=nn.MSELoss())

    def step(x):
        losses = [torch.zeros((), device=device)]
        schedule.step(x) if rank == 0 else schedule.step(target=x, losses=losses)
        return sum(losses).detach()

    return train(part, step)


@case
def checkpointing():
    from torch.utils.checkpoint import checkpoint

    model = nn.Sequential(mlp(), nn.Dropout(0.5))

    def loss(x):
        x = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        return checkpoint(model, x, use_reentrant=False).square().mean()

    return train(model, loss)


@case
def compiled_ddp():
    return train(compiled(nn.parallel.DistributedDataParallel(mlp())))


@case
def cond():
    model = mlp()

    def loss(x):
        y = torch.cond(x.sum() > 0, lambda a: model(a) * 2, lambda a: model(a).sin(), (x,))
        return y.square().mean() + model[0].weight.sum()

    return train(model, compiled(loss))


@case
def while_loop():
    from torch._higher_order_ops import while_loop

    model = mlp()

    def loss(x):
        start = (torch.zeros((), dtype=torch.int64), model(x))
        return while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.sin()), start)[1].mean()

    return train(model, loss)


@case
def scan():
    from torch._higher_order_ops import scan

    model = mlp()

    def loss(x):
        return scan(lambda total, y: (total + y, total * y), x[0].clone(), model(x))[1].mean()

    return train(model, loss)


@case
def flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    model = mlp()

    @torch.no_grad()  # torch has no backward for it on the CPU
    def loss(x):
        q = model[0](x)[None, None]
        return flex_attention(q, q, q, lambda score, b, h, i, j: score + (i - j)).mean()

    return train(model, loss)


@case
def exported():
    compiled(torch.sin)(batch(0))  # running this eagerly must not change what export does
    return train(torch.export.export(mlp(), (batch(0),), strict=True).module())


@case
def traced():
    return train(torch.jit.script(torch.fx.symbolic_trace(mlp())))


join()  # @start
for name in sys.argv[1:] or CASES:
    model, losses = CASES[name]()
    weights = [getattr(p, "_local_tensor", p).detach().cpu() for p in model.parameters()]
    digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights)).hexdigest()
    result = [f"{x:.4g}" for x in losses] if "TEST_ROUNDED" in os.environ else [*losses, digest]
    with open(f"result-{rank}", "a") as file:
        print(name, *result, file=file)
dist.barrier()
dist.destroy_process_group()
