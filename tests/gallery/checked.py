"""Healthy training that --check must leave alone. Each case writes a hash of its final weights.

The arguments name the cases to run; the default is all.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from on_backend import device, join, rank
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def linear(seed=0, **options):
    torch.manual_seed(seed)
    return nn.Linear(8, 8, **options).to(device)


def batch(step, seed=rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + seed)).to(device)


def train(model, loss_of=torch.mean, optimizer=None, steps=3, seed=rank, reduce=bool):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(steps):
        loss_of(model(batch(step, seed))).backward()
        reduce()
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_ddp(loss_of):
    return train(DistributedDataParallel(linear()), loss_of)


@case
def masks():
    keep = torch.ones(4, 8, device=device).tril().bool()
    lowest = torch.finfo(torch.float32).min  # a sum of these overflows

    def loss(y):
        masked = y.masked_fill(~keep, -torch.inf), y + keep.float().log(), y.where(keep, lowest)
        return sum(each.softmax(-1).square().sum() for each in masked)

    return with_ddp(loss)


@case
def cleaned():
    return with_ddp(lambda y: (y * y.detach().log().nan_to_num()).mean())


@case
def uninitialized():
    def loss(y):
        torch.full([4, 8], torch.nan, device=device)  # the allocator gives this memory out again
        halves = torch.empty(4, 8, device=device)
        dist.broadcast(halves.fill_(1) if rank == 0 else halves, 0)
        halves[:2] = y[:2]
        return (y * halves).mean()

    return with_ddp(loss)


@case
def scaler_searches():
    model = DistributedDataParallel(linear())
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device.type, 2.0**12, backoff_factor=1 / 8)
    for step in range(9):  # this loss needs a scale below 1
        with torch.autocast(device.type, torch.float16):
            loss = model(batch(step)).float().sum() * 1e5
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 1 and optimizer.state
    return model


@case
def other_formulas():
    """A dispatch mode would change these results, if nothing were done about it."""
    doubled = torch.library.custom_op(
        "gallery::doubled", mutates_args=(), schema="(Tensor x) -> Tensor"
    )(lambda x: (x @ x.T).float())

    def loss(y):
        y = y.cpu()  # the stand-in lacks some of these kernels
        inverse = torch.linalg.pinv(torch.complex(y, y.flip(0))).imag
        with torch.autocast("cpu", torch.bfloat16):
            weights = doubled(y.detach())
        return y.prod(1).sum() + y.cumprod(1).sum() + (inverse @ weights).sum() + y.prod()

    return with_ddp(loss)


@case
def values_without_vectors():
    """Under a dispatch mode, torch would compute the vectors too, and round differently."""
    matrix = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix + matrix.T)
    values += torch.func.jvp(torch.linalg.svdvals, (matrix,), (matrix,))
    scale = (torch.cat(values) * 1e5).frac().mean().item()  # which depends on their last bits
    return with_ddp(lambda y: torch.linalg.matrix_norm(y.cpu(), "nuc") * scale)


@case
def forward_mode():
    """Its tangents include tensors that have no memory."""
    other, x = linear().cpu(), batch(0).cpu()
    slope = torch.func.jvp(other, (x,), (x,))[1].detach().to(device)
    return with_ddp(lambda y: (y * slope).mean())


@case
def shards_by_hand():
    """The first layer's bias is a shard that starts as zeros, and the second's is a replica."""
    model = nn.Sequential(linear(seed=rank), linear(seed=rank + 2))
    for layer in model:
        nn.init.zeros_(layer.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # as at the start of a warm-up
    train(model, optimizer=optimizer, steps=1, seed=0)
    optimizer.param_groups[0]["lr"] = 0.1
    return train(model, optimizer=optimizer, seed=0)


@case
def uneven_inputs():
    model = DistributedDataParallel(linear())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with Join([model]):
            train(model, optimizer=optimizer, steps=2 + 2 * rank)
    return model


@case
def sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(linear())
    return train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@case
def optimizer_reduces():
    class Reducing(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                dist.all_reduce(total := weight.grad.clone())
                weight -= total

    model = linear()
    return train(model, optimizer=Reducing(model.parameters()))


@case
def steps_in_turn():
    model = DistributedDataParallel(linear())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(batch(0)).mean().backward()
    for turn in range(2):
        if turn == rank:
            optimizer.step()
        dist.barrier()
    return model


@case
def stages_by_hand():
    """Both stages have the same names and the same seed. This case is last, for its transfers."""
    model, x = linear(), batch(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        if rank == 0:
            dist.send((y := model(x)).detach(), 1)
            dist.recv(gradient := torch.empty_like(y), 1)
            y.backward(gradient)
        else:
            dist.recv(x := torch.empty_like(x), 0)
            model(x.requires_grad_()).square().mean().backward()
            dist.send(x.grad, 0)
        optimizer.step()
    return model


join()
for name in sys.argv[1:] or CASES:
    weights = b"".join(w.detach().cpu().numpy().tobytes() for w in CASES[name]().parameters())
    print(name, hashlib.sha256(weights).hexdigest())
dist.barrier()
dist.destroy_process_group()
