"""Keeps PyCharm's breakpoints, which come one at a time, and words them as DAP requests. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable

from distdebug.dap.framing import Json
from distdebug.frontends.pydevd.commands import SetBreakpoint, SetExceptionBreakpoint

NO_SUSPEND = "NONE"
LOGGED = re.compile(r"\[rank \d+\] line \d+: ")  # how the session prints one of these logpoints


class Breakpoints:
    """Owns PyCharm's breakpoints. Each change returns the arguments of the DAP request for it."""

    def __init__(self) -> None:
        self._lines: dict[str, dict[int, SetBreakpoint]] = {}
        self._exceptions: dict[str, SetExceptionBreakpoint] = {}

    def change_line(self, path: str, line: int, point: SetBreakpoint | None) -> Json:
        points = self._lines.setdefault(path, {})
        if point is None:
            points.pop(line, None)
        else:
            points[line] = point
        return {"source": {"path": path}, "breakpoints": list(map(_in_dap, points.values()))}

    def change_exception(self, name: str, point: SetExceptionBreakpoint | None) -> Json:
        if point is None:
            self._exceptions.pop(name, None)
        else:
            self._exceptions[name] = point
        return exception_arguments(self._exceptions.values())

    def at(self, path: str, line: int) -> SetBreakpoint | None:
        return self._lines.get(path, {}).get(line)

    def id_for_exception(self, kind: str) -> str | None:
        """PyCharm's id for the breakpoint that an exception has hit, if that can be told."""
        own_name = kind.rpartition(".")[2]
        same = [name for name in self._exceptions if name.rpartition(".")[2] == own_name]
        possible = same or list(self._exceptions)
        return f"python-{possible[0]}" if len(possible) == 1 else None


def _in_dap(point: SetBreakpoint) -> Json:
    # With pydevd, a breakpoint that only logs stops its thread, and PyCharm then resumes every
    # thread. That would end a pause of the other ranks, which a logpoint does not.
    logs = point.logged is not None and point.policy == NO_SUSPEND
    message = f"line {point.line}: {{{point.logged}}}" if logs else None
    return {"line": point.line, "condition": point.condition, "logMessage": message}


def exception_arguments(points: Iterable[SetExceptionBreakpoint]) -> Json:
    """`distdebugDetails` holds what DAP cannot say. The rank's debugger reads it."""
    options = [
        {
            "path": [{"names": ["Python Exceptions"]}, {"names": [point.name]}],
            "breakMode": mode,
            "distdebugDetails": {
                "condition": point.condition,
                # A failure stops in the user's code, where PyCharm would stop inside torch.
                "ignoresLibraries": point.ignores_libraries or mode == "unhandled",
                "firstRaiseOnly": point.on_raise == 2,
            },
        }
        for point in points
        for mode, is_wanted in (("always", point.on_raise), ("unhandled", point.on_termination))
        if is_wanted
    ]
    return {"filters": [], "exceptionOptions": options}
