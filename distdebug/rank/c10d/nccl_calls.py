"""Tracks which CUDA stream waits for each GPU operation, which no flight recorder knows.

Nothing here is installed until the script makes its first NCCL group.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distdebug.model.hang_evidence import Record
from distdebug.model.snapshot import Frame
from distdebug.rank.c10d import groups, last_calls, nccl2
from distdebug.rank.c10d.groups import GpuBackend
from distdebug.rank.core import backward, channel, frames
from distdebug.rank.core.patching import (
    Around,
    PatchedCall,
    c10d,
    call_in,
    hidden_from_compiler,
    loaded_torch,
    observe,
    weak_table,
)
from distdebug.rank.cuda import graph_capture, stream_order, streams

_HOOK_ID = 0x64697374  # any number that the script's own hooks are unlikely to use
_MAX_NOTES = 4096
_WRAPPER_DEPTH = 12  # the most frames between a hook and the patched method of its group


@dataclass
class _Note:
    """One operation that was started from Python."""

    constant: Record  # what all operations under its counter share
    name: str
    number: int
    place: Frame | None
    stream: int
    batch: int | None = None
    awaited_on: int | None = None
    awaited_ns: int = 0


_notes: dict[tuple[str, int | None], _Note] = {}  # by counter and number
_of_work: weakref.WeakKeyDictionary[Any, list[_Note]] = weak_table()
_batches: dict[int, list[_Note]] = {}  # by thread: between the start and the end of coalescing
_batch_ids = itertools.count()


def follow_group(group: Any) -> None:
    """Start tracking a group's operations, if the group has a GPU backend."""
    if (backend := groups.gpu_backend(group)) is None:
        return
    _install(loaded_torch())
    if backend.has_hooks:
        group.register_post_hook(_HOOK_ID, functools.partial(_after_call, backend))
        if backend.is_nccl2:
            group.register_pre_hook(_HOOK_ID, functools.partial(_before_call, backend))


def release_group(group: Any) -> None:
    """Stop tracking a group, and remove its hooks: C++ must not hold them past Python's exit."""
    if (backend := groups.gpu_backend(group)) is None:
        return
    if backend.has_hooks:
        group.unregister_post_hook(_HOOK_ID)
        group.unregister_pre_hook(_HOOK_ID)
    nccl2.forget(backend)
    for key, note in list(_notes.items()):
        if note.constant.group == backend.name:
            _notes.pop(key, None)


def placed(record: Record) -> stream_order.Operation:
    """An unfinished operation, with its stream and the stream that waits for it, if known."""
    if (note := _notes.get((record.counter, record.number))) is not None:
        record = record._replace(started_at=record.started_at or note.place)
        is_held = note.awaited_on is None
        return stream_order.Operation(
            record, note.stream, note.awaited_on, note.awaited_ns, is_held, note.batch
        )
    # C++ started this operation, for DDP or as a functional collective, so no wait() is observed.
    if streams.has_switched:
        return stream_order.Operation(record)
    operation = stream_order.Operation(record, streams.DEFAULT)
    during = backward.call_at(record.started_ns)
    # torch's registry holds each functional collective until its result is first used.
    registry_size = getattr(c10d(loaded_torch()), "_get_work_registry_size", None)
    may_be_unawaited = registry_size is None or registry_size() > 0
    if may_be_unawaited or (during is not None and during.ended_ns is None):
        return operation
    operation = operation._replace(awaited_on=streams.DEFAULT)
    return operation._replace(awaited_ns=during.ended_ns or 0) if during else operation


def is_starting(frame: FrameType) -> bool:
    """Whether this is the frame from which a collective or a batch is handed to NCCL."""
    return call_in(frame, _start_collective, _end_batch) is not None


def is_held(work: Any) -> bool:
    """Whether this is the Work of a GPU operation that no stream waits for yet."""
    return work in _of_work


def is_from_python(record: Record) -> bool:
    return (record.counter, record.number) in _notes


