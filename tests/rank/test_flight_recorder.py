"""Reading torch's flight recorder while the script communicates."""

import re

import pytest


@pytest.mark.full
def test_a_collective_is_listed_though_another_thread_looked_as_it_began(write, run):
    script = write("""
        import threading, torch, torch.distributed as dist
        from distdebug.rank.c10d import flight_recorder
        dist.init_process_group("gloo")
        dist.barrier()
        store, x = dist.distributed_c10d._get_default_store(), torch.zeros(1)
        missed, done = 0, threading.Event()
        def look():
            while not done.is_set():
                flight_recorder.unfinished_on_cpu()
        (looker := threading.Thread(target=look)).start()
        for turn in map(str, range(30)):
            if dist.get_rank() == 1:
                store.wait([turn])
            work = dist.all_reduce(x, async_op=True)
            if dist.get_rank() == 0:
                if flight_recorder.sees_everything(on_gpu=False):  # an old torch has no recorder
                    missed += not flight_recorder.unfinished_on_cpu()
                store.set(turn, "")
            work.wait()
        done.set()
        looker.join()
        print("missed", missed)
    """)
    assert "[rank 0] missed 0\n" in run("-n", 2, script).out


@pytest.mark.full
def test_collectives_that_ended_out_of_order_do_not_cost_a_dump_at_every_read(write, run):
    script = write("""
        import threading, torch, torch.distributed as dist
        from distdebug.rank.c10d import flight_recorder as recorder
        dist.init_process_group("gloo")
        dist.barrier()
        store, may_end = dist.distributed_c10d._get_default_store(), threading.Event()
        if dist.get_rank() == 1:
            store.wait(["delayed"])
        first = dist.all_reduce(torch.ones(1), async_op=True)
        if dist.get_rank() == 0:
            first.get_future().then(lambda _: may_end.wait())
            store.set("delayed", "")
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 0 and recorder.sees_everything(on_gpu=False):
            while not recorder._is_idle(recorder._status(recorder.CPU)):
                pass
            may_end.set()
            while recorder._is_idle(recorder._status(recorder.CPU)):
                pass  # until gloo names the first collective as the last that has ended
        may_end.set()
        first.wait()
        dumps, dump, ours = [], recorder._dump, threading.get_ident()
        def counted(name, with_entries, *rest):
            dumps.append(with_entries and threading.get_ident() == ours)
            return dump(name, with_entries, *rest)
        recorder._dump = counted
        for _ in range(10):
            recorder.unfinished_on_cpu()
        print("full dumps", sum(dumps))
    """)
    assert re.search(r"\[rank 0\] full dumps [01]\n", run("-n", 2, script).out)
