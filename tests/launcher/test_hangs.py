"""`status`, the launcher's own reports, and --check-collectives."""

import re
import signal

import pytest

from harness import EXAMPLES, Script, wait_until
from harness.backends import EVERYWHERE_IN_CI, FORK, ON_A_GPU
from harness.versions import HAS_RECORDER, NEEDS_RECORDER

DISAGREE = """
x = torch.ones(2, 3, device=device)
if rank == 1:
    dist.broadcast(x, 0)  # @odd
dist.all_reduce(x)  # @common
x.tolist()  # @read
"""


def reports(text):
    """On a loaded machine, a slow start or exit is rightly reported: leave those out of `text`."""
    return re.findall(r"^distdebug: ((?:deadlock|straggler|unknown): .*)", text, re.MULTILINE)


def test_a_deadlock_is_told_once_shown_by_status_and_told_again_at_ctrl_c(
    distributed, backend, launch, start, status
):
    script = distributed(DISAGREE)
    job = launch("-n", 3, script)
    summary = (
        f"ranks 0,2 wait in all_reduce at {script.place('common')}; "
        f"rank 1 is in broadcast at {script.place('odd')}"
    )
    job.expect(f"distdebug attach.* {job.process.pid}")
    found = status(lambda found: found["verdict"]["seconds"] > 6, job.process.pid)
    assert job.err.count(f"distdebug: deadlock: {summary}\n") == 1
    assert (found["schema"], found["verdict"]["summary"]) == (1, summary)
    first = found["ranks"][0]
    assert (first["state"], first["pid"]) == ("waiting", job.rank_process(0).pid)
    assert first["memory_bytes"] > 50 << 20 and first["cpu_percent"] < 50
    wait = first["collective"]
    assert (wait["operation"], wait["members"]) == ("all_reduce", [0, 1, 2])
    assert (wait["shapes"], wait["dtype"]) == ([[2, 3]], "float32") and wait["seconds"] > 5

    text = start("status", found["run_id"])
    assert text.wait() == 0
    # On a GPU, rank 1's host has gone on to the all_reduce, which shows its broadcast to be extra.
    extra = "; only rank 1 made that call" if backend.on_gpu else ""
    cause = (
        f"rank 1's broadcast at {script.place('odd')} paired with the others' all_reduce at "
        f"{script.place('common')}{extra}; look at rank 1"
    )
    assert text.out.startswith(f"deadlock: {summary}\n{cause}\nthe ranks disagree on the operation")
    assert "broadcast(float32[2, 3], root 0) in group 0 of ranks 0-2" in text.out
    blocked_at = script.place("read" if backend.on_gpu else "common")
    assert (
        f"{'ranks 0-2' if backend.on_gpu else 'ranks 0,2'}\n  {blocked_at} in <module>" in text.out
    )

    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.err.count("distdebug: deadlock: ") == 2


@pytest.mark.full
def test_the_example_ends_with_124_under_exit_on_hang(run):
    script = Script(EXAMPLES / "uneven_batches.py")
    job = run("-n", 3, "--exit-on-hang", script, code=124)
    kind = "deadlock" if HAS_RECORDER else "unknown"
    assert job.last_line.startswith(f"distdebug: ended by --exit-on-hang: {kind}: ranks 1-2 wait")
    assert job.err.count("torch keeps no record") == (not HAS_RECORDER)
    assert script.place("hangs here") in job.last_line


