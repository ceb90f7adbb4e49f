"""Shows a console command's answer as a watch, of which editors show only the first line."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distdebug.dap.framing import Json
from distdebug.mux.console.across_ranks import read_only
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.target.inspection import Inspection


class Row(NamedTuple):
    """One child of a watch."""

    name: str
    value: str
    reference: int = 0


@dataclass(frozen=True)
class _Children:
    rows: tuple[Row, ...]


class Watches:
    """Owns the children of watches, and passes requests for other variables on."""

    def __init__(self, inspection: Inspection, others: Callable[[Json], Awaitable[Json]]) -> None:
        self._references = inspection.references
        self._others = others

    def with_children(self, thread: ThreadKey, text: str, rows: Sequence[Row]) -> Json:
        """The children last for as long as `thread` stays where it is."""
        reference = self._references.issue(thread, _Children(tuple(rows)))
        return {"result": _one_line(text), "variablesReference": reference}

    def folded(self, thread: ThreadKey, answer: Json) -> Json:
        """An answer of several lines gets a child for each, unless it has children of its own."""
        first, *rest = lines = answer["result"].splitlines() or [""]
        if not rest or answer.get("variablesReference"):
            return {**answer, "result": _one_line(answer["result"])}
        width = len(str(len(lines)))  # so that a drawing's lines stay aligned
        rows = [Row(f"{number:0{width}}", line) for number, line in enumerate(lines, 1)]
        return self.with_children(thread, f"{first} ...", rows)

    async def variables(self, arguments: Json) -> Json:
        found = self._references.resolve(arguments["variablesReference"])[1]
        if not isinstance(found, _Children):
            return await self._others(arguments)
        return {"variables": [read_only(*row) for row in found.rows]}


def _one_line(text: str) -> str:
    return "; ".join(filter(None, map(str.strip, text.splitlines())))
