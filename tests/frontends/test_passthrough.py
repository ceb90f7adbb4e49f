"""The launcher under debugpy's own adapter, as with a plain `"module": "distdebug"` entry."""

import os
import shutil
import sys
from pathlib import Path

import debugpy
import pytest

from distdebug.frontends.passthrough import Translation, log_message

from harness import wait_until

ALL = ["--debug-rank", "all"]


def response(seq, **body):
    return {"type": "response", "request_seq": seq, "success": True, "body": body}


def event(name, **body):
    return {"type": "event", "event": name, "body": body}


def test_answers_go_to_the_editors_own_requests_and_no_others():
    translation = Translation()
    translation.editors_requests[7] = 40
    assert translation.for_editor(response(6)) is None
    assert translation.for_editor(response(7, result="1")) == response(40, result="1")
    assert not translation.editors_requests


@pytest.mark.parametrize("name", ["exited", "initialized", "process", "terminated"])
def test_events_about_the_whole_process_are_left_to_the_adapter(name):
    assert Translation().for_editor(event(name)) is None


def test_earlier_breakpoints_keep_debugpys_ids_and_later_ones_get_no_id_of_those():
    translation = Translation()
    translation.repeated[1], translation.editors_requests[2] = [0, 3], 9
    assert translation.for_editor(response(1, breakpoints=[{"id": 1}, {"id": 2}])) is None
    (later,) = translation.for_editor(response(2, breakpoints=[{"id": 3}]))["body"]["breakpoints"]
    assert later["id"] not in (0, 3)
    hit = translation.for_editor(event("stopped", hitBreakpointIds=[1, 2, 3]))
    assert hit["body"]["hitBreakpointIds"] == [0, 3, later["id"]]
    changed = translation.for_editor(event("breakpoint", breakpoint={"id": 2, "line": 5}))
    assert changed["body"]["breakpoint"] == {"id": 3, "line": 5}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("'%s at %s%' % (RANK, x[0],)", "{RANK} at {x[0]}%"),
        ("'plain'", "{'plain'}"),
        ("'%s and %s' % (x,)", "{'%s and %s' % (x,)}"),
        ("'%s' % (1 +,)", "{'%s' % (1 +,)}"),
    ],
)
def test_a_log_message_is_recovered_from_debugpys_expression(expression, message):
    assert log_message(expression) == message


@pytest.mark.full
def test_one_session_stops_steps_and_resumes_all_ranks(distributed, debugpy_launch):
    script = distributed("""
        for turn in range(2):
            x = torch.full((2,), rank + 1.0, device=device)  # @log
            dist.all_reduce(x)  # @reduce
            print("sum", x.sum().item())  # @print
    """)
    points = [("log", {"logMessage": "{RANK} at {turn}%"}), ("reduce", {"condition": "turn"})]
    _, editor = debugpy_launch(script, *points, options=["-n", "3", *ALL], follow=False)
    stop = editor.event("stopped")
    assert (stop["threadId"], stop["allThreadsStopped"]) == (1, True)
    assert stop["hitBreakpointIds"] == [editor.placed[1]["id"]]
    assert editor.names()[:3] == ["rank 0", "rank 1", "rank 2"]
    wait_until(lambda: editor.evaluate(0, "all: turn") == "ranks 0-2: 1", "all ranks to stop")
    assert "differ" in editor.values(0, "Across ranks")["x"]
    assert editor.step(1) == script.line("print")
    wait_until(lambda: editor.evaluate(0, "all: x[0].item()") == "ranks 0-2: 6.0", "the sum")
    editor.resume()
    assert editor.event("exited")["exitCode"] == 0
    assert len(editor.events("stopped")) == 2
    assert editor.console.count("sum 12.0") == 6
    assert "[rank 2] 2 at 1%" in editor.console
    assert len(editor.events("exited")) == 1
    assert not editor.events("debugpyAttach")
    assert "warning" not in editor.console


@pytest.mark.full
def test_the_debugpy_inside_vs_codes_extension_gets_a_stop_for_each_rank(
    plain, start_adapter, tmp_path
):
    folder = tmp_path / "ms-python.debugpy-2026.1.0" / "bundled" / "libs"
    shutil.copytree(Path(debugpy.__file__).parent, folder / "debugpy", copy_function=os.symlink)
    script = plain("pass  # @stop")
    _, editor = start_adapter(program=[sys.executable, folder / "debugpy" / "adapter"])
    launch = {"module": "distdebug", "args": ["run", *ALL, "train.py"], "cwd": str(tmp_path)}
    editor.attach(script, "stop", command="launch", console="internalConsole", **launch)
    editor.event("stopped", lambda stop: stop["threadId"] == 1)
    assert editor.event("stopped", lambda stop: stop["threadId"] == 2)["preserveFocusHint"]
    editor.resume()
    assert editor.event("exited")["exitCode"] == 0


@pytest.mark.full
def test_rank_0_is_the_default_and_its_failure_stops_once(plain, debugpy_launch):
    script = plain("""
        if rank == 0:
            wait_for("up")
            raise ValueError("boom")  # @raise
        open("up", "w").close()
        wait_for("never")
    """)
    _, editor = debugpy_launch(script)
    assert editor.event("stopped")["reason"] == "exception"
    assert (editor.line(0), editor.names()[1]) == (script.line("raise"), "rank 1 (not debugged)")
    editor.resume()
    assert editor.event("exited")["exitCode"] == 1
    editor.expect_console("rank 0 failed first: ValueError: boom")
    assert len(editor.events("stopped")) == 1


@pytest.mark.full
def test_pause_works_and_stop_leaves_nothing(plain, debugpy_launch):
    script = plain("print('up')\nwait_for('never')")
    job, editor = debugpy_launch(script, options=ALL)
    editor.expect_console(r"(?s)up.*\] up")
    editor.request("pause", threadId=1)
    assert editor.event("stopped")["reason"] == "pause"
    ranks = [job.rank_process(rank) for rank in (0, 1)]
    editor.send("disconnect", terminateDebuggee=True)
    wait_until(lambda: not set(ranks) & set(job.processes()), "the ranks to end", 10)


@pytest.mark.full
def test_the_job_runs_on_when_an_attached_editor_detaches(plain, start, start_adapter):
    script = plain("print('ran')  # @stop")
    _, editor = start_adapter(program=[sys.executable, "-m", "debugpy.adapter"])
    editor.request("initialize", adapterID="debugpy")
    editor.send("attach", listen={"host": "127.0.0.1", "port": 0})
    address = "{host}:{port}".format(**editor.event("debugpyWaitingForServer"))
    debugger = [sys.executable, "-m", "debugpy", "--connect", address, "--wait-for-client"]
    job = start("run", *ALL, script, program=[*debugger, "-m", "distdebug"])
    editor.event("initialized")
    editor.set_breakpoints(script, "stop")
    editor.request("configurationDone")
    assert editor.event("stopped")["reason"] == "breakpoint"
    editor.request("disconnect")
    assert job.wait() == 0
    assert job.out.count("] ran") == 2
