"""Whether the ranks' calls of one collective fit together."""

from __future__ import annotations

from collections.abc import Mapping

from distdebug.model.calls import Call

_MUST_AGREE = {
    "name": "operation",
    "dtype": "dtype",
    "shapes": "shape",
    "reduce_op": "reduce op",
    "root": "root",
}


def mismatch(calls: Mapping[int, Call]) -> str | None:
    """What the calls disagree on. Some of the group's ranks may be missing."""
    for field, title in _MUST_AGREE.items():
        if len({getattr(call, field) for call in calls.values()}) > 1:
            return title
    splits = [(call.members.index(rank), call) for rank, call in calls.items() if call.sends]
    if any(a.sends[j] != b.receives[i] for i, a in splits for j, b in splits):
        return "split sizes"
    return None
