"""Scripts that start their own ranks."""

import re
import signal
import subprocess

import pytest

from harness.backends import ON_NCCL

SCRIPT = """
import os, sys, time
import torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.distributed import init_process_group
import distdebug

def train(rank, size, store="store"):
    init_process_group("gloo", f"file://{{os.path.abspath(store)}}", rank=rank, world_size=size)
    dist.barrier()  # else a rank could exit while another is still connecting to it
    x = torch.tensor([rank + 1.0])  # @first
    {body}

if __name__ == "__main__":
    print("starting")
    {main}
    print("finished")  # @last
"""
SPAWN = "mp.start_processes(train, args=(2,), nprocs=2, start_method='fork')"
REDUCE = """dist.all_reduce(x)  # @reduce
    print("sum", x.item(), "local", distdebug.get_local_rank())  # @print"""


@pytest.fixture
def spawning(write):
    return lambda body=REDUCE, main=SPAWN: write(SCRIPT.format(body=body, main=main))


@pytest.mark.parametrize(
    "method", ["spawn", "fork", pytest.param("forkserver", marks=pytest.mark.full)]
)
def test_children_become_the_ranks_and_then_the_parent_returns(spawning, debug, method, tmp_path):
    script = spawning(main=SPAWN.replace("fork", method))
    job, editor = debug(script, "reduce", "last", n=1, ranks="all", options=["--log-dir", "logs"])
    editor.wait_for_name("rank 1")
    editor.stops(range(2))
    assert [name for name in editor.names() if ":" not in name] == ["rank 0", "rank 1"]
    assert editor.evaluate(0, "all: x.item()") == "rank 0: 1.0\nrank 1: 2.0"
    assert editor.step(1) == editor.line(0) == script.line("print")
    assert "[3.0]" in editor.values(0)["x"]
    editor.resume()
    editor.stop(0)
    assert editor.line(0) == script.line("last") and len(editor.names()) == 1
    editor.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == [
        "[rank 0] finished",
        "[rank 0] starting",
        "[rank 0] sum 3.0 local 0",
        "[rank 1] sum 3.0 local 1",
    ]
    assert (tmp_path / "logs/rank1.log").read_text().endswith("sum 3.0 local 1\n")
    assert "never appeared" not in job.err


@pytest.mark.full
def test_a_spawned_rank_lets_gloo_settle_before_its_interpreter_ends(spawning, run):
    """The abort that this prevents is too rare to provoke, so the test looks for the call."""
    body = """sys.setprofile(
        lambda frame, event, _: (event, frame.f_code.co_name) == ("return", "let_gloo_settle")
        and print("settled", flush=True)
    )"""
    job = run("-n", 1, spawning(body, "mp.spawn(train, args=(1,), nprocs=1)"))
    assert job.out.splitlines() == ["[rank 0] starting", "[rank 0] settled", "[rank 0] finished"]


def test_the_prompt_stops_in_a_named_child_and_an_absent_one_is_named(spawning, launch):
    job = launch("-n", 1, "--terminal", "--debug-rank", "1,5", spawning(), stdin=subprocess.PIPE)
    with job.process.stdin:
        job.process.stdin.write(b"p rank * 7\n")
    assert job.wait() == 0
    assert "rank 1: 7" in job.out
    assert "rank 5 of --debug-rank never appeared" in job.last_line


@pytest.mark.parametrize(
    ("death", "headline", "code"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero", 1),
        ("os.kill(os.getpid(), 9)", "SIGKILL", 137),
    ],
)
@pytest.mark.full
def test_a_childs_failure_is_its_own(spawning, run, death, headline, code):
    job = run("-n", 1, spawning(f"rank == 1 and {death}\n    dist.barrier()"), code=code)
    assert job.last_line == f"distdebug: rank 1 failed first: {headline}"
    assert "ProcessRaisedException" not in job.err