@pytest.mark.full
def test_a_straggler_is_told_after_hang_after_and_left_to_finish(
    distributed, launch, status, tmp_path, connect
):
    script = distributed("""
        while not os.path.exists("begin"): time.sleep(0.01)  # @up
        while rank == 1 and not os.path.exists("go"): time.sleep(0.01)  # @late
        dist.barrier()  # @waits
        while not os.path.exists("end"):
            time.sleep(0.01)
    """)
    job = launch("-n", 2, "--hang-after", 4, "--port", 0, script)
    editor = connect(job.port).attach()
    at_the_start = [(str(script.path), script.line("up"))] * 2
    status(lambda found: [(r["file"], r["line"]) for r in found["ranks"]] == at_the_start)
    begun = len(job.err)
    (tmp_path / "begin").touch()
    editor.expect_console(r"straggler: rank 0 waits in barrier .*\n.*it has lasted [4-9] s")
    assert editor.request("evaluate", expression="distdebug status")["result"].startswith(
        "straggler"
    )
    (tmp_path / "go").touch()
    wait_until(lambda: re.search("(?s)straggler.*that wait has ended", job.err[begun:]), "its end")
    assert reports(job.err[begun:]) == [
        f"straggler: rank 0 waits in barrier at {script.place('waits')}; "
        f"rank 1 is outside communication at {script.place('late')}"
    ]
    (tmp_path / "end").touch()
    assert job.wait() == 0
    assert job.err.count("straggler: rank 0 waits in barrier") == 1


@pytest.mark.full
def test_a_long_pause_is_no_hang_nor_is_the_moment_after_it(distributed, debug, status, tmp_path):
    script = distributed("""
        x = torch.ones(1, device=device)
        time.sleep(1 - rank)  # @look
        dist.all_reduce(x)
        print("through", x.item())
        while not os.path.exists("end"):
            time.sleep(0.01)
    """)
    job, editor = debug(script, "look", options=["--hang-after", 4, "--check-collectives"])
    editor.stop(0)
    begun = len(job.err)
    found = status(lambda found: (found["ranks"][1]["collective"] or {}).get("seconds", 0) > 6)
    assert found["verdict"]["kind"] == "paused"
    assert (
        f"rank 0 is stopped in the debugger at {script.place('look')}"
        in found["verdict"]["summary"]
    )
    editor.resume()
    job.expect("through", 2)
    status(lambda found: found["verdict"]["kind"] == "running")
    assert reports(job.err[begun:]) == []
    (tmp_path / "end").touch()
    assert job.wait() == 0
    assert "all_reduce" not in job.err


def test_status_of_jobs_that_do_not_wait(plain, launch, start, status, tmp_path):
    missing = start("status")
    assert missing.wait() == 2 and "no running job" in missing.last_line
    script = plain(
        """
        def spin():
            while not os.path.exists("go"): pass  # @spin
        if rank:
            spin()
    """,
        name="odd \x1b[31m name.py",
    )
    job = launch("-n", 2, script)
    found = status(lambda found: [r["function"] for r in found["ranks"]] == [None, "spin"])
    assert (found["verdict"]["kind"], found["verdict"]["culprits"]) == ("running", [])
    assert [rank["state"] for rank in found["ranks"]] == ["finished", "running"]
    text = start("status")
    assert text.wait() == 0
    assert "odd \\x1b[31m name.py:" in text.out and "\x1b" not in text.out
    (tmp_path / "go").touch()
    assert job.wait() == 0

    gated = launch("-n", 2, "--debug-rank", 0, "--port", 0, script)
    found = status(lambda found: found["verdict"]["culprits"] == [0, 1], gated.process.pid)
    assert found["verdict"]["summary"] == "ranks 0-1 are waiting for a debugger"


@pytest.mark.parametrize("value", ["0", "-1", "nan", "soon"])
def test_a_bad_hang_after_is_refused(plain, run, value):
    assert "--hang-after" in run("--hang-after", value, plain("pass"), code=2).last_line


@pytest.mark.full
def test_ranks_that_never_form_a_group_get_a_warning_while_they_train(write, launch, run, tmp_path):
    job = launch(
        "-n",
        2,
        write("""
        import os, torch
        model = torch.nn.Linear(300, 300)
        while not os.path.exists("go"):
            model(torch.ones(300, 300)).sum().backward()
    """),
    )
    job.expect("warning: the 2 ranks are training, but have not formed one process group of 2")
    (tmp_path / "go").touch()
    assert job.wait() == 0
    assert job.err.count("warning") == 1
    script = write("""
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """)
    assert "2 ranks ran, but never formed one process group of 2" in run("-n", 2, script).last_line


