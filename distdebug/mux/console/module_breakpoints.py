"""Places breakpoints on modules and loaded functions, and owns those of the console's `break`."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

from distdebug.dap.framing import Json
from distdebug.model import user_code
from distdebug.model.commands import in_condition
from distdebug.model.python_text import is_python
from distdebug.model.snapshot import short_place
from distdebug.mux.console.frame_calls import FrameCalls, ask_all
from distdebug.mux.target.breakpoints import Breakpoints
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import Refusal

_numbers = itertools.count(1)  # shared by all sessions, since ranks remember the modules by number


class Places:
    """Asks the stopped ranks which code a name stands for."""

    def __init__(
        self,
        inspection: Inspection,
        frame_calls: FrameCalls,
        debug_package: Callable[[str], Awaitable[None]],
    ) -> None:
        self._inspection = inspection
        self._frame_calls = frame_calls
        self._debug_package = debug_package

    async def find(self, arguments: Json) -> Json:
        """Answer `distdebugPlace` with a `path` and a `line`.

        For a module, `module` is its name, and `condition` is true only as that instance is called.
        """
        number, text = next(_numbers), arguments["expression"].strip()
        focus, frames = await self._inspection.stopped_frames(arguments)
        async with self._frame_calls.running(frames) as calls:
            answers, failures = await ask_all(
                calls, lambda call: call.ask("find_place", text=text, number=number)
            )
        if not answers:
            raise Refusal(failures.get(focus.rank) or "no rank is stopped")
        found = answers.get(focus.rank) or answers[min(answers)]  # it may be on one pipeline stage
        place = {"path": self._inspection.paths.shown(found["file"]), "line": found["line"]}
        if "model" not in found:
            return place
        if found["is_skipped"]:
            inside = user_code.in_package(found["file"]).removesuffix(".py")
            place["package"] = inside.replace("/", ".").removesuffix(".__init__")
            await self._debug_package(place["package"])
        condition = in_condition("enters_module", number, found["model"], found["path"])
        return {**place, "module": found["path"] or found["model"], "condition": condition}


class ConsoleBreakpoints:
    """Owns the breakpoints that `break` has set in an editor's console, for the whole session."""

    def __init__(self, breakpoints: Breakpoints) -> None:
        self._breakpoints = breakpoints
        self._numbers = itertools.count(1)
        self._points: dict[str, tuple[str, Json, str]] = {}  # by number: file, point and its text

    def listing(self) -> str:
        lines = (text for _, _, text in self._points.values())
        return "\n".join(lines) or "the console has set no breakpoints; write `break MODULE`"

    async def add(self, place: Json, condition: str) -> str:
        if condition and not is_python(condition, "eval"):
            raise Refusal(f"the condition is not a Python expression: {condition}")
        tests = filter(None, [place.get("condition"), condition])
        point = {"line": place["line"], "condition": " and ".join(f"({t}\n)" for t in tests)}
        number = str(next(self._numbers))
        text = f"breakpoint {number} at {short_place(place['path'], place['line'])}"
        text += f", in {place['module']}" if "module" in place else ""
        text += f", if {condition}" if condition else ""
        self._points[number] = (place["path"], point, text)
        if reason := await self._send(place["path"]):
            del self._points[number]
            await self._send(place["path"])
            raise Refusal(f"no breakpoint there: {reason}")
        return text + (
            f"; {place['package']} now counts as your code" if "package" in place else ""
        )

    async def clear(self, argument: str) -> str:
        numbers = list(self._points) if argument == "all" else argument.replace(",", " ").split()
        if not argument or set(numbers) - self._points.keys():
            known = ", ".join(self._points) or "none"
            raise Refusal(f"write `clear N` or `clear all`; the console's breakpoints are {known}")
        deleted = [self._points.pop(number) for number in dict.fromkeys(numbers)]
        for path in {path for path, _, _ in deleted}:
            await self._send(path)
        return "\n".join(f"deleted {text}" for _, _, text in deleted) or self.listing()

    async def _send(self, path: str) -> str:
        points = [point for file, point, _ in self._points.values() if file == path]
        return await self._breakpoints.replace_own(path, points)
