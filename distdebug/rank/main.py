"""Runs a rank: connects to the launcher, runs the script, and reports how the script ended."""

from __future__ import annotations

import functools
import json
import os
import signal
import socket
import sys
import time

from distdebug.model.rank_setup import (
    CHANNEL_VARIABLE,
    EXEC_VARIABLE,
    FORK_VARIABLE,
    FOUND_VARIABLE,
    JOIN_VARIABLE,
)
from distdebug.rank.agent import children, joining, shutdown, startup
from distdebug.rank.core import channel, shadowing, unobtrusive
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import preloading, program
from distdebug.rank.status import dead_workers


def main(argv: list[str], installed: bool) -> None:
    if forker := os.environ.pop(FORK_VARIABLE, None):
        from distdebug.rank.loading import forking

        argv = forking.become_rank(int(forker))
        preloading.note_forked()
    stops_on_entry = False  # a command line from --dry-run that is started by hand has no launcher
    if descriptor := os.environ.pop(CHANNEL_VARIABLE, None):
        stops_on_entry = _follow_launcher(int(descriptor), installed)
    elif os.environ.pop(FOUND_VARIABLE, None):
        with channel.degrading("follow this process"):
            children.follow_command()
            stops_on_entry = joining.join_from_environment()
    try:
        if job_file := os.environ.pop(JOIN_VARIABLE, None):
            with shadowing.standard_first():
                from distdebug.rank.agent import served

            stops_on_entry = served.join_as_command(job_file)
        preloading.check_as_script_imports()
        code, namespace = program.load(argv)
        debugger.script_begins(stops_on_entry)
        exec(code, namespace)
    except BaseException as error:
        failure = error
        dead_workers.ignore_later_deaths()
    else:
        shutdown.report_success()
        return
    try:  # outside the handler: under python, no exception is being handled while the hook runs
        exit_request = shutdown.report(failure)
    except KeyboardInterrupt:
        exit_request = SystemExit(130)
    del failure
    raise exit_request


def _follow_launcher(descriptor: int, installed: bool) -> bool:
    """Connect to the launcher and wait for the start. Returns whether to stop on entry."""
    connection = socket.socket(fileno=unobtrusive.renumbered(descriptor))
    before_exec = json.loads(os.environ.pop(EXEC_VARIABLE, "null"))
    on_loss = functools.partial(_die_with, os.getppid())
    if (setup := startup.become_rank(connection, None, on_loss, known=before_exec)) is None:
        raise SystemExit(1)  # the launcher has gone
    if not installed and setup.job_folder:
        # So that children can import distdebug.
        sys.path.append(os.path.join(setup.job_folder, "path"))
    children.follow_script(setup)
    if setup.is_spare:
        preloading.wait_as_spare()
    stops_on_entry = startup.wait_to_begin()
    if not channel.is_open():
        raise SystemExit(1)
    return stops_on_entry and not before_exec


def _die_with(guardian: int) -> None:
    """Once the launcher has gone, wait for the guardian to end the job.

    If the guardian was killed as well, the rank has to end its own processes.
    """
    while os.getppid() == guardian:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # a launched rank has a process group of its own
