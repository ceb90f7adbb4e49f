"""One debugged rank, through a stock debugpy attach configuration."""

import os
import socket

import pytest

from harness import EXAMPLES, Refused, Script

LOOP = """
def double(value):
    result = value * 2  # @inside
    return result
total = 0  # @first
for i in range(5):
    total += double(i)  # @call
print("total", total)  # @last
"""


def test_the_headline_command(launch, connect):
    script = Script(EXAMPLES / "tensor_parallel.py")
    job = launch("-n", 4, "--debug-rank", 0, script)
    job.expect(r"distdebug: waiting for a debugger on 127\.0\.0\.1:\d+ \.\.\.\n")
    editor = connect(job.port).attach(script, "break here")

    assert editor.stop(0)["hitBreakpointIds"] == [editor.placed[0]["id"]]
    assert editor.evaluate(0, "tuple(up_shard.shape)") == "(8, 12)"
    part = editor.evaluate(0, "output.sum().item()")
    editor.wait_for_name(rf"rank 3 \(waiting in all_reduce, {script.place('break here')}\)")
    assert editor.step(0) == script.line("break here") + 1
    assert editor.evaluate(0, "output.sum().item()") != part
    editor.resume()

    assert editor.event("exited")["exitCode"] == job.wait() == 0
    assert job.out.count("output matches the unsharded model") == 4
    assert len(editor.events("terminated")) == 1


def test_stepping_variables_and_evaluation(plain, debug):
    script = plain(LOOP)
    job, editor = debug(script, "call")
    editor.stop(0)
    editor.set_breakpoints(script)
    assert editor.step(0, "stepIn") == script.line("inside")
    editor.step(0)
    assert editor.variables(0)["result"]["value"] == "0"
    scope = editor.request("scopes", frameId=editor.stack(0)[0]["id"])["scopes"][0]
    editor.request(
        "setVariable", variablesReference=scope["variablesReference"], name="result", value="100"
    )
    nested = editor.request("evaluate", expression="{'a': [7]}", frameId=editor.stack(0)[0]["id"])
    children = editor.request("variables", variablesReference=nested["variablesReference"])
    assert any(
        child["value"] == "[7]" and child["variablesReference"] for child in children["variables"]
    )
    with pytest.raises(Refused, match="NameError"):
        editor.evaluate(0, "missing")
    completions = editor.request(
        "completions", frameId=editor.stack(0)[0]["id"], text="res", column=4
    )
    assert "result" in [item["label"] for item in completions["targets"]]
    assert editor.step(0, "stepOut") == script.line("call")
    editor.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == ["[rank 0] total 120", "[rank 1] total 20"]


@pytest.mark.parametrize(
    ("options", "i"), [({"condition": "i == 3"}, "3"), ({"hitCondition": "2"}, "1")]
)
def test_conditions_and_hit_counts(plain, debug, options, i):
    job, editor = debug(plain(LOOP), ("call", options))
    editor.stop(0)
    assert editor.evaluate(0, "i") == i
    editor.resume()
    assert job.wait() == 0
    assert len(editor.events("stopped")) == 1


def test_logpoints_and_function_breakpoints(plain, debug):
    script = plain(LOOP)
    job, editor = debug(
        script, "first", ("last", {"logMessage": "sum {total} on {RANK}"}), ranks="1"
    )
    editor.stop(1)
    (placed,) = editor.request("setFunctionBreakpoints", breakpoints=[{"name": "double"}])[
        "breakpoints"
    ]
    editor.resume(1)
    stop = editor.stop(1)
    assert (stop["reason"], stop["hitBreakpointIds"]) == ("function breakpoint", [placed["id"]])
    editor.request("setFunctionBreakpoints", breakpoints=[])
    editor.resume(1)
    editor.expect_console(r"\[rank 1\] sum 20 on 1\n")
    assert job.wait() == 0


def test_jump_to_a_line(plain, debug):
    script = plain(LOOP)
    job, editor = debug(script, "call", n=1)
    editor.stop(0)
    source = {"path": os.fspath(script)}
    (target,) = editor.request("gotoTargets", source=source, line=script.line("last"))["targets"]
    assert editor.step(0, "goto", targetId=target["id"]) == script.line("last")
    editor.resume()
    assert job.wait() == 0
    assert job.out == "[rank 0] total 0\n"


