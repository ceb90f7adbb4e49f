"""`distdebug adapter`, started through the shim as VS Code starts it."""

import json
import signal
import subprocess
import sys

import pytest

from harness import Refused, wait_until
from harness.job import DISTDEBUG
from harness.terminal import CONTROL_C, Terminal

SHOW = """
import json
folder = os.path.basename(os.getcwd())
print(json.dumps([sys.argv[1:], folder, os.environ.get("MINE"), sys.stdin.read()]))
done = True  # @last
"""


@pytest.fixture
def shim(start_adapter, tmp_path):
    subprocess.run([*DISTDEBUG, "init", "vscode"], cwd=tmp_path, check=True, capture_output=True)

    def shim(python=sys.executable, **options):
        program = [python, tmp_path / ".vscode/distdebug_adapter.py"]
        return start_adapter("--log-dir", "ignored", program=program, **options)

    return shim


def test_a_launch_debugs_all_ranks_and_honours_its_settings(plain, shim, tmp_path):
    script = plain(SHOW, name="sub/train.py")
    job, editor = shim()
    env = {"DISTDEBUG_NPROC": "3", "DISTDEBUG_SHOW_RANKS": "2", "MINE": "é"}
    settings = {
        "program": "train.py",
        "cwd": str(tmp_path / "sub"),
        "args": ["-n", "a b"],
        "env": env,
    }
    editor.attach(script, "last", command="launch", python=[sys.executable], **settings)
    editor.stops(range(3))
    editor.resume()
    assert editor.event("exited")["exitCode"] == 0
    editor.event("terminated")
    editor.request("disconnect")
    assert job.wait() == 0
    printed = [body["output"] for body in editor.events("output") if body["category"] == "stdout"]
    assert "".join(printed) == f"[rank 2] {json.dumps([['-n', 'a b'], 'sub', 'é', ''])}\n"
    assert job.err == ""


def test_a_module_with_one_string_of_arguments_stops_on_entry(plain, shim, tmp_path):
    plain(SHOW)
    _, editor = shim(env={"MINE": "inherited"})
    settings = {"module": "train", "args": "x 'y z'", "env": {"MINE": None}, "justMyCode": False}
    editor.attach(command="launch", stopOnEntry=True, **settings)
    assert [stop["reason"] for stop in editor.stops([0, 1])] == ["entry"] * 2
    assert [(frame["name"], frame["line"]) for frame in editor.stack(0)] == [("<module>", 1)]
    editor.resume()
    editor.expect_console(rf'\[rank 1\] \[\["x", "y z"\], "{tmp_path.name}", null')


def test_run_without_debugging_loads_no_debugger_and_reports_a_failure(plain, shim):
    script = plain("breakpoint()  # @first\nraise ValueError('pydevd' in sys.modules)")
    job, editor = shim()
    editor.attach(script, "first", command="launch", program=str(script.path), noDebug=True)
    assert editor.event("exited")["exitCode"] == job.wait() == 1
    editor.expect_console("failed first: ValueError: False")
    assert not editor.events("stopped")


@pytest.mark.parametrize("ending", ["terminate", "disconnect", "vanish", "kill"])
def test_stop_leaves_no_process(plain, shim, ending):
    script = plain("wait_for('never')  # @first")
    job, editor = shim()
    editor.attach(script, "first", command="launch", program=str(script.path)).stops([0, 1])
    assert len(job.processes()) == 4
    if ending == "kill":
        job.process.kill()
    elif ending == "vanish":
        editor.vanish()
    else:
        editor.request(ending)
    job.wait()
    job.assert_nothing_left(deadline=3)
    assert job.err == ""


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"program": ".vscode/launch.json"}, "launch.json is not a Python file; open your script"),
        ({"program": "missing.py"}, "there is no script missing.py"),
        ({"program": None}, 'give either "program" or "module"'),
        ({"cwd": "/no/such/folder"}, 'correct "cwd"'),
        ({"python": "/no/such/python"}, "is not a program"),
        ({"args": "'open"}, "cannot be split"),
        ({"env": []}, '"env" in launch.json must be an object'),
        ({"env": {"DISTDEBUG_NPROC": "0"}}, "give a number from 1"),
        ({"env": {"DISTDEBUG_POST_MORTEM": "perhaps"}}, "correct its DISTDEBUG_ variable"),
        ({"env": {"DISTDEBUG_LOG_DIR": "train.py"}}, "choose another --log-dir"),
    ],
)
def test_a_failure_to_start_shows_a_dialog(plain, shim, settings, advice):
    plain("pass")
    job, editor = shim()
    editor.request("initialize")
    with pytest.raises(Refused, match=advice):
        editor.request("launch", **{"program": "train.py", **settings})
    assert editor.received[-1]["body"]["error"]["showUser"]
    editor.request("disconnect")
    assert (job.wait(), job.err) == (2, "")


