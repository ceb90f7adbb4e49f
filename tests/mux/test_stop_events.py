"""Clients that have one state for the whole session get one stop at a time."""

import os

import psutil
import pytest

from distdebug.mux.stepping.effects import Stop
from distdebug.mux.stop_events import Shown, for_client

from harness import wait_until
from harness.jetbrains_dap import JetBrainsClient


def stops(*threads, focus=None, reason="breakpoint", is_stepping=False):
    shown = [Shown(thread, Stop(reason), thread == focus) for thread in threads]
    return "stopped", shown, is_stepping


def play(abilities, *inputs):
    """The events for the last of these inputs."""
    events = for_client(abilities)
    return [getattr(events, name)(*arguments) for name, *arguments in inputs][-1]


AT_2 = stops(2, 1, 3, focus=2)
RESUMED = ("resumed",)


@pytest.mark.parametrize(
    ("client", "count"),
    [(None, 3), ("", 3), ("vscode", 3), ("distdebug", 3), ("neovim", 1), ("idea", 1), ([1], 1)],
)
def test_only_clients_that_track_each_thread_get_each_stop(client, count):
    bodies = [body for _, body in play({"clientID": client}, AT_2)]
    assert [body["threadId"] for body in bodies] == [2, 1, 3][:count]
    assert [body["preserveFocusHint"] for body in bodies] == [False, True, True][:count]
    assert {body["allThreadsStopped"] for body in bodies} == {count == 1}


ONE_STOP = {
    "a late rank is not announced": ([AT_2, stops(4)], []),
    "a failure takes over": ([AT_2, stops(4, focus=4)], ["continued 2", "stopped 4"]),
    "the thread leaves its collective": ([AT_2, stops(1, 2)], ["continued 2", "stopped 2"]),
    "a jump on another thread": ([AT_2, stops(1, reason="goto")], ["continued 2", "stopped 1"]),
    "a step waits for its own thread": ([AT_2, RESUMED, stops(1, is_stepping=True)], []),
    "any stop suspends a running job": ([AT_2, RESUMED, stops(3, 4)], ["stopped 3"]),
    "all resume at once": ([AT_2, RESUMED], ["continued 2"]),
    "and only once": ([AT_2, RESUMED, ("running", 2)], []),
    "another rank ends": ([AT_2, ("running", 1)], []),
    "the focused rank ends": ([AT_2, ("running", 2)], ["continued 2"]),
    "a run ends with no stop": ([RESUMED], []),
    "a thread starts in a running job": ([("thread_changed", 5, "started")], ["thread 5 started"]),
    "a thread starts in a stopped job": ([AT_2, ("thread_changed", 5, "started")], []),
    "each thread's last change follows": (
        [AT_2, ("thread_changed", 5, "started"), ("thread_changed", 5, "exited"), RESUMED],
        ["continued 2", "thread 5 exited"],
    ),
    "a refused step": ([AT_2, ("refused", "no")], ["output", "continued 2", "stopped 2"]),
    "a refusal in a running job": ([("refused", "no")], ["output"]),
}


@pytest.mark.parametrize(("inputs", "expected"), ONE_STOP.values(), ids=ONE_STOP)
def test_other_clients_get_one_stop_at_a_time(inputs, expected):
    events = play({"clientID": "neovim"}, *inputs)
    assert [
        " ".join(
            map(str, filter(None, [name, b.get("threadId"), name == "thread" and b["reason"]]))
        )
        for name, b in events
    ] == expected
    for name, body in events:
        assert name != "continued" or body["allThreadsContinued"]
        assert name != "stopped" or (body["allThreadsStopped"] and not body["preserveFocusHint"])


def test_a_late_ranks_stack_is_invalidated_for_a_client_that_supports_it():
    events = play({"clientID": "other", "supportsInvalidatedEvent": True}, AT_2, stops(4))
    assert events == [("invalidated", {"areas": ["stacks"], "threadId": 4})]


def test_a_jetbrains_client_drives_four_ranks(plain, launch, connect, tmp_path):
    script = plain("""
        import threading
        threading.Thread(target=wait_for, args=("never",), name="loader", daemon=True).start()
        wait_for("late" if rank == 3 else ".")
        for i in range(2):
            x = i  # @loop
            y = i  # @next
        gate = open("gate").read() if rank == 2 else ""  # @gate
        wait_for("never")  # @last
    """)
    os.mkfifo(tmp_path / "gate")
    job = launch("-n", 4, "--debug-rank", "all", "--port", 0, script)
    ide = JetBrainsClient(connect(job.port), script, "loop", "gate")
    editor = ide.editor

    def wait_for_all(marker):
        wait_until(lambda: all(is_stopped(rank, marker) for rank in range(4)), f"all at {marker}")

    def is_stopped(rank, marker):
        answer = editor.request("evaluate", expression=f"{rank}: 7", context="repl")["result"]
        return answer.endswith(": 7") and editor.line(rank) == script.line(marker)

    assert ide.wait_for_stop()[1] == script.line("loop")
    ide.step(thread=4)
    assert ide.wait_for_stop()[1] == script.line("loop")
    assert "distdebug: rank 3 is running; pause it first" in editor.console

    (tmp_path / "late").touch()
    editor.expect_console(r"3 stopped at train.py:\d+ \(breakpoint\)")
    wait_for_all("loop")
    ide.step(thread=3)
    assert ide.wait_for_stop() == ("rank 2", script.line("next"))
    for marker in ("loop", "gate"):
        wait_for_all("next" if marker == "loop" else "loop")
        ide.resume()
        assert ide.wait_for_stop() == ("rank 2", script.line(marker))
    wait_for_all("gate")

    # Rank 2's step never ends, and it cannot be paused. Pause shows a rank that has stopped.
    ide.step()
    wait_until(lambda: is_stopped(0, "last"), "rank 0's step")
    ide.pause()
    assert ide.wait_for_stop() == ("rank 0", script.line("last"))

    editor.request("restart")
    assert ide.wait_for_stop()[1] == script.line("loop")
    wait_for_all("loop")
    focused = ide.shown["name"]
    pid = editor.evaluate(ide.shown["id"] - 1, "os.getpid()")
    psutil.Process(int(pid)).kill()
    assert ide.wait_for_stop()[0] != focused
    ide.catch_up()
    assert ide.queued == []


@pytest.mark.full
def test_one_key_steps_over_a_collective_and_one_resume_moves_all(distributed, launch, connect):
    script = distributed("""
        x = torch.ones(1, device=device)
        dist.all_reduce(x)  # @reduce
        total = x.item()  # @read
        print("total", total)
        dist.destroy_process_group()
    """)
    job = launch("-n", 2, "--debug-rank", "all", "--port", 0, script)
    ide = JetBrainsClient(connect(job.port), script, "reduce")
    assert ide.wait_for_stop()[1] == script.line("reduce")
    for rank in (0, 1):
        ide.editor.expect_console(rf"ranks? (0-1|0,1|{rank}) stopped at {script.place('reduce')}")
    ide.step(thread=2)
    assert ide.wait_for_stop() == ("rank 1", script.line("read"))
    ide.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == ["[rank 0] total 2.0", "[rank 1] total 2.0"]
    assert len(ide.editor.events("stopped")) == 2
