"""Programs that wait, and are right to: `healthy.py NAME`."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
x = torch.ones(4)


def dawdle(who):
    """Longer than it takes to report a deadlock."""
    time.sleep(4.5 * (rank == who))


def uneven_transfer_counts():
    for peer in range(1, size):
        for _ in range(peer * 3 if rank in (0, peer) else 0):
            dist.send(x, peer) if rank == 0 else dist.recv(x, 0)
    dawdle(2)
    dist.broadcast(x, 0)
    dist.all_reduce(x)


def checkpoint():
    dist.all_reduce(x)
    dawdle(0)
    dist.barrier()


def slow_start():
    dawdle(1)
    dist.init_process_group("gloo")
    dist.all_reduce(x)


def ddp():
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    )
    with model.join():
        for step in range(3 + rank):
            if step == 1:
                dawdle(1)
            model(torch.randn(3, 4)).sum().backward()


def fsdp2_with_tensor_parallelism():
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    for step in range(2):
        loss = model(torch.ones(2, 4)).sum()
        if step:
            dawdle(3)
        loss.backward()


def ranks_that_pass_a_broadcast():
    dawdle(3)
    dist.broadcast(x, 0)
    dist.all_reduce(x)


def legal_differences():
    sent, received = [rank + 1] * size, list(range(1, size + 1))
    dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent)
    objects = [None] * size
    dist.all_gather_object(objects, "x" * 100 * rank)
    dist.broadcast_object_list(objects, 1)
    dist.gather_object(rank * [0], objects if rank == 0 else None, 0)
    dist.scatter_object_list([None], objects if rank == 0 else None, 0)
    dist.scatter(x, [x.clone() for _ in range(size)] if rank == 1 else None, 1)
    dist.gather(x, [x.clone() for _ in range(size)] if rank == 2 else None, 2)
    dist.all_reduce(torch.eye(3)[rank].to_sparse())
    dawdle(1)
    dist.monitored_barrier()


def asynchronous_in_any_order():
    groups = [dist.new_group(), dist.new_group()]
    works = [
        dist.all_reduce(x.clone(), group=g, async_op=True) for g in groups[:: 1 - rank % 2 * 2]
    ]
    late = dist.new_group()
    if rank == 0:  # its oldest collective needs rank 1, which waits for it; but it waits for rank 2
        works.append(dist.all_reduce(x.clone(), group=late, async_op=True))
        dist.recv(x, 2)
        dist.send(x, 1)
    elif rank == 1:
        dist.recv(x, 0)
    else:
        dawdle(2)
        dist.send(x, 0)
    if rank:
        dist.all_reduce(x, group=late)
    for work in works:
        work.wait()


def joins_a_second_time():
    dist.broadcast(x, 0)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    dawdle(1)
    dist.all_reduce(x)


def computes_beside_a_collective():
    if rank == 0:
        work = dist.all_reduce(x.clone(), async_op=True)
        layer, batch = torch.nn.Linear(1000, 1000).requires_grad_(False), torch.ones(1000, 1000)
        started = time.monotonic()
        layer(batch)
        torch.nn.Sequential(*[layer] * int(6 / (time.monotonic() - started)))(batch)
        dist.send(x, 1)
        work.wait()
    else:
        dist.recv(x, 0)
        dist.all_reduce(x)


def flush():
    dist.send(x.clone(), 1)


def a_thread_ends_the_cycle():
    def answer():
        dawdle(0)
        flush()

    if rank == 0:
        threading.Thread(target=answer).start()
    if rank < 2:
        dist.recv(x, 1 - rank)
    if rank == 1:
        dist.send(x, 0)
    dist.barrier()


def receive_from_anyone():
    if rank == 0:
        dist.recv(x)
        dist.send(x, 1)
    elif rank == 1:
        dist.recv(x, 0)
    else:
        dawdle(2)
        dist.send(x, 0)
    dist.barrier()


if __name__ == "__main__":
    if sys.argv[1] != "slow_start":
        dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    print("finished")