@pytest.mark.parametrize(
    ("call", "aspect", "odd"),
    [
        (
            "dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
            "reduce op",
            "op=MAX",
        ),
        ("dist.all_reduce(torch.ones(2 + odd), async_op=True).wait()", "shape", "float32[3]"),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in [
                ("dist.broadcast(x, int(odd))", "root", "root=1"),
                ("dist.all_reduce(x.int() if odd else x)", "dtype", "int32"),
                ("dist.all_reduce(x.view(2, 2) if odd else x)", "shape", "[2, 2]"),
                ("dist.barrier() if odd else dist.all_reduce(x)", "operation", "barrier"),
                ("funcol.all_reduce(x, 'max' if odd else 'sum', world) + 1", "reduce op", "op=MAX"),
                (
                    "dist.all_to_all_single(x[:3], torch.ones(3 + 3 * odd))",
                    "split sizes",
                    "sends [2, 2, 2]",
                ),
            ]
        ),
    ],
)
@pytest.mark.full
def test_a_mismatch_fails_the_job_before_it_runs(distributed, backend, run, call, aspect, odd):
    if aspect == "reduce op" and backend.torch_version < (2, 8):
        pytest.skip("older torch does not show a call's reduce op")
    script = distributed(f"""
        import torch.distributed._functional_collectives as funcol
        x, odd, world = torch.ones(4, device=device), rank == 1, dist.group.WORLD
        dist.barrier()
        {call}  # @call
        print("ran", odd)
    """)
    job = run("-n", 3, *FORK, "--check-collectives", script, code=1)
    assert job.last_line.startswith(
        "distdebug: rank 1 failed first: mismatched collectives: "
        f"the ranks disagree on the {aspect}"
    )
    mine, theirs = job.last_line.split("; ")
    assert odd in mine and script.place("call") in mine
    assert theirs.startswith("ranks 0,2 called") and theirs.endswith(script.place("call"))
    assert "ran True" not in job.out


@pytest.mark.full
@pytest.mark.parametrize(
    ("odd_call", "first"), [("x[:3]", 1), ("x[:3]", 0), ("x[:3], async_op=True", 1)]
)
def test_a_call_that_breaks_a_learnt_pattern_is_a_mismatch(
    distributed, backend, run, odd_call, first
):
    """The rank `first` makes the mismatched call before the others reach theirs."""
    script = distributed(f"""
        x = torch.ones(4, device=device)
        for step in range(30):
            dist.broadcast(x, 0)
            while step == 20 and rank != {first} and not os.path.exists("called"):
                time.sleep(0.01)
            if step == 20 and rank == {first}:
                import threading
                threading.Timer(1.5, open, ("called", "w")).start()  # longer than a call is held
            if step == 20 and rank == 1:
                work = dist.all_reduce({odd_call})  # @odd
                work and work.wait()
            else:
                dist.all_reduce(x)  # @usual
            print("ran", step, x.sum().item() > 0)
    """)
    job = run("-n", 3, *FORK, "--check-collectives", script, code=1)
    op = ", op=SUM" * (backend.torch_version >= (2, 8))  # older torch hides the reduce op
    assert f"called all_reduce(float32[3]{op}) at {script.place('odd')}" in job.last_line
    assert f"called all_reduce(float32[4]{op}) at {script.place('usual')}" in job.last_line
    assert "ran 20" not in job.out


