"""Programs that hang: `faulty.py NAME`. The marked line is where the culprit is."""

import ctypes
import io
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from on_backend import BACKEND, choose_device, connect, device, join, rank
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

x = torch.ones(4, device=device)


def other_operation():
    if rank == 1:
        dist.broadcast(x, 0)  # @other_operation
    else:
        dist.all_reduce(x)


def only_on_rank_zero():
    if rank == 0:
        dist.all_reduce(x)  # @only_on_rank_zero
    dist.barrier()


def other_root():
    dist.broadcast(x, 2 if rank == 2 else 0)  # @other_root
    dist.barrier()


def other_order():
    if rank == 2:
        dist.barrier()  # @other_order
    dist.all_reduce(x)
    dist.barrier()


def other_operation_after_transfers():
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank)
    if rank == 2:
        dist.barrier()  # @other_operation_after_transfers
    dist.all_reduce(x)


def on_a_joined_thread():
    def work():
        choose_device()
        dist.barrier() if rank == 0 else dist.all_reduce(x)  # @on_a_joined_thread

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def uneven_batches():
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=device))
    for _ in range(3 + (rank == 1)):
        model(x).sum().backward()  # @uneven_batches
    dist.barrier()


def dtensor_printed_on_one_rank():
    from torch.distributed._tensor import Shard, distribute_tensor

    sharded = distribute_tensor(
        torch.ones(6, device=device), init_device_mesh(device.type, (3,)), [Shard(0)]
    )
    if rank == 0:
        print(sharded.full_tensor())  # @dtensor_printed_on_one_rank
    dist.barrier()


def all_receive_first():
    dist.recv(x, (rank + 1) % 3)  # @all_receive_first


def other_tag():
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank, tag=rank)  # @other_tag
    dist.barrier()


def pipeline_with_a_microbatch_missing():
    for _ in range(3 if rank else 2):
        if rank:
            dist.recv(x, rank - 1)
        if rank < 2:
            dist.send(x, rank + 1)
    if rank == 0:
        dist.recv(x, 2)  # @pipeline_with_a_microbatch_missing


def mesh_in_a_cycle():
    mesh = init_device_mesh(device.type, (2, 2))
    for dim in (0, 1) if rank in (0, 3) else (1, 0):
        dist.all_reduce(x, group=mesh.get_group(dim))  # @mesh_in_a_cycle


def mesh_with_a_sleeper():
    mesh = init_device_mesh(device.type, (2, 2))
    if rank == 3:
        time.sleep(1000)  # @mesh_with_a_sleeper
    dist.all_reduce(x, group=mesh.get_group(1))
    dist.all_reduce(x, group=mesh.get_group(0))


def pipeline_with_a_slow_stage():
    if rank:
        dist.recv(x, rank - 1)
    while rank == 1: pass  # @pipeline_with_a_slow_stage  # fmt: skip  # noqa: E701
    if rank < 3:
        dist.send(x, rank + 1)
    dist.barrier()


def slow_loader():
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            time.sleep(1000 * (rank == 1))
            yield torch.ones(4)

    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=device))
    loader = torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="fork")
    for batch in loader:  # @slow_loader
        model(batch.to(device)).sum().backward()


def late_for_a_broadcast():
    """Ranks that have their copy go on to other work, and are innocent."""
    if rank == 3:
        time.sleep(1000)  # @late_for_a_broadcast
    dist.broadcast(x, 0)
    x.tolist()
    time.sleep(1000)


def asynchronous_and_late():
    if rank == 0:
        threading.Event().wait()  # @asynchronous_and_late
    work = dist.all_reduce(x, async_op=True)
    work.wait()


def never_reaches_init():
    if rank == 1:
        time.sleep(1000)  # @never_reaches_init
    join()


def skips_a_new_group():
    if rank == 2:
        time.sleep(1000)  # @skips_a_new_group
    dist.barrier(dist.new_group([0, 1, 2]))


def holds_the_gil():
    if rank == 1:
        ctypes.PyDLL(None).system(b"exec sleep 1000")  # @holds_the_gil
    dist.barrier()


def stopped_by_a_signal():
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()


def stuck_at_exit():
    import atexit

    def flush():
        time.sleep(1000)  # @stuck_at_exit

    if rank == 1:
        atexit.register(flush)
    dist.barrier()  # else a rank could exit while another is still connecting to it