@pytest.mark.parametrize("just_my_code", [True, False])
def test_an_uncaught_exception_stops_once_where_it_was_raised(plain, debug, just_my_code):
    script = plain("""
        def fail(shard):
            raise ValueError("boom")  # @raise
        if rank == 0:
            fail(42)
        wait_for("never")
    """)
    job, editor = debug(script, filters=["uncaught"], justMyCode=just_my_code)
    stop = editor.stop(0)
    assert (stop["reason"], stop["text"], stop["description"]) == (
        "exception",
        "ValueError: boom",
        "ValueError",
    )
    assert [frame["name"] for frame in editor.stack(0)] == ["fail", "<module>"]
    assert editor.evaluate(0, "shard") == "42"
    info = editor.request("exceptionInfo", threadId=stop["threadId"])
    assert info["exceptionId"] == "ValueError"
    editor.resume()
    assert job.wait() == 1
    assert job.last_line == "distdebug: rank 0 failed first: ValueError: boom"
    editor.expect_console("rank 0 failed first")
    assert len(editor.events("stopped")) == 1


def test_a_raised_exception_stops_even_if_it_is_caught(plain, debug):
    script = plain("""
        try:
            {}["key"]  # @raise
        except KeyError:
            pass
    """)
    job, editor = debug(script, filters=["raised"])
    assert editor.stop(0)["description"] == "KeyError"
    assert editor.line(0) == script.line("raise")
    editor.resume()
    assert job.wait() == 0


@pytest.mark.parametrize("as_module", [False, True])
def test_libraries_can_be_entered_and_our_frames_never_show(plain, launch, connect, as_module):
    script = plain("""
        import json
        text = json.dumps(1)  # @call
        done = True  # @last
    """)
    target = ["-m", "train"] if as_module else [script]
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, *target)
    editor = connect(job.port).attach(script, "call", justMyCode=False)
    editor.stop(0)
    editor.step(0, "stepIn")
    assert [frame["name"] for frame in editor.stack(0)] == ["dumps", "<module>"]
    editor.step(0, "stepOut")
    while editor.line(0) != script.line("last"):
        editor.step(0)
    stops = len(editor.events("stopped"))
    editor.request("stepIn", threadId=editor.thread(0))
    assert job.wait() == 0
    assert len(editor.events("stopped")) == stops


def test_path_mappings_apply_to_one_editor_only(plain, launch, connect, tmp_path):
    script = plain("""
        while not os.path.exists("done"):
            time.sleep(0.01)  # @loop
    """)
    job = launch("-n", 2, "--debug-rank", 0, "--port", 0, script)
    mappings = [{"localRoot": "/laptop/project", "remoteRoot": str(tmp_path)}]
    editor = connect(job.port).attach(pathMappings=mappings)
    source = {"path": "/laptop/project/train.py"}
    editor.request("setBreakpoints", source=source, breakpoints=[{"line": script.line("loop")}])
    editor.stop(0)
    assert editor.stack(0)[0]["source"]["path"] == source["path"]
    editor.request("disconnect")

    editor = connect(job.port).attach(script, "loop")
    editor.stop(0)
    assert editor.stack(0)[0]["source"]["path"] == os.fspath(script)


@pytest.mark.parametrize("run_through_link", [True, False])
def test_symlinked_sources(plain, launch, connect, tmp_path, run_through_link):
    real = plain(LOOP, name="real/train.py")
    (tmp_path / "link").symlink_to("real")
    linked = Script(tmp_path / "link" / "train.py")
    ran, opened = (linked, real) if run_through_link else (real, linked)
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, ran)
    editor = connect(job.port).attach(opened, "last")
    editor.stop(0)
    assert editor.line(0) == real.line("last")


def test_no_rank_starts_before_the_editor_and_only_chosen_ones_load_a_debugger(
    plain, launch, connect, tmp_path
):
    script = plain("""print(os.path.exists("configured"), "pydevd" in sys.modules)""")
    job = launch("-n", 3, "--debug-rank", 1, "--port", 0, script)
    editor = connect(job.port)
    editor.request("initialize")
    editor.request("attach")
    editor.event("initialized")
    (tmp_path / "configured").touch()
    editor.request("configurationDone")
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == [
        "[rank 0] True False",
        "[rank 1] True True",
        "[rank 2] True False",
    ]


def test_no_wait_starts_at_once_and_an_editor_can_come_later(plain, launch, connect):
    script = plain("""
        print("started")
        while True:
            time.sleep(0.01)  # @loop
    """)
    job = launch("-n", 2, "--debug-rank", 0, "--no-wait", "--port", 0, script)
    job.expect("started", 2)
    editor = connect(job.port).attach(script, "loop")
    assert editor.stop(0)["reason"] == "breakpoint"


@pytest.mark.parametrize("leave", ["detach", "vanish"])
def test_leaving_resumes_the_rank_and_a_later_attach_works(plain, debug, connect, leave):
    script = plain("""
        def work():
            return 1
        x = 1  # @first
        print("resumed", work())
        while x:
            time.sleep(0.01)  # @loop
    """)
    job, editor = debug(script, "first", n=1)
    editor.stop(0)
    editor.request("setFunctionBreakpoints", breakpoints=[{"name": "work"}])
    editor.request("disconnect") if leave == "detach" else editor.vanish()
    job.expect("resumed")

    editor = connect(job.port).attach(script, "loop")
    editor.stop(0)
    editor.evaluate(0, "x = 0")
    editor.resume()
    assert job.wait() == 0


