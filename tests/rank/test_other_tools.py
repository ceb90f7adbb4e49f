"""With another tool in the process, a breakpoint hits, or the user is told why it cannot."""

import os
import sys

import pytest

pytestmark = pytest.mark.full

# pydevd-pycharm's module offers pydevd's functions under its own name.
PYDEVD_PYCHARM = "def settrace(host, port, suspend=True):\n    print('connected to', port)"


def test_leftover_calls_of_other_debuggers_are_skipped_on_every_rank(plain, write, at_prompt):
    write(PYDEVD_PYCHARM, name="pydevd_pycharm.py")
    script = plain("""
        import debugpy, pydevd_pycharm
        print(debugpy.listen(("127.0.0.1", 0)))  # @listen
        debugpy.wait_for_client()
        pydevd_pycharm.settrace("127.0.0.1", port=1, suspend=False)
        if rank == 0:
            pydevd_pycharm.settrace("127.0.0.1", port=1)  # @settrace
            done = True  # @done
    """)
    job = at_prompt([f"b {script.line('done')}", "c", "c", "c"], "-n", 2, "--debug-rank", 0, script)
    assert all(f"stopped at {script.place(name)}" in job.out for name in ("settrace", "done"))
    assert job.out.count("('127.0.0.1', 0)") == 2 and "connected" not in job.out
    assert job.err.count("connects to nothing") == 1
    assert f"debugpy.listen() at {script.place('listen')}" in job.err


def test_a_job_that_is_not_debugged_keeps_its_own_debugger(plain, write, run):
    write(PYDEVD_PYCHARM, name="pydevd_pycharm.py")
    script = plain("import pydevd_pycharm\npydevd_pycharm.settrace('', port=7, suspend=False)")
    assert run("-n", 1, script).out == "[rank 0] connected to 7\n"


def test_pytests_pdb_and_subclasses_of_pdb_stop_at_our_prompt(write, at_prompt):
    script = write(
        """
        import pdb, pytest
        def test_it():
            pdb.set_trace()  # @pdb
            pytest.set_trace()  # @pytest
            type("Mine", (pdb.Pdb,), {})().set_trace()  # @subclass
            breakpoint()  # @builtin
        """,
        name="test_it.py",
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": None}
    job = at_prompt(["c"] * 5, "-n", 1, "-m", "pytest", script, env=env)
    for name in ("pdb", "pytest", "subclass", "builtin"):
        assert f"stopped at {script.place(name)}" in job.out
    assert "1 passed" in job.out


LOSING = {
    "RecursionError": "def f(): f()\ntry: f()\nexcept RecursionError: pass",
    "removed": "sys.settrace(None)",
}


@pytest.mark.parametrize("cause", LOSING)
def test_lost_tracing_is_reported_and_then_restored(plain, debug, tmp_path, cause):
    script = plain(f"{LOSING[cause]}\nwait_for('go')\ndef later():\n    pass  # @later\nlater()")
    job, editor = debug(script, "later", n=1)
    job.loses_tracing = True
    if sys.version_info < (3, 12):  # later versions use sys.monitoring, which neither affects
        job.expect("breakpoints may have been missed")
    (tmp_path / "go").touch()
    editor.stop(0)
    assert editor.line(0) == script.line("later")
    editor.resume()
    assert job.wait() == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="there is no trace function")
def test_tracing_that_distdebug_itself_replaces_is_not_reported_as_lost(
    plain, write, debug, tmp_path
):
    """Two changes in a row: the second lands just as the main thread has acted on the first."""
    script = plain("""
        import pydevd_tracing, threading
        def later():
            pass  # @later
        replace, has_acted = pydevd_tracing.set_trace_to_threads, threading.Lock()
        def twice(*args):
            pydevd_tracing.set_trace_to_threads = replace
            replace(*args)
            has_acted.acquire()
            replace(*args)
        has_acted.acquire()
        pydevd_tracing.set_trace_to_threads = twice
        gate = os.open("gate", os.O_RDWR)
        print("ready")
        while sys.gettrace() is None:
            time.sleep(0.001)
        (lambda: None)()
        held = sys.gettrace()  # from here on, no Python function is called until `later`
        has_acted.release()
        os.read(gate, 1)
        del held
        os.write(1, b"dropped\\n")
        os.read(gate, 1)
        later()
        sys.settrace(None)
        wait_for("go")
    """)
    os.mkfifo(tmp_path / "gate")
    job, editor = debug(script, n=1)
    job.loses_tracing = True
    for sign, source in (("ready", script), ("dropped", write("pass  # @later", name="other.py"))):
        job.expect(sign)
        editor.set_breakpoints(source, "later")
        (tmp_path / "gate").write_text("x")
    editor.stop(0)
    assert "may have been missed" not in job.err
    editor.resume()
    job.expect("may have been missed")  # a real loss is still seen afterwards
    (tmp_path / "go").touch()
    assert job.wait() == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="both tools can trace at once")
