"""PyCharm's Debug button: the real pydevd runs the launcher, and a stand-in plays the IDE."""

import os
import shlex
import signal
import socket
from xml.etree import ElementTree

import psutil
import pytest

from harness import Script, wait_until
from harness.pycharm import (
    BREAKPOINT,
    EXCEPTION,
    PAUSE,
    RESUME,
    STEP_INTO,
    STEP_INTO_MY_CODE,
    STEP_OUT,
    DebuggerError,
    PyCharm,
)

pytestmark = pytest.mark.full

ALL = ["--debug-rank", "all"]


def test_ranks_stop_step_and_resume_together(distributed, pycharm):
    script = distributed("""
        def scale(x):
            return x * 2  # @scale
        for turn in range(3):
            x = torch.full((2, 2), rank + 1.0, device=device)
            dist.all_reduce(x)  # @reduce
            y = scale(x)  # @call
            print("turn", turn, y.sum().item())  # @print
    """)
    ide, job = pycharm(script, "reduce", options=["-n", 3, *ALL])
    stop, ranks = ide.next_stop(), range(3)
    assert (stop.thread_name, stop.reason) == ("rank 0", BREAKPOINT)
    assert ide.lines(ranks) == [script.line("reduce")] * 3
    assert [name for name in ide.names() if ":" not in name] == ["rank 0", "rank 1", "rank 2"]
    assert stop.stack == [("train.py", script.line("reduce"))]

    across = stop.variables()["Across ranks"].children()
    assert "differ" in across["x"].value
    assert "[[3.0, 3.0], [3.0, 3.0]]" in across["x"].children()["rank 2"].value
    assert ide.stop_of(1).variables()["x"].view_as_array() == [["2.00000"] * 2] * 2
    assert "would start all_reduce on rank 0 without" in stop.evaluate("dist.all_reduce(x)")
    assert stop.console("all: rank") == "rank 0: 0\nrank 1: 1\nrank 2: 2\n"

    ide.select(2)
    assert ide.step().thread_name == "rank 2"
    assert ide.lines(ranks) == [script.line("call")] * 3
    assert ide.stop_of(0).evaluate("x[0, 0].item()") == "6.0"
    assert ide.step(STEP_INTO).functions[0] == "scale"
    assert ide.lines(ranks) == [script.line("scale")] * 3
    ide.step(STEP_OUT)
    assert ide.lines(ranks) == [script.line("call")] * 3

    late = ide.resume(hold_back=2)
    stop = ide.next_stop()
    assert (stop.thread_name, ide.lines(ranks)) == ("rank 2", [script.line("reduce")] * 3)
    for thread in late:  # these belong to the last press of Resume, and must skip no breakpoint
        thread.send(RESUME)
    assert stop.console("all: turn") == "ranks 0-2: 1\n"
    assert not ide.queued
    ide.remove_breakpoint(script, "reduce")
    ide.resume()
    assert job.wait() == 0
    assert job.out.count("48.0") == 9
    assert len(ide.processes) == 1
    assert "warning" not in job.err
    assert "turn" not in ide.console