@pytest.mark.full
def test_calls_that_repeat_a_pattern_do_not_wait_for_the_launcher(gloo, launch, tmp_path):
    script = gloo("""
        def train():
            for _ in range(5):
                dist.broadcast(torch.ones(2), 0)
                for _ in range(3):
                    dist.all_reduce(torch.ones(4))
        train()
        print("learnt")
        while not os.path.exists("go"):
            time.sleep(0.01)
        train()
        open(f"trained{rank}", "w").close()
        dist.barrier()
    """)
    job = launch("-n", 2, *FORK, "--check-collectives", script)
    job.expect("learnt", 2)
    job.process.send_signal(signal.SIGSTOP)
    try:
        (tmp_path / "go").touch()
        wait_until(lambda: len(list(tmp_path.glob("trained*"))) == 2, "the ranks to train")
    finally:
        job.process.send_signal(signal.SIGCONT)
    assert job.wait() == 0


@pytest.mark.full
def test_a_torch_that_hides_reduce_ops_gets_a_warning(distributed, backend, run):
    if backend.torch_version >= (2, 5):
        pytest.skip("this torch shows a call's reduce op")
    script = distributed("""
        x = torch.ones(4, device=device)
        dist.all_reduce(x, dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)
    """)
    assert "too old for reduce ops" in run("-n", 3, "--check-collectives", script).err


@pytest.mark.full
@EVERYWHERE_IN_CI
def test_a_mismatch_stops_in_the_debugger(distributed, debug):
    script = distributed(DISAGREE)
    job, editor = debug(script, n=3, options=["--check-collectives"])
    editor.expect_console(f"rank 1 called broadcast.* at {script.place('odd')}")
    editor.stop(1)
    assert editor.line(1) == script.line("odd")
    assert editor.evaluate(1, "x.shape") == "torch.Size([2, 3])"
    editor.resume(1)
    assert job.wait() == 1
    assert "rank 1 failed first: mismatched collectives" in job.last_line


@pytest.mark.full
def test_checking_keeps_none_of_the_scripts_values_alive(gloo, run):
    script = gloo("""
        import gc, weakref
        gc.disable()
        def step():
            batch = set()
            dist.barrier()
            return weakref.ref(batch)
        kept, deadline = step(), time.monotonic() + 20
        while kept() is not None and time.monotonic() < deadline:  # a pulse may be looking
            time.sleep(0.01)
        print("kept", kept())
    """)
    assert run("-n", 2, "--check-collectives", script).out.count("kept None") == 2


def test_watching_frees_none_of_the_scripts_values_on_another_thread(
    plain, launch, status, tmp_path
):
    """The objects that torch.jit.script has in its locals would crash the rank."""
    script = plain("""
        import threading
        threads = set()
        class Local:
            def __del__(self):
                threads.add(threading.get_ident())
        def step():
            local = Local()
            time.sleep(0.001)
        def loop():
            while not os.path.exists("asked"):
                step()
        loop()
        print("freed here:", threads == {threading.get_ident()})
    """)
    job, seen = launch("-n", 1, script), []

    def thrice_in_step(found):
        seen.extend(f for f in found["ranks"][0]["stack"] if f["function"] == "step")
        return len(seen) >= 3

    status(thrice_in_step)
    (tmp_path / "asked").touch()
    assert job.wait() == 0 and "freed here: True" in job.out


FINALIZERS_THAT_LOCK = {
    "semaphore": """
        import multiprocessing
        from multiprocessing.resource_tracker import ResourceTracker
        ResourceTracker._check_alive = lambda _: time.sleep(0.002) or True
        make = multiprocessing.get_context("spawn").Lock
    """,
    "queue": """
        import queue
        class Pool(queue.Queue):
            def _put(self, item):
                time.sleep(0.002)
        pool = Pool()
        class make:
            __init__ = __del__ = lambda _: pool.put(None)
    """,
}


