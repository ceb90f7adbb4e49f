"""The text that PyCharm's table viewer reads: a description, or rows as HTML or CSV. No I/O."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.viewing import TABLE_CSV, TABLE_INFO, Viewing
from distdebug.rank.viewer import cells, windows
from distdebug.rank.viewer.grids import Grid

MAX_CELLS = 1 << 18
MAX_SORTED_ROWS = 1 << 18  # they are sorted again for each page
_BETWEEN_FIELDS = "__pydev_val__"
_BETWEEN_TYPES = "__pydev_table_column_type_val__"

_Rows = list[tuple[int, list[Any]]]


def write(grid: Grid, viewing: Viewing, sort_keys: Any = None) -> str:
    if viewing.form == TABLE_INFO:
        windows.fit(viewing, 1, grid.columns, MAX_CELLS)
        types = _BETWEEN_TYPES.join([grid.column_type] * grid.columns)
        fields = [f"<class '{grid.class_name}'>", str((grid.rows, grid.columns)), "None"]
        return windows.joined([_BETWEEN_FIELDS.join([*fields, f"int64{_BETWEEN_TYPES}{types}"])])
    window, columns = windows.fit(viewing, grid.rows, grid.columns, MAX_CELLS)
    if sort_keys is None:
        rows = list(zip(window, grid.read(window, columns), strict=True))
    else:
        numbers = _order(grid, sort_keys)[window.start : window.stop]
        rows = [(n, grid.read(range(n, n + 1), columns)[0]) for n in numbers]
    lines = _csv if viewing.form == TABLE_CSV else _html
    # The IDE expects a Python string literal.
    return windows.joined([repr(windows.joined(lines(grid, rows, viewing.format)))])


def _order(grid: Grid, sort_keys: Any) -> list[int]:
    """`sort_keys` holds two lists: the columns, where 0 is the row number, and which ascend."""
    if grid.rows > MAX_SORTED_ROWS:
        raise UsageError(f"up to {MAX_SORTED_ROWS:,} rows can be sorted; view a slice")
    try:
        keys = list(zip(*sort_keys, strict=True))
        is_sound = all(type(column) is int and 0 <= column <= grid.columns for column, _ in keys)
    except (TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise UsageError(f"sort_keys needs columns from 0 to {grid.columns}, and a direction each")
    order = list(range(grid.rows))
    for column, ascends in reversed(keys):  # each sort is stable, so the first key goes last
        if column:
            values = grid.read(range(grid.rows), range(column - 1, column))
            key = [_sort_key(grid, value) for (value,) in values].__getitem__
            order.sort(key=key, reverse=not ascends)
        else:
            order.sort(reverse=not ascends)
    return order


def _sort_key(grid: Grid, value: Any) -> tuple[Any, ...]:
    if value != value:  # NaN counts as the greatest
        return (1,)
    return (0, value.real, value.imag) if grid.kind == "c" else (0, value)


def _html(grid: Grid, rows: _Rows, pattern: str) -> Iterator[str]:
    yield '<table class="dataframe">\n<thead>\n<tr style="text-align: right;">\n<th></th>\n'
    yield from (f"<th>{column}</th>\n" for column in range(grid.columns))
    yield "</tr>\n</thead>\n<tbody>\n"
    for number, row in rows:
        yield f"<tr>\n<th>{number}</th>\n"
        for value in row:
            yield f"<td>{html.escape(cells.text(value, grid.dtype, pattern), quote=False)}</td>\n"
        yield "</tr>\n"
    yield "</tbody>\n</table>\n"


def _csv(grid: Grid, rows: _Rows, pattern: str) -> Iterator[str]:
    yield from (f"~{column}" for column in range(grid.columns))
    for number, row in rows:
        yield f"\n{number}"
        for value in row:
            text = cells.text(value, grid.dtype, pattern)
            if re.search('[~"\r\n]', text):
                text = '"' + text.replace('"', '""') + '"'
            yield f"~{text}"
