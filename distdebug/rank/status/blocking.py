"""Decides what a stalled thread is blocked on, for snapshots and for hang evidence.

On the CPU, a thread blocks inside the call that communicates. With a GPU the thread runs ahead, and
blocks later or not at all. There the answer comes from what the thread is doing
(cuda/host_waits.py) and from what its CUDA stream holds (cuda/stream_order.py).
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from distdebug.model import user_code
from distdebug.model.hang_evidence import COLLECTIVE, LONG_WAIT_SECONDS, UNNAMED, Record
from distdebug.model.snapshot import DESTROYING
from distdebug.rank.c10d import call_log, flight_recorder, groups, last_calls, nccl_calls
from distdebug.rank.c10d import waits as c10d_waits
from distdebug.rank.core import backward, frames
from distdebug.rank.cuda import host_waits, stream_order, streams
from distdebug.rank.cuda.host_waits import Activity

# How long an unrecognised call must last to count as a wait: a library's first call can be slow.
_UNKNOWN_CALL_SECONDS = 0.3
_DDP_FILE = "torch/nn/parallel/distributed.py"
_FUNCTIONAL_FILE = "torch/distributed/_functional_collectives.py"
_CALLS_WAIT = re.compile(r"wait\w*\(")


class Blocked(NamedTuple):
    """What a thread waits for. Fields that HangEvidence also has mean the same there."""

    waits: Sequence[Record] = ()
    is_sure: bool = False
    needs_all: bool = False
    queued: Sequence[Record] = ()  # unfinished operations that cannot begin until `waits` end
    last_calls: Sequence[Record] = ()


def decide(stack: list[FrameType], pending: list[Record], seconds: float, is_idle: bool) -> Blocked:
    """What `stack` is blocked on, given that it has not moved for `seconds`.

    `pending` is the rank's unfinished operations, oldest first. `is_idle` says that the thread is
    using no CPU.
    """
    if not (groups.is_followed and stack):
        return Blocked()
    on_cpu = [record for record in pending if not record.on_gpu]
    called = c10d_waits.called_on(stack, on_cpu)
    if called is not None and not called.on_gpu:
        return _surely(_as_recorded(called, on_cpu))
    blocked = Blocked()
    if groups.gpu_backends():
        blocked = _on_gpu(stack, called, [r for r in pending if r.on_gpu], seconds)
    if blocked.is_sure or not (is_idle and _could_be_waiting(stack[0])):
        return blocked
    waits = _oldest_of_each_group(on_cpu) or _unrecorded(stack)
    is_sure = _is_in_torch(stack[0])
    return Blocked(waits, is_sure, is_sure and len(waits) == 1) if waits else blocked


def in_call(top: FrameType) -> list[Record]:
    """What a thread other than the main one waits for, judging by its stack alone."""
    stack = list(frames.outward(top))
    called = c10d_waits.called_on(stack, None) if groups.is_followed else None
    return [] if called is None else [_as_recorded(called, [])]


def gpu_queue(pending: list[Record]) -> list[Record]:
    """What the main thread's stream waits for, whether or not the thread does."""
    operations = [nccl_calls.placed(r) for r in pending if r.on_gpu and not r.is_connecting]
    return [each.record for each in stream_order.awaited_by(streams.of_main_thread(), operations)]


def _surely(*waits: Record) -> Blocked:
    return Blocked(waits, is_sure=True, needs_all=True)


def _on_gpu(
    stack: list[FrameType], called: Record | None, pending: list[Record], seconds: float
) -> Blocked:
    is_destroying = called is not None and called.name == DESTROYING
    activity = host_waits.activity(stack) if called is None else Activity.WAITS_FOR_STREAM
    if is_destroying:
        activity = Activity.WAITS_FOR_DEVICE
    is_unknown = activity is Activity.UNKNOWN
    if activity is Activity.ELSEWHERE or (is_unknown and seconds < _UNKNOWN_CALL_SECONDS):
        return Blocked()
    connecting = [record for record in pending if record.is_connecting]
    if connecting and not is_destroying:
        return _surely(*(_named(record, called, stack) for record in connecting))
    operations = [nccl_calls.placed(record) for record in pending if not record.is_connecting]
    if (
        called is not None
        and not is_destroying
        and not any(_matches(called, o) for o in operations)
    ):
        # NCCL records a first call only once it has connected.
        return _surely(called._replace(is_connecting=True))
    blocked = _behind_streams(operations, called, activity, seconds)
    if called is not None and is_destroying:
        return blocked._replace(queued=[*blocked.queued, called]) if operations else _surely(called)
    return blocked if blocked.waits else Blocked(last_calls=last_calls.awaited())