def note_start(constant: Record, name: str, number: int, work: Any) -> None:
    """Track a new operation. `work` is None for a synchronous one, on the current stream."""
    if graph_capture.is_capturing():
        return
    place = backward.users_line(sys._getframe(1))
    note = _notes[constant.counter, number] = _Note(
        constant, name, number, place, streams.current()
    )
    if len(_notes) > 2 * _MAX_NOTES:
        for key in list(_notes)[:_MAX_NOTES]:
            _notes.pop(key, None)
    batch = _batches.get(threading.get_ident())
    if batch is not None:
        batch.append(note)
    else:
        _attach([note], work)


def note_wait(work: Any) -> None:
    if notes := _of_work.pop(work, None):
        _attach(notes, None)


def _publish_counts(is_awaited: bool) -> None:
    """Publish the collectives that C++ has started, for a torch whose groups have no hooks."""
    for backend in groups.gpu_backends():
        number = backend.sequence_number()
        if not backend.has_hooks and number and (backend.counter, number) not in _notes:
            place = backward.users_line(sys._getframe(1))
            last_calls.publish(backend.constant, number, "a collective", place, is_awaited)


@functools.cache
def _install(torch: Any) -> None:
    group_class = c10d(torch).ProcessGroup
    for method in groups.collective_methods(group_class):
        observe(group_class, method, _start_collective)
    observe(group_class, "_start_coalescing", _start_batch)
    observe(group_class, "_end_coalescing", _end_batch)
    if not hasattr(group_class, "register_post_hook"):
        observe(torch.autograd, backward.ENGINE, _after_backward)
    streams.follow(torch)
    atexit.register(_before_exit)


def _start_collective(call: PatchedCall) -> Around:
    if (backend := groups.gpu_backend(call.args[0])) is None:
        return
    before = backend.sequence_number()
    try:
        yield
    finally:
        nccl2.abandon()
    # In a group with two backends, the number stays as it was for an operation on the CPU.
    if (number := backend.sequence_number()) != before:
        note_start(backend.constant, groups.usual_name(call.patch.name), number, call.result)


def _start_batch(call: PatchedCall) -> Around:
    yield
    group, device = (*call.args, *call.kwargs.values())
    if str(device) != "cpu" and groups.gpu_backend(group) is not None:
        _batches[threading.get_ident()] = []
        nccl2.begin_batch()


def _end_batch(call: PatchedCall) -> Around:
    try:
        yield
    finally:
        nccl2.end_batch(call.result)
        notes, batch = _batches.pop(threading.get_ident(), []), next(_batch_ids)
        for note in notes:
            note.batch = batch
        _attach(notes, call.result)


def _attach(notes: list[_Note], work: Any) -> None:
    """Tie operations to their Work. Without a Work, mark the current stream as waiting for them."""
    if work is not None:
        _of_work[work] = notes
    for note in notes:
        if work is None:
            note.awaited_on, note.awaited_ns = streams.current(), time.time_ns()
        last_calls.publish(note.constant, note.number, note.name, note.place, work is None)


@hidden_from_compiler
def _before_call(backend: GpuBackend, call: Any) -> None:
    with channel.degrading("record an NCCL operation"):
        nccl2.begin(backend, call, backward.users_line(sys._getframe()))


@hidden_from_compiler
def _after_call(backend: GpuBackend, call: Any) -> None:
    with channel.degrading("record an NCCL operation"):
        if backend.is_nccl2:
            nccl2.enqueued(call.work)
        # A collective that C++ starts bypasses the patched methods, so it is published here.
        callers = itertools.islice(frames.outward(sys._getframe()), _WRAPPER_DEPTH)
        if any(map(is_starting, callers)) or graph_capture.is_capturing():
            return
        if (name := nccl2.name_of(call.name)) not in ("send", "recv", "split", "new_window"):
            place = backward.users_line(sys._getframe())
            last_calls.publish(backend.constant, backend.sequence_number(), name, place, True)


def _after_backward(_: PatchedCall) -> Around:
    yield
    _publish_counts(is_awaited=True)


def _before_exit() -> None:
    with contextlib.suppress(Exception):
        _publish_counts(is_awaited=False)
        for group in groups.by_name().values():
            release_group(group)
