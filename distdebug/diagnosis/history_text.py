"""The JSON of a rank's latest calls, and the table that shows the ranks' calls side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from distdebug.diagnosis.status_text import Status, table
from distdebug.model.history import BACKWARD, History
from distdebug.model.ranks import MAX_RANKS, group_ranks, name_ranks, parse_ranks
from distdebug.model.snapshot import short_place

DEFAULT_CALLS, MAX_CALLS = 12, 1000
_COLUMNS_ABREAST, _MAX_COLUMNS = 3, 9

_Row = tuple[object, ...]


def as_json(history: History, count: int) -> list[dict[str, Any]]:
    found = []
    for call in history.calls[-count:]:
        site = history.sites[call.site]
        frame = site.stack[0] if site.stack else None
        found.append(
            {
                "operation": site.name,
                "group": site.group.removesuffix("/gpu") or None,
                "members": sorted(parse_ranks(site.members, MAX_RANKS)) if site.members else None,
                "number": call.number,
                "peer": site.peer,
                "shape": list(call.shape) if call.dtype else None,
                "dtype": call.dtype or None,
                "file": frame and frame.file,
                "line": frame and frame.line,
                "module": site.module or None,
                "thread": site.thread or None,
                "count": call.total,
            }
        )
    return found


def lines(status: Status) -> list[str]:
    """Ranks with equal histories share a column, and calls that pair up share a row."""
    histories = {rank["rank"]: rank.get("history") or [] for rank in status["ranks"]}
    if not any(histories.values()):
        return ["no rank has communicated yet"]
    alike = group_ranks({r: tuple((_key(c), _cell(c)) for c in h) for r, h in histories.items()})
    columns = sorted(alike.values(), key=len, reverse=True)
    found = ["the latest calls, oldest first; #N counts a group's collectives:"]
    for start in range(0, min(len(columns), _MAX_COLUMNS), _COLUMNS_ABREAST):
        found += [""] * bool(start) + _side_by_side(
            columns[start : start + _COLUMNS_ABREAST], histories
        )
    if rest := [rank for ranks in columns[_MAX_COLUMNS:] for rank in ranks]:
        found.append(f"{name_ranks(rest, 'has', 'have')} other histories; --json shows them all")
    return found


def _side_by_side(columns: list[list[int]], histories: Mapping[int, Sequence[Status]]) -> list[str]:
    order: list[_Row] = []
    cells: dict[_Row, dict[int, str]] = {}
    for column, ranks in enumerate(columns):
        position, seen = 0, Counter[_Row]()
        for index, call in enumerate(histories[ranks[0]]):
            seen[_key(call)] += 1
            row = (*_key(call), seen[_key(call)])
            if row not in cells:
                while position < len(order) and _comes_before(order[position], row):
                    position += 1
                order.insert(position, row)
            position = max(position, order.index(row) + 1)
            names = {histories[rank][index]["group"] for rank in ranks}
            group = (
                f"group {call['group']}" if len(names) == 1 else f"groups of {len(call['members'])}"
            )
            cells.setdefault(row, {})[column] = _cell(call, group if names - {None, "0"} else "")
    for column, ranks in enumerate(columns):
        first = histories[ranks[0]][:1]
        if first and max(first[0]["number"] or 0, first[0]["count"] or 0) > 1:
            # An empty cell would say that these ranks have not made the call.
            for row in order[: min(n for n, row in enumerate(order) if column in cells[row])]:
                cells[row][column] = "..."
    rows = [["", *map(name_ranks, columns)]]
    for row in order:
        label = f"#{row[2]}" if row[0] == "collective" and row[2] else ""
        rows.append([label, *(cells[row].get(column, "") for column in range(len(columns)))])
    return table(rows)


def _key(call: Status) -> _Row:
    """What the calls in one row share."""
    if call["operation"] == BACKWARD:
        return (BACKWARD, call["line"], call["count"])
    if call["peer"] is not None:
        return ("transfer", call["operation"], call["number"])
    return ("collective", len(call["members"]), call["number"])


def _comes_before(row: Any, other: Any) -> bool:
    return bool(row[:2] == other[:2] and (row[2] or 0) < (other[2] or 0))


def _cell(call: Status, group: str = "") -> str:
    text = call["operation"] + (f"({call['dtype']}{call['shape']})" if call["dtype"] else "")
    if call["peer"] is not None:
        text += f" {'to' if 'send' in call['operation'] else 'from'} rank {call['peer']}"
    facts = (
        group and f"in {group}",
        call["file"] and short_place(call["file"], call["line"]),
        call["module"] and f"[{call['module']}]",
        call["thread"] and f"on the thread {call['thread']}",
    )
    return " ".join([text, *filter(None, facts)])
