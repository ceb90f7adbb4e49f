"""The prompt's numbered breakpoints, and the commands that change them."""

from __future__ import annotations

import asyncio
import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.model import user_code
from distdebug.model.commands import in_condition
from distdebug.model.module_paths import name_some
from distdebug.model.python_text import is_python
from distdebug.model.ranks import as_count
from distdebug.model.snapshot import short_place
from distdebug.terminal import places, scopes
from distdebug.terminal.view import View, path_of

_LINE = re.compile(r"[0-9]{1,9}")
# Run in a rank, this lists its import path, and then the file of each module that it has loaded.
_LIST_PATHS = """(lambda os, sys: '\\n'.join([
    *map(os.path.abspath, sys.path),
    *(f for m in list(sys.modules.values()) if issubclass(type(m), type(os))
      if type(f := object.__getattribute__(m, '__dict__').get('__file__')) is str),
]))(__import__('os'), __import__('sys'))"""
_tokens = itertools.count(os.getpid() << 20)  # ranks outlive a prompt, and count hits by these


@dataclass
class Breakpoint:
    """One breakpoint that the user has set at the prompt."""

    number: int
    path: str
    line: int
    condition: str = ""
    is_temporary: bool = False
    is_enabled: bool = True
    module: str = ""  # the one module that it stops in
    in_module: str = ""  # the condition that tells that module from others
    ignoring: str = ""  # the condition that counts the hits to ignore

    @property
    def key(self) -> tuple[str, int, str]:
        return self.path, self.line, self.in_module

    @property
    def as_sent(self) -> Json:
        tests = list(filter(None, [self.in_module, self.condition, self.ignoring]))
        whole = " and ".join(f"({test}\n)" for test in tests) if tests[1:] else "".join(tests)
        return {"line": self.line, "condition": whole or None}

    def __str__(self) -> str:
        kind = "temporary breakpoint" if self.is_temporary else "breakpoint"
        text = f"{kind} {self.number} at {short_place(self.path, self.line)}"
        if self.module:
            text += f", in {self.module}"
        if self.condition:
            text += f", if {self.condition}"
        return text if self.is_enabled else f"{text} (disabled)"


