"""The XML that PyCharm's classic array viewer reads. No I/O."""

from __future__ import annotations

import ast
import html
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from distdebug.model.viewing import Viewing
from distdebug.rank.viewer import cells, windows
from distdebug.rank.viewer.grids import Grid

MAX_CELLS = 1 << 16
_MAX_CELL_TEXT = 1000
_DEFAULT_FORMATS = {"f": ".5f", "i": "d", "u": "d"}


def write(grid: Grid, viewing: Viewing) -> str:
    pattern = viewing.format if _takes_a_number(viewing.format) else "%"
    if not grid.dimensions:
        return f"<xml>{_heading(viewing.name, 0, 0, pattern, '', ('0', '0'))}</xml>"
    code = pattern.replace("%", "") or _DEFAULT_FORMATS.get(grid.kind, "s")
    rows, columns = windows.fit(viewing, grid.rows, grid.columns, MAX_CELLS)
    name = _plane_name(viewing.name, grid)
    heading = _heading(name, grid.rows, grid.columns, code, grid.kind, grid.bounds())
    if viewing.rows == viewing.columns == 0 or grid.rows == grid.columns == 0:
        return f"<xml>{heading}</xml>"
    return f"<xml>{heading}{windows.joined(_data(grid, rows, columns, f'%{code}'))}</xml>"


def _takes_a_number(pattern: str) -> bool:
    try:
        pattern % 0.5
    except (TypeError, ValueError):
        return False
    return True


def _plane_name(name: str, grid: Grid) -> str:
    """An expression for the plane that is shown. The viewer asks for its cells by this."""
    if not grid.leading:
        return name
    whole = ast.parse(name.strip(), mode="eval").body
    binds_tightly = isinstance(whole, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))
    return (name if binds_tightly else f"({name})") + grid.local_suffix + "[0]" * grid.leading


def _heading(
    name: str, rows: int, columns: int, code: str, kind: str, bounds: tuple[str, str]
) -> str:
    least, greatest = map(_encoded, bounds)
    return (
        f'<array slice="{_encoded(name)}" rows="{rows}" cols="{columns}" '
        f'format="{_encoded(code)}" type="{kind}" max="{greatest}" min="{least}"/>'
    )


def _data(grid: Grid, rows: range, columns: range, pattern: str) -> Iterator[str]:
    yield f'<arraydata rows="{len(rows)}" cols="{len(columns)}"/>\n'
    for index, row in enumerate(grid.read(rows, columns)):
        yield f'<row index="{index}"/>\n'
        yield from (_cell(grid, value, pattern) for value in row)


def _cell(grid: Grid, value: Any, pattern: str) -> str:
    """PyCharm's debugger describes each cell as a numpy scalar. The IDE keeps only the value."""
    text = cells.formatted(value.real if grid.kind == "c" else value, grid.text(value), pattern)
    if len(text) > _MAX_CELL_TEXT:
        text = text[:_MAX_CELL_TEXT] + "..."
    name = grid.dtype if grid.kind in "biufc" else type(value).__name__
    module = type(value).__module__ if grid.kind == "O" else "numpy"
    details = "" if grid.kind in "OSU" else ' isContainer="True"'
    if grid.kind != "O":
        details += f' shape="()" arrayElementType="{html.escape(grid.dtype)}"'
    return (
        f'<var name="" type="{html.escape(name)}" qualifier="{html.escape(module)}" '
        f'value="{html.escape(_encoded(text, "/>_= "))}"{details} />\n'
    )


def _encoded(text: str, kept: str = "/") -> str:
    return quote(text, kept, errors="backslashreplace")
