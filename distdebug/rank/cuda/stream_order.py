"""Works out which unfinished GPU operations a stream waits for, and which wait for each other.

These rules need no torch and no clock. An operation is behind an earlier one in two cases:

- both are collectives of one group, or transfers of one group with the same peer;
- the stream on which it was started had already been made to wait for the earlier one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from distdebug.model.hang_evidence import TRANSFER, Record


class Operation(NamedTuple):
    """An unfinished GPU operation, and what is known of its streams."""

    record: Record
    stream: int | None = None  # the current stream at the call, if known
    # The stream that is known to wait for this operation, and since when: from the call for a
    # synchronous operation, and from `wait()` for an asynchronous one.
    awaited_on: int | None = None
    awaited_ns: float = math.inf
    is_held: bool = False  # the script has its Work, and has not called `wait()`
    batch: int | None = None  # operations of one batch progress together


def awaited_by(stream: int, operations: Sequence[Operation]) -> list[Operation]:
    """The operations that must end before the stream is idle. All lists are oldest first."""
    needed: list[Operation] = []
    series = set()
    for operation in reversed(operations):
        if operation.awaited_on == stream or _series(operation) in series:
            needed.append(operation)
            series.add(_series(operation))
    return needed[::-1]


def foremost(operations: Sequence[Operation]) -> list[Operation]:
    """The operations that wait behind none of the others."""
    found: list[Operation] = []
    awaited_since: dict[int | None, float] = {}  # by stream
    for operation in operations:
        is_stream_held_up = awaited_since.get(operation.stream, math.inf) <= _start(operation)
        if not (is_stream_held_up or any(is_behind(operation, other) for other in found)):
            found.append(operation)
        if (stream := operation.awaited_on) is not None:
            awaited_since[stream] = min(operation.awaited_ns, awaited_since.get(stream, math.inf))
    return found


def is_behind(later: Operation, earlier: Operation) -> bool:
    is_same_batch = later.batch is not None and later.batch == earlier.batch
    if is_same_batch or _start(later) <= _start(earlier):
        return False
    is_on_waiting_stream = later.stream is not None and later.stream == earlier.awaited_on
    return _series(later) == _series(earlier) or (
        is_on_waiting_stream and earlier.awaited_ns <= _start(later)
    )


def _start(operation: Operation) -> int:
    return operation.record.started_ns


def _series(operation: Operation) -> tuple[object, ...]:
    record = operation.record
    return (record.group, *(record.members or ())) if record.kind == TRANSFER else (record.group,)