def test_another_tools_trace_function_is_left_in_place(plain, write, debug):
    tracer = """
        import sys, threading
        calls = []
        def trace(frame, event, argument):
            calls.append(frame.f_code.co_name)
        threading.settrace(trace)
        sys.settrace(trace)
    """
    write(tracer, name="tracer.py")
    script = plain("""
        import tracer
        import colorsys  # distdebug switches tracing off and on around a library's import
        def measured():
            pass  # @inside
        measured()
        print("measured" in tracer.calls)
    """)
    job, _ = debug(script, "inside", n=1)
    job.loses_tracing = True
    assert job.wait() == 0 and job.out == "[rank 0] True\n"
    assert job.err.count("breakpoints cannot hit and steps cannot stop while tracer holds") == 1


def test_alarms_and_handlers_wait_while_the_rank_is_stopped(plain, debug, tmp_path):
    script = plain("""
        import faulthandler, signal
        handled, woken = [], os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGUSR1, lambda number, frame: handled.append(number))
        signal.set_wakeup_fd(woken[1])  # asyncio runs its handlers once for each byte here
        faulthandler.register(signal.SIGUSR1, open('stacks', 'w'), all_threads=False, chain=True)
        signal.setitimer(signal.ITIMER_REAL, 1000)
        first = True  # @first
        print(len(handled), len(os.read(woken[0], 9)), signal.alarm(0) > 900)
        signal.raise_signal(signal.SIGUSR1)
    """)
    job, editor = debug(script, "first", n=1)
    editor.stop(0)
    assert editor.evaluate(0, "signal.raise_signal(signal.SIGUSR1) or len(handled)") == "0"
    assert editor.evaluate(0, "signal.getitimer(signal.ITIMER_REAL)[0]") == "0.0"
    editor.resume()
    assert job.wait() == 0 and job.out == "[rank 0] 1 1 True\n"
    assert (tmp_path / "stacks").read_text().count("Stack (most recent call first)") == 2


def test_a_handlers_exception_reaches_the_script_after_the_stop(plain, debug):
    script = plain("""
        import signal
        def time_out(number, frame):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, time_out)
        try:
            time.sleep(600)  # @sleep
        except TimeoutError:
            print("timed out", signal.getsignal(signal.SIGUSR1) is time_out)
    """)
    job, editor = debug(script, "sleep", n=1)
    job.loses_tracing = True  # on a slow machine, the exception can land in the trace function
    editor.stop(0)
    assert editor.evaluate(0, "signal.raise_signal(signal.SIGUSR1)") == ""
    editor.resume()
    assert job.wait() == 0 and job.out == "[rank 0] timed out True\n"


def test_pytests_post_mortem_stops_at_our_prompt(write, at_prompt):
    script = write("def test_it():\n    z = 3\n    assert z == 4  # @assert", name="test_it.py")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": None}
    job = at_prompt(
        ["c", "p z * 11", "c"], "-n", 1, "-m", "pytest", "--pdb", script, env=env, code=1
    )
    assert f"stopped at {script.place('assert')}" in job.out and "rank 0: 33" in job.out
    assert "(Pdb)" not in job.out and "1 failed" in job.out


def test_a_breakpoint_in_what_torch_compiles_is_explained(write, at_prompt):
    script = write("""
        import torch
        def branch(x):
            return x * 2  # @branch
        print(torch.cond(torch.tensor(True), branch, branch, (torch.ones(1),)).item())
    """)
    job = at_prompt([f"b {script.line('branch')}", "c"], "-n", 1, script)
    assert f"the breakpoint at {script.place('branch')} cannot hit here" in job.err
    assert job.out.endswith("[rank 0] 2.0\n")
