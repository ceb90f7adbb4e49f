"""Reads the variables of a rank that waits in a collective or a library, over its probe channel."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from distdebug.dap.framing import Json
from distdebug.model.messages.answers import FrameContents
from distdebug.model.messages.to_rank import ReadFrame
from distdebug.model.snapshot import Frame
from distdebug.model.viewing import Viewing
from distdebug.mux.console.across_ranks import AcrossRanks, read_only
from distdebug.mux.stepping.effects import MAIN, ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.inspection import FrameRef, Inspection, matching_depth
from distdebug.mux.target.link import NoAnswer, Refusal
from distdebug.mux.target.threads import Threads

_DEADLINE_SECONDS = 10.0

Ask = Callable[[int, ReadFrame], "asyncio.Future[FrameContents | None]"]


@dataclass(frozen=True)
class _Locals:
    frame: FrameRef


class BlockedFrames:
    """Owns the scopes of ranks that wait in a collective, and passes others to `AcrossRanks`."""

    def __init__(
        self,
        inspection: Inspection,
        across: AcrossRanks,
        threads: Threads,
        stepping: SteppingRules,
        ask: Ask,
    ) -> None:
        self._inspection = inspection
        self._across = across
        self._threads = threads
        self._stepping = stepping
        self._ask = ask

    def wait_of(self, thread: ThreadKey) -> str | None:
        """Describe the thread's wait, if it is not stopped and only the probe can read it."""
        snapshot = self._threads.snapshots.get(thread.rank)
        is_free = thread.id == MAIN and thread not in self._stepping.stops
        if is_free and snapshot and snapshot.blocked_in and snapshot.stack:
            return f"waiting in {snapshot.blocked_in.name}"
        if is_free and snapshot and snapshot.is_stuck and snapshot.stack and not snapshot.is_held:
            innermost = snapshot.stack[0]
            return f"waiting in {innermost.function if innermost.library else 'a native call'}"
        return None

    async def evaluate(self, thread: ThreadKey, like: FrameRef | None, arguments: Json) -> str:
        expression = self._inspection.bind(thread, arguments["expression"]).strip()
        is_raw = bool((arguments.get("format") or {}).get("rawString"))
        return (await self._read(thread, like, expression, is_raw)).text

    async def view(
        self, thread: ThreadKey, like: FrameRef, expression: str, viewing: Viewing
    ) -> str:
        return (await self._read(thread, like, expression, viewing=viewing)).text

    def note_on(self, thread: ThreadKey, like: FrameRef | None) -> str:
        """Describe a rank's wait, and name its function if that is not the selected one."""
        function, wait = self._frame_like(thread, like)[1].function, str(self.wait_of(thread))
        return wait if self.is_in(thread, like) else f"in {function}, {wait}"

    def is_in(self, thread: ThreadKey, like: FrameRef | None) -> bool:
        return like is None or like.function == self._frame_like(thread, like)[1].function

    async def scopes(self, arguments: Json) -> Json:
        thread, frame = self._inspection.frame(arguments["frameId"])
        if frame.id is not None:
            return await self._across.scopes(arguments)
        if not self.wait_of(thread):
            return {"scopes": []}
        number = self._inspection.references.issue(thread, _Locals(frame))
        return {"scopes": [{"name": "Locals", "variablesReference": number, "expensive": False}]}

    async def variables(self, arguments: Json) -> Json:
        thread, scope = self._inspection.references.resolve(arguments["variablesReference"])
        if not isinstance(scope, _Locals):
            return await self._across.variables(arguments)
        values = (await self._read(thread, scope.frame, None)).values or {}
        return {"variables": [read_only(name, text) for name, text in values.items()]}

    def _frame_like(self, thread: ThreadKey, like: FrameRef | None) -> tuple[int, Frame]:
        shown = self._inspection.snapshot_stack(thread)
        places = [(frame.function, self._inspection.paths.mapped(frame.file)) for _, frame in shown]
        return shown[matching_depth(places, like) or 0]

    async def _read(
        self,
        thread: ThreadKey,
        like: FrameRef | None,
        expression: str | None,
        is_raw: bool = False,
        viewing: Viewing | None = None,
    ) -> FrameContents:
        if not self.wait_of(thread):
            raise Refusal("it has moved on since")
        reply = self._ask(
            thread.rank, ReadFrame(*self._frame_like(thread, like), expression, is_raw, viewing)
        )
        if not (await asyncio.wait([reply], timeout=_DEADLINE_SECONDS))[0]:
            raise NoAnswer(f"no answer in {_DEADLINE_SECONDS:g} s")
        if (contents := reply.result()) is None or contents.error:
            raise Refusal(contents.error if contents else "it has ended")
        return contents
