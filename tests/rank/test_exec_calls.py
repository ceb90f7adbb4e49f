"""A rank that calls os.exec* stays a rank."""

import sys

import pytest

from distdebug.model import paths, python_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python a.py -u", "python BOOT a.py -u"),
        ("python -uB -X dev -Wignore a.py", "python -uB -X dev -Wignore BOOT a.py"),
        ("python -u -m pkg.train -m", "python -u BOOT -m pkg.train -m"),
        ("python -umpkg x", "python -u BOOT -m pkg x"),
        ("python -c pass x", "python BOOT -c pass x"),
        ("python -- a.py", "python BOOT a.py"),
        ("numactl -N 0 /v/bin/python3.12 a.py", "numactl -N 0 /v/bin/python3.12 BOOT a.py"),
        ("python", None),
        ("python -", None),
        ("python -m", None),
        ("python --version", None),
        (
            "env A=/bin/python3 nice -n 5 python a.py",
            "env A=/bin/python3 nice -n 5 python BOOT a.py",
        ),
        ("env -i python a.py", None),
        ("bash go.sh", None),
        ("echo --lang python a.txt", None),
        ("env echo python a.txt", None),
        ("conda run python a.py", None),
    ],
)
def test_boot_goes_between_pythons_options_and_the_script(command, expected):
    booted = python_command.with_boot(command.split())
    assert (booted and " ".join(booted).replace(paths.BOOT_FILE, "BOOT")) == expected


AGAIN = f"""\
#!{sys.executable}
import os, sys
turn = int(os.environ.get("TURN", 0))
env = {{**os.environ, "TURN": str(turn + 1)}}
if turn == 0:
    try:
        os.execv("absent", ["absent"])
    except FileNotFoundError:
        os.execve(sys.executable, sys.orig_argv, env)
if turn == 1:
    os.execvpe("env", ["env", sys.executable, "-u", "-m", "train", *sys.argv[1:]], env)
if turn == 2:
    os.environ.update(env)
    os.execl(__file__, *sys.argv)
import datetime, psutil, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
listening = {{c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}}
timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
print(sys.argv[1:], listening, timeout.days, [name for name in env if "_DISTDEBUG" in name])
dist.barrier()  # @stop
if dist.get_rank() == 1:
    raise ValueError("after the exec")
dist.barrier()
"""


@pytest.mark.full
def test_the_store_timeouts_breakpoints_and_blame_outlast_an_exec(write, at_prompt):
    script = write(AGAIN)
    script.path.chmod(0o755)
    commands = [f"b {script.line('stop')}", "c", "p turn", "c"]
    job = at_prompt(commands, "-n", 2, "--debug-rank", "all", script, "a b", code=1)
    assert job.out.count("['a b'] {'127.0.0.1'} 20 []") == 2
    assert job.out.count("(entry)") == 1 and "rank 0: 3" in job.out.replace("ranks 0-1", "rank 0")
    assert "rank 1 failed first: ValueError: after the exec" in job.last_line


@pytest.mark.full
def test_an_exec_of_another_program_goes_ahead_with_a_warning(plain, run):
    job = run("-n", 1, plain('os.execvp("sh", ["sh", "-c", "echo ran; exit 3"])'), code=3)
    assert job.out == "[rank 0] ran\n"
    assert "replaces itself with sh through os.exec" in job.err
