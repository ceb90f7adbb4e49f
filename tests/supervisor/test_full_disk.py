"""A full disk is reported once, whatever was being written, and nothing is stuck."""

import os
import resource
import subprocess

import pytest

from harness.terminal import Terminal

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
NO_SPACE, TOO_LARGE = "(No space left on device)", "(File too large)"
NO_CACHES = {"PYTHONDONTWRITEBYTECODE": "1"}


@pytest.fixture
def full():
    with open("/dev/full", "w") as device:
        yield device


def files_of(size):
    """Like a disk, this limit cuts one write short before it fails the next."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


@pytest.mark.parametrize("arguments", ["--help", "--version", "run --dry-run train.py"])
def test_a_result_that_cannot_be_written(plain, start, full, arguments):
    plain("pass")
    command = start(*arguments.split(), stdout=full)
    assert command.wait() == 1
    assert command.err == f"distdebug: cannot write the output {NO_SPACE}\n"


def test_a_result_that_is_cut_short(plain, start, tmp_path):
    arguments, env = ["run", "--dry-run", plain("pass")], {"PYTHONUNBUFFERED": "1", **NO_CACHES}
    with open(tmp_path / "plan", "w") as plan:
        command = start(*arguments, stdout=plan, env=env, **files_of(100))
    assert command.wait() == 1 and TOO_LARGE in command.last_line


def test_wrong_use_keeps_its_exit_code(start, full):
    command = start("run", "missing.py", stderr=full)
    assert command.wait() == 2 and command.out.count(NO_SPACE) == 1


@pytest.mark.parametrize(
    "arguments", ["init vscode", "init pycharm", "serve --world-size 1 --job-file .job"]
)
def test_no_half_of_a_file_is_left(start, tmp_path, arguments):
    command = start(*arguments.split(), env=NO_CACHES, **files_of(50))
    assert command.wait() == 2 and command.err.count(TOO_LARGE) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.full
def test_standard_error_is_reported_elsewhere_and_in_the_exit_code(plain, run, full):
    script = plain("for _ in range(3): print('lost', file=sys.stderr)")
    assert run("-n", 2, script, stderr=full, code=1).out.count(NO_SPACE) == 1


@pytest.mark.full
def test_the_terminal_is_told_when_both_streams_are_full(plain, launch, full, cleanup):
    terminal = Terminal(launch, "-n", 2, plain("print('lost')"), stdout=full, stderr=full)
    cleanup.callback(terminal.close)
    assert terminal.job.wait() == 1
    terminal.expect("No space left")
    assert terminal.text.count(NO_SPACE) == 1


@pytest.mark.full
def test_logs_that_are_cut_short_by_their_last_write(plain, run):
    script = plain("os.write(1, b'x' * 2999 + b'\\n')")
    job = run("-n", 2, "--log-dir", "logs", script, env=NO_CACHES, **files_of(2000))
    assert job.err.count(TOO_LARGE) == 1 and job.out.count("x") == 2 * 2999


@pytest.mark.full
@pytest.mark.parametrize("size", [0, 1000], ids=["at the start", "during the job"])
def test_the_debug_log(plain, run, size):
    env = {"DISTDEBUG_LOG": "log", **NO_CACHES}
    job = run("-n", 1, plain("pass"), env=env, **files_of(size))
    assert job.err == f"distdebug: cannot write log {TOO_LARGE}, so the debug log ends here\n"


@pytest.mark.full
def test_status_and_attach(plain, launch, start, full):
    launch("-n", 1, plain("print('begun'); wait_for('never')")).expect("begun")
    for name in ("status", "attach"):
        command = start(name, stdin=subprocess.PIPE, stdout=full)
        with command.process.stdin:
            assert command.wait() == 1 and command.err.count(NO_SPACE) == 1


@pytest.mark.full
def test_the_prompts_history(plain, launch, cleanup, tmp_path):
    (tmp_path / "distdebug").mkdir()
    (tmp_path / "distdebug/history").symlink_to("/dev/full")
    arguments = ["-n", 1, "--terminal", "--port", 0, plain("pass")]
    terminal = Terminal(launch, *arguments, env={"XDG_STATE_HOME": str(tmp_path)})
    cleanup.callback(terminal.close)
    for number in (1, 2):
        terminal.wait_for_prompt()
        terminal.type(f"p {number}\r")
        terminal.expect(f"rank 0: {number}")
    assert terminal.text.count("cannot write") == 1
