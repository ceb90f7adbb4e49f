"""The prompt, on a real pseudo-terminal."""

import re
import signal

import pytest

from harness import wait_until
from harness.spares import WITH_SPARES, wait_for_spares
from harness.terminal import CONTROL_C, CONTROL_D, PROMPT, TAB, UP, Terminal

SPIN = """
def spin():
    count = 0
    while not os.path.exists("go"):
        count += 1  # @spin
spin()
print("finished")
"""


@pytest.fixture
def on_terminal(launch, cleanup, tmp_path):
    def on_terminal(*args, start=launch, env=None, **options):
        env = {"XDG_STATE_HOME": str(tmp_path), **(env or {})}
        terminal = Terminal(start, *args, env=env, **options)
        cleanup.callback(terminal.close)
        return terminal

    return on_terminal


def test_history_completion_highlighting_and_quitting(plain, on_terminal):
    script = plain("""
        weights = {"a": rank}
        print(weights)  # @print
    """)
    terminal = on_terminal("-n", 2, "--terminal", "--port", 0, script, env=WITH_SPARES)
    terminal.expect(r"ranks 0-1 stopped at train.py:1 in <module> \(entry\)")
    wait_for_spares(terminal.job, 2)
    terminal.wait_for_prompt()
    assert re.search(rb"\x1b\[\d+mimport", terminal.raw)
    terminal.command(f"until {script.line('print') - 1}")
    terminal.command("l 1, 2")
    assert terminal.command("").startswith("   3 ")
    terminal.command("n")
    terminal.type("p weig" + TAB)
    terminal.expect("p weights$")
    terminal.type(".ite" + TAB)
    terminal.expect("p weights.items$")
    terminal.type("()\r")
    terminal.expect(r"rank 1: dict_items\(\[\('a', 1\)\]\)")
    terminal.wait_for_prompt()
    terminal.type("undis" + TAB)
    terminal.expect("undisplay$")
    terminal.type(CONTROL_C)
    assert terminal.command("rank 1").startswith("rank 1 is at")
    terminal.command("ranks 1")
    assert terminal.text.endswith("(rank 1 | rank 1)")
    assert (
        terminal.command(r"p '\x1b[2J'.join('ab'), print(end='')") == r"rank 1: ('a\x1b[2Jb', None)"
    )
    terminal.type("q\r")
    assert terminal.job.wait() == 143
    assert terminal.is_restored

    again = on_terminal("-n", 1, "--terminal", "--port", 0, script)
    again.wait_for_prompt()
    again.type(UP)
    again.expect(r"\) q$")
    again.type(CONTROL_C)
    again.wait_for_prompt()
    again.type(CONTROL_D)
    assert again.job.wait() == 0
    again.expect(r"\[rank 0\] \{'a': 0\}")


def test_a_breakpoint_call_opens_the_prompt_and_news_leave_the_line_alone(
    plain, on_terminal, tmp_path
):
    script = plain("""
        if rank == 1:
            wait_for("go")
            print("some output", end="\\nunfinished")
        breakpoint()  # @call
        print("after")
    """)
    terminal = on_terminal("-n", 2, "--port", 0, script)
    terminal.expect(f"rank 0 stopped at {script.place('call')}")
    terminal.wait_for_prompt()
    terminal.type("p rank +")
    terminal.expect(r"p rank \+$")
    (tmp_path / "go").touch()
    terminal.expect(
        r"\n\[rank 1\] some output\n(.*\n)*rank 1 stopped at .*\n" + PROMPT + r" p rank \+$"
    )
    assert terminal.text.count("p rank +") == 1
    terminal.type(" 10\r")
    terminal.expect("rank 0: 10\nrank 1: 11")
    terminal.wait_for_prompt()
    terminal.type("c\r")
    assert terminal.job.wait() == 0
    terminal.expect("unfinishedafter")
    assert terminal.is_restored


def test_a_crash_opens_the_prompt_even_when_all_output_is_redirected(plain, on_terminal, tmp_path):
    script = plain("""
        def fail(shard):
            raise ValueError("boom")  # @raise
        fail(42) if rank == 1 else wait_for("never")
    """)
    with open(tmp_path / "log", "w") as log:
        terminal = on_terminal(
            "-n", 2, "--post-mortem", "--port", 0, script, stdout=log, stderr=log
        )
    terminal.expect(rf"rank 1 stopped at {script.place('raise')} in fail \(ValueError: boom\)")
    assert "rank 1: 42" in terminal.command("p shard")
    terminal.type("q\r")
    assert terminal.job.wait() == 1
    assert (tmp_path / "log").read_text().endswith("rank 1 failed first: ValueError: boom\n")


def test_enter_debugs_here_and_an_editor_takes_over_the_stops(plain, on_terminal, connect):
    script = plain("""
        x = rank  # @first
        y = 2  # @second
        z = 3  # @third
        print("finished")
    """)
    terminal = on_terminal("-n", 2, "--debug-rank", "all", "--port", 0, script)
    port = terminal.expect(r"waiting for a debugger on \S+:(\d+) \.\.\. or press Enter")[1]
    terminal.type("\r")
    for line in (f"b {script.line('third')}", f"until {script.line('first')}", "rank 1", "n"):
        terminal.command(line)
    editor = connect(int(port)).attach()
    terminal.expect("an editor has attached, and takes over")
    assert [stop["preserveFocusHint"] for stop in editor.stops([0, 1])] == [True, False]
    assert [editor.line(rank) for rank in (0, 1)] == [script.line("second")] * 2
    assert editor.evaluate(1, "x") == "1"
    assert terminal.is_restored
    editor.resume()
    assert terminal.job.wait() == 0