def test_every_kind_of_step_moves_all_ranks(plain, pycharm):
    script = plain("""
        import json
        def inner(value):
            return value  # @inner
        def outer(value):
            return value  # @outer
        json.dumps(object, default=lambda _: inner(1))  # @library
        json.dumps(1)  # @dumps
        total = outer(inner(1)) + outer(inner(2))  # @calls
        for turn in range(3):
            pass  # @cursor
        total += 100  # @skipped
        print("total", total)  # @last
    """)
    ide, job = pycharm(script, "library", options=ALL)
    ide.next_stop()
    ide.lines([0, 1])
    assert ide.step(STEP_INTO_MY_CODE).functions[0] == "<lambda>"
    assert ide.stop_of(1).functions[0] == "<lambda>"
    ide.remove_breakpoint(script, "library")
    ide.run_to_cursor(script, "dumps")
    assert ide.lines([0, 1]) == [script.line("dumps")] * 2
    assert ide.step(STEP_INTO).functions[:2] == ["dumps", "<module>"]
    assert ide.stop_of(1).functions[0] == "dumps"
    ide.select(1)
    assert ide.run_to_cursor(script, "calls").line == script.line("calls")
    ide.lines([0, 1])
    assert ide.smart_step_into("outer", order=1).line == script.line("outer")
    assert [ide.stop_of(rank).evaluate("value") for rank in (0, 1)] == ["2", "2"]
    ide.run_to_cursor(script, "cursor")
    ide.lines([0, 1])
    stop = ide.run_to_cursor(script, "skipped")  # the last cursor's breakpoint is gone
    assert ide.lines([0, 1]) == [script.line("skipped")] * 2
    jump = ide.processes[0].ask(127, stop.thread.id, script.line("last"), "<module>")
    assert (jump.split("\t")[0], ide.next_stop().line) == ("True", script.line("last"))
    ide.resume()
    assert job.wait() == 0
    assert sorted(line.split()[-1] for line in job.out.splitlines()) == ["103", "3"]


def test_the_console_can_be_interrupted(plain, pycharm, tmp_path):
    script = plain("""
        def spin():
            open("began", "w").close()
            while True:
                pass
        print("done")  # @look
    """)
    ide, _ = pycharm(script, "look", options=["--debug-rank", 0])
    stop = ide.next_stop()
    stop.thread.process.send(121, stop.thread.id, stop.frame, "FRAME", "spin()")
    wait_until((tmp_path / "began").exists, "the statement to begin")
    stop.thread.process.send(212)
    ide.wait_for(lambda: ide.console.endswith("interrupted\n"), "the statement to end")
    assert stop.evaluate("1 + 1") == "2"


def test_variables_watches_and_the_console(plain, pycharm):
    script = plain("""
        import types
        text = "50% + <b>é</b> & \\"x\\"\\n"
        table = {"a\\tb": [10, 20], (1, 2): 3}
        settings = types.SimpleNamespace(rate=0.5, _hidden=[1])
        print("then", table["a\\tb"], settings.rate, text[:3])  # @look
    """)
    ide, job = pycharm(script, "look", options=ALL, follow=False)
    stop = ide.next_stop()
    ide.lines([0, 1])
    shown = stop.variables()
    assert shown["text"].value == '50% + <b>é</b> & "x"\n'
    keys = shown["table"].children()
    assert keys["[1, 2]"].value == "3"
    assert keys["'a\\tb'"].children()["1"].set("2 * 21").value == "42"
    assert shown["settings"].children()["rate"].set("0.25").value == "0.25"
    assert stop.watch("settings").children()["_hidden"].children()["0"].value == "1"
    assert stop.watch("[7, 8]").children()["1"].value == "8"
    assert shown["text"].set("'new'").value == "new"
    assert "special variables" in shown
    with pytest.raises(DebuggerError, match="NameError"):
        shown["text"].set("missing")
    assert stop.watch("settings._hidden or 0").children()["0"].set("3").value == "3"

    failed = stop.watch("missing")
    assert failed.is_error and "NameError" in failed.value
    assert stop.watch("compare rank", command=115).value.startswith("differs between")
    assert len(stop.watch("'é' * 100_000", is_shortened=False).value) == 100_000
    assert stop.evaluate(f"len('{'é' * 5000}')") == "5000"  # pydevd's own reader fails on this

    assert stop.console("if rank == 0:") is None
    assert stop.console("if rank == 0:\n    print('typed')\n") == ""
    assert stop.console("all: doubled = rank * 2") is not None
    assert ide.stop_of(1).console("doubled") == "2\n"
    assert "ZeroDivisionError" in stop.console("1 / 0")
    assert "settings" in stop.completions("sett")
    assert "rate" in stop.completions("settings.r")
    assert "number of items" in stop.ask_xml(148, "len")[0].get("value")
    assert stop.evaluate("[name for name in dir() if 'temp_var' in name]") == "[]"
    ide.resume()
    assert job.wait() == 0
    assert "[rank 0] then [10, 42] 0.25 new" in job.out
    assert "[rank 1] then [10, 20] 0.5 50%" in job.out
    assert job.out.count("typed") == 1
    assert "breakpoints won't work" not in job.err


