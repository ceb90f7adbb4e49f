"""The editor's breakpoints. Each has one id, and is set on every debugged rank."""

from __future__ import annotations

import asyncio
import copy
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from distdebug.dap.framing import Json
from distdebug.model.errors import UsageError
from distdebug.model.messages.to_worker import BreakpointPlaces
from distdebug.model.process_id import ProcessId
from distdebug.model.snapshot import short_place
from distdebug.mux.client import breakpoint_text
from distdebug.mux.client.paths import EditorPaths
from distdebug.mux.target import rank_names
from distdebug.mux.target.link import RankLink, Refusal, Reply

COMMANDS = ("setBreakpoints", "setFunctionBreakpoints", "setExceptionBreakpoints")
_DEADLINE_SECONDS = 5.0
_LISTS = ("breakpoints", "lines", "distdebugLines")
_NO_RANK = "No rank is debugged yet."
_NO_SUCH_FILE = "Breakpoint in file that does not exist."  # debugpy's words


class _Point(NamedTuple):
    """One breakpoint: as it was asked for, and its state as the editor sees it."""

    wanted: Json
    state: Json  # the id is negative for a breakpoint of the console's, which the editor lacks


_Lines = dict[int, list[_Point]]


@dataclass
class _Group:
    """What one request sets: a file's lines, the functions, or the exception filters."""

    command: str
    arguments: Json
    editors: list[_Point] = field(default_factory=list)
    consoles: list[_Point] = field(default_factory=list)
    lines: _Lines = field(default_factory=dict)  # both kinds, as `by_line` last gave them
    answered: bool = False
    # By debugpy's id: the states that it stands for. debugpy takes only one breakpoint a line.
    placements: dict[tuple[ProcessId, int], list[Json]] = field(default_factory=dict)
    sent: dict[ProcessId, _Lines] = field(default_factory=dict)
    why_missing: str = ""

    @property
    def points(self) -> list[_Point]:
        return [*self.editors, *self.consoles]

    @property
    def states(self) -> list[Json]:
        return [point.state for point in self.points]

    def by_line(self) -> _Lines:
        """A function's breakpoint has no line, and stands under its position in the list."""
        found: _Lines = {}
        is_line = self.command == "setBreakpoints"
        for number, point in enumerate(self.points):
            found.setdefault(point.wanted["line"] if is_line else number, []).append(point)
        return found


