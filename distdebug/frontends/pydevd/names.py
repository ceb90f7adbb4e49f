"""Finds the session's variables by the names that PyCharm knows them by. No I/O.

PyCharm names a variable by the names from its frame down to it, or by an expression that it makes
from those names. Neither is Python if it passes through a made-up row, such as `Across ranks`.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.model.wire import ACROSS_RANKS

Path = tuple[str, ...]

_MAX_SPELLING = 10_000
_INDEXED_TYPES = ("dict", "list", "tuple")


class Variable(NamedTuple):
    """One row of the Variables pane."""

    found: Json  # the DAP variable
    parent: int  # the DAP reference that it was listed under; 0 for an evaluated expression
    spelling: str  # PyCharm's expression for it
    expression: str | None  # Python for it in this frame, if there is any


class Names:
    """Owns the variables of one frame that PyCharm has been shown."""

    def __init__(self) -> None:
        self._by_path: dict[Path, Variable] = {}
        self._by_spelling: dict[str, Variable] = {}

    def at(self, path: Path) -> Variable | None:
        return self._by_path.get(path)

    def spelled(self, spelling: str) -> Variable | None:
        return self._by_spelling.get(spelling)

    def add_result(self, name: str, expression: str, found: Json) -> None:
        self._add(
            (name,), Variable({**found, "evaluateName": expression}, 0, name, f"({expression}\n)")
        )

    def add_child(self, path: Path, reference: int, found: Json) -> str:
        """Add a child of the variable at `path`, and return the name to show."""
        # PyCharm takes a final `(...)` for an object's id, and does not show it.
        name = re.sub(r"\(([^(]+)\)$", r"[\1]", found["name"])
        spelling = name
        if (parent := self._by_path.get(path)) is not None:
            index = re.sub(r"^0+(?=\d)", "", name.removesuffix("()"))
            is_indexed = parent.found.get("type") in _INDEXED_TYPES
            spelling = parent.spelling + (f"[{index}]" if is_indexed else f".{name}")
        expression, top = found.get("evaluateName"), self._by_path.get(path[:1])
        if path[:1] == (ACROSS_RANKS,):  # debugpy's expression is for another rank's frame
            expression = None
        elif top is not None and not top.parent and expression:
            # Below an evaluated `a + b`, debugpy writes `a + b[0]`.
            rest = expression.removeprefix(top.found["evaluateName"])
            expression = f"{top.expression}{rest}" if rest != expression else None
        self._add((*path, name), Variable(found, reference, spelling, expression))
        return name

    def to_python(self, spelling: str) -> str:
        """Translate one of PyCharm's expressions, to which the user may have added a slice."""
        ends = [found.start() for found in re.finditer(r"[.\[]", spelling[:_MAX_SPELLING])]
        for end in (len(spelling), *reversed(ends)):
            if (variable := self._by_spelling.get(spelling[:end])) is not None:
                if variable.expression is None:
                    raise CommandError("select that variable in its own rank's frame")
                return variable.expression + spelling[end:]
        return spelling

    def _add(self, path: Path, variable: Variable) -> None:
        self._by_path[path] = self._by_spelling[variable.spelling] = variable