def test_sharded_tensors_can_be_viewed_gathered_and_drawn(gloo, pycharm):
    script = gloo("""
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh
        whole = torch.arange(8.0).reshape(4, 2)
        parts = {"w": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
        layer = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(layer.weight)
        pass  # @look
        if rank == 0:
            pending = all_reduce(torch.ones(2), "sum", dist.group.WORLD)
            pass  # @pending
        else:
            pending = all_reduce(torch.ones(2), "sum", dist.group.WORLD)  # @behind
        print(pending.tolist())
    """)
    ide, job = pycharm(script, "look", "pending", "behind", options=ALL)
    stop = ide.next_stop()
    local = ide.stop_of(1).variables()["parts"].children()["'w'"]
    assert local.view_as_array(pattern="%d") == [["4", "5"], ["6", "7"]]
    assert "(2, 2)" in local.view_as_table("DF_INFO")
    assert stop.watch("whole[1:]").view_as_array(1, 2, "%d") == [["2", "3"]]
    weight = stop.watch("layer.weight")
    assert weight.shape == "(1, 2)"
    assert weight.view_as_array(pattern="%d") == [["1", "1"]]
    assert "[2.0, 3.0], [4.0, 5.0]" in stop.console("gather parts['w']")
    assert "rank 1" in stop.console("layout parts['w']")
    assert "same" in stop.console("compare whole")
    of_other_rank = stop.variables()["Across ranks"].children()["whole"].children()["rank 1"]
    with pytest.raises(DebuggerError, match="its own rank's frame"):
        stop.ask(211, of_other_rank.expression, "DF_INFO")

    ide.resume()
    assert ide.next_stop().line == script.line("pending")
    pending = ide.shown.variables()["pending"]
    assert "pending" in pending.value
    with pytest.raises(DebuggerError, match="pending"):
        ide.shown.ask(211, "pending", "DF_INFO")
    ide.stop_of(1)
    ide.resume()
    assert job.wait() == 0
    assert job.out.count("[2.0, 2.0]") == 2


