"""The scope `Across ranks`: each local of a frame, compared with that frame on the other ranks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Set
from dataclasses import dataclass

from distdebug.dap.framing import Json
from distdebug.diagnosis import differences
from distdebug.diagnosis.differences_text import MAX_LISTED, describe, summarize
from distdebug.model.ranks import name_ranks
from distdebug.model.wire import ACROSS_RANKS
from distdebug.mux.console.compare import Comparer, Frames
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.inspection import FrameRef, Inspection
from distdebug.mux.target.link import Refusal


@dataclass(frozen=True)
class _Row:
    """An expandable row for one local, or with no name, the scope itself."""

    frame: FrameRef
    name: str = ""
    differing: tuple[tuple[str, str], ...] = ()


class AcrossRanks:
    """Owns the `Across ranks` scope, and passes requests for other scopes to `Inspection`."""

    def __init__(
        self,
        inspection: Inspection,
        comparer: Comparer,
        stepping: SteppingRules,
        world_size: int,
        refresh: Callable[[], None],
    ) -> None:
        self._inspection = inspection
        self._comparer = comparer
        self._stepping = stepping
        self._world_size = world_size
        self._refresh = refresh
        # The thread and the stop that the scope was last shown for, and the ranks that it covered.
        self._shown: tuple[ThreadKey, object, Set[int]] | None = None

    async def scopes(self, arguments: Json) -> Json:
        body = await self._inspection.by_reference("scopes", arguments)
        if body["scopes"] and self._world_size > 1:
            thread, frame = self._inspection.frame(arguments["frameId"])
            number = self._inspection.references.issue(thread, _Row(frame))
            # Mark the scope as expensive, so that editors read it only when the user opens it.
            body["scopes"].append(
                {"name": ACROSS_RANKS, "variablesReference": number, "expensive": True}
            )
        return body

    async def variables(self, arguments: Json) -> Json:
        thread, row = self._inspection.references.resolve(arguments["variablesReference"])
        if not isinstance(row, _Row):
            return await self._inspection.by_reference("variables", arguments)
        stop = self._stepping.stops.get(thread)
        frames = await self._inspection.frames_like(thread, row.frame, exactly=True)
        if row.name:
            return {"variables": await self._by_rank(frames, row)}
        self._shown = (thread, stop, {key.rank for key in frames})
        if len(frames) < 2:
            return {
                "variables": [read_only("(nothing to compare)", self._comparer.why_alone(frames))]
            }
        found, ranks = await self._comparer.locals(frames)
        if self._stepping.stops.get(thread) is not stop:
            raise StaleId
        among = f" (among {name_ranks(ranks)})" if len(ranks) < self._world_size else ""
        places = {stop.place for key, stop in self._stepping.stops.items() if key in frames}
        elsewhere = self._comparer.apart(frames)
        listed = [read_only("(where)", elsewhere)] if elsewhere else []
        for name, findings in found.items():
            parts = differences.by_suspicion(findings)[:MAX_LISTED]
            differing = tuple((name + f.path, describe(f)) for f in parts if f.path)
            number = self._inspection.references.issue(thread, _Row(row.frame, name, differing))
            apart = " (the ranks are on different lines)" if parts and len(places) > 1 else ""
            listed.append(read_only(name, summarize(findings) + among + apart, number))
        return {"variables": listed}

    def rank_stopped(self, rank: int) -> None:
        """Refresh the scope for a late rank: editors read a frame once, at the first stop."""
        if self._shown is not None:
            thread, stop, ranks = self._shown
            if self._stepping.stops.get(thread) is stop and rank not in ranks:
                self._shown = None
                self._refresh()

    async def _by_rank(self, frames: Frames, row: _Row) -> list[Json]:
        async def one(thread: ThreadKey, frame: int) -> Json:
            arguments = {"expression": row.name, "frameId": frame, "context": "watch"}
            try:
                body = await self._inspection.ask(thread, "evaluate", arguments)
            except Refusal as error:
                return read_only(f"rank {thread.rank}", str(error))
            number = self._inspection.translate(thread, body).get("variablesReference", 0)
            return read_only(f"rank {thread.rank}", body["result"], number)

        values = await asyncio.gather(*(one(key, frames[key]) for key in sorted(frames)))
        return [*values, *(read_only(path, text) for path, text in row.differing)]


def read_only(name: str, value: str, reference: int = 0) -> Json:
    hint = {"attributes": ["readOnly"]}
    return {"name": name, "value": value, "variablesReference": reference, "presentationHint": hint}
