"""Many ranks in one session: threads, ids, the console, and ranks that die or freeze."""

import signal

import psutil
import pytest

from harness import Refused

COUNT = """
def inner(depth):
    mine = rank * 10  # @inner
    return mine
total = 0  # @first
for i in range(1000000):
    total += 1  # @loop
    if os.path.exists("done"):
        break
    inner(i)
print("done")  # @last
"""


def test_ranks_are_threads_in_order_with_their_other_threads_after_them(plain, debug):
    script = plain("""
        import threading
        threading.Thread(target=wait_for, args=("done",), name="loader", daemon=True).start()
        x = 1  # @stop
        wait_for("done")
    """)
    _, editor = debug(script, "stop", n=4, ranks="0,2-3")
    stops = editor.stops([0, 2, 3])
    names = editor.names()
    assert names[:4] == ["rank 0", "rank 1 (not debugged)", "rank 2", "rank 3"]
    assert sorted(names[4:]) == ["rank 0: loader", "rank 2: loader", "rank 3: loader"]
    ids = [thread["id"] for thread in editor.request("threads")["threads"]]
    assert ids == sorted(ids)
    assert not any(stop["allThreadsStopped"] for stop in stops)
    assert [stop["preserveFocusHint"] for stop in editor.events("stopped")] == [False, True, True]
    assert not editor.events("debugpyAttach")
    with pytest.raises(Refused, match="type `debug 1`"):
        editor.request("next", threadId=editor.thread(1))


def test_a_step_is_answered_first_and_the_focus_stays(plain, debug):
    _, editor = debug(plain(COUNT), "loop", n=3, ranks="all")
    editor.stops(range(3))
    threads = [editor.thread(rank) for rank in range(3)]
    for command in ("next", "continue"):
        mark = len(editor.received)
        editor.request(command, threadId=threads[1])
        editor.event("stopped"), editor.event("stopped"), editor.event("stopped")
        seen = [
            (
                m.get("event", "answer"),
                m["body"].get("threadId"),
                m["body"].get("preserveFocusHint"),
            )
            for m in editor.received[mark:]
        ]
        assert seen == [
            ("answer", None, None),
            ("continued", threads[0], None),
            ("continued", threads[2], None),
            ("stopped", threads[1], False),
            ("stopped", threads[0], True),
            ("stopped", threads[2], True),
        ]


def test_conditions_know_the_rank_unless_the_script_has_its_own(plain, debug):
    script = plain("""
        x = "RANK" in dir(__builtins__)  # @ours
        RANK = 7
        print(x)  # @theirs
    """)
    points = (
        ("ours", {"condition": "RANK == WORLD_SIZE - 1"}),
        ("theirs", {"condition": "RANK == 7 and rank == 2"}),
    )
    job, editor = debug(script, *points, n=3, ranks="all")
    for marker in ("ours", "theirs"):
        editor.stop(2)
        assert editor.line(2) == script.line(marker)
        editor.resume(2)
    assert job.wait() == 0
    assert (len(editor.events("stopped")), job.out.count("False")) == (2, 3)


def test_ids_differ_between_ranks_expire_and_are_never_reused(plain, debug):
    _, editor = debug(plain(COUNT), "inner", ranks="all")
    editor.stops([0, 1])
    seen = []
    for _ in range(3):
        frames = [editor.stack(rank)[0]["id"] for rank in (0, 1)]
        scope = editor.request("scopes", frameId=frames[1])["scopes"][0]["variablesReference"]
        assert [editor.evaluate(rank, "rank") for rank in (0, 1)] == ["0", "1"]
        seen += frames
        editor.step(0)
        for command, arguments in [
            ("scopes", {"frameId": frames[0]}),
            ("evaluate", {"frameId": frames[1], "expression": "rank"}),
            ("variables", {"variablesReference": scope}),
        ]:
            with pytest.raises(Refused, match="moved on"):
                editor.request(command, **arguments)
    assert len(set(seen)) == 6


@pytest.mark.full
@pytest.mark.exhaustive
def test_memory_stays_flat_over_ten_thousand_steps(plain, debug):
    script = plain(COUNT)
    job, editor = debug(script, "first", n=1)
    thread = editor.stop(0)["threadId"]

    def step(times):
        for _ in range(times):
            editor.send("next", threadId=thread)
            editor.event("stopped")
            frame = editor.request("stackTrace", threadId=thread)["stackFrames"][0]["id"]
            editor.request("scopes", frameId=frame)
            editor.forget_all()
        return psutil.Process(job.process.pid).memory_info().rss

    warm = step(500)
    assert step(10_000) - warm < 1 << 20


