"""Puts together the objects that show and evaluate values in one run's ranks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Set
from typing import Protocol

from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.model.messages.answers import FrameContents
from distdebug.model.messages.to_rank import ReadFrame
from distdebug.model.process_id import ProcessId
from distdebug.mux.console.across_ranks import AcrossRanks
from distdebug.mux.console.array_viewer import ArrayViewer
from distdebug.mux.console.blocked_frames import BlockedFrames
from distdebug.mux.console.commands import ConsoleCommands, Controlled
from distdebug.mux.console.compare import Comparer
from distdebug.mux.console.expressions import Expressions
from distdebug.mux.console.frame_calls import FrameCalls
from distdebug.mux.console.module_breakpoints import Places
from distdebug.mux.console.shards import Shards
from distdebug.mux.console.watches import Watches
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import RankLink
from distdebug.mux.target.threads import Threads


class Inspected(Protocol):
    """What the console needs from the job."""

    def debug(self, ranks: Set[int]) -> None: ...

    def read_frame(
        self, rank: int, question: ReadFrame
    ) -> asyncio.Future[FrameContents | None]: ...

    def restart(self, stops_on_entry: bool, at_origin: bool = False) -> None: ...

    async def status(self, history: int = 0) -> Json: ...


class Console:
    """Owns the handlers of the DAP requests that list variables and evaluate expressions."""

    def __init__(
        self,
        session: Controlled,
        editor: Channel,
        job: Inspected,
        links: dict[ProcessId, RankLink],
        threads: Threads,
        stepping: SteppingRules,
        inspection: Inspection,
        shards: Shards,
        world_size: int,
        say: Callable[[str], None],
    ) -> None:
        def refresh_variables() -> None:
            if editor.abilities.get("supportsInvalidatedEvent"):
                editor.event("invalidated", areas=["variables"])

        self.frame_calls = calls = FrameCalls(links, stepping)
        comparer = Comparer(calls, inspection, threads, shards, world_size)
        self.across = AcrossRanks(inspection, comparer, stepping, world_size, refresh_variables)
        blocked = BlockedFrames(inspection, self.across, threads, stepping, job.read_frame)
        watches = Watches(inspection, blocked.variables)
        expressions = Expressions(
            links, inspection, calls, blocked, watches, threads, stepping, say
        )
        places = Places(inspection, calls, session.debug_package)
        commands = ConsoleCommands(
            session,
            inspection,
            expressions,
            comparer,
            places,
            watches,
            stepping,
            world_size,
            job.debug,
            job.status,
            lambda: job.restart(stops_on_entry=False, at_origin=True),
        )
        viewer = ArrayViewer(inspection, calls, blocked)
        self.handlers: dict[str, Callable[[Json], Awaitable[Json]]] = {
            "evaluate": commands.evaluate,
            "getArray": viewer.get_array,
            "getTable": viewer.get_table,
            "distdebugPlace": places.find,
            "distdebugInterrupt": expressions.interrupt,
            "scopes": blocked.scopes,
            "variables": watches.variables,
        }
