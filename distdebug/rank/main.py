"""A rank's life: hear from the launcher, prepare, run the script, say how it ended."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import sys
import time

from distdebug.model.wire import CHANNEL_VARIABLE, FORK_VARIABLE, JOIN_VARIABLE, Message
from distdebug.rank import (
    channel,
    debugger,
    ending,
    family,
    preloading,
    preparing,
    program,
    rendezvous,
    typed_input,
)
from distdebug.rank.gpu import last_calls


def main(argv: list[str], installed: bool) -> None:
    if forker := os.environ.pop(FORK_VARIABLE, None):
        from distdebug.rank import forking

        argv = forking.become_rank(int(forker))
        preloading.note_forked()
    go: Message = {}  # stays so for a command line from --dry-run, started by hand
    if descriptor := os.environ.pop(CHANNEL_VARIABLE, None):
        go = _follow_launcher(int(descriptor), installed)
    try:
        if job_file := os.environ.pop(JOIN_VARIABLE, None):
            from distdebug.rank import joining

            go = joining.join_as_command(job_file)
        preloading.check_as_script_imports()
        code, namespace = program.load(argv)
        debugger.script_begins(bool(go.get("stop_on_entry")))
        exec(code, namespace)
    except BaseException as error:
        try:
            exit_request = ending.report(error)
        except KeyboardInterrupt:
            exit_request = SystemExit(130)
    else:
        ending.report_success()
        return
    raise exit_request


def _follow_launcher(descriptor: int, installed: bool) -> Message:
    os.set_inheritable(descriptor, False)
    setup = channel.connect(socket.socket(fileno=descriptor))
    if setup is None:
        raise SystemExit(1)  # the launcher has gone
    preparing.report_faults_to(setup.fault_fd)
    if not installed and setup.job_folder:
        # Spawned workers import the script again.
        sys.path.append(os.path.join(setup.job_folder, "path"))
    if setup.relays_input:
        typed_input.relay()
    ending.silence_reported_errors()
    atexit.register(ending.let_gloo_settle)  # first in, so these run last
    atexit.register(channel.stop_answering)
    atexit.register(rendezvous.linger_as_host)
    last_calls.folder = setup.job_folder
    preparing.adapt(setup)
    family.expect_children(setup)

    guardian = os.getppid()
    channel.serve(preparing.answer, lambda: _die_with(guardian))
    if setup.is_spare:
        preloading.wait_as_spare()
    if not (go := preparing.pass_gate()):
        raise SystemExit(1)
    return go


def _die_with(guardian: int) -> None:
    """The guardian ends the job now. If it was killed as well, only we are left to do so."""
    while os.getppid() == guardian:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # a rank that we started has a session of its own