def test_pause_and_continue_reach_every_rank(plain, debug, tmp_path):
    job, editor = debug(plain("print('up')\nwait_for('done')"), n=3, ranks="all")
    job.expect("up", 3)
    editor.request("pause", threadId=editor.thread(1))
    assert [stop["reason"] for stop in editor.stops(range(3))] == ["pause"] * 3
    assert editor.events("stopped")[0]["threadId"] == editor.thread(1)
    (tmp_path / "done").touch()
    editor.request("continue", threadId=editor.thread(2), singleThread=True)
    editor.wait_for_name(r"rank 2 \(finished\)")
    assert editor.evaluate(0, "all: 1") == "ranks 0-1: 1\nrank 2: not stopped (finished)"
    editor.resume()
    assert job.wait() == 0


def test_a_pause_right_after_continue_is_not_lost(plain, debug):
    _, editor = debug(plain("wait_for('done')  # @first"), "first", ranks="all")
    editor.stops([0, 1])
    for _ in range(10):
        editor.send("continue", threadId=1)
        editor.send("pause", threadId=1)
        assert [stop["reason"] for stop in editor.stops([0, 1])] == ["pause"] * 2


def test_the_console_evaluates_on_many_ranks(plain, debug):
    _, editor = debug(plain(COUNT), "inner", n=4, ranks="all")
    editor.stops(range(4))
    assert editor.evaluate(0, "all: rank // 3") == "ranks 0-2: 0\nrank 3: 1"
    assert editor.evaluate(0, "1,3: RANK") == "rank 1: 1\nrank 3: 3"
    assert editor.evaluate(0, "0-1: 1 // rank").startswith("rank 0: ZeroDivisionError")
    editor.evaluate(0, "all: depth = 5")
    assert editor.evaluate(0, "all: depth", context="watch") == "ranks 0-3: 5"
    outer = editor.stack(0)[1]["id"]
    assert (
        editor.request("evaluate", expression="all: 'depth' in dir()", frameId=outer)["result"]
        == "ranks 0-3: False"
    )
    assert "may still differ" in editor.evaluate(0, "all: [0] * 500 + [rank] + [0] * 500")
    assert "lockstep off" in editor.evaluate(0, "help distdebug")
    with pytest.raises(Refused, match="choose from ranks 0-3"):
        editor.evaluate(0, "9: rank")
    editor.evaluate(0, "debug = 1")
    assert editor.evaluate(0, "debug and 2") == "2"


def test_a_rank_that_does_not_answer_is_named_and_holds_up_no_one(plain, debug, tmp_path):
    _, editor = debug(plain(COUNT), "first", n=3, ranks="all")
    editor.stops(range(3))
    slow = editor.send(
        "evaluate", expression="all: wait_for('go') or 5 if rank == 1 else 4", context="repl"
    )
    assert editor.evaluate(0, "rank") == "0"
    assert editor.response(slow)["result"] == "ranks 0,2: 4\nrank 1: no answer in 10 s"
    (tmp_path / "go").touch()
    editor.expect_console("rank 1 has now answered .*: 5")


def test_a_frozen_rank_freezes_nothing_else(plain, debug):
    script = plain(COUNT)
    job, editor = debug(script, "first", n=3, ranks="all")
    editor.stops(range(3))
    frozen = job.rank_process(2)
    frozen.suspend()
    editor.step(0)
    assert editor.step(0) == editor.line(1) == script.line("loop")
    editor.wait_for_name(r"rank 2 \(not answering\)")
    frozen.resume()
    editor.stop(2)
    assert editor.line(2) == script.line("loop")  # it has caught up


@pytest.mark.parametrize("state", ["starting", "stopped", "stepping", "evaluating"])
def test_a_rank_that_dies_ends_the_session_cleanly(plain, launch, connect, state):
    script = plain("wait_for('never')  # @first")
    job = launch("--debug-rank", "all", "--port", 0, script)
    editor = connect(job.port)
    if state == "starting":
        editor.request("initialize")
        editor.request("attach")
    else:
        editor.attach(script, "first").stops([0, 1])
    if state == "stepping":
        editor.request("next", threadId=editor.thread(1))
    if state == "evaluating":
        expression = "wait_for('never')"
        asked = editor.send("evaluate", expression=expression, frameId=editor.stack(1)[0]["id"])
    job.rank_process(1).send_signal(signal.SIGKILL)
    if state == "evaluating":
        with pytest.raises(Refused):
            editor.response(asked)
    assert editor.event("exited")["exitCode"] == job.wait() == 137
    editor.expect_console("rank 1 failed first: SIGKILL")


def test_stepping_a_rank_off_its_end_hands_the_focus_to_a_held_one(plain, debug):
    script = plain("""
        if rank == 1:  # @first
            x = 1  # @held
    """)
    job, editor = debug(script, "first", ranks="all")
    editor.stops([0, 1])
    editor.request("next", threadId=editor.thread(0))
    assert editor.event("stopped", lambda body: not body["preserveFocusHint"])[
        "threadId"
    ] == editor.thread(1)
    assert editor.line(1) == script.line("held")
    editor.resume(1)
    assert job.wait() == 0
