"""The prompt's numbered breakpoints, and the commands that change them."""

from __future__ import annotations

import ast
import asyncio
import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.model.python_text import is_python
from distdebug.model.snapshot import short_place
from distdebug.terminal import places, scopes
from distdebug.terminal.view import View, path_of

_LINE = re.compile(r"[0-9]{1,9}")
_DEFINED_AT = (
    "(lambda code: (code.co_filename, code.co_firstlineno))"
    "(__import__('inspect').unwrap({}).__code__)"
)


@dataclass
class Breakpoint:
    """One breakpoint that the user has set at the prompt."""

    number: int
    path: str
    line: int
    condition: str = ""
    is_temporary: bool = False
    is_enabled: bool = True

    def __str__(self) -> str:
        kind = "temporary breakpoint" if self.is_temporary else "breakpoint"
        text = f"{kind} {self.number} at {short_place(self.path, self.line)}"
        if self.condition:
            text += f", if {self.condition}"
        return text if self.is_enabled else f"{text} (disabled)"


class Breakpoints:
    """Owns the prompt's breakpoints, and keeps the launcher's copy of them up to date."""

    def __init__(self, view: View, show: Callable[[str], None]) -> None:
        self._view = view
        self._show = show
        self._numbers = itertools.count(1)
        self._points: dict[tuple[str, int], Breakpoint] = {}
        self._passing: dict[str, list[int]] = {}  # by file: the lines where `until` stops
        self._spent: set[str] = set()  # files with a temporary breakpoint that has been hit
        self._texts: dict[str, list[str]] = {}  # each file's text, as our line numbers refer to it

    @property
    def any_enabled(self) -> bool:
        return any(point.is_enabled for point in self._points.values())

    async def follow_edits(self) -> None:
        """Before a new run, move each breakpoint to where its line is now, as an editor does."""
        points, self._points, texts = self._points, {}, self._texts
        self._texts = {path: _lines(path) for path, _ in points}
        for point in points.values():
            line = _moved(point.line, texts[point.path], self._texts[point.path])
            if line != point.line:
                point.line = line
                self._show(f"{point}, where its line is now")
            self._points[point.path, line] = point
        files = self._spent | self._passing.keys() | self._texts.keys()
        self._spent, self._passing = set(), {}
        await asyncio.gather(*map(self._place, files))

    def at(self, path: str, line: int) -> Breakpoint | None:
        return self._points.get((os.path.realpath(path), line))

    def note_hit(self, point: Breakpoint) -> None:
        """Delete a temporary breakpoint that was hit.

        The ranks keep it until the next move, so that slower ranks stop there too.
        """
        if point.is_temporary:
            del self._points[point.path, point.line]
            self._spent.add(point.path)

    async def before_moving(self, path: str = "", passing: Iterable[int] = ()) -> None:
        """Clear used temporary breakpoints from the ranks, and set `until`'s at lines `passing`."""
        files = self._spent | self._passing.keys()
        self._spent, self._passing = set(), {os.path.realpath(path): list(passing)} if path else {}
        for file in files | self._passing.keys():
            await self._place(file)

    async def place_all(self) -> None:
        for path in {path for path, _ in self._points}:
            await self._place(path)

    async def add(self, argument: str, is_temporary: bool = False) -> None:
        if not argument:
            points = sorted(self._points.values(), key=lambda point: point.number)
            self._show("\n".join(map(str, points)) or "there are no breakpoints")
            return
        place = await self._read_place(argument)
        _check(place.condition)
        for path, line in await self._find(place):
            point = Breakpoint(0, path, line, place.condition, is_temporary)
            before = dict(self._points)
            if path not in self._texts:
                self._texts[path] = _lines(path)
            self._points[path, line] = point
            placed = (await self._place(path))[line]
            if not placed.get("verified"):
                self._points = before
                await self._place(path)
                raise CommandError(_why_not(point, placed))
            if placed.get("line", line) != line:  # debugpy moved it off a line with no code
                del self._points[path, line]
                if before.get((path, line)):
                    self._points[path, line] = before[path, line]
                point.line = placed["line"]
                self._points[path, point.line] = point
                await self._place(path)
            replaced = before.get((path, point.line))
            point.number = replaced.number if replaced else next(self._numbers)
            why_moved = f", since line {line} has no code" if point.line != line else ""
            self._show(f"{point}{why_moved}")

    async def add_temporary(self, argument: str) -> None:
        await self.add(argument, is_temporary=True)

    async def clear(self, argument: str) -> None:
        if ":" in argument:
            place = await self._read_place(argument)
            if place.condition:
                raise CommandError("write `cl FILE:LINE` for one place, or `cl N ...`")
            points = [self._points[key] for key in await self._find(place) if key in self._points]
        else:
            points = self._numbered(argument) if argument else list(self._points.values())
        for point in points:
            del self._points[point.path, point.line]
            await self._place(point.path)
        self._show(
            "\n".join(f"deleted {point}" for point in points) or "there is no such breakpoint"
        )

    async def set_condition(self, argument: str) -> None:
        number, _, condition = argument.partition(" ")
        _check(condition.strip())
        for point in self._numbered(number):
            point.condition = condition.strip()
            await self._changed(point)

    async def enable(self, argument: str, is_enabled: bool = True) -> None:
        for point in self._numbered(argument):
            point.is_enabled = is_enabled
            await self._changed(point)

    async def disable(self, argument: str) -> None:
        await self.enable(argument, is_enabled=False)

    async def _changed(self, point: Breakpoint) -> None:
        await self._place(point.path)
        self._show(str(point))

    def _numbered(self, argument: str) -> list[Breakpoint]:
        known = {str(point.number): point for point in self._points.values()}
        numbers = list(dict.fromkeys(argument.replace(",", " ").split()))
        if unknown := [number for number in numbers or ["?"] if number not in known]:
            raise CommandError(f"there is no breakpoint {unknown[0]}; `b` lists them")
        return [known[number] for number in numbers]

    async def _place(self, path: str) -> dict[int, Json]:
        """Send a file's breakpoints to the launcher, and return its answer for each line."""
        wanted: dict[int, Json] = {
            point.line: {"line": point.line, "condition": point.condition or None}
            for point in self._points.values()
            if point.path == path and point.is_enabled
        }
        wanted.update({line: {"line": line} for line in self._passing.get(path, ())})
        answer = await self._view.connection.call(
            "setBreakpoints", source={"path": path}, breakpoints=list(wanted.values())
        )
        return dict(zip(wanted, answer["breakpoints"], strict=True))

    async def _read_place(self, text: str) -> places.Place:
        """Read a place, and put the real path of its file in it."""
        stack = await self._view.stack(self._view.thread)
        folders = ["", *(os.path.dirname(path_of(frame)) for frame in stack)]
        place = places.read(text, lambda name: bool(_locate(name, folders)))
        if ":" in text and not _locate(place.file, folders):
            folders += await self._import_path()
            place = places.read(text, lambda name: bool(_locate(name, folders)))
        if place.file and not _locate(place.file, folders):
            raise CommandError(
                f"there is no file {place.file} here, beside the script, or on its sys.path"
            )
        return place._replace(file=_locate(place.file, folders))

    async def _find(self, place: places.Place) -> list[tuple[str, int]]:
        """Resolve a line or a function to pairs of a path and a line."""
        file, name = place.file, place.target
        path = file or os.path.realpath(path_of(await self._view.frame()))
        if _LINE.fullmatch(name):
            count = scopes.extent(scopes.read(path), "", 0)[1]
            if not 1 <= int(name) <= count:
                raise CommandError(f"{os.path.basename(path)} has lines 1 to {count}")
            return [(path, int(name))]
        lines = scopes.entry_lines(scopes.read(path), name)
        if not lines and not file:
            try:
                answer = await self._view.evaluate(_DEFINED_AT.format(name), context="clipboard")
                defined_in, first = ast.literal_eval(answer)
                path = os.path.realpath(defined_in)
                lines = scopes.entry_lines(scopes.read(path), defined_at=first)
            except (CommandError, ValueError, SyntaxError):
                pass
        if not lines:
            raise CommandError(f"there is no function {name} yet; write FILE:LINE or FILE:FUNCTION")
        return [(path, line) for line in ([lines[name]] if name in lines else lines.values())]

    async def _import_path(self) -> list[str]:
        try:
            code = "'\\n'.join(map(__import__('os').path.abspath, __import__('sys').path))"
            answer = await self._view.evaluate(code, format={"rawString": True})
        except CommandError:
            return []
        return answer.split("\n")


def _locate(name: str, folders: list[str]) -> str:
    """Return the real path of the file that the user means, or an empty string."""
    if name and "\0" not in name:
        for folder, suffix in itertools.product(folders, ("", ".py")):
            if os.path.isfile(path := os.path.join(folder, os.path.expanduser(name) + suffix)):
                return os.path.realpath(path)
    return ""


def _lines(path: str) -> list[str]:
    try:
        return [line.strip() for line in scopes.read(path).split("\n")]
    except CommandError:
        return []


def _moved(line: int, old: list[str], new: list[str]) -> int:
    """Map a line number from the old text to the new. A deleted line maps to the next one."""
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if start < line <= end and new:
            return min(new_start + min(line - start, max(new_end - new_start, 1)), len(new))
    return line


def _check(condition: str) -> None:
    if condition and not is_python(condition, "eval"):
        raise CommandError(f"the condition is not a Python expression: {condition}")


def _why_not(point: Breakpoint, placed: Json) -> str:
    reason = str(placed.get("message") or "no rank accepts it").partition("\n")[0]
    if "filters" in reason:
        reason = "it is in a library; type `libraries on` first"
    return f"no breakpoint at {short_place(point.path, point.line)}: {reason}"
