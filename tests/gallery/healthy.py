"""Programs that wait, and are right to: `healthy.py NAME...`."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from on_backend import busy, connect, device, join, rank
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

size = int(os.environ["WORLD_SIZE"])
x = torch.ones(4, device=device)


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
    join()
    dist.all_reduce(x)


def ddp():
    model = DistributedDataParallel(
        torch.nn.Sequential(
            torch.nn.Linear(4, 4, device=device), torch.nn.BatchNorm1d(4, device=device)
        )
    )
    with model.join():
        for step in range(3 + rank):
            if step == 1:
                dawdle(1)
            model(torch.randn(3, 4, device=device)).sum().backward()


def fsdp2_with_tensor_parallelism():
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8, device=device), torch.nn.Linear(8, 4, device=device)
    )
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    for step in range(2):
        loss = model(torch.ones(2, 4, device=device)).sum()
        if step:
            dawdle(3)
        loss.backward()


def ranks_that_pass_a_broadcast():
    dawdle(3)
    dist.broadcast(x, 0)
    dist.all_reduce(x)


def legal_differences():
    sent, received = [rank + 1] * size, list(range(1, size + 1))
    dist.all_to_all_single(
        torch.empty(sum(received), device=device),
        torch.ones(sum(sent), device=device),
        received,
        sent,
    )
    objects = [None] * size
    dist.all_gather_object(objects, "x" * 100 * rank)
    dist.broadcast_object_list(objects, 1)
    dist.gather_object(rank * [0], objects if rank == 0 else None, 0)
    dist.scatter_object_list([None], objects if rank == 0 else None, 0)
    dist.scatter(x, [x.clone() for _ in range(size)] if rank == 1 else None, 1)
    dist.gather(x, [x.clone() for _ in range(size)] if rank == 2 else None, 2)
    dawdle(1)
    if device.type == "cpu":
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.monitored_barrier()


def asynchronous_in_any_order():
    groups, late = [dist.new_group(), dist.new_group()], dist.new_group()
    connect(*groups, late, pairs=[(2, 0), (0, 1)])
    works = [
        dist.all_reduce(x.clone(), group=g, async_op=True) for g in groups[:: 1 - rank % 2 * 2]
    ]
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
    join(is_connected=False)
    dawdle(1)
    dist.all_reduce(x)


def computes_beside_a_collective():
    """The computing is the host's, on any backend."""
    other = dist.new_group()
    connect(other, pairs=[(0, 1)])
    if rank == 0:
        work = dist.all_reduce(x.clone(), group=other, async_op=True)
        layer, batch = torch.nn.Linear(1000, 1000).requires_grad_(False), torch.ones(1000, 1000)
        started = time.monotonic()
        layer(batch)
        torch.nn.Sequential(*[layer] * int(6 / (time.monotonic() - started)))(batch)
        dist.send(x, 1)
        work.wait()
    else:
        dist.recv(x, 0)
        dist.all_reduce(x, group=other)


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


def receives_early_and_saves():
    """Rank 0's recv needs rank 1, which waits for rank 0; but rank 0 is not waiting."""
    other = dist.new_group()
    connect(other, pairs=[(1, 0)])
    if rank == 0:
        work = dist.irecv(x, 1)
        dawdle(0)
        dist.barrier(other)
        work.wait()
    else:
        dist.barrier(other)
        dist.send(x, 0)


def receives_early_and_reads_a_slow_result():
    """As above, but rank 0 does wait for its GPU: for a kernel, and not for the recv."""
    other = dist.new_group()
    connect(other, pairs=[(1, 0)])
    if rank == 0:
        work = dist.irecv(x.clone(), 1)
        busy(5)
        x.tolist()
        dist.barrier(other)
        work.wait()
    else:
        dist.barrier(other)
        dist.send(x, 0)


def overlaps_two_groups():
    """The ranks start them in opposite orders, and wait only when both are under way."""
    from torch.distributed._functional_collectives import all_reduce

    groups = [dist.new_group(), dist.new_group()][:: 1 if rank else -1]
    connect(*groups[:: 1 if rank else -1])
    dawdle(2)
    for work in [dist.all_reduce(x.clone(), group=group, async_op=True) for group in groups]:
        work.wait()
    x.tolist()
    dawdle(2)
    first, second = (all_reduce(x, "sum", group) for group in groups)
    (first + second).tolist()


def pipeline():
    """Each stage posts its next receive before it computes, and the middle stage is slow once."""
    connect(pairs=[(stage, stage + 1) for stage in range(size - 1)])
    inputs = [x.clone() for _ in range(4)]
    sent, work = [], dist.irecv(inputs[0], rank - 1) if rank else None
    for step, batch in enumerate(inputs):
        if rank:
            work.wait()
        busy(4.5 * (rank == 1 and step == 2))
        if rank < size - 1:
            sent.append(dist.isend(batch, rank + 1))
        if rank and step + 1 < len(inputs):
            work = dist.irecv(inputs[step + 1], rank - 1)
    for work in sent:
        work.wait()
    dist.barrier()


def backlog():
    """On a GPU the host queues all of this at once, and then waits long while steps complete."""
    for step in range(24):
        busy(0.4 * (step % size == rank))
        dist.all_reduce(x)


def destroys_while_handling_an_error():
    try:
        next(iter([]))
    except StopIteration:
        dawdle(0)
        dist.destroy_process_group()
        print("finished")
        sys.exit(0)


def gathers_objects_behind_a_busy_gpu():
    busy(4.5 * (rank == 0))
    dist.all_gather_object([None] * size, {"rank": rank})


# The rest need a GPU.


def replays_a_graph():
    """The capture is long enough to be looked at, and what it records never finishes."""
    other, graph = dist.new_group(), torch.cuda.CUDAGraph()
    connect(other)
    pair = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x.clone(), 1 - rank)]

    def exchange():
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        dist.all_reduce(x)

    exchange()
    x.tolist()
    time.sleep(1.5)  # as torch advises, so that its watchdog has nothing left to query
    with torch.cuda.graph(graph):
        exchange()
        time.sleep(3)
    graph.replay()
    busy(9)


def reduces_on_side_streams():
    """In opposite orders, but each on a stream of its own."""
    groups = [dist.new_group(), dist.new_group()]
    connect(*groups)
    dawdle(2)
    sides = [torch.cuda.Stream() for _ in groups]
    for side, group in zip(sides, groups[:: 1 if rank else -1], strict=True):
        with torch.cuda.stream(side):
            dist.all_reduce(torch.ones(4, device=device), group=group)
    torch.cuda.synchronize()


if __name__ == "__main__":
    if sys.argv[1] != "slow_start":
        join()
    for name in sys.argv[1:]:
        print("running", name)
        globals()[name]()
        x.tolist()
    if dist.is_initialized() and device.type == "cuda":
        dist.destroy_process_group()
    print("finished")
