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
_NO_SUCH_FILE = "Breakpoint in file that does not exist."  # debugpy's words
# Run in a rank, this lists its working folder and its import path without Python's own folders.
# Until the script begins, its folder is not on that path, and the script is sys.argv[1].
_LIST_FOLDERS = """(lambda os, sys: '\\n'.join(map(os.path.abspath, [
    '.',
    *(os.path.dirname(script) for script in sys.argv[1:2] if os.path.isfile(script)),
    *(folder for folder in sys.path if not folder.startswith((sys.prefix, sys.base_prefix))),
])))(__import__('os'), __import__('sys'))"""


@dataclass
class _Group:
    """What one request set: a file's lines, the functions, or the exception filters."""

    command: str
    arguments: Json
    states: list[Json]  # the breakpoints, as the editor sees them
    answered: bool = False
    placements: dict[tuple[ProcessId, int], Json] = field(default_factory=dict)  # by debugpy's id
    search: Reply | None = None  # for the job's own copy of a file that it lacks
    why_missing: str = _NO_SUCH_FILE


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
            wanted = []
        states = [
            {"id": next(self._ids), "verified": False, "message": "No rank is debugged yet."}
            | ({"line": point["line"]} if command == "setBreakpoints" else {})
            for point in wanted
        ]
        sound = [pair for pair in zip(wanted, states, strict=True) if self._check(path, *pair)]
        if command == "setExceptionBreakpoints":
            arguments = {"filters": [], **arguments}
            arguments.pop("breakpoints", None)
        else:
            arguments = {**arguments, "breakpoints": [point for point, _ in sound]}
        self._paths.learn(path)
        group = _Group(command, arguments, [state for _, state in sound])
        self._groups[command, path] = group
        self._note_places()
        if replies := [self._place(group, link) for link in self._links.values()]:
            await asyncio.wait(replies, timeout=_DEADLINE_SECONDS)
        if group.search is not None:
            await asyncio.wait([group.search], timeout=_DEADLINE_SECONDS)
        self._note_places()  # again, since debugpy moves a breakpoint that is on no statement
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

    def _note_places(self) -> None:
        places = BreakpointPlaces({}, [])
        for (command, path), group in self._groups.items():
            if command == "setFunctionBreakpoints":
                places.functions.extend(point["name"] for point in group.arguments["breakpoints"])
            elif command == "setExceptionBreakpoints":
                modes = [each["breakMode"] for each in group.arguments.get("exceptionOptions", [])]
                on_raise = "raised" in group.arguments["filters"] or "always" in modes
                places = places._replace(on_raise=on_raise)
            elif group.states:
                # The editor may be on Windows, and may have the file under a link's name.
                paths = [re.split(r"[/\\]", each) for each in (path, os.path.realpath(path))]
                for name in {"/".join(parts[-count:]) for parts in paths for count in (1, 2)}:
                    places.lines.setdefault(name, []).extend(s["line"] for s in group.states)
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

    def _state_of(self, process: ProcessId, placement: int) -> Json | None:
        found = (group.placements.get((process, placement)) for group in self._groups.values())
        return next(filter(None, found), None)

    def _place(self, group: _Group, link: RankLink) -> Reply:
        arguments = dict(group.arguments)
        numbers = rank_names.numbers(link.rank, link.local_rank, self._world_size)
        bind = functools.partial(rank_names.bind, numbers=numbers)
        if "breakpoints" in arguments:
            arguments["breakpoints"] = [
                breakpoint_text.for_debugpy(point, bind) for point in arguments["breakpoints"]
            ]
        if "exceptionOptions" in arguments:
            arguments["exceptionOptions"] = copy.deepcopy(arguments["exceptionOptions"])
            for option in arguments["exceptionOptions"]:
                if "condition" in (details := option.get("distdebugDetails", {})):
                    details["condition"] = bind(details["condition"])

        def record(reply: Reply) -> None:
            placed = (reply.result().get("body") or {}).get("breakpoints") or []
            for state, placement in zip(group.states, placed, strict=False):
                group.placements[link.process, placement.get("id")] = state
                if placement.get("message") == _NO_SUCH_FILE:
                    group.search = group.search or self._search(group, link)
                    placement["message"] = group.why_missing
                if _merge(state, placement) and group.answered:
                    self._on_change(state)

        reply = link.request(group.command, arguments)
        reply.add_done_callback(record)
        return reply

    def _search(self, group: _Group, link: RankLink) -> Reply:
        """Find out where the job has its code, and give that as the reason for a missing file."""

        def explain(reply: Reply) -> None:
            listed = reply.result()["body"]["result"] if reply.result().get("success") else ""
            path = group.arguments["source"]["path"]
            group.why_missing = self._paths.explain_missing(path, listed.splitlines())
            for state in group.states if self._groups[group.command, path] is group else ():
                if state.get("message") == _NO_SUCH_FILE:
                    state["message"] = group.why_missing
                    self._say(group.why_missing)
                    if group.answered:
                        self._on_change(state)

        whole = {"context": "clipboard", "format": {"rawString": True}}
        reply = link.request("evaluate", {"expression": _LIST_FOLDERS, **whole})
        reply.add_done_callback(explain)
        return reply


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