class Breakpoints:
    """Owns the editor's breakpoints across runs, and maps each rank's ids to the editor's."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        world_size: int,
        paths: EditorPaths,
        on_change: Callable[[Json], None],
        say: Callable[[str], None],
        on_replace: Callable[[], None],
    ) -> None:
        self.places = BreakpointPlaces({}, [])  # for DataLoader workers that have no debugger yet
        self._on_replace = on_replace
        self._links = links
        self._world_size = world_size
        self._paths = paths
        self._on_change = on_change
        self._say = functools.cache(say)  # editors resend a file's breakpoints at each change
        self._ids = itertools.count(1)
        self._groups: dict[tuple[str, str], _Group] = {}

    async def replace(self, command: str, arguments: Json) -> Json:
        path = arguments["source"].get("path") if command == "setBreakpoints" else ""
        if not isinstance(path, str):
            raise Refusal("breakpoints need a source with a path")
        lines = arguments.get("lines", []) if command == "setBreakpoints" else []
        wanted = arguments.get("breakpoints") or [{"line": n} for n in lines]
        if command == "setExceptionBreakpoints":
            wanted, arguments = [], {"filters": [], **arguments}
        group = self._groups.setdefault((command, path), _Group(command, arguments))
        group.arguments = {name: value for name, value in arguments.items() if name not in _LISTS}
        # The prompt names the lines that it changes, and leaves out the breakpoints on all others.
        changed = arguments.get("distdebugLines") if command == "setBreakpoints" else None
        others = [p for p in group.editors if p.wanted["line"] not in changed] if changed else []
        points = self._with_states(wanted, [] if changed else group.editors, 1)
        sound = [point for point in points if point.state["verified"] or self._check(path, *point)]
        group.editors = others + sound
        self._paths.learn(path)
        await self._update(group)
        states = [point.state for point in points]
        return {} if command == "setExceptionBreakpoints" else {"breakpoints": states}

    async def replace_own(self, path: str, wanted: list[Json]) -> str:
        """Set the console's breakpoints in a file. Returns why the last cannot hit, if so."""
        new = _Group("setBreakpoints", {"source": {"path": path}})
        group = self._groups.setdefault((new.command, path), new)
        points = group.consoles = self._with_states(wanted, group.consoles, -1)
        await self._update(group)
        return str(points[-1].state.get("message", "")).partition("\n")[0] if points else ""

    async def retry_refused(self) -> None:
        """Set again the breakpoints that debugpy has refused, which new settings may allow."""
        replies = []
        for group in self._groups.values():
            if not all(state["verified"] for state in group.states):
                group.sent.clear()
                replies += [self._place(group, link) for link in self._links.values()]
        if replies:
            await asyncio.wait(replies, timeout=_DEADLINE_SECONDS)

    def _with_states(self, wanted: list[Json], before: list[_Point], sign: int) -> list[_Point]:
        """A breakpoint that is in place and unchanged keeps its state, and so is not sent again."""
        kept = {str(point.wanted): point for point in before if point.state["verified"]}

        def new(point: Json) -> _Point:
            state = {"id": sign * next(self._ids), "verified": False, "message": _NO_RANK}
            return _Point(point, state | ({"line": point["line"]} if "line" in point else {}))

        return [kept.pop(str(point)) if str(point) in kept else new(point) for point in wanted]

    async def _update(self, group: _Group) -> None:
        group.answered, group.why_missing, group.lines = False, "", group.by_line()
        self._note_places()
        if replies := [self._place(group, link) for link in self._links.values()]:
            await asyncio.wait(replies, timeout=_DEADLINE_SECONDS)
        self._note_places()  # again, since debugpy moves a breakpoint that is on no statement
        group.answered = True

    def begin_run(self, world_size: int) -> None:
        self._world_size = world_size
        for group in self._groups.values():
            group.placements.clear()

    def withdraw(self) -> None:
        for group in self._groups.values():
            if group.command != "setExceptionBreakpoints":
                for link in self._links.values():
                    link.request(group.command, {**group.arguments, "breakpoints": []})

    def place_all(self, link: RankLink) -> list[Reply]:
        for group in self._groups.values():
            group.sent.pop(link.process, None)
        return [self._place(group, link) for group in self._groups.values()]

    def ids_of(self, process: ProcessId, placements: list[int]) -> list[int]:
        return [s["id"] for n in placements for s in self._states_of(process, n) if s["id"] > 0]

    def ids_at(self, reason: str, frame: Json) -> list[int]:
        """The breakpoints at a frame, for an older debugpy that does not say which it has hit."""
        if reason == "function breakpoint":
            key, field, value = ("setFunctionBreakpoints", ""), "name", frame["name"]
        else:
            key, field, value = ("setBreakpoints", frame["source"]["path"]), "line", frame["line"]
        group = self._groups.get(key) if reason.endswith("breakpoint") else None
        points = group.editors if group else ()
        return [state["id"] for point, state in points if {**point, **state}.get(field) == value]

    def changed(self, process: ProcessId, placed: Json) -> None:
        for state in self._states_of(process, placed.get("id", -1)):
            if _merge(state, placed):
                self._announce(state)

    def _announce(self, state: Json) -> None:
        if state["id"] > 0:
            self._on_change(state)

    def _note_places(self) -> None:
        places = BreakpointPlaces({}, [])
        for (command, path), group in self._groups.items():
            if command == "setFunctionBreakpoints":
                places.functions.extend(point.wanted["name"] for point in group.points)
            elif command == "setExceptionBreakpoints":
                modes = [each["breakMode"] for each in group.arguments.get("exceptionOptions", [])]
                on_raise = "raised" in group.arguments["filters"] or "always" in modes
                places = places._replace(on_raise=on_raise)
            elif lines := [state["line"] for state in group.states]:
                # The editor may be on Windows, and may have the file under a link's name.
                paths = [re.split(r"[/\\]", each) for each in (path, os.path.realpath(path))]
                for name in {"/".join(parts[-count:]) for parts in paths for count in (1, 2)}:
                    places.lines.setdefault(name, []).extend(lines)
        self.places = places
        self._on_replace()

    def _check(self, path: str, point: Json, state: Json) -> bool:
        """Return whether a breakpoint can work. If not, its state and the console say why."""
        try:
            breakpoint_text.for_debugpy(point)
        except UsageError as error:
            state["message"] = str(error)
            place = short_place(path, point["line"]) if path else point.get("name")
            self._say(f"no breakpoint at {place}: {error}")
            return False
        return True

    def _states_of(self, process: ProcessId, placement: int) -> list[Json]:
        found = (group.placements.get((process, placement)) for group in self._groups.values())
        return next(filter(None, found), [])

    def _place(self, group: _Group, link: RankLink) -> Reply:
        arguments = dict(group.arguments)
        numbers = rank_names.numbers(link.rank, link.local_rank, self._world_size)
        bind = functools.partial(rank_names.bind, numbers=numbers)
        lines = now = group.lines
        before, group.sent[link.process] = group.sent.get(link.process), now
        if before and lines and link.can_remove_breakpoints and group.command == "setBreakpoints":
            arguments["distdebugRemoves"] = [
                line for line in before if before[line] != now.get(line)
            ]
            lines = {
                line: points for line, points in lines.items() if before.get(line) != now[line]
            }
        if group.command != "setExceptionBreakpoints":
            arguments["breakpoints"] = [
                breakpoint_text.for_debugpy(
                    breakpoint_text.merged([p.wanted for p in points]), bind
                )
                for points in lines.values()
            ]
        if "exceptionOptions" in arguments:
            arguments["exceptionOptions"] = copy.deepcopy(arguments["exceptionOptions"])
            for option in arguments["exceptionOptions"]:
                if "condition" in (details := option.get("distdebugDetails", {})):
                    details["condition"] = bind(details["condition"])

        def record(reply: Reply) -> None:
            body = reply.result().get("body") or {}
            link.can_remove_breakpoints |= body.get("distdebugCanRemove", False)
            for points, placement in zip(
                lines.values(), body.get("breakpoints") or [], strict=False
            ):
                states = [point.state for point in points]
                group.placements[link.process, placement.get("id")] = states
                if placement.get("message") == _NO_SUCH_FILE:
                    placement["message"] = self._explain_missing(group, body)
                for state in states:
                    if _merge(state, placement) and group.answered:
                        self._announce(state)

        reply = link.request(group.command, arguments)
        reply.add_done_callback(record)
        return reply

    def _explain_missing(self, group: _Group, answer: Json) -> str:
        if not group.why_missing:
            path, folders = group.arguments["source"]["path"], answer.get("distdebugFolders", [])
            group.why_missing = self._paths.explain_missing(path, folders)
            self._say(group.why_missing)
        return group.why_missing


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
