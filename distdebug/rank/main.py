"""A rank's life: connect to the launcher, prepare, run the script, say how it ended."""

from __future__ import annotations

import functools
import os
import signal
import socket
import sys
import time

from distdebug.model.rank_setup import CHANNEL_VARIABLE, FORK_VARIABLE, JOIN_VARIABLE
from distdebug.rank.agent import children, shutdown, startup
from distdebug.rank.core import channel
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import preloading, program


def main(argv: list[str], installed: bool) -> None:
    if forker := os.environ.pop(FORK_VARIABLE, None):
        from distdebug.rank.loading import forking

        argv = forking.become_rank(int(forker))
        preloading.note_forked()
    stops_on_entry = False  # a command line from --dry-run that is started by hand has no launcher
    if descriptor := os.environ.pop(CHANNEL_VARIABLE, None):
        stops_on_entry = _follow_launcher(int(descriptor), installed)
    try:
        if job_file := os.environ.pop(JOIN_VARIABLE, None):
            from distdebug.rank.agent import served

            stops_on_entry = served.join_as_command(job_file)
        preloading.check_as_script_imports()
        code, namespace = program.load(argv)
        debugger.script_begins(stops_on_entry)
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


def _follow_launcher(descriptor: int, installed: bool) -> bool:
    """Returns whether the script is to stop on entry."""
    os.set_inheritable(descriptor, False)
    on_loss = functools.partial(_die_with, os.getppid())
    if (setup := startup.become_rank(socket.socket(fileno=descriptor), None, on_loss)) is None:
        raise SystemExit(1)  # the launcher has gone
    if not installed and setup.job_folder:
        sys.path.append(os.path.join(setup.job_folder, "path"))  # for children that import us
    children.expect_children(setup)
    if setup.is_spare:
        preloading.wait_as_spare()
    stops_on_entry = startup.wait_to_begin()
    if not channel.is_open():
        raise SystemExit(1)
    return stops_on_entry


def _die_with(guardian: int) -> None:
    """The guardian ends the job now. If it was killed as well, only we are left to do so."""
    while os.getppid() == guardian:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # a rank that we started has a session of its own