@pytest.mark.full
def test_a_childs_crash_is_held(spawning, launch, connect):
    job = launch(
        "-n", 1, "--post-mortem", "--port", 0, spawning("1 / (1 - rank)\n    dist.barrier()")
    )
    job.expect("rank 1 raised ZeroDivisionError")
    editor = connect(job.port).attach()
    editor.stop(1)
    assert editor.evaluate(1, "x.item()") == "2.0"
    editor.resume(1)
    assert job.wait() == 1 and "rank 1 failed first" in job.last_line


@pytest.mark.full
def test_a_hang_among_children_is_explained(spawning, run):
    script = spawning("dist.recv(x, 1 - rank)  # @hang")
    job = run("-n", 1, "--exit-on-hang", script, code=124)
    assert f"deadlock: rank 0 waits in recv from rank 1 at {script.place('hang')}" in job.last_line


@pytest.mark.full
def test_the_parent_may_be_a_rank_and_helpers_are_none(spawning, debug):
    body = "list(torch.utils.data.DataLoader(range(2), num_workers=1))\n    " + REDUCE
    main = """fork = mp.get_context("fork")
    helper = fork.Process(target=print, args=["help"])
    child = fork.Process(target=train, args=(0, 2))
    helper.start(); helper.join(); child.start()
    train(1, 2)
    child.join()"""
    script = spawning(body, main)
    job, editor = debug(script, "print", n=1, ranks="all")
    editor.wait_for_name("rank 1")
    editor.stops(range(2))
    assert editor.evaluate(0, "all: rank, x.item()") == "rank 0: (0, 3.0)\nrank 1: (1, 3.0)"
    editor.resume()
    assert job.wait() == 0
    assert "[rank 0] help\n" in job.out and "[rank 1] finished\n" in job.out


@pytest.mark.full
def test_one_group_after_another_and_a_parent_that_fails(spawning, run):
    main = f"""{SPAWN}
    mp.start_processes(train, args=(3, "again"), nprocs=3, start_method="fork", join=False)
    while not os.path.exists("met"):
        time.sleep(0.01)
    print("giving up")
    raise KeyError("mine")"""
    body = """dist.barrier()
    print("one of", size)
    if size == 3:
        dist.barrier()
        open("met", "w").close()
        time.sleep(600)"""
    job = run("-n", 1, spawning(body, main), code=1)
    assert len(re.findall(r"\[rank \d\] one of", job.out)) == 5
    assert "[parent] giving up" in job.out
    assert job.last_line == "distdebug: the parent failed first: KeyError: 'mine'"


@pytest.mark.full
def test_several_copies_of_such_a_script_are_pointed_out(spawning, run):
    job = run("-n", 2, spawning(main=SPAWN.replace("(2,)", "(2, os.environ['RANK'])")))
    assert "starts 2 ranks itself, so -n 2 makes 4 trainers" in job.err and "-n 1" in job.err


@pytest.mark.full
def test_a_pool_may_terminate_its_ranks(spawning, run):
    main = """with mp.get_context("fork").Pool(2) as pool:
        pool.starmap(train, [(0, 2), (1, 2)], chunksize=1)"""
    job = run("-n", 1, spawning(main=main))
    assert "[rank 0] finished\n" in job.out and job.out.count("sum 3.0") == 2


def test_ctrl_c_reaches_the_children(spawning, launch):
    body = """try:
        print("training")
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("saved")"""
    job = launch("-n", 1, spawning(body))
    job.expect("training", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130 and job.out.count("saved") == 2


@ON_NCCL
def test_children_on_nccl_get_their_own_gpus_and_their_hang_is_explained(backend, write, launch):
    script = write("""
        import io, time
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        def train(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", rank=rank, world_size=2)
            dist.all_reduce(x := torch.ones(2, device="cuda"))
            time.sleep(600 * rank)  # @asleep
            dist.all_reduce(x)  # @reduce
            torch.save(x, io.BytesIO())
        if __name__ == "__main__":
            mp.spawn(train, nprocs=2)
    """)
    job = launch("-n", 1, "--hang-after", 3, script)
    job.expect(
        f"straggler: rank 0 waits in all_reduce at {script.place('reduce')}; "
        f"rank 1 is outside communication at {script.place('asleep')}"
    )
