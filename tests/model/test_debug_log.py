"""DISTDEBUG_LOG: users attach this file to bug reports, so it must hold no secret."""

import io
import json
import logging
import os
import re
import stat

import pytest

from distdebug.model import debug_log
from distdebug.model.messages.answers import Input, Preloads, Proceed, SharedRay
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.preloads import Preload

SECRET = "hunter2"
WITH_LOG = {"DISTDEBUG_LOG": "log", "API_KEY": SECRET}
WRITES_ITS_TOKEN = """
import pydevd
with open("token", "w") as file:
    file.write(pydevd.get_global_debugger().authentication.client_access_token)
print("done")  # @last
"""


@pytest.fixture
def logged(monkeypatch):
    def logged(content):
        text, log = io.StringIO(), logging.Logger("test")
        log.addHandler(logging.StreamHandler(text))
        monkeypatch.setattr(debug_log, "log", log)
        debug_log.message("to rank 0", content)
        return text.getvalue()

    return logged


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (Proceed(start_debugger=StartDebugger(SECRET, port=4321)), "'port': 4321"),
        (Preloads([Preload("numpy", "", {"KEY": SECRET}, [], [])], ""), "'module': 'numpy'"),
        (SharedRay("there", {"KEY": SECRET}), "'address': 'there'"),
        (Input(SECRET), "to rank 0: Input "),
        ({"body": {"clientAccessToken": SECRET}}, "to rank 0: DAP "),
        ({"arguments": {"env": {"KEY": SECRET}, "program": "a.py"}}, "'program': 'a.py'"),
    ],
)
def test_a_secret_is_hidden_and_the_rest_is_shown(logged, content, shown):
    line = logged(content)
    assert SECRET not in line and "(hidden)" in line and shown in line


def test_a_long_or_deep_message_is_cut_short(logged):
    deep = {"token": SECRET}
    for _ in range(5000):
        deep = {"inner": deep}
    assert len(logged({"output": "x" * 10**6})) < 2100
    assert "'inner': '...'" in logged(deep)


def finish_and_read_log(job, editor, folder):
    editor.stop(0)
    editor.resume()
    assert job.wait() == 0
    log, token = (folder / "log").read_text(), (folder / "token").read_text()
    assert len(token) >= 16 and token not in log and SECRET not in log
    return log


def test_a_jobs_log_has_both_protocols_and_is_private(write, launch, connect, tmp_path):
    script = write(WRITES_ITS_TOKEN)
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, script, env=WITH_LOG, umask=0)
    editor = connect(job.port).attach(script, "last", env={"API_KEY": SECRET})
    log = finish_and_read_log(job, editor, tmp_path)
    assert stat.S_IMODE((tmp_path / "log").stat().st_mode) == 0o600
    for line in [
        "to the guardian: Start ",
        "from rank 0: Ready ",
        "to rank 0: Proceed ",
        "from (?!the debugger).*: DAP .*'command': 'setBreakpoints'",
        "to the debugger of rank 0: DAP .*'command': 'setBreakpoints'",
        "from the debugger of rank 0: DAP .*'event': 'stopped'",
    ]:
        assert re.search(line, log), line


def test_the_log_of_serve_lacks_the_job_files_secret(write, start, connect, tmp_path):
    script, options = write(WRITES_ITS_TOKEN), ["--debug-rank", 0, "--port", 0]
    job = start("serve", "--world-size", 1, "--job-file", "job", *options, env=WITH_LOG)
    job.expect("to join on")
    secret = json.loads((tmp_path / "job").read_text())["secret"]
    editor = connect(job.port).attach(script, "last")
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    rank = start("join", "--job-file", "job", script, env={**WITH_LOG, **place})
    log = finish_and_read_log(job, editor, tmp_path)
    assert "from rank 0: Ready " in log and secret not in log
    assert rank.wait() == 0


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("absent/log", "No such file or directory"),
        (".", "Is a directory"),
        ("unread-pipe", "No such device or address"),
    ],
)
def test_a_log_that_cannot_be_written_is_wrong_use(write, run, tmp_path, path, reason):
    os.mkfifo(tmp_path / "unread-pipe")
    job = run("-n", 1, write("print('begun')"), env={"DISTDEBUG_LOG": path}, code=2)
    assert job.err == f"distdebug: cannot write {path} ({reason}); correct DISTDEBUG_LOG\n"
    assert job.out == ""
