"""Checks that the ranks' calls of one collective agree, and finds the ranks that do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from distdebug.model.calls import NEW_GROUP, Call

_MUST_AGREE = {
    "name": "operation",
    "dtype": "dtype",
    "shapes": "shape",
    "reduce_op": "reduce op",
    "root": "root",
}


def mismatch(calls: Mapping[int, Call]) -> str | None:
    """Return what the calls disagree on, or None. `calls` need not cover the whole group."""
    for field, title in _MUST_AGREE.items():
        if len({getattr(call, field) for call in calls.values()}) > 1:
            return "members" if any(c.name == NEW_GROUP for c in calls.values()) else title
    splits = [(call.members.index(rank), call) for rank, call in calls.items() if call.sends]
    if any(a.sends[j] != b.receives[i] for i, a in splits for j, b in splits):
        return "split sizes"
    return None


def minority(sides: Mapping[int, Hashable]) -> set[int]:
    """Return the ranks outside the largest side, or all ranks if the largest sides are tied."""
    (common, most), *others = Counter(sides.values()).most_common()
    is_tie = bool(others) and others[0][1] == most
    return {rank for rank, side in sides.items() if is_tie or side != common}


def odd_ones(calls: Mapping[int, Call]) -> set[int]:
    """Return the ranks to blame: the minority, or for split sizes those in the most conflicts."""
    if mismatch(calls) != "split sizes":
        return minority({r: tuple(getattr(c, f) for f in _MUST_AGREE) for r, c in calls.items()})
    conflicts = Counter(
        rank
        for a in calls
        for b in calls
        if mismatch({a: calls[a], b: calls[b]})
        for rank in (a, b)
    )
    return {rank for rank, count in conflicts.items() if count == max(conflicts.values())}
