"""--fork: ranks that share one import of torch are ranks like any other."""

import re
import subprocess

import pytest


def test_forked_ranks_have_their_own_place_and_numbers(launch, gloo):
    script = gloo("""
        import random, numpy
        total = torch.ones(1)
        dist.all_reduce(total)
        print("draws", torch.rand(1).item(), numpy.random.rand(), random.random())
        print("hash", hash("a"))
        leads = os.getsid(0) == os.getpid()
        print("place", int(total), sys.argv[1:], repr(sys.stdin.read()), leads)
        """)
    job = launch("-n", 6, "--fork", "--pass-local-rank", script, "x", stdin=subprocess.PIPE)
    job.process.stdin.write(b"typed")
    job.process.stdin.close()
    assert job.wait() == 0 and job.err == ""
    assert len(set(" ".join(re.findall("draws (.*)", job.out)).split())) == 18
    assert len(set(re.findall("hash (.*)", job.out))) == 1
    for rank in range(6):
        typed = "" if rank else "typed"
        assert f"[rank {rank}] place 6 ['--local-rank={rank}', 'x'] '{typed}' True" in job.out


def test_a_forked_rank_is_debugged_and_blamed(debug, write):
    script = write("""
        import os
        os.environ["MKL_NUM_THREADS"] = "1"
        import torch
        rank = int(os.environ["RANK"])
        os.abort() if rank else torch.ones(1)  # @stop
        """)
    job, editor = debug(script, "stop", ranks="all", options=["--fork"])
    editor.stops([0, 1])
    assert editor.evaluate(0, "all: rank") == "rank 0: 0\nrank 1: 1"
    editor.resume()
    assert job.wait() == 134
    assert job.last_line == "distdebug: rank 1 failed first: SIGABRT"
    assert job.err.count("sets MKL_NUM_THREADS before it imports torch") == 1


@pytest.mark.parametrize("victim", ["launcher", "forker"])
def test_a_kill_while_torch_loads_leaves_nothing(launch, write, victim):
    slow = write("import os, time\nprint(os.getpid())\ntime.sleep(600)", name="lib/torch.py")
    job = launch("-n", 3, "--fork", write("pass"), env={"PYTHONPATH": str(slow.path.parent)})
    forker = int(job.expect(r"\] (\d+)\n")[1])
    (process,) = [p for p in job.processes() if p.pid == forker]
    (job.process if victim == "launcher" else process).kill()
    job.assert_nothing_left()
    if victim == "forker":
        assert job.wait() == 2 and "try without --fork" in job.last_line


def test_the_help_warns_of_the_shared_hash_seed(start):
    job = start("run", "--help")
    assert job.wait() == 0 and "share one hash seed" in " ".join(job.out.split())


@pytest.mark.full
def test_a_forked_rank_still_shuts_down_in_full(plain, run, tmp_path):
    script = plain("""
        import atexit, ctypes
        unclosed = open("kept", "w")
        unclosed.write("buffered")
        atexit.register(print, "handler")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"native", ctypes.c_void_p(libc.fopen(b"by-c", b"w")))
        sys.exit(6)
    """)
    assert run("-n", 1, "--fork", script, code=6).out == "[rank 0] handler\n"
    assert [(tmp_path / name).read_text() for name in ("kept", "by-c")] == ["buffered", "native"]