@pytest.mark.parametrize("setup", FINALIZERS_THAT_LOCK.values(), ids=FINALIZERS_THAT_LOCK)
def test_watching_runs_no_finalizer_under_the_lock_that_it_needs(
    plain, launch, status, tmp_path, setup
):
    """A DataLoader's semaphores are such objects. The sleeps make the lock nearly always held."""
    script = plain(f"""{setup}
        def step():
            local = make()
            make()
        while not os.path.exists("asked"):
            step()
    """)
    job, seen = launch("-n", 1, script), []

    def often_in_step(found):
        seen.extend(f for f in found["ranks"][0]["stack"] if f["function"] == "step")
        return len(seen) >= 8

    status(often_in_step)
    (tmp_path / "asked").touch()
    assert job.wait() == 0 and "Warning" not in job.err


def test_watching_keeps_none_of_the_scripts_values_alive(plain, launch, status, tmp_path):
    script = plain("""
        import gc, weakref
        gc.disable()
        def step():
            batch = set()
            wait_for("go")
            return weakref.ref(batch)
        kept = step()
        wait_for("asked")
        print("kept", kept())
    """)
    job = launch("-n", 1, script)
    for function, file in (("step", "go"), ("<module>", "asked")):
        seen = []

        def thrice(found, seen=seen, function=function):
            callers = [frame["function"] for frame in found["ranks"][0]["stack"]][1:2]
            seen += callers * (callers == [function])
            return len(seen) >= 3

        status(thrice)
        (tmp_path / file).touch()
    assert job.wait() == 0
    assert "kept None" in job.out


@pytest.mark.full
@NEEDS_RECORDER
def test_a_script_can_size_the_recorder_after_it_has_been_looked_at(
    plain, launch, status, tmp_path
):
    script = plain("""
        import json, torch, torch.distributed as dist
        wait_for("asked")
        os.environ["TORCH_FR_BUFFER_SIZE"] = "3000"
        dist.init_process_group("gloo")
        for _ in range(2100):
            dist.all_reduce(torch.ones(1))
        print(len(json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]))
    """)
    job = launch("-n", 1, script)
    seen = []
    status(lambda found: seen.append(found["ranks"][0]["function"]) or seen.count("wait_for") > 3)
    (tmp_path / "asked").touch()
    assert job.wait() == 0
    assert job.out == "[rank 0] 2100\n"


@pytest.mark.full
@NEEDS_RECORDER
def test_an_attached_editor_causes_no_dump_of_the_recorder_while_the_job_runs(distributed, debug):
    script = distributed("""
        native, dumps = torch._C._distributed_c10d, []
        def counting(dump):
            return lambda entries, *rest: dumps.append(entries) or dump(entries, *rest)
        x = torch.ones(1, device=device)
        for step in range(50):
            if step == 5:
                for name in filter(lambda name: name.startswith("_dump_"), dir(native)):
                    setattr(native, name, counting(getattr(native, name)))
            busy(0.1 * rank)
            dist.all_reduce(x)
            x.item()
        count = sum(dumps)
        dist.all_reduce(x)  # so that both have counted before either exits, which may cause a dump
        x.item()
        print("dumps with entries:", count)
    """)
    job, _ = debug(script, ranks="all")
    assert job.wait() == 0
    assert job.out.count("dumps with entries: 0") == 2


@ON_A_GPU
def test_a_hang_is_found_with_nccls_recorder_off(distributed, backend, run):
    script = distributed("""
        x = torch.ones(1, device=device)
        time.sleep(600 * rank)  # @asleep
        dist.all_reduce(x)  # @reduce
        x.item()
    """)
    env = {"TORCH_FR_BUFFER_SIZE": "0"}
    job = run("-n", 2, *FORK, "--exit-on-hang", "--hang-after", 3, script, code=124, env=env)
    assert job.last_line.endswith(
        f"straggler: rank 0 waits in all_reduce at {script.place('reduce')}; "
        f"rank 1 is outside communication at {script.place('asleep')}"
    )
    assert ("warning: NCCL's flight recorder is off" in job.err) == (
        backend.torch_version < (2, 15)
    )
