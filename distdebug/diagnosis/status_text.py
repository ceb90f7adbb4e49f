"""Formats the answer of `status` as text. It is made from the JSON, so the two cannot disagree."""

from __future__ import annotations

from typing import Any

from distdebug.diagnosis import stacks
from distdebug.model.meshes import name_coordinates
from distdebug.model.position import Position
from distdebug.model.ranks import format_ranks, group_ranks, name_ranks
from distdebug.model.snapshot import Frame, short_place

Status = dict[str, Any]

_OPTIONAL_COLUMNS = ("host", "mesh", "in the model")


def headline(status: Status) -> str:
    verdict = status["verdict"]
    return f"{verdict['kind']}: {verdict['summary']}"


def in_full(status: Status) -> list[str]:
    """Return the lines that `status` prints, with a row for each rank."""
    rows = [["rank", "host", "mesh", "state", "where", "in the model", "CPU", "memory", "waits in"]]
    for rank in status["ranks"]:
        cpu, memory = rank.get("cpu_percent"), rank.get("memory_bytes")
        rows.append(
            [
                str(rank["rank"]),
                rank.get("host") or "",
                name_coordinates(rank.get("coordinates", {})),
                rank["state"],
                _place(rank),
                _position(rank),
                "" if cpu is None else f"{cpu:.0f}%",
                "" if memory is None else f"{memory >> 20} MiB",
                _activity(rank),
            ]
        )
    columns = (c for c in zip(*rows, strict=True) if any(c[1:]) or c[0] not in _OPTIONAL_COLUMNS)
    rows = [list(row) for row in zip(*columns, strict=True)]
    return [headline(status), *_reason(status), "", *_table(rows), "", *_stacks(status)]


def in_short(status: Status) -> list[str]:
    """Return the lines of the launcher's hang report, where ranks that do the same share a row."""
    groups = group_ranks(
        {
            rank["rank"]: (rank.get("host"), rank["state"], _in_model(rank), _activity(rank, False))
            for rank in status["ranks"]
        }
    )
    rows = [
        [name_ranks(ranks) + (f" on {host}" if host else ""), *facts]
        for (host, *facts), ranks in groups.items()
    ]
    details = [*_reason(status), *_table(rows), *_stacks(status)]
    return [headline(status), *(f"  {line}" for line in details)]


def _reason(status: Status) -> list[str]:
    verdict = status["verdict"]
    parts = [verdict["reason"]]
    if verdict["seconds"]:
        parts.append(f"it has lasted {verdict['seconds']:.0f} s")
    if verdict["culprits"] and verdict["kind"] != "paused":
        parts.append(f"look at {name_ranks(verdict['culprits'])}")
    return ["; ".join(filter(None, parts))] if any(parts) else []


def _place(found: Status) -> str:
    return short_place(found["file"], found["line"]) if found["file"] else ""


def _position(rank: Status) -> str:
    known = rank.get("position", {})  # the job may be run by an earlier or a later release
    return str(Position(**{name: known[name] for name in Position._fields if name in known}))


def _in_model(rank: Status) -> str:
    return f"{_place(rank)} [{_position(rank)}]" if _position(rank) else _place(rank)


def _activity(rank: Status, timed: bool = True) -> str:
    wait = rank["collective"]
    if not wait:
        return f"({rank['detail']})" if rank["detail"] else ""
    facts = [(wait["dtype"] or "") + " ".join(map(str, wait["shapes"][:3]))]
    if wait["root"] is not None:
        facts.append(f"root {wait['root']}")
    text: str = wait["operation"] + (f"({', '.join(filter(None, facts))})" if any(facts) else "")
    if wait["is_transfer"] and wait["members"]:
        text += f" with {name_ranks(wait['members'])}"
    elif wait["members"]:
        group = f"group {wait['group']}" if wait["group"] else "a group"
        text += f" in {group} of ranks {format_ranks(wait['members'])}"
    if wait["started_at"] and _place(wait["started_at"]) != _place(rank):
        text += f", started at {_place(wait['started_at'])}"
    return f"{text}, for {wait['seconds']:g} s" if timed else text


def _stacks(status: Status) -> list[str]:
    tree = stacks.merged(
        {rank["rank"]: [Frame(**frame) for frame in rank["stack"]] for rank in status["ranks"]}
    )
    return ["stacks, outermost first:", *tree] if tree else []


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
