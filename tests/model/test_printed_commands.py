"""A command that distdebug prints means the same once it is pasted into a shell."""

import os
import subprocess

import pytest

from distdebug.doctor.findings import WARNING, Finding, path_for_shell
from distdebug.model import job_file
from distdebug.model.printable import shell_word

WORDS = ["a", "", "a b", "it's", '"$HOME" `id` !', "~", "é", "*", "\x1b[31m7", "'\\\n", "\t\r\x7f"]
WORDS += ["\x9b", "\u202e", "not-utf-8-\udcff"]


def pasted(line, **variables):
    command = ["bash", "-c", f"printf '%s\\0' {line}"]
    printed = subprocess.run(command, capture_output=True, env={**os.environ, **variables}).stdout
    return os.fsdecode(printed).split("\0")[:-1]


def test_any_word_survives_the_shell():
    line = " ".join(map(shell_word, WORDS))
    assert line.isprintable() and pasted(line) == WORDS


def test_a_dry_runs_commands(write, start):
    name = "my \x1b[31mscript.py"
    write("", name=name)
    plan = start("run", "-n", 1, "--role", "a\nb", "--dry-run", name, *WORDS)
    assert plan.wait() == 0
    lines = plan.out.removesuffix("\n").split("\n")
    assert all(map(str.isprintable, lines))
    assert pasted(lines[-1])[2:] == [name, *WORDS]
    assert [pasted(line) for line in lines if "ROLE_NAME" in line] == [["ROLE_NAME=a\nb"]]


def test_the_job_file_in_hints(start):
    name = "it's \x1b[31m;job"
    with pytest.raises(job_file.NoJobFile) as missing:
        job_file.read(name)
    assert pasted(str(missing.value).split("`")[1])[-1] == name
    join = start("join", "--job-file", name)
    assert join.wait() == 2 and pasted(join.last_line)[-2] == name
    serve = start("serve", "--world-size", 1, "--job-file", name)
    assert pasted(serve.expect("start each with: (.*)\n")[1])[-2] == name


@pytest.mark.parametrize("path", ["/home/a b/my env/python", "/opt/it's/python"])
def test_a_path_in_doctors_advice(monkeypatch, path):
    monkeypatch.setenv("HOME", "/home/a b")
    advice = Finding(WARNING, "subject", "fact", path_for_shell(path)).lines()[1]
    assert "/home" not in advice and pasted(advice) == [path]


@pytest.mark.full
def test_our_own_lines_hold_no_escape_codes(plain, run):
    job = run("-n", 1, plain(r"raise ValueError('\x1b[31mred\x1b[0m \x1b[2J')"), code=1)
    assert job.last_line.endswith(r"ValueError: red \x1b[2J")
