"""The fall-back for a debugger that lacks a private name: each rank connects to the editor."""

import functools
import signal

import psutil
import pytest

from harness import wait_until
from harness.pycharm import RESUME, STEP_OVER

pytestmark = pytest.mark.full

TRAIN = """
class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return index  # @worker
group = dist.new_group(timeout=dist.distributed_c10d.timedelta(seconds=0.01))
x = sum(torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context="fork"))
dist.all_reduce(x, group=group)  # @reduce
print("sum", x.item(), "debugger" if "pydevd" in sys.modules else "plain")  # @last
"""
FAIL = """
def fail(shard):
    raise ValueError("boom")  # @raise
if rank == 1:
    breakpoint()  # @asked
    fail(42)
wait_for("never")
"""
EXPECTED = ["[rank 0] sum 3 debugger", "[rank 1] sum 3 plain", "[rank 2] sum 3 debugger"]


@pytest.fixture
def pycharm(pycharm):
    return functools.partial(pycharm, module="without_takeover")


@pytest.fixture
def debugpy_launch(debugpy_launch):
    return functools.partial(debugpy_launch, module="without_takeover")


def test_pydevd_follows_the_chosen_ranks_and_no_worker(gloo, pycharm):
    script = gloo(TRAIN)
    ide, job = pycharm(script, "worker", "reduce", options=["-n", 3, "--debug-rank", "0,2"])
    stops = [ide.stop_of(0), ide.stop_of(2)]
    assert [(stop.thread_name, stop.evaluate("rank")) for stop in stops] == [
        ("rank 0", "0"),
        ("rank 2", "2"),
    ]
    assert stops[0].stack == [("train.py", script.line("reduce"))]
    ide.select(0)
    ide.press(STEP_OVER)
    stops[1].thread.send(RESUME)
    assert ide.next_stop().stack == [("train.py", script.line("last"))]
    ide.queued.clear()
    ide.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == EXPECTED
    assert len(ide.processes) == 3
    assert "num_workers=0" in job.err
    assert "without lock-step or Across ranks: this version of the debugger has no " in job.err
    assert "warning" not in job.err


def test_looking_is_safe_under_pydevd(gloo, pycharm):
    script = gloo("""
        from torch.distributed._functional_collectives import all_reduce
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        pending = all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        nested, plain = [{"inside": pending}], torch.arange(100.0)
        pass  # @look
        print(pending)
    """)
    ide, job = pycharm(script, ("look", "dist.barrier()"), options=["-n", 2])
    stop = ide.next_stop()
    job.expect("expression at train.py:\\d+ is refused: this would start barrier")
    found = stop.variables()
    shown = {name: variable.value for name, variable in found.items()}
    assert "pending" in shown["pending"]
    assert "float32[2] cpu: pending" in shown["nested"]
    assert shown["plain"] == "float32[100] cpu: min 0.0, max 99.0, mean 49.5"
    assert list(found["plain"].children())[:3] == ["data", "grad", "layout"]
    assert found["plain"].children()["statistics"].children()["max"].value == "99.0"
    assert "would start all_reduce on rank 0 without" in stop.evaluate("dist.all_reduce(plain)")
    (script.path.parent / "go").touch()
    ide.resume()
    assert job.wait() == 0
    assert job.out.count("AsyncCollectiveTensor(tensor([2., 2.]))") == 2
    assert "warning" not in job.err


def test_pydevd_gets_a_rank_that_asks_and_blame_still_works(plain, pycharm):
    script = plain(FAIL)
    ide, job = pycharm(script)
    stop = ide.next_stop()
    assert (stop.thread_name, stop.stack) == ("rank 1", [("train.py", script.line("asked"))])
    ide.resume()
    stop = ide.next_stop()
    assert (stop.stack[0], stop.evaluate("shard")) == (("train.py", script.line("raise")), "42")
    ide.resume()
    assert job.wait() == 1
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: boom"
    assert job.err.count("Traceback") == 1
    assert ide.shown is None and not ide.queued


def test_pydevd_with_subprocesses_off_names_the_setting(plain, pycharm):
    ide, job = pycharm(plain("print('ran')  # @first"), "first", follow=False)
    assert job.wait() == 0
    assert 'tick "Attach to subprocess automatically while debugging"' in job.err
    assert (job.out.count("] ran"), len(ide.processes)) == (2, 1)


def test_pycharms_stop_is_no_failure_and_leaves_nothing(plain, pycharm):
    script = plain("""
        import signal
        if rank == 1:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("up")
        wait_for("never")  # @wait
    """)
    ide, job = pycharm(script, "wait")
    assert ide.next_stop().thread_name == "rank 0"
    job.expect("up", 2)
    launcher = psutil.Process(job.process.pid)
    for process in [*reversed(launcher.children(recursive=True)), launcher]:
        process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.last_line == "distdebug: stopped by Ctrl-C"
    assert "Traceback" not in job.err


def follow_child(editor, connect, script, *markers):
    child = editor.event("debugpyAttach")
    return connect(child["connect"]["port"]).attach(script, *markers, filters=["uncaught"], **child)


def test_debugpy_follows_the_chosen_ranks_and_no_worker(gloo, debugpy_launch, connect):
    script = gloo(TRAIN)
    _, editor = debugpy_launch(script, options=["-n", "3", "--debug-rank", "0,2"])
    children = [follow_child(editor, connect, script, "worker", "reduce") for _ in range(2)]
    children.sort(key=lambda child: child.names())
    for rank, child in zip((0, 2), children, strict=True):
        child.stop(rank)
        assert [frame["line"] for frame in child.stack(rank)] == [script.line("reduce")]
        child.resume(rank)
    assert editor.event("exited")["exitCode"] == 0
    assert all(line in editor.console for line in EXPECTED)
    assert len(editor.events("debugpyAttach")) == 2
    assert not any(child.events("debugpyAttach") for child in children)


def test_debugpy_reports_a_failure_without_stopping_in_the_launcher(plain, debugpy_launch, connect):
    script = plain("open(str(rank), 'w').close()\nwait_for('0')\nsys.exit(7 * rank)")
    _, editor = debugpy_launch(script)
    assert follow_child(editor, connect, script).event("terminated") is not None
    assert editor.event("exited")["exitCode"] == 7
    editor.expect_console("rank 1 failed first: exited with code 7")
    assert not editor.events("stopped")


def test_debugpys_stop_leaves_nothing(plain, debugpy_launch, connect):
    script = plain("wait_for('never')  # @wait")
    job, editor = debugpy_launch(script)
    follow_child(editor, connect, script, "wait").stop(0)
    ranks = [job.rank_process(rank) for rank in (0, 1)]
    editor.send("disconnect", terminateDebuggee=True)
    wait_until(lambda: not set(ranks) & set(job.processes()), "the ranks to end", 10)


def test_debugpy_says_when_a_rank_waits_for_a_session_that_never_opens(plain, debugpy_launch):
    _, editor = debugpy_launch(plain("pass"))
    editor.expect_console("rank 0 has not started")
    editor.request("disconnect", terminateDebuggee=True)


def test_debugpy_with_subprocesses_off_names_the_setting(plain, debugpy_launch):
    _, editor = debugpy_launch(plain("pass"), follow=False)
    assert editor.event("exited")["exitCode"] == 0
    editor.expect_console('set "subProcess": true')