def test_ctrl_c_pauses_and_keys_typed_ahead_are_kept(plain, on_terminal, tmp_path):
    script = plain("print('begun')" + SPIN)
    terminal = on_terminal("-n", 2, "--terminal", "--port", 0, script)
    terminal.wait_for_prompt()
    terminal.type("c\r")
    terminal.expect(r"(?s)begun.*begun")
    terminal.type(CONTROL_C)
    terminal.expect(r"stopped at .* \(pause\)")
    terminal.wait_for_prompt()
    terminal.type(f"tbreak {script.line('spin')}\rc\rn\rp 6 * 7\r")
    terminal.expect("ranks 0-1: 42")
    (tmp_path / "go").touch()
    terminal.wait_for_prompt()
    terminal.type("c\r")
    assert terminal.job.wait() == 0


def test_input_goes_to_one_rank_and_never_takes_the_prompts_keys(plain, on_terminal, tmp_path):
    script = plain("""
        if rank == 0:
            print("hello", input("name? "))
            print("again", input("more? "))
        else:
            print(repr(sys.stdin.read()))
            wait_for("go")
            breakpoint()
    """)
    terminal = on_terminal("-n", 2, "--port", 0, script)
    terminal.expect(r"(?s)(?=.*\[rank 1\] '').*name\?$")
    terminal.type("Ada\r")
    terminal.expect(r"\[rank 0\] name\? Ada\n\[rank 0\] hello Ada\n\[rank 0\] more\?$")
    (tmp_path / "go").touch()
    assert "rank 1: 2" in terminal.command("p 1 + 1")
    terminal.type("c\r")
    terminal.expect(r"\) c\n(.*\n)*.*more\?$")
    terminal.type("yes\r")
    terminal.expect("again yes")
    assert terminal.job.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_terminal_is_restored_however_the_launcher_ends(plain, on_terminal, number):
    terminal = on_terminal("-n", 1, "--terminal", "--port", 0, plain("pass"))
    terminal.wait_for_prompt()
    assert not terminal.is_restored
    terminal.job.process.send_signal(number)
    terminal.job.wait()
    wait_until(lambda: terminal.is_restored, "the terminal's modes")


def test_the_terminal_is_restored_when_attach_is_killed(plain, launch, start, on_terminal):
    launch("-n", 1, plain("print('begun')" + SPIN)).expect("begun")
    terminal = on_terminal("attach", start=start)
    terminal.wait_for_prompt()
    assert not terminal.is_restored
    terminal.job.process.kill()
    wait_until(lambda: terminal.is_restored, "the terminal's modes")


def test_attach_pauses_a_running_job_and_leaving_lets_it_run(
    plain, launch, start, on_terminal, tmp_path
):
    job = launch("-n", 2, plain("print('begun')" + SPIN), env=WITH_SPARES)
    job.expect("begun", 2)
    terminal = on_terminal("attach", start=start)
    terminal.expect(r"stopped at .* in spin \(pause\)")
    wait_for_spares(job, 2)
    terminal.command("n")
    assert "ranks 0-1: True" in terminal.command("p count >= 0")
    second = start("attach", job.process.pid)
    assert second.wait() == 2 and "already attached" in second.last_line
    terminal.type("q\r")
    assert terminal.job.wait() == 0
    terminal.expect("detached; the job runs on")
    assert terminal.is_restored

    again = on_terminal("attach", start=start, env={"TERM": "dumb"})
    again.wait_for_prompt()
    (tmp_path / "go").touch()
    again.type("c\r")
    again.expect(r"(?s)\[rank 1\] finished.*the job has ended, with exit code 0")
    assert (job.wait(), again.job.wait()) == (0, 0)
    assert b"\x1b" not in again.raw


@pytest.mark.full
def test_a_deadlock_brings_the_prompt_back(gloo, on_terminal):
    script = gloo("dist.recv(torch.ones(1), 1 - rank)  # @recv")
    terminal = on_terminal("-n", 2, "--terminal", "--port", 0, script, env=WITH_SPARES)
    wait_for_spares(terminal.job, 2)
    answer = terminal.command("c")
    assert "distdebug: deadlock: " in answer
    assert f"ranks 0-1 stopped at {script.place('recv')} in <module> (waiting in recv)" in answer
    assert terminal.command("status").startswith("deadlock: ")
    again = terminal.command("c")
    assert "(waiting in recv)" in again and "distdebug: " not in again
    terminal.type("q\r")
    assert terminal.job.wait() == 143


@pytest.mark.parametrize(
    ("marker", "statement"), [("main", "time.sleep(1000)"), ("thread", "exec('while True: pass')")]
)
def test_control_c_interrupts_a_running_statement(plain, on_terminal, tmp_path, marker, statement):
    script = plain("""
        import threading
        def work():
            pass  # @thread
        thread = threading.Thread(target=work)  # @main
        thread.start()
        thread.join()
        print("finished")
    """)
    terminal = on_terminal("-n", 1, "--terminal", "--cold", script)
    terminal.command(f"tbreak {script.line(marker)} ;; c")
    terminal.type(f"open('running', 'w'); {statement}; open('after', 'w') ;; c\r")
    wait_until((tmp_path / "running").exists, "the statement")
    terminal.type(CONTROL_C)
    terminal.expect(r"\*\*\* interrupted")
    assert "rank 0: 42" in terminal.command("p 6 * 7")
    terminal.type("c\r")
    assert terminal.job.wait() == 0
    assert not (tmp_path / "after").exists()
