"""Reading torch's flight recorder while the script communicates."""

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