def _behind_streams(
    operations: list[stream_order.Operation],
    called: Record | None,
    activity: Activity,
    seconds: float,
) -> Blocked:
    stream = streams.of_main_thread()
    own = [index for index, each in enumerate(operations) if called and _matches(called, each)]
    if called is not None and own:  # a blocking call is its thread's latest operation
        record = operations[own[-1]].record._replace(name=called.name)
        operations[own[-1]] = operations[own[-1]]._replace(
            record=record, stream=stream, awaited_on=stream
        )
    is_of_device = activity is Activity.WAITS_FOR_DEVICE
    if needed := operations if is_of_device else stream_order.awaited_by(stream, operations):
        waits = stream_order.foremost(needed)
        queued = [o.record for o in operations if all(stream_order.is_behind(o, w) for w in waits)]
        return Blocked([w.record for w in waits], activity is not Activity.UNKNOWN, True, queued)
    # The stream may still wait for an operation through an event or a future, which is not tracked.
    # And CUDA waits for every stream when it frees memory or loads a kernel, so after a long wait
    # even an operation that the script has not waited for can be the reason.
    possible = [operation for operation in operations if not operation.is_held]
    if not possible and activity is Activity.WAITS_FOR_STREAM and seconds >= LONG_WAIT_SECONDS:
        possible = operations
    return Blocked([each.record for each in stream_order.foremost(possible)])


def _matches(called: Record, operation: stream_order.Operation) -> bool:
    record = operation.record
    is_same_series = (called.kind, called.group) == (record.kind, record.group)
    return is_same_series and called.lane in ("", record.lane)


def _named(connecting: Record, called: Record | None, stack: list[FrameType]) -> Record:
    """Name an operation from the stack, since NCCL's recorder has none while it connects."""
    if called is not None and called.kind == connecting.kind == COLLECTIVE:
        return connecting._replace(name=called.name)
    for code in (frame.f_code for frame in stack):
        if code.co_name == "__init__" and code.co_filename.endswith(_DDP_FILE):
            return connecting._replace(name="DDP's constructor")
        is_functional = code.co_filename.endswith(_FUNCTIONAL_FILE)
        if is_functional and not connecting.operation and c10d_waits.is_communication(code.co_name):
            return connecting._replace(name=code.co_name)
    return connecting


def _as_recorded(called: Record, pending: list[Record]) -> Record:
    """Add recorded details to a blocking CPU collective, which is its group's latest one."""
    if called.kind != COLLECTIVE or called.on_gpu:
        return called
    if same := [record for record in pending if record.group == called.group]:
        # Another thread may have started a later collective in the same group.
        same = [record for record in same if record.name == called.name] or same
        sizes = called if called.shapes else same[-1]
        return same[-1]._replace(name=called.name, shapes=sizes.shapes, dtype=sizes.dtype)
    group = groups.by_name().get(called.group)
    if group is None or flight_recorder.exists():
        return called
    number = groups.sequence_number(group, on_gpu=False)
    root = call_log.root_of(group, number, on_gpu=False)
    return called._replace(root=root, number=number if call_log.counts_alike(group) else None)


def _oldest_of_each_group(pending: list[Record]) -> list[Record]:
    oldest = {record.group: record for record in reversed(pending)}
    return [record for record in pending if oldest[record.group] is record]


def _unrecorded(stack: list[FrameType]) -> list[Record]:
    """Infer from the stack a wait that C++ started, for a torch that has no gloo recorder."""
    is_waiting = any(
        frame.f_code.co_name in ("wait_tensor", backward.ENGINE) or c10d_waits.awaited_in(frame)
        for frame in stack
    )
    # With a GPU, the main thread is idle throughout backward, so idleness proves nothing.
    is_on_cpu = bool(groups.by_name()) and not streams.used_devices()
    if is_on_cpu and not flight_recorder.exists() and is_waiting:
        return [Record(UNNAMED, members=groups.members(groups.world().default_pg))]
    return []


def _is_in_torch(top: FrameType) -> bool:
    file = top.f_code.co_filename
    return frames.is_ours(file) or frames.is_torchs(file)


def _could_be_waiting(top: FrameType) -> bool:
    """Whether the frame is in torch or calls `wait`.

    A script may instead sleep, or block on a queue, while an asynchronous collective is under way.
    """
    file = top.f_code.co_filename
    return _is_in_torch(top) or (
        not user_code.is_standard(file)
        and bool(_CALLS_WAIT.search(linecache.getline(file, top.f_lineno or 0)))
    )
