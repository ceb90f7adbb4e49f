"""A rank's life: hear from the launcher, prepare, run the script, say how it ended."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import sys
import time

from distdebug.model.wire import CHANNEL_VARIABLE, FORK_VARIABLE, JOIN_VARIABLE, Message
from distdebug.rank.agent import children, shutdown, startup, stdin
from distdebug.rank.c10d import last_calls, rendezvous
from distdebug.rank.core import channel
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import preloading, program


def main(argv: list[str], installed: bool) -> None:
    if forker := os.environ.pop(FORK_VARIABLE, None):
        from distdebug.rank.loading import forking

        argv = forking.become_rank(int(forker))
        preloading.note_forked()
    go: Message = {}  # stays so for a command line from --dry-run, started by hand
    if descriptor := os.environ.pop(CHANNEL_VARIABLE, None):
        go = _follow_launcher(int(descriptor), installed)
    try:
        if job_file := os.environ.pop(JOIN_VARIABLE, None):
            from distdebug.rank.agent import served

            go = served.join_as_command(job_file)
        preloading.check_as_script_imports()
        code, namespace = program.load(argv)
        debugger.script_begins(bool(go.get("stop_on_entry")))
        exec(code, namespace)
    except BaseException as error:
        try:
            exit_request = shutdown.report(error)
        except KeyboardInterrupt:
            exit_request = SystemExit(130)
    else:
        shutdown.report_success()
        return
    raise exit_request


def _follow_launcher(descriptor: int, installed: bool) -> Message:
    os.set_inheritable(descriptor, False)
    setup = channel.connect(socket.socket(fileno=descriptor))
    if setup is None:
        raise SystemExit(1)  # the launcher has gone
    startup.report_faults_to(setup.fault_fd)
    if not installed and setup.job_folder:
        # Spawned workers import the script again.
        sys.path.append(os.path.join(setup.job_folder, "path"))
    if setup.relays_input:
        stdin.relay()
    shutdown.silence_reported_errors()
    atexit.register(shutdown.let_gloo_settle)  # first in, so these run last
    atexit.register(channel.stop_answering)
    atexit.register(rendezvous.linger_as_host)
    last_calls.folder = setup.job_folder
    startup.adapt(setup)
    children.expect_children(setup)

    guardian = os.getppid()
    channel.serve(startup.answer, lambda: _die_with(guardian))
    if setup.is_spare:
        preloading.wait_as_spare()
    if not (go := startup.pass_gate()):
        raise SystemExit(1)
    return go


def _die_with(guardian: int) -> None:
    """The guardian ends the job now. If it was killed as well, only we are left to do so."""
    while os.getppid() == guardian:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # a rank that we started has a session of its own
