"""The editor's breakpoints. Each has one id, and is set on every debugged rank."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from distdebug.dap.framing import Json
from distdebug.model.process_id import ProcessId
from distdebug.mux.target import rank_names
from distdebug.mux.target.link import RankLink, Refusal, Reply

COMMANDS = ("setBreakpoints", "setFunctionBreakpoints", "setExceptionBreakpoints")
_DEADLINE_SECONDS = 5.0


@dataclass
class _Group:
    """What one request set: a file's lines, the functions, or the exception filters."""

    command: str
    arguments: Json
    states: list[Json]  # the breakpoints, as the editor sees them
    answered: bool = False
    placements: dict[tuple[ProcessId, int], Json] = field(default_factory=dict)  # by debugpy's id


class Breakpoints:
    """Owns the editor's breakpoints across runs, and maps each rank's ids to the editor's."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        world_size: int,
        on_change: Callable[[Json], None],
    ) -> None:
        self._links = links
        self._world_size = world_size
        self._on_change = on_change
        self._ids = itertools.count(1)
        self._groups: dict[tuple[str, str], _Group] = {}

    async def replace(self, command: str, arguments: Json) -> Json:
        path = arguments["source"].get("path") if command == "setBreakpoints" else ""
        if not isinstance(path, str):
            raise Refusal("breakpoints need a source with a path")
        lines = arguments.get("lines", []) if command == "setBreakpoints" else []
        wanted = arguments.get("breakpoints") or [{"line": n} for n in lines]
        if command == "setExceptionBreakpoints":
            arguments = {"filters": [], **arguments}
        else:
            arguments = {**arguments, "breakpoints": wanted}
        states = [
            {"id": next(self._ids), "verified": False, "message": "No rank is debugged yet."}
            | ({"line": point["line"]} if path else {})
            for point in wanted
        ]
        group = self._groups[command, path] = _Group(command, arguments, states)
        if replies := [self._place(group, link) for link in self._links.values()]:
            await asyncio.wait(replies, timeout=_DEADLINE_SECONDS)
        group.answered = True
        return {} if command == "setExceptionBreakpoints" else {"breakpoints": states}

    def begin_run(self, world_size: int) -> None:
        self._world_size = world_size
        for group in self._groups.values():
            group.placements.clear()

    def withdraw(self) -> None:
        for group in self._groups.values():
            if "breakpoints" in group.arguments:
                for link in self._links.values():
                    link.request(group.command, {**group.arguments, "breakpoints": []})

    def place_all(self, link: RankLink) -> list[Reply]:
        return [self._place(group, link) for group in self._groups.values()]

    def ids_of(self, process: ProcessId, placements: list[int]) -> list[int]:
        return [
            state["id"] for n in placements if (state := self._state_of(process, n)) is not None
        ]

    def ids_at(self, reason: str, frame: Json) -> list[int]:
        """The breakpoints at a frame, for an older debugpy that does not say which it has hit."""
        if reason == "function breakpoint":
            key, field, value = ("setFunctionBreakpoints", ""), "name", frame["name"]
        else:
            key, field, value = ("setBreakpoints", frame["source"]["path"]), "line", frame["line"]
        group = self._groups.get(key) if reason.endswith("breakpoint") else None
        points = zip(group.arguments["breakpoints"], group.states, strict=True) if group else ()
        return [state["id"] for point, state in points if {**point, **state}.get(field) == value]

    def changed(self, process: ProcessId, placed: Json) -> None:
        if (state := self._state_of(process, placed.get("id", -1))) and _merge(state, placed):
            self._on_change(state)

    def _state_of(self, process: ProcessId, placement: int) -> Json | None:
        found = (group.placements.get((process, placement)) for group in self._groups.values())
        return next(filter(None, found), None)

    def _place(self, group: _Group, link: RankLink) -> Reply:
        arguments = dict(group.arguments)
        if "breakpoints" in arguments:
            arguments["breakpoints"] = [
                self._for_rank(p, link.rank, link.local_rank) for p in arguments["breakpoints"]
            ]

        def record(reply: Reply) -> None:
            placed = (reply.result().get("body") or {}).get("breakpoints") or []
            for state, placement in zip(group.states, placed, strict=False):
                group.placements[link.process, placement.get("id")] = state
                if _merge(state, placement) and group.answered:
                    self._on_change(state)

        reply = link.request(group.command, arguments)
        reply.add_done_callback(record)
        return reply

    def _for_rank(self, point: Json, rank: int, local_rank: int) -> Json:
        point, numbers = dict(point), rank_names.numbers(rank, local_rank, self._world_size)
        if point.get("condition"):
            point["condition"] = rank_names.bind(point["condition"], numbers)
        if point.get("logMessage"):
            point["logMessage"] = rank_names.bind_log_message(point["logMessage"], numbers)
        return point


def _merge(state: Json, placement: Json) -> bool:
    """Merge one rank's placement into a breakpoint's state, and return whether that changed.

    A breakpoint stays verified once any rank has verified it.
    """
    if state["verified"] and not placement.get("verified"):
        return False
    before = dict(state)
    state.pop("message", None)
    state.update({key: value for key, value in placement.items() if key != "id"})
    return state != before
