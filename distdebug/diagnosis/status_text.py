"""Formats the answer of `status` as text. It is made from the JSON, so the two cannot disagree."""

from __future__ import annotations

from typing import Any

from distdebug.diagnosis import stacks
from distdebug.model import user_code
from distdebug.model.meshes import name_coordinates
from distdebug.model.position import Position
from distdebug.model.ranks import format_ranks, group_ranks, name_ranks
from distdebug.model.snapshot import Frame, short_place

Status = dict[str, Any]

_MAX_ROWS, _MAX_STACK_LINES, _MAX_THREAD_LINES = 8, 22, 10  # so that a report fits a screen
_LIBRARY_FRAMES = 6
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
    return [
        headline(status),
        *_reason(status),
        "",
        *table(rows),
        "",
        *_stacks(status),
        *_other_stacks(status),
    ]


def in_short(status: Status) -> list[str]:
    """Return the lines of the launcher's hang report, where ranks that do the same share a row."""
    groups = group_ranks(
        {
            rank["rank"]: (rank.get("host"), rank["state"], _in_model(rank), _activity(rank, False))
            for rank in status["ranks"]
        }
    )
    ordered, culprits = list(groups.items()), set(status["verdict"]["culprits"])
    if len(ordered) > _MAX_ROWS:
        ordered.sort(key=lambda item: culprits.isdisjoint(item[1]))
    rows = [
        [name_ranks(ranks) + (f" on {host}" if host else ""), *facts]
        for (host, *facts), ranks in ordered
    ]
    details = [
        *_reason(status),
        *_at_most(_MAX_ROWS, table(rows)),
        *_at_most(_MAX_STACK_LINES, _stacks(status)),
        *_at_most(_MAX_THREAD_LINES, _other_stacks(status)),
    ]
    return [headline(status), *(f"  {line}" for line in details)]


def _reason(status: Status) -> list[str]:
    """The cause if it is known, the reason for the verdict, and any further evidence."""
    verdict = status["verdict"]
    lasted = f"it has lasted {verdict['seconds']:.0f} s" if verdict["seconds"] else ""
    is_blamed = verdict["culprits"] and verdict["kind"] not in ("paused", "stall")
    look = f"look at {name_ranks(verdict['culprits'])}" if is_blamed else ""
    cause = verdict.get("cause")
    parts = (
        [(cause, look), (verdict["reason"], lasted)]
        if cause
        else [(verdict["reason"], lasted, look)]
    )
    lines = ["; ".join(filter(None, line)) for line in parts]
    return [*filter(None, lines), *verdict.get("evidence", ())]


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


def _other_stacks(status: Status) -> list[str]:
    """The stacks of threads that wait in communication, and of DataLoader workers."""
    by_title: dict[str, dict[int, list[Frame]]] = {}
    for rank in status["ranks"]:
        for thread in (*rank.get("threads", ()), *rank.get("workers", ())):
            title = f"DataLoader {thread['name']}"
            if thread["operation"]:
                group = f" in group {thread['group']}" if thread["group"] else ""
                title = f"the thread {thread['name']}, in {thread['operation']}{group}"
            by_title.setdefault(title, {})[rank["rank"]] = [Frame(**f) for f in thread["stack"]]
    # Workers that are in the user's code come first. The others only wait for work.
    ordered = sorted(
        by_title.items(), key=lambda i: all(f.library for s in i[1].values() for f in s)
    )
    return [
        line
        for title, own in ordered
        for line in (f"{title}:", *stacks.merged({r: _telling(stack) for r, stack in own.items()}))
    ]


def _telling(stack: list[Frame]) -> list[Frame]:
    """A library's own thread has no frame of the user's, so show those that lead to its call."""
    if not all(frame.library for frame in stack):
        return stack
    own = [f for f in stack if user_code.is_installed(f.file) and f.function != "wrapper"]
    return [frame._replace(library=False) for frame in own[:_LIBRARY_FRAMES]] or stack


def _at_most(count: int, lines: list[str]) -> list[str]:
    more = f"... and {len(lines) - count + 1} more lines, which `distdebug status` shows"
    return lines if len(lines) <= count else [*lines[: count - 1], more]


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
