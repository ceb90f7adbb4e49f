"""Fits a requested window to an array, and keeps the answer within its limits. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterable

from distdebug.model.errors import UsageError
from distdebug.model.viewing import Viewing

_MAX_TEXT_BYTES = 12 << 20  # as JSON; the answer has to fit in one message to the launcher


def fit(viewing: Viewing, rows: int, columns: int, max_cells: int) -> tuple[range, range]:
    """The requested rows and columns that an array of this size has."""
    down = _span(viewing.row, viewing.rows, rows)
    across = _span(viewing.column, viewing.columns, columns)
    if max(len(down), 1) * max(len(across), 1) > max_cells:
        raise UsageError(
            f"{len(down):,} x {len(across):,} cells are too many at once: "
            f"the limit is {max_cells:,}; view a slice"
        )
    return down, across


def joined(pieces: Iterable[str]) -> str:
    """Join the pieces of an answer, or give up as soon as it is too long."""
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(json.dumps(piece))) > _MAX_TEXT_BYTES:
            raise UsageError(f"the cells' text is over {_MAX_TEXT_BYTES >> 20} MiB; view a slice")
    return "".join(kept)


def _span(first: int, count: int, size: int) -> range:
    return range(size)[first : None if count < 0 else first + count]
