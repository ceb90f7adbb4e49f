"""Connects the chosen ranks to the editor whose debugger runs the launcher, one session each.

This is the fall-back for a debugger whose connection a front end cannot take over.
"""

from __future__ import annotations

import asyncio
import os
import sys
from dataclasses import dataclass
from typing import Any

from distdebug.display.screen import Screen
from distdebug.launcher.debug.interface import EDITOR_GRACE_SECONDS, Debugging
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.errors import UsageError
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.from_rank import DebuggerFailed, DebuggerStarted, Hold, Ready
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.ranks import name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply

_CONNECT_SECONDS = 15.0


@dataclass(frozen=True)
class ExternalDebugger:
    """How a rank can connect to the debugger that runs the launcher."""

    order: StartDebugger | None  # None if the editor would not show a subprocess
    advice: str  # the setting that makes the editor show subprocesses
    reason: str  # why the editor cannot be connected to distdebug's own session


def for_ranks(reason: str) -> ExternalDebugger:
    """`reason` says why no front end can be used."""
    pydevd: Any = sys.modules["pydevd"]
    setup = pydevd.SetupHolder.setup or {}
    order = StartDebugger(host=setup.get("client"), port=setup.get("port"))
    advice = (
        'tick "Attach to subprocess automatically while debugging" in Settings, Python, Debugger'
    )
    if debugpy := sys.modules.get("debugpy"):
        order = order._replace(
            debugpy=debugpy.__file__, token=setup.get("client-access-token"), parent_pid=os.getpid()
        )
        advice = f'set "subProcess": true in launch.json, or in PyCharm {advice}'
    else:
        order = order._replace(pydevd=os.path.dirname(pydevd.__file__))
        if setup.get("multiproc"):
            advice = "switch off PyCharm's registry key python.debugger.use.dispatcher"
    return ExternalDebugger(order if setup.get("multiprocess") else None, advice, reason)


class ExternalDebugging(Debugging):
    """Connects the chosen ranks to the external debugger. distdebug then has no session."""

    grace_seconds = EDITOR_GRACE_SECONDS
    has_client = True

    def __init__(self, external: ExternalDebugger, spec: JobSpec, screen: Screen) -> None:
        self._external = external
        self._screen = screen
        self._chosen = spec.debug_ranks

    def announce(self) -> None:
        size = self._table.world_size
        if self._external.order is None:
            self._screen.say(
                "warning: the debugger does not follow subprocesses, so no breakpoint will hit; "
                + self._external.advice
            )
        else:
            chosen = name_ranks(self._chosen & {*range(size)} or self._chosen)
            self._screen.say(
                f"the debugger follows {chosen} of {size}, without lock-step or Across ranks: "
                + self._external.reason
            )

    def begin_run(self, table: ProcessTable) -> None:
        self._table = table

    def handle_ready(self, process: Process, message: Ready, reply: Reply) -> None:
        self._answer(process, process.rank in self._chosen, reply, Proceed())

    def handle_hold(self, process: Process, message: Hold, reply: Reply) -> None:
        self._answer(process, True, reply, Proceed(stop=True))

    def handle_started(self, process: Process, message: DebuggerStarted, reply: Reply) -> None:
        process.debugger.has_started = True

    def handle_failed(self, process: Process, message: DebuggerFailed, reply: Reply) -> None:
        self._screen.say(f"rank {process.rank} cannot be debugged, and runs on: {message.reason}")
        process.debugger.unavailable = message.reason

    def listen_for_all(self, port: int | None) -> str:
        raise UsageError("that job already runs under an editor's debugger; use that one")

    def check_is_free(self) -> None:
        self.listen_for_all(None)

    def _answer(self, process: Process, needs_debugger: bool, reply: Reply, go: Proceed) -> None:
        order = self._external.order
        if order is not None and needs_debugger and not process.debugger.is_ordered:
            process.debugger.is_ordered = True
            asyncio.get_running_loop().call_later(_CONNECT_SECONDS, self._check_started, process)
            reply(Proceed(start_debugger=order._replace(thread_name=process.id.label)))
        else:
            process.has_begun = True
            reply(go)

    def _check_started(self, process: Process) -> None:
        debugger = process.debugger
        if process.is_connected and not (debugger.has_started or debugger.unavailable):
            self._screen.say(
                f"{process.id.label} has not started: it waits for the editor to open a session "
                f"for it; {self._external.advice}"
            )