def test_an_interpreter_without_distdebug_shows_a_dialog(shim, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    _, editor = shim(python=tmp_path / "bare/bin/python")
    with pytest.raises(Refused, match=r"cannot start in .*bare/bin/python\. Install it there"):
        editor.request("initialize")


def test_a_dry_run_prints_the_plan_in_the_console(plain, shim):
    plain("pass")
    _, editor = shim()
    editor.request("initialize")
    editor.request("launch", program="train.py", env={"DISTDEBUG_DRY_RUN": "1"})
    editor.event("terminated")
    assert "rank 1 (no GPU, debugged)" in editor.console


@pytest.mark.parametrize(
    ("client", "ending", "adapters_code", "jobs_code"),
    [("vscode", "sys.exit(0)", 0, 0), ("neovim", "sys.exit(3)", 0, 3)],
)
def test_sigint_after_the_end_does_not_change_the_exit_code(
    plain, start_adapter, client, ending, adapters_code, jobs_code
):
    script = plain(ending)
    job, editor = start_adapter("adapter")
    settings = {"program": str(script.path), "noDebug": True}
    editor.attach(command="launch", abilities={"clientID": client}, **settings)
    assert editor.event("exited")["exitCode"] == jobs_code
    job.process.send_signal(signal.SIGINT)
    editor.vanish()
    assert (job.wait(), job.err) == (adapters_code, "")


@pytest.mark.parametrize(("client", "code"), [("vscode", 143), ("neovim", 0)])
def test_sigint_after_stop_leaves_a_rank_its_time_to_clean_up(
    plain, start_adapter, tmp_path, client, code
):
    script = plain("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: open("told", "w").close())
        print("ready")
        wait_for("go on")
        time.sleep(0.5)  # saving takes longer than a kill would
        open("saved", "w").close()
    """)
    job, editor = start_adapter("adapter")
    settings = {"program": str(script.path), "noDebug": True, "env": {"DISTDEBUG_NPROC": "1"}}
    editor.attach(command="launch", abilities={"clientID": client}, **settings)
    editor.expect_console("ready")
    editor.request("terminate")
    job.process.send_signal(signal.SIGINT)
    wait_until((tmp_path / "told").exists, "SIGTERM")
    editor.request("threads")
    (tmp_path / "go on").touch()
    assert job.wait() == code
    assert (tmp_path / "saved").exists()


ASK = """
if rank == 0:
    name = input("name? ")
    print("hello", name)  # @greet
wait_for("never")
"""


def ask_for_terminal(editor, script):
    """Returns the number of the launch request, and the adapter's request for a terminal."""
    editor.request("initialize", supportsRunInTerminalRequest=True)
    launch = editor.send("launch", program=str(script.path), console="integratedTerminal")
    return launch, editor.take(lambda m: m["type"] == "request", "request for a terminal")


def answer(editor, request, **fields):
    response = {"type": "response", "request_seq": request["seq"], "command": request["command"]}
    editor.send_message({"seq": 1000, **response, **fields})


@pytest.mark.parametrize(
    ("ending", "code"), [("Ctrl-C", 130), pytest.param("close", 129, marks=pytest.mark.full)]
)
def test_input_is_typed_in_the_editors_terminal(plain, start, start_adapter, cleanup, ending, code):
    script = plain(ASK)
    job, editor = start_adapter("adapter")
    launch, request = ask_for_terminal(editor, script)
    assert (request["command"], request["arguments"]["kind"]) == ("runInTerminal", "integrated")
    terminal = Terminal(start, program=request["arguments"]["args"])
    cleanup.callback(terminal.close)
    answer(editor, request, success=True, body={})
    editor.response(launch)
    editor.event("initialized")
    editor.set_breakpoints(script, "greet")
    editor.request("configurationDone")
    terminal.expect(r"name\?")
    terminal.type("Ada\r")
    editor.stop(0)
    assert editor.evaluate(0, "name") == "'Ada'"
    editor.resume()
    terminal.expect(r"\[rank 0\] hello Ada")
    if ending == "Ctrl-C":
        terminal.type(CONTROL_C)
    else:
        terminal.job.process.send_signal(signal.SIGHUP)
    assert editor.event("exited")["exitCode"] == code
    editor.request("disconnect")
    assert job.wait() == code
    terminal.job.wait()
    assert "reads standard input" not in editor.console


def test_a_terminal_that_does_not_open_shows_a_dialog_and_the_wait_can_be_cancelled(
    plain, start_adapter
):
    script = plain(ASK)
    job, editor = start_adapter("adapter")
    launch, request = ask_for_terminal(editor, script)
    answer(editor, request, success=False, message="no shell")
    with pytest.raises(Refused, match=r'terminal \(no shell\); set "console" to "internalConsole"'):
        editor.response(launch)
    _, request = ask_for_terminal(editor, script)
    editor.request("disconnect")
    assert (job.wait(), job.err) == (2, "")
    late = subprocess.run(request["arguments"]["args"], capture_output=True, text=True)
    assert late.stderr.startswith("distdebug: this debug session has ended")


def test_input_without_a_terminal_says_how_to_get_one(plain, start_adapter):
    _, editor = start_adapter("adapter")
    editor.attach(command="launch", program=str(plain(ASK).path), noDebug=True)
    editor.expect_console(r'rank 0 reads standard input.*"console": "integratedTerminal"')
    editor.expect_console("failed first: EOFError")
