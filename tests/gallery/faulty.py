"""Programs that hang: `faulty.py NAME`. The marked line is where the culprit is."""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

rank = int(os.environ["RANK"])
x = torch.ones(4)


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
        dist.barrier() if rank == 0 else dist.all_reduce(x)  # @on_a_joined_thread

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def uneven_batches():
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    for _ in range(3 + (rank == 1)):
        model(x).sum().backward()  # @uneven_batches
    dist.barrier()


def dtensor_printed_on_one_rank():
    from torch.distributed._tensor import Shard, distribute_tensor

    sharded = distribute_tensor(torch.ones(6), init_device_mesh("cpu", (3,)), [Shard(0)])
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
    mesh = init_device_mesh("cpu", (2, 2))
    for dim in (0, 1) if rank in (0, 3) else (1, 0):
        dist.all_reduce(x, group=mesh.get_group(dim))  # @mesh_in_a_cycle


def mesh_with_a_sleeper():
    mesh = init_device_mesh("cpu", (2, 2))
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
            yield x

    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    loader = torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="fork")
    for batch in loader:  # @slow_loader
        model(batch).sum().backward()


def late_for_a_broadcast():
    """Ranks that have their copy go on to other work, and are innocent."""
    if rank == 3:
        time.sleep(1000)  # @late_for_a_broadcast
    dist.broadcast(x, 0)
    time.sleep(1000)


def asynchronous_and_late():
    if rank == 0:
        threading.Event().wait()  # @asynchronous_and_late
    work = dist.all_reduce(x, async_op=True)
    work.wait()


def never_reaches_init():
    if rank == 1:
        time.sleep(1000)  # @never_reaches_init
    dist.init_process_group("gloo")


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


if __name__ == "__main__":
    if sys.argv[1] != "never_reaches_init":
        dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