def missing_from_ddp():
    model = torch.nn.Linear(4, 1, device=device)
    if rank == 1:
        time.sleep(1000)  # @missing_from_ddp
    DistributedDataParallel(model)


def missing_from_a_first_functional_collective():
    """Nothing on the stack names the call."""
    from torch.distributed._functional_collectives import all_reduce

    group = dist.new_group()
    all_reduce(x, "sum", dist.group.WORLD).tolist()  # so that its imports are done
    if rank == 1:
        time.sleep(1000)  # @missing_from_a_first_functional_collective
    all_reduce(x, "sum", group).tolist()


def missing_from_a_first_batch():
    if rank == 1:
        time.sleep(1000)  # @missing_from_a_first_batch
    pair = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x.clone(), 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()


def asleep_in_backward():
    def hook(gradient):
        time.sleep(1000 * rank)  # @asleep_in_backward

    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=device))
    output = model(x)
    output.register_hook(hook)
    output.sum().backward()  # @waits_for_backward


def skipped_in_another_group():
    pair = dist.new_group([0, 1])
    connect(pair)
    if rank == 0:
        dist.all_reduce(x, group=pair)  # @skipped_in_another_group
    dist.barrier()


def groups_in_opposite_orders():
    groups = [dist.new_group(), dist.new_group()]
    connect(*groups)
    for group in groups[:: 1 - 2 * rank]:
        dist.all_reduce(x, group=group)  # @groups_in_opposite_orders


def both_receive_before_they_send():
    connect(pairs=[(0, 1), (1, 0)])
    dist.recv(x, 1 - rank)  # @both_receive_before_they_send
    dist.send(x, 1 - rank)


def saves_behind_a_collective():
    """On a GPU, rank 0 waits with the GIL held."""
    if rank == 1:
        time.sleep(1000)  # @saves_behind_a_collective
    dist.all_reduce(x)
    if rank == 0:
        dist.all_reduce(x.clone(), async_op=True)
        torch.save(x, io.BytesIO())


def late_for_an_executors_work():
    def work():
        choose_device()
        dist.all_reduce(x)
        x.tolist()

    if rank == 1:
        time.sleep(1000)  # @late_for_an_executors_work
    ThreadPoolExecutor(1).submit(work).result()


def indexes_behind_ddp():
    """On a GPU, rank 0 waits with the GIL held, for a collective that C++ has started."""
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=device))
    count = torch.tensor(2, device=device)
    if rank == 1:
        time.sleep(1000)  # @indexes_behind_ddp
    model(x).sum().backward()
    x[:count]


# The rest hang only on NCCL.


def late_for_destroy():
    if rank == 1:
        time.sleep(1000)  # @late_for_destroy
    dist.destroy_process_group()


def one_more_before_destroy():
    if rank == 0:
        dist.all_reduce(x)  # @one_more_before_destroy
    dist.destroy_process_group()


def fills_the_launch_queue():
    """No line reads a result."""
    if rank == 1:
        time.sleep(1000)  # @fills_the_launch_queue
    dist.all_reduce(x)
    while True:
        x.add_(1)


def skips_an_uneven_all_gather():
    parts = [torch.empty(2 + peer, device=device) for peer in range(2)]
    if rank == 1:
        time.sleep(1000)  # @skips_an_uneven_all_gather
    dist.all_gather(parts, parts[rank].clone())


def other_operation_with_two_backends():
    dist.all_reduce(torch.ones(1))
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0) if rank == 1 else None
    if rank == 2:
        dist.broadcast(x, 0)  # @other_operation_with_two_backends
    else:
        dist.all_reduce(x)


def late_on_a_side_stream():
    if rank == 1:
        time.sleep(1000)  # @late_on_a_side_stream
    with torch.cuda.stream(side := torch.cuda.Stream()):
        dist.all_reduce(x)
    torch.cuda.current_stream().wait_stream(side)
    json.dumps(x[0], default=float)  # the wait is beneath a frame of the standard library


if __name__ == "__main__":
    name = sys.argv[1]
    if name == "other_operation_with_two_backends":
        join(backend=f"cpu:gloo,cuda:{BACKEND}")
    elif name != "never_reaches_init":
        join(is_connected=name != "missing_from_ddp")
    globals()[name]()
    x.tolist()  # on a GPU, this is where a thread waits