@pytest.mark.parametrize("ending", [("terminate", {}), ("disconnect", {"terminateDebuggee": True})])
def test_terminate_ends_the_job(plain, debug, ending):
    job, editor = debug(
        plain("""
        x = 1  # @first
        if rank == 0: print("ran on")
        wait_for("never")
    """),
        "first",
    )
    editor.stop(0)
    editor.request(ending[0], **ending[1])
    assert job.wait() == 143
    assert job.last_line == "distdebug: stopped by the debugger"
    assert "ran on" not in job.out
    if ending[0] == "terminate":
        editor.wait_closed()
        kinds = [message.get("command") or message["event"] for message in editor.received]
        assert kinds.count("terminated") == 1
        assert kinds.index("terminate") < kinds.index("terminated")


def test_a_second_editor_is_told_and_the_first_goes_on(plain, debug, connect):
    script = plain(LOOP)
    job, editor = debug(script, "last")
    editor.stop(0)
    with pytest.raises(Refused, match="already attached"):
        connect(job.port).request("initialize")
    assert editor.evaluate(0, "total") == "20"


def test_a_client_that_has_only_said_hello_gives_way(plain, launch, connect):
    script = plain(LOOP)
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, script)
    connect(job.port).request("initialize")
    editor = connect(job.port).attach(script, "last")
    editor.stop(0)
    assert editor.evaluate(0, "total") == "20"


def test_columns_can_count_from_0_and_lines_cannot(plain, launch, connect):
    script = plain(LOOP)
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, script)
    with pytest.raises(Refused, match="linesStartAt1"):
        connect(job.port).request("initialize", linesStartAt1=False)
    editor = connect(job.port).attach(script, "last", abilities={"columnsStartAt1": False})
    editor.stop(0)
    frame = editor.stack(0)[0]
    assert frame["column"] == 0
    found = editor.request("completions", frameId=frame["id"], text="os.path.j", column=9)
    assert [target["label"] for target in found["targets"]] == ["join"]


def test_a_taken_default_port_is_passed_over_loudly(plain, launch, connect, cleanup):
    try:
        cleanup.enter_context(socket.create_server(("127.0.0.1", 5678)))
    except OSError:
        pytest.skip("something else holds the default port, and may let go of it")
    job = launch("-n", 1, "--debug-rank", 0, plain("pass"))
    job.expect(f"port 5678 is in use, so this job listens on port {job.port}")
    connect(job.port).attach()
    assert job.wait() == 0


def test_a_stop_is_reported_even_for_a_hidden_rank(plain, debug):
    script = plain(LOOP)
    job, _ = debug(script, "last", options=["--show-ranks", 1])
    job.expect(rf"distdebug: rank 0 stopped at {script.place('last')} \(breakpoint\)")


def test_rank_output_reaches_an_editor_that_asks_for_it(plain, debug):
    job, editor = debug(plain(LOOP), redirectOutput=True)
    editor.expect_console(r"\[rank 1\] total 20\n")
    assert job.wait() == 0
    assert "[rank 1] total 20" in job.out


def test_bad_requests_are_refused_and_the_session_goes_on(plain, debug):
    _, editor = debug(plain(LOOP), "last")
    editor.stop(0)
    for command, arguments in [
        ("noSuchRequest", {}),
        ("stackTrace", {}),
        ("next", {"threadId": 999}),
        ("next", {"threadId": [1]}),
        ("variables", {"variablesReference": 999}),
        ("setBreakpoints", {"source": 3}),
        ("setBreakpoints", {"source": {"path": "x.py"}, "breakpoints": [1]}),
        ("evaluate", {"expression": 3}),
        ("attach", {}),
    ]:
        with pytest.raises(Refused) as refusal:
            editor.request(command, **arguments)
        assert "internal error" not in str(refusal.value)
    assert editor.evaluate(0, "total") == "20"


def test_pause_stops_a_loop_that_is_written_on_one_line(plain, debug, tmp_path):
    script = plain("""
        def poll():
            while not os.path.exists("go"): print("polling"); time.sleep(0.01)  # @loop
        poll()
        print("done")  # @after
    """)
    job, editor = debug(script, n=1)
    for _ in range(2):
        job.expect("polling", job.out.count("polling") + 3)
        editor.request("pause", threadId=editor.thread(0))
        assert (editor.stop(0)["reason"], editor.line(0)) == ("pause", script.line("loop"))
        assert editor.evaluate(0, "[n for n in range(3)]") == "[0, 1, 2]"
        editor.resume()
    (tmp_path / "go").touch()
    assert job.wait() == 0
