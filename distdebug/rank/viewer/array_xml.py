"""The XML that PyCharm's classic array viewer reads. No I/O."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from urllib.parse import quote

from distdebug.model.viewing import Viewing
from distdebug.rank.viewer import cells, windows
from distdebug.rank.viewer.grids import Grid

MAX_CELLS = 1 << 16
_DEFAULT_PATTERNS = {"f": "%.5f", "i": "%d", "u": "%d"}


def write(grid: Grid, viewing: Viewing) -> str:
    pattern = viewing.format or _DEFAULT_PATTERNS.get(grid.kind, "%s")
    rows, columns = windows.fit(viewing, grid.rows, grid.columns, MAX_CELLS)
    least, greatest = _bounds(grid)
    heading = _element(
        "array",
        slice=_plane_name(viewing.name, grid),
        rows=grid.rows,
        cols=grid.columns,
        format=pattern.removeprefix("%"),
        type=grid.kind,
        max=greatest,
        min=least,
    )
    if viewing.rows == viewing.columns == 0:  # the viewer asks only for the shape
        return f"<xml>{heading}</xml>"
    return f"<xml>{heading}{windows.joined(_data(grid, rows, columns, pattern))}</xml>"


def _bounds(grid: Grid) -> list[str]:
    """The range by which the viewer colours cells. Equal ends turn the colours off."""
    as_kind = {"b": bool, "c": complex, "f": float}.get(grid.kind, int)
    return [cells.text(as_kind(end), grid.dtype) for end in grid.bounds() or (0, 0)]


def _plane_name(name: str, grid: Grid) -> str:
    """An expression for the plane that is shown. The viewer asks for its cells by this."""
    if not grid.plane_suffix:
        return name
    whole = ast.parse(name.strip(), mode="eval").body
    binds_tightly = isinstance(whole, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))
    return (name if binds_tightly else f"({name})") + grid.plane_suffix


def _data(grid: Grid, rows: range, columns: range, pattern: str) -> Iterator[str]:
    yield _element("arraydata", rows=len(rows), cols=len(columns))
    for index, row in enumerate(grid.read(rows, columns)):
        yield _element("row", index=index)
        for value in row:
            text = cells.text(value, grid.dtype, pattern)
            yield _element("var", name="", type=grid.dtype, value=text)


def _element(tag: str, **attributes: object) -> str:
    """The IDE percent-decodes each attribute. Encoded so, no text can be taken for markup."""
    pairs = (
        f'{name}="{quote(str(value), errors="backslashreplace")}"'
        for name, value in attributes.items()
    )
    return f"<{tag} {' '.join(pairs)}/>"
