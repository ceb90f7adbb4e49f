"""The text that PyCharm's table viewer reads: a description, or rows as HTML or CSV. No I/O."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator, Sequence
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.viewing import TABLE_CSV, TABLE_INFO, Viewing
from distdebug.rank.viewer import cells, windows
from distdebug.rank.viewer.grids import Grid

MAX_CELLS = 1 << 18
MAX_SORTED_ROWS = 1 << 20
_BETWEEN_FIELDS = "__pydev_val__"
_BETWEEN_TYPES = "__pydev_table_column_type_val__"

# The columns to sort by, where 0 is the row number, and for each whether it ascends.
SortKeys = tuple[Sequence[int], Sequence[bool]]
_Rows = list[tuple[int, list[Any]]]


def write(grid: Grid, viewing: Viewing, sort_keys: SortKeys | None = None) -> str:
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


def _order(grid: Grid, sort_keys: SortKeys) -> list[int]:
    if grid.rows > MAX_SORTED_ROWS:
        raise UsageError(f"up to {MAX_SORTED_ROWS:,} rows can be sorted; view a slice")
    order = list(range(grid.rows))
    columns, ascending = sort_keys
    if 0 in columns:
        return order if any(ascending) else order[::-1]
    for column, ascends in reversed(list(zip(columns, ascending, strict=True))):
        if not 0 < column <= grid.columns:
            raise UsageError(f"there is no column {column - 1} to sort by")
        values = grid.read(range(grid.rows), range(column - 1, column))
        order.sort(key=[_sort_key(grid, value) for (value,) in values].__getitem__)
        if not ascends:
            order.reverse()
    return order


def _sort_key(grid: Grid, value: Any) -> tuple[Any, ...]:
    if value != value:  # NaN goes last
        return (1,)
    return (0, value.real, value.imag) if grid.kind == "c" else (0, value)


def _html(grid: Grid, rows: _Rows, pattern: str) -> Iterator[str]:
    yield '<table class="dataframe">\n<thead>\n<tr style="text-align: right;">\n<th></th>\n'
    yield from (f"<th>{column}</th>\n" for column in range(grid.columns))
    yield "</tr>\n</thead>\n<tbody>\n"
    for number, row in rows:
        yield f"<tr>\n<th>{number}</th>\n"
        for value in row:
            text = format(value)
            if pattern and grid.kind != "c":
                text = cells.formatted(value, text, pattern)
            yield f"<td>{html.escape(text, quote=False)}</td>\n"
        yield "</tr>\n"
    yield "</tbody>\n</table>\n"


def _csv(grid: Grid, rows: _Rows, pattern: str) -> Iterator[str]:
    yield "~" + "~".join(map(str, range(grid.columns))) + "\n"
    for position, (number, row) in enumerate(rows):
        yield f"\n{number}~" if position else f"{number}~"
        for column, value in enumerate(row):
            yield ("~" if column else "") + _csv_cell(grid, value, pattern or "%s")


def _csv_cell(grid: Grid, value: Any, pattern: str) -> str:
    if grid.kind == "c":
        real, imag = (cells.formatted(v, grid.text(v), pattern) for v in (value.real, value.imag))
        return f" ({real}+{imag}j)".replace("+-", "-")
    text = cells.formatted(value, grid.text(value), pattern)
    return '"' + text.replace('"', '""') + '"' if re.search('[~"\r\n]', text) else text