class Breakpoints:
    """Owns the prompt's breakpoints, and keeps the launcher's copy of them up to date."""

    def __init__(self, view: View, show: Callable[[str], None]) -> None:
        self._view = view
        self._show = show
        self._numbers = itertools.count(1)
        self._points: dict[tuple[str, int, str], Breakpoint] = {}
        self._passing: dict[str, list[int]] = {}  # by file: the lines where `until` stops
        self._spent: set[str] = set()  # files with a temporary breakpoint that has been hit
        self._texts: dict[str, list[str]] = {}  # each file's text, as our line numbers refer to it

    @property
    def any_enabled(self) -> bool:
        return any(point.is_enabled for point in self._points.values())

    async def follow_edits(self) -> None:
        """Before a new run, move each breakpoint to where its line is now, as an editor does."""
        points, self._points, texts = self._points, {}, self._texts
        self._texts = {path: _lines(path) for path, _, _ in points}
        for point in points.values():
            line = _moved(point.line, texts[point.path], self._texts[point.path])
            if line != point.line:
                point.line = line
                self._show(f"{point}, where its line is now")
            self._points[point.key] = point
        files = self._spent | self._passing.keys() | self._texts.keys()
        self._spent, self._passing = set(), {}
        await asyncio.gather(*map(self._place, files))

    def at(self, path: str, line: int, module: str = "") -> Breakpoint | None:
        """Of several on the line, an enabled one: that of `module`, or else that of no module."""
        place = (os.path.realpath(path), line)
        here = [point for key, point in self._points.items() if key[:2] == place]
        return max(
            here, key=lambda p: (p.is_enabled, p.module == module, not p.module), default=None
        )

    def note_hit(self, point: Breakpoint) -> None:
        """Delete a temporary breakpoint that was hit.

        The ranks keep it until the next move, so that slower ranks stop there too.
        """
        if point.is_temporary:
            del self._points[point.key]
            self._spent.add(point.path)

    async def before_moving(self, path: str = "", passing: Iterable[int] = ()) -> None:
        """Clear used temporary breakpoints from the ranks, and set `until`'s at lines `passing`."""
        files = self._spent | self._passing.keys()
        self._spent, self._passing = set(), {os.path.realpath(path): list(passing)} if path else {}
        for file in files | self._passing.keys():
            await self._place(file)

    async def add(self, argument: str, is_temporary: bool = False) -> None:
        if not argument:
            points = sorted(self._points.values(), key=lambda point: point.number)
            self._show("\n".join(map(str, points)) or "there are no breakpoints")
            return
        place = await self._read_place(argument)
        _check(place.condition)
        for point in await self._find(place):
            point.condition, point.is_temporary = place.condition, is_temporary
            path, line, before = point.path, point.line, dict(self._points)
            if path not in self._texts:
                self._texts[path] = _lines(path)
            self._points[point.key] = point
            placed = (await self._place(path, line))[line]
            if not placed.get("verified"):
                self._points = before
                await self._place(path, line)
                raise CommandError(_why_not(point, placed))
            if placed.get("line", line) != line:  # debugpy moved it off a line with no code
                point.line = placed["line"]
                self._points = {**before, point.key: point}
                await self._place(path, line, point.line)
            replaced = before.get(point.key)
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
            lines = {(found.path, found.line) for found in await self._find(place)}
            points = [point for key, point in self._points.items() if key[:2] in lines]
        else:
            points = self._numbered(argument) if argument else list(self._points.values())
        for point in points:
            del self._points[point.key]
        await self._place_each(points)
        self._show(
            "\n".join(f"deleted {point}" for point in points) or "there is no such breakpoint"
        )

    async def set_condition(self, argument: str) -> None:
        number, _, condition = argument.partition(" ")
        _check(condition.strip())
        for point in (points := self._numbered(number)):
            point.condition = condition.strip()
        await self._changed(points)

    async def ignore(self, argument: str) -> None:
        number, _, rest = argument.partition(" ")
        (point, *more), count = self._numbered(number), as_count(rest.strip() or "0")
        if more or count is None:
            raise CommandError("write `ignore N COUNT`, as in `ignore 1 40`")
        point.ignoring = in_condition("is_past", next(_tokens), count) if count else ""
        await self._place_each([point])
        times = "time" if count == 1 else f"{count} times"
        outcome = f"passes it the next {times}" if count else "stops there the next time"
        self._show(f"{point}; each rank {outcome}")

    async def enable(self, argument: str, is_enabled: bool = True) -> None:
        for point in (points := self._numbered(argument)):
            point.is_enabled = is_enabled
        await self._changed(points)

    async def disable(self, argument: str) -> None:
        await self.enable(argument, is_enabled=False)

    async def _changed(self, points: list[Breakpoint]) -> None:
        await self._place_each(points)
        self._show("\n".join(map(str, points)))

    async def _place_each(self, points: list[Breakpoint]) -> None:
        for path in {point.path for point in points}:
            await self._place(path, *(point.line for point in points if point.path == path))

    def _numbered(self, argument: str) -> list[Breakpoint]:
        known = {str(point.number): point for point in self._points.values()}
        numbers = list(dict.fromkeys(argument.replace(",", " ").split()))
        if unknown := [number for number in numbers or ["?"] if number not in known]:
            raise CommandError(f"there is no breakpoint {unknown[0]}; `b` lists them")
        return [known[number] for number in numbers]

    async def _place(self, path: str, *lines: int) -> dict[int, Json]:
        """Send a file's breakpoints, or those at `lines`. Returns the answer for each line."""
        points = [p for p in self._points.values() if not lines or p.line in lines]
        wanted = [point.as_sent for point in points if point.path == path and point.is_enabled]
        wanted += [{"line": n} for n in self._passing.get(path, ()) if not lines or n in lines]
        answer = await self._view.connection.call(
            "setBreakpoints", source={"path": path}, breakpoints=wanted, distdebugLines=lines
        )
        return {w["line"]: placed for w, placed in zip(wanted, answer["breakpoints"], strict=True)}

    async def _read_place(self, text: str) -> places.Place:
        """Read a place, and put the real path of its file in it."""
        stack = await self._view.stack(self._view.thread)
        folders = ["", *(os.path.dirname(path_of(frame)) for frame in stack)]
        place = places.read(text, lambda name: bool(_locate(name, folders)))
        if ":" not in text or _locate(place.file, folders):
            return place._replace(file=_locate(place.file, folders))
        paths = await self._ranks_paths()
        folders += filter(os.path.isdir, (path for path in paths if not path.endswith(".py")))
        place = places.read(text, lambda name: bool(_locate(name, folders) or _loaded(name, paths)))
        if not place.file or _locate(place.file, folders):
            return place._replace(file=_locate(place.file, folders))
        if len(files := _loaded(place.file, paths)) > 1:
            names = name_some(user_code.in_package(os.path.relpath(file)) for file in files)
            raise CommandError(
                f"several loaded files are called {place.file}; write one of {names}"
            )
        if not files:
            raise CommandError(
                f"there is no file {place.file} here, beside the script, or on its sys.path"
            )
        return place._replace(file=files[0])

    async def _find(self, place: places.Place) -> list[Breakpoint]:
        """Resolve a line, a function or a module to breakpoints that have no number yet."""
        file, name = place.file, place.target
        path = file or os.path.realpath(path_of(await self._view.frame()))
        if _LINE.fullmatch(name):
            if not 1 <= int(name) <= (count := scopes.line_count(scopes.read(path))):
                raise CommandError(f"{os.path.basename(path)} has lines 1 to {count}")
            return [Breakpoint(0, path, int(name))]
        if lines := scopes.entry_lines(scopes.read(path), name):
            return [
                Breakpoint(0, path, n) for n in ([lines[name]] if name in lines else lines.values())
            ]
        if file:
            raise CommandError(f"there is no function {name} in {os.path.basename(file)}")
        frame = (await self._view.frame())["id"]
        found = await self._view.connection.call("distdebugPlace", expression=name, frameId=frame)
        if "package" in found:
            self._show(f"{found['package']} now counts as your code")
        point = Breakpoint(0, os.path.realpath(found["path"]), found["line"])
        point.module, point.in_module = found.get("module", ""), found.get("condition", "")
        return [point]

    async def _ranks_paths(self) -> list[str]:
        options: Json = {"context": "clipboard", "format": {"rawString": True}}
        try:
            return (await self._view.evaluate(_LIST_PATHS, **options)).split("\n")
        except CommandError:
            return []


def _loaded(name: str, files: list[str]) -> list[str]:
    """The files whose paths end with `name`. Installed ones count only if no other does."""
    found = [file for file in files if file.endswith((f"/{name}", f"/{name}.py"))] if name else []
    own = list(filter(user_code.is_users, found))
    return sorted({os.path.realpath(file) for file in own or found if os.path.isfile(file)})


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
        package = user_code.package_of(point.path) if user_code.is_installed(point.path) else ""
        either = f", or `libraries {package}`," if package else ""
        reason = f"it is in a library; type `libraries on`{either} first"
    return f"no breakpoint at {short_place(point.path, point.line)}: {reason}"
