"""Debugging that starts while the job runs: breakpoint(), attach --listen, and post-mortem."""

import signal
import subprocess
import sys

import pytest

from harness.spares import WITH_SPARES, wait_for_spares

SPIN = """
print("up")
while not os.path.exists("done"):
    time.sleep(0.01)  # @loop
print("debugger loaded:", "pydevd" in sys.modules)
"""
CRASH = """
def step(batch):
    if rank == 1:
        raise ValueError("boom")  # @raise
    dist.all_reduce(torch.ones(1))
dist.barrier()
try:
    step(42)
finally:
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "call",
    ["if rank == 1: breakpoint()", "distdebug.breakpoint(ranks=[1])", "distdebug.breakpoint('1')"],
)
def test_a_breakpoint_call_waits_for_an_editor_and_stops_in_the_users_frame(
    plain, launch, connect, call
):
    script = plain(f"""
        import distdebug
        def work():
            shard = 42
            {call}  # @call
        work()
        x = 1  # @after
        print("debugger loaded:", "pydevd" in sys.modules)
    """)
    job = launch(script)
    job.expect(
        f"rank 1 reached a breakpoint at {script.place('call')}\n(.*\n)?.*waiting for a debugger on"
    )
    editor = connect(job.port).attach()
    assert editor.stop(1)["reason"] == "breakpoint"
    assert (editor.stack(1)[0]["name"], editor.line(1)) == ("work", script.line("call"))
    assert editor.variables(1)["shard"]["value"] == "42"
    if editor.step(1) != script.line("after"):  # the return to the caller's line is a stop too
        assert editor.step(1) == script.line("after")
    editor.resume(1)
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == [
        "[rank 0] debugger loaded: False",
        "[rank 1] debugger loaded: True",
    ]


def test_a_breakpoint_call_joins_a_session_and_waits_again_after_a_detach(plain, debug, connect):
    script = plain("""
        if rank == 1:
            breakpoint()
            x = 1  # @after
            breakpoint()  # @again
        else:
            wait_for("done")
        open("done", "w")
    """)
    job, editor = debug(script, "after")
    editor.stop(1)
    editor.resume(1)
    editor.stop(1)
    assert editor.line(1) == script.line("after")
    editor.request("disconnect")
    job.expect("waiting for a debugger", 2)
    editor = connect(job.port).attach()
    editor.stop(1)
    assert editor.line(1) == script.line("again")
    editor.resume(1)
    assert job.wait() == 0


def test_a_pause_stops_a_rank_that_is_still_leaving_the_last_editors_stop(
    plain, debug, connect, tmp_path
):
    script = plain(SPIN)
    job, editor = debug(script, "loop", ranks="all")
    editor.stops(range(2))
    slow = "print('evaluating'), wait_for('go')"
    editor.send("evaluate", expression=slow, frameId=editor.stack(0)[0]["id"], context="repl")
    job.expect("evaluating")
    editor.request("disconnect")
    job.expect("the debugger detached")
    editor = connect(job.port).attach()
    editor.request("pause", threadId=editor.thread(0))
    editor.stop(1)
    (tmp_path / "go").touch()
    editor.stop(0)
    (tmp_path / "done").touch()
    editor.resume()
    assert job.wait() == 0


@pytest.mark.full
def test_torchs_breakpoint_stops_its_rank_and_holds_the_others(gloo, launch, connect):
    script = gloo("""
        for i in range(2):
            dist.breakpoint(1, skip=1)  # @call
        print("done")
    """)
    job = launch("--port", 0, script)
    job.expect("waiting for a debugger")
    editor = connect(job.port).attach()
    editor.stop(1)
    assert (editor.line(1), editor.evaluate(1, "i")) == (script.line("call"), "1")
    editor.wait_for_name(rf"rank 0 \(waiting in barrier, {script.place('call')}\)")
    editor.resume(1)
    assert job.wait() == 0
    assert job.out.count("done") == 2


def test_pythonbreakpoint_0_is_respected(plain, run, debug):
    script = plain("import distdebug; breakpoint(); distdebug.breakpoint()")
    assert run(script, env={"PYTHONBREAKPOINT": "0"}).err == ""
    job, editor = debug(script, env={"PYTHONBREAKPOINT": "0"})
    assert job.wait() == 0
    assert not editor.events("stopped")


def test_the_python_function_is_harmless_outside_distdebug():
    code = "import distdebug, sys; distdebug.breakpoint(0); print({'torch'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT)
        == b"set()\n"
    )


def test_attach_listen_opens_a_job_that_had_no_debugger(plain, launch, start, connect, tmp_path):
    script = plain(SPIN)
    job = launch(script, env=WITH_SPARES)
    job.expect("up", 2)
    assert not [
        link for p in job.processes() for link in p.net_connections() if link.status == "LISTEN"
    ]
    attach = start("attach", "--listen", "--port", 0)
    assert attach.wait() == 0
    editor = connect(attach.port).attach(script, "loop")
    editor.stops([0, 1])
    wait_for_spares(job, 2)
    assert editor.names() == ["rank 0", "rank 1"]
    (tmp_path / "done").touch()
    editor.request("disconnect")
    assert job.wait() == 0


def test_attach_says_which_job_to_name(plain, launch, start):
    def attach(*args):
        command = start("attach", "--listen", "--port", 0, *args)
        return command.wait(), command.err

    assert attach() == (2, "distdebug: you have no running job; start one with `distdebug run`\n")
    script = plain("print('up', os.environ['TORCHELASTIC_RUN_ID']); wait_for('done')")
    jobs = [launch("-n", 1, script) for _ in range(2)]
    run_ids = [job.expect(r"up (\S+)\n")[1] for job in jobs]
    code, message = attach()
    assert code == 2
    assert all(str(job.process.pid) in message for job in jobs)
    assert f"job {jobs[0].process.pid} " in attach(jobs[0].process.pid)[1]
    assert f"job {jobs[1].process.pid} " in attach(run_ids[1])[1]


def test_the_console_adds_a_rank_which_gets_the_breakpoints(plain, debug, tmp_path):
    script = plain(SPIN)
    job, editor = debug(script, "loop", n=3)
    editor.stop(0)
    job.expect("up", 3)
    assert editor.evaluate(0, "debug 2") == "adding rank 2 to the session"
    assert editor.stop(2)["hitBreakpointIds"] == [editor.placed[0]["id"]]
    assert editor.names() == ["rank 0", "rank 1 (not debugged)", "rank 2"]
    (tmp_path / "done").touch()
    editor.request("disconnect")
    assert job.wait() == 0
    assert "[rank 1] debugger loaded: False" in job.out


def test_post_mortem_holds_the_frame_that_raised_and_its_peers(gloo, launch, connect):
    script = gloo(CRASH + "    time.sleep(7 * (rank == 1))  # longer than the grace")
    job = launch("-n", 3, "--grace", 5, "--post-mortem", "--port", 0, script)
    job.expect(
        f"rank 1 raised ValueError: boom at {script.place('raise')}\n.*waiting for a debugger"
    )
    editor = connect(job.port).attach()
    stop = editor.stop(1)
    assert (stop["reason"], stop["text"], stop["preserveFocusHint"]) == (
        "exception",
        "ValueError: boom",
        False,
    )
    assert (editor.line(1), editor.evaluate(1, "batch")) == (script.line("raise"), "42")
    assert job.rank_process(0).is_running() and job.rank_process(2).is_running()
    editor.resume(1)
    assert job.wait() == 1
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: boom"
    assert len(editor.events("stopped")) == 1


@pytest.mark.full
def test_the_first_failure_gets_the_focus_and_its_echoes_do_not_stop(gloo, debug):
    job, editor = debug(gloo(CRASH), n=3, ranks="all", filters=["uncaught", "userUnhandled"])
    assert not editor.stop(1)["preserveFocusHint"]
    editor.resume(1)
    editor.stop(1)  # once for each filter
    editor.resume(1)
    assert job.wait() == 1
    assert {stop["text"] for stop in editor.events("stopped")} == {"ValueError: boom"}
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: boom"


@pytest.mark.parametrize("ending", ["terminate", "ctrl-c"])
def test_the_first_of_several_held_failures_gets_the_focus_and_the_report(
    plain, launch, connect, tmp_path, ending
):
    script = plain("""
        if rank != 2:
            wait_for("go")
        raise ValueError(rank)
    """)
    job = launch("-n", 3, "--post-mortem", "--port", 0, script)
    job.expect("rank 2 raised")
    (tmp_path / "go").touch()
    job.expect("raised ValueError", 3)
    editor = connect(job.port).attach()
    assert [stop["preserveFocusHint"] for stop in editor.stops(range(3))] == [True, True, False]
    if ending == "terminate":
        editor.request("terminate")
    else:
        job.process.send_signal(signal.SIGINT)
    assert job.wait() == (1 if ending == "terminate" else 130)
    assert job.last_line == "distdebug: rank 2 failed first: ValueError: 2"
    assert job.err.count("Traceback") == 1


def test_a_breakpoint_in_an_exit_handler_is_skipped_with_a_word(plain, run):
    assert (
        "is skipped"
        in run("-n", 1, plain("import atexit; atexit.register(lambda: breakpoint())")).err
    )
