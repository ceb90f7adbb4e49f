"""Programs whose ranks part before they hang or fail: `parted.py NAME`.

The marked line is the one that the report must name. The last ten follow public bug reports.
"""

import sys
import threading

import torch
import torch.distributed as dist
from on_backend import choose_device, connect, device, join, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

x = torch.ones(4, device=device)


def batch():
    return torch.randn(8, 4, device=device)


def replicated(*layers):
    return DistributedDataParallel(nn.Sequential(*layers, nn.Linear(4, 1)).to(device))


def sharded(model, *units):
    from torch.distributed._composable.fsdp import fully_shard

    for unit in (*units, model.to(device)):
        fully_shard(unit)
    return model


def skips_a_batch():
    model = replicated()
    for step in range(10):
        if (step, rank) != (4, 2):
            model(batch()).sum().backward()  # @skips_a_batch
    dist.barrier()


def one_barrier_more():
    for step in range(50):
        if (step, rank) == (3, 0):
            dist.barrier()  # @one_barrier_more
        dist.barrier()
    dist.all_gather_object([None] * dist.get_world_size(), step)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 1)

    def forward(self, x, chosen):
        for index in chosen:
            x = self.experts[index](x)  # @idle_expert
        return self.head(x).sum()


def idle_expert():
    model = Mixture()
    sharded(model, *model.to(device).experts)
    for step in range(4):
        loss = model(batch(), [0, 2] if (step, rank) == (2, 1) else [0, 1, 2])
        loss.backward()
        loss.item()


def own_group_only():
    # The two groups get one name, and overwrite each other's addresses in the store. By luck the
    # ranks can still connect in pairs, so they try until they do not.
    while True:
        team = dist.new_group([0, 3] if rank in (0, 3) else [1, 2])  # @own_group_only
        dist.all_reduce(x, group=team)
        x.sum().item()
        dist.barrier()


def shares_a_group_with_a_thread():
    def save():
        choose_device()
        dist.all_gather_object([None] * 2, "plan")  # @shares_a_group_with_a_thread

    def wait_until_started():
        while dist.group.WORLD._get_sequence_number_for_group() == before:
            pass

    saver, before = threading.Thread(target=save), dist.group.WORLD._get_sequence_number_for_group()
    if rank == 0:
        saver.start()
        wait_until_started()
    dist.barrier()


def receives_on_another_group():
    lanes = [dist.new_group(), dist.new_group()]
    connect(*lanes)
    if rank == 0:
        dist.send(x, 1, group=lanes[0])  # @receives_on_another_group
    else:
        dist.recv(x, 0, group=lanes[1])


def one_microbatch_short():
    for _ in range(4 - rank):
        if rank == 0:
            dist.send(x, 1)
            dist.recv(x, 1)
        else:
            dist.recv(x, 0)
            dist.send(x, 0)  # @one_microbatch_short
        x.sum().item()


def validates_through_ddp():
    model = replicated(nn.BatchNorm1d(4))
    for _ in range(3):
        for _ in range(2):
            model(batch()).sum().backward()
        if rank == 0:
            with torch.no_grad():
                model(batch()).sum().item()  # @validates_through_ddp
        dist.barrier()


def receives_into_the_wrong_shape():
    for rows in (8, 8, 8):
        part = torch.ones(rows - 3 * (rank == 2), 4, device=device)
        dist.broadcast(part, 0)  # @receives_into_the_wrong_shape
    dist.barrier()


def fewer_validation_batches():
    model = sharded(nn.Sequential(first := nn.Linear(4, 4, device=device), nn.Linear(4, 1)), first)
    with torch.no_grad():
        for _ in range(4 if rank == 1 else 5):
            model(batch())  # @fewer_validation_batches
    dist.all_reduce(x)


def compute_metric():
    dist.all_gather_object([None] * dist.get_world_size(), 0.5)  # @skips_a_metric


def skips_a_metric():
    for epoch in range(3):
        if (epoch, rank) != (1, 1):
            compute_metric()
        compute_metric()
        dist.all_reduce(x)
        x.sum().item()


def evaluate():
    dist.barrier()  # @evaluates_on_rank_zero


def evaluates_on_rank_zero():
    model = replicated()
    for step in range(6):
        model(batch()).sum().backward()
        if step == 3 and rank == 0:
            evaluate()


def catches_and_continues():
    model = replicated()
    for step in range(6):
        try:
            loss = model(batch()).sum() * (1 / ((step, rank) != (3, 1)))
        except ZeroDivisionError:
            continue
        loss.backward()  # @catches_and_continues
    dist.barrier()


def saves_on_rank_zero():
    model = sharded(nn.Linear(4, 4))
    model(batch()).sum().backward()
    if rank == 0:
        model.weight.full_tensor().cpu()  # @saves_on_rank_zero
    dist.barrier()


def stops_early_alone():
    model = replicated()
    for epoch in range(5):
        model(batch()).sum().backward()  # @stops_early_alone
        if (epoch, rank) == (2, 2):
            break
    dist.barrier()


def runs_out_of_data_first():
    model = replicated()
    for _ in range(2):
        for _ in range(3 if rank == 0 else 4):
            model(batch()).sum().backward()  # @runs_out_of_data_first
        dist.all_reduce(torch.ones(2, device=device))


def only_the_main_process_stops():
    model = replicated()
    for epoch in range(5):
        model(batch()).sum().backward()  # @only_the_main_process_stops
        model.module[0].weight.grad.sum().item()
        if epoch == 1 and rank == 0:
            sys.exit(0)  # @exit


join()
globals()[sys.argv[1]]()
x.sum().item()