def test_conditions_log_expressions_and_suspend_all(plain, pycharm):
    script = plain("""
        for turn in range(3):
            pass  # @logs
            pass  # @condition
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)

    def prepare(ide):
        ide.set_breakpoint(script, "logs", log="f'{turn}%', {RANK: 1}", policy="NONE")
        condition = "(RANK == 1 and\n\tturn == 2)"
        ide.set_breakpoint(script, "condition", condition, log="'turn %d' % turn", policy="ALL")

    ide, job = pycharm(script, options=ALL, prepare=prepare)
    stop = ide.next_stop()
    assert (stop.thread_name, stop.message) == ("rank 1", "turn 2")
    assert ide.stop_of(0).reason == PAUSE
    assert ide.shown is stop
    assert f"[rank 1] line {script.line('logs')}: " + "('2%', {1: 1})" in ide.console
    (script.path.parent / "go").touch()
    ide.resume()
    assert job.wait() == 0
    assert "('2%', {0: 1})" in ide.console


def test_breakpoints_that_do_not_suspend_leave_no_stop_behind(plain, pycharm):
    script = plain("""
        for turn in range(3):
            pass  # @passes
            pass  # @fails
        pass  # @stop
        sys.exit(3)
    """)

    def prepare(ide):
        ide.set_breakpoint(script, "passes", policy="NONE")
        ide.set_breakpoint(script, "fails", log="missing", policy="NONE")

    ide, job = pycharm(script, "stop", options=ALL, prepare=prepare)
    assert ide.next_stop().line == script.line("stop")
    assert "name 'missing' is not defined" in ide.console
    ide.stop_of(1)
    ide.remove_breakpoint(script, "stop")
    ide.remove_breakpoint(script, "passes")
    ide.resume()
    assert job.wait() == 3  # sys.exit is no exception to stop at


def test_exception_breakpoints_and_a_rank_that_asks(plain, pycharm):
    script = plain("""
        import contextlib, json
        def fail(error):
            raise error  # @raise
        def parse():
            json.loads("not JSON")  # @parse
        for turn in range(2):
            with contextlib.suppress(ValueError):
                parse()
        if rank == 1:
            wait_for("go")
            breakpoint()  # @asked
            fail(KeyError("boom"))
        wait_for("never")
    """)

    def prepare(ide):
        condition = "turn == 1 and RANK == 0"
        ide.break_on("builtins.ValueError", on_raise=2, condition=condition, ignore_libraries=1)

    ide, job = pycharm(script, prepare=prepare)
    stop = ide.next_stop()
    assert (stop.thread_name, stop.reason) == ("rank 0", EXCEPTION)
    assert (stop.line, stop.evaluate("turn")) == (script.line("parse"), "1")
    ide.stop_breaking_on("builtins.ValueError")
    ide.wait_for(lambda: "JSONDecodeError: Expecting value" in ide.console, "the exception")
    assert "rank 1 (not debugged)" in ide.names()
    ide.resume()
    (script.path.parent / "go").touch()
    stop = ide.next_stop()
    assert (stop.thread_name, stop.stack) == ("rank 1", [("train.py", script.line("asked"))])
    ide.resume()
    stop = ide.next_stop()
    assert (stop.message, stop.line) == ("python-BaseException", script.line("raise"))
    ide.resume()
    assert job.wait() == 1
    assert job.last_line == "distdebug: rank 1 failed first: KeyError: 'boom'"
    assert job.err.count("Traceback") == 1  # the condition was never tried in the launcher


@pytest.mark.parametrize("options", [[], ["--post-mortem"]])
def test_a_failure_inside_a_library_stops_at_the_users_line(plain, pycharm, options):
    script = plain("""
        import json
        def read(text):
            return json.loads(text)  # @read
        read("not JSON")
    """)
    ide, job = pycharm(script, options=["-n", 1, *options])
    stop = ide.next_stop()
    assert (stop.functions[:2], stop.line) == (["read", "<module>"], script.line("read"))
    assert stop.evaluate("text") == "not JSON"
    ide.resume()
    assert job.wait() == 1


def test_post_mortem_needs_no_exception_breakpoint(plain, pycharm):
    script = plain("""
        shard = 42
        if rank == 1:
            raise ValueError("boom")  # @raise
        wait_for("never")
    """)
    ide, job = pycharm(
        script, options=["--post-mortem"], prepare=lambda ide: ide.stop_breaking_on("BaseException")
    )
    stop = ide.next_stop()
    assert (stop.thread_name, stop.line) == ("rank 1", script.line("raise"))
    assert stop.evaluate("shard") == "42"
    ide.resume()
    assert job.wait() == 1


def test_a_hang_is_reported_and_pause_looks_inside(distributed, pycharm):
    script = distributed("""
        mine = rank + 10
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        dist.barrier()  # @barrier
    """)
    ide, job = pycharm(script, options=["--hang-after", 1, *ALL])
    waiting = f"rank 0 (waiting in barrier, {script.place('barrier')})"
    ide.wait_for(lambda: waiting in ide.names(), "rank 0's state")
    ide.wait_for(lambda: "Press Pause to look inside" in ide.console, "the hang's headline")
    job.expect("rank 1")
    ide.pause()
    assert ide.next_stop().thread_name == "rank 1"
    blocked = ide.stop_of(0)
    blocked.frame = blocked.frames[blocked.stack.index(("train.py", script.line("barrier")))]
    assert blocked.variables()["mine"].value == "10"
    (script.path.parent / "go").touch()
    ide.resume()
    assert job.wait() == 0


def test_a_refused_step_is_explained_and_the_stop_comes_back(gloo, pycharm):
    script = gloo("""
        while rank == 0 and not os.path.exists("go"):
            time.sleep(0.01)
        dist.barrier()
    """)
    ide, job = pycharm(script)
    ide.wait_for(lambda: any("waiting in barrier" in n for n in ide.names()), "rank 1's wait")
    ide.pause()
    ide.next_stop()
    ide.select(1)
    assert ide.step().thread_name.startswith("rank 1")
    assert "rank 1 is not debugged; type `debug 1`" in ide.console
    (script.path.parent / "go").touch()
    ide.resume()
    assert job.wait() == 0


def test_stop_is_no_failure_and_leaves_nothing(plain, pycharm):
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
    processes = [*reversed(launcher.children(recursive=True)), launcher]
    ide.processes[0].connection.shutdown(socket.SHUT_RDWR)
    for process in processes:
        process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.last_line == "distdebug: stopped by Ctrl-C"
    assert "Traceback" not in job.err


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, None),
        (b"GET / HTTP/1.1\n", "this is not pydevd's protocol"),
        pytest.param(b"113\t1\t" + b"x" * (17 << 20), "over the limit", id="oversized"),
    ],
)
def test_bad_commands_are_refused_and_a_broken_connection_frees_the_job(
    plain, pycharm, data, reason
):
    script = plain("print('done')  # @stop")
    ide, job = pycharm(script, "stop")
    stop, process = ide.next_stop(), ide.processes[0]
    for command, fields, message in [
        (213, ["x"], "does not support PyCharm's command 213"),
        (114, ["1"], "command 114 is malformed"),
        (114, ["1", 10**9, "FRAME", 0], "moved on"),
        (110, ["1", stop.frame, "FRAME", 0, "missing"], "no variable 'missing'"),
        (108, ["other"], "not stopped"),
    ]:
        with pytest.raises(DebuggerError, match=message):
            process.ask(command, *fields)
    assert stop.evaluate("rank") == "0"
    if data is None:
        process.connection.shutdown(socket.SHUT_RDWR)
    else:
        try:
            process.connection.sendall(data)
        except ConnectionError:
            assert len(data) > 1 << 24  # the launcher has refused it before its end
        job.expect(f"closing PyCharm's connection: .*{reason}")
    assert job.wait() == 0
    assert job.out.count("done") == 2
    assert "Traceback" not in job.err


def test_a_rerun_stops_in_the_same_session(plain, pycharm):
    script = plain("version = 1\npass  # @stop")
    ide, job = pycharm(script, "stop", options=["--watch", *ALL])
    assert ide.next_stop().evaluate("version") == "1"
    ide.stop_of(1)
    ide.resume()
    job.expect("waiting for")
    script.path.write_text(script.path.read_text().replace("version = 1", "version = 2"))
    ide.next_stop()
    assert [ide.stop_of(rank).evaluate("version") for rank in (0, 1)] == ["2", "2"]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_new_configuration_debugs_all_ranks_and_a_stored_one_rank_0(
    plain, start, cleanup, tmp_path, is_new
):
    script = Script(plain("print('ran')  # @stop").path)
    assert start("init", "pycharm", "-n", 2, "train.py").wait() == 0
    saved = ElementTree.parse(tmp_path / ".run" / "distdebug.run.xml")
    words = shlex.split(saved.find(".//option[@name='PARAMETERS']").get("value"))
    variables = {each.get("name"): each.get("value") for each in saved.iter("env")}
    if not is_new:  # as the first release wrote it
        variables = {"PYTHONUNBUFFERED": "1"}
    assert start(*words, env=variables).wait() == 0  # the Run button waits for no debugger
    ide = PyCharm(script, "stop")
    cleanup.callback(ide.close)
    job = start(*words, program=ide.debug_button(), env=variables)
    assert os.path.samefile(ide.next_stop().places[0][0], script)
    if is_new:
        ide.stop_of(1)
    else:
        job.expect(r"\[rank 1\] ran")
    ide.resume()
    assert job.wait() == 0
