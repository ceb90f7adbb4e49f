"""A debugger that is already running the launcher: PyCharm's pydevd, or debugpy.

Left alone it would follow every Python child, the guardian and all workers included. So it is
made to follow none, and the chosen ranks connect to it themselves.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from dataclasses import dataclass
from typing import Any

from distdebug.display.screen import Screen
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.errors import UsageError
from distdebug.model.ranks import name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message

_CONNECT_SECONDS = 15.0


@dataclass(frozen=True)
class ExternalDebugger:
    order: Message | None  # how a rank connects to it; None if it would not be shown
    advice: str


def take_over() -> ExternalDebugger | None:
    """Call before starting any process. Looks in sys.modules only: importing pydevd starts it."""
    pydevd: Any = sys.modules.get("pydevd")
    pydb = pydevd.get_global_debugger() if hasattr(pydevd, "get_global_debugger") else None
    if pydb is None:
        return None
    if monkey := sys.modules.get("_pydev_bundle.pydev_monkey"):
        vars(monkey)["patch_args"] = lambda args, *_, **__: args
    # Pause must not stop the launcher, nor its exit code count as an uncaught exception.
    vars(threading.current_thread())["pydev_do_not_trace"] = True
    pydb.disable_tracing()
    pydb.break_on_uncaught_exceptions = {}

    setup = pydevd.SetupHolder.setup or {}
    order: Message = {"host": setup.get("client"), "port": setup.get("port")}
    advice = (
        'tick "Attach to subprocess automatically while debugging" in Settings, Python, Debugger'
    )
    if debugpy := sys.modules.get("debugpy"):
        order.update(
            debugpy=debugpy.__file__, token=setup.get("client-access-token"), parent=os.getpid()
        )
        advice = f'set "subProcess": true in launch.json, or in PyCharm {advice}'
    else:
        order["pydevd"] = os.path.dirname(pydevd.__file__)
        if setup.get("multiproc"):
            advice = "switch off PyCharm's registry key python.debugger.use.dispatcher"
    return ExternalDebugger(order if setup.get("multiprocess") else None, advice)


class ExternalDebugging:
    """Stands in for `DebugCoordinator`: the outer debugger has the session, so there is no port."""

    session = None
    has_editor = True

    def __init__(self, outer: ExternalDebugger, spec: JobSpec, screen: Screen) -> None:
        self._outer = outer
        self._screen = screen
        self._chosen = spec.debug_ranks
        self.stopped_ranks: set[int] = set()  # only the outer debugger knows
        self.held_ranks: dict[int, str] = {}

    def begin_run(self, spec: JobSpec, probes: Probes) -> None:
        self._probes = probes
        self._world_size = spec.world_size
        self._ordered: set[int] = set()
        self._connecting: set[int] = set()
        self._running: set[int] = set()

    def end_run(self) -> None:
        self._connecting.clear()

    def note_guest(self, guest: object) -> None:
        """The outer debugger names its own sessions."""

    def set_aside(self, rank: int) -> None:
        self._was_ordered = rank in self._ordered

    def take_back(self, rank: int) -> None:
        self._ordered |= {rank} if self._was_ordered else set()

    @property
    def scripts_have_begun(self) -> bool:
        return len(self._running) == self._world_size

    def announce(self) -> None:
        if self._outer.order is None:
            self._screen.say(
                "warning: the debugger does not follow subprocesses, so no breakpoint will hit; "
                + self._outer.advice
            )
        else:
            chosen = name_ranks(self._chosen & {*range(self._world_size)} or self._chosen)
            self._screen.say(f"the debugger follows {chosen} of {self._world_size}")

    def listen_for_all(self, port: int | None) -> str:
        raise UsageError("that job already runs under an editor's debugger; use that one")

    def tell_of_hang(self, kind: str) -> None:
        """There is no prompt to tell."""

    def tell_of_idleness(self) -> None:
        """Nor of this."""

    def will_debug(self, rank: int) -> bool:
        """With the launcher's own debugpy, which a spare could import."""
        return False

    def check_is_free(self) -> None:
        self.listen_for_all(None)

    async def serve_prompt(self, channel: object) -> None:
        """Never reached, since the job is never free."""

    def hear(self, rank: int, message: Message) -> None:
        kind, peer = message["kind"], self._probes.peers[rank]
        if kind == "debugger_failed":
            self._screen.say(f"rank {rank} cannot be debugged, and runs on: {message['reason']}")
        if "id" not in message:
            self._connecting.discard(rank)
        elif (
            self._outer.order
            and rank not in self._ordered
            and (kind == "hold" or rank in self._chosen)
        ):
            self._ordered.add(rank)
            self._connecting.add(rank)
            asyncio.get_running_loop().call_later(_CONNECT_SECONDS, self._check_connected, rank)
            peer.reply(message, debug={**self._outer.order, "thread_name": f"rank {rank}"})
        else:
            self._running.add(rank)
            peer.reply(message, stop=True)

    def rank_exited(self, rank: int, how: str) -> None:
        self._connecting.discard(rank)

    async def close(self, exit_code: int) -> None:
        self._connecting.clear()

    def _check_connected(self, rank: int) -> None:
        if rank in self._connecting:
            self._screen.say(
                f"rank {rank} has not started: it waits for the editor to open a session for it; "
                + self._outer.advice
            )
