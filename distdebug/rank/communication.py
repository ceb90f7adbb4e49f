"""Finds the communication that a thread is waiting in, without taking part in any.

Three sources: torch.distributed's frames on the stack, our notes of each send and recv, and the
flight recorder.
"""

from __future__ import annotations

import itertools
import linecache
import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from distdebug.model.snapshot import JOINING, Operation
from distdebug.model.survey import COLLECTIVE, MAKER, STORE, TRANSFER, Record
from distdebug.rank import channel, frames, groups, notes, recorder
from distdebug.rank.patching import Function, c10d, loaded_torch, short_name, wrap

_ROOTED = ("broadcast", "gather", "reduce", "scatter")
_COLLECTIVE_PREFIXES = ("all_gather", "all_reduce", "all_to_all", "barrier", "monitored_barrier")
_GROUP_MAKERS = (JOINING, "new_group", "new_subgroups", "split_group")
_TRANSFERS = ("send", "recv", "send_object_list", "recv_object_list")
_CALLS_WAIT = re.compile(r"wait\w*\(")
_TENSOR_ARGUMENTS = ("tensor", "input_tensor", "input")

store_waits = 0


def follow(torch: Any) -> None:
    wrap(c10d(torch).Work, "wait", _wait_for_work)
    wrap(c10d(torch).Store, "wait", _wait_for_store)
    wrap(c10d(torch).Store, "get", _wait_for_store)
    recorder.switch_on(torch)
    notes.follow(torch)
    groups.follow(torch)


def _wait_for_work(original: Function, work: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts a frame on the stack, so that the wait and its work can be seen."""
    return original(work, *args, **kwargs)


def _wait_for_store(original: Function, *args: Any, **kwargs: Any) -> Any:
    global store_waits
    store_waits += 1
    return original(*args, **kwargs)


def progress() -> int:
    known = groups.by_name().values()
    numbers = (groups.sequence_number(group) or 0 for group in known)
    return sum(numbers) + len(known) + notes.transfers_started


def is_communication(name: str) -> bool:
    """Whether torch.distributed's function of this name can wait for another rank."""
    return name.startswith(_COLLECTIVE_PREFIXES + _ROOTED) or name in _GROUP_MAKERS + _TRANSFERS


def waits_of(top: FrameType, pending: list[Record], is_idle: bool) -> list[Record]:
    """What a thread that stands still at `top` waits for. An idle one is using no CPU.

    Where torch does not say which of the `pending` ones, the oldest of each group is given.
    """
    if not groups.is_followed:
        return []
    stack = list(frames.outward(top))
    called = _called_on(stack)
    # With NCCL the thread runs ahead, and blocks later: on any line that reads a GPU result.
    if on_gpu := [record for record in pending if record.on_gpu]:
        is_elsewhere = called is not None and called.group != on_gpu[0].group
        batch = list(itertools.takewhile(lambda record: record.is_batched, on_gpu))
        return [called] if called and is_elsewhere and not called.on_gpu else batch or on_gpu[:1]
    if called is not None:
        return [_as_recorded(called, pending)]
    if not (is_idle and _could_be_waiting(top)):
        return []
    if pending:
        oldest = {record.group: record for record in reversed(pending)}
        return [record for record in pending if oldest[record.group] is record]
    # Before the recorder covered gloo, only the stack shows these waits.
    waits = (_wait_for_work.__name__, "wait_tensor", "_engine_run_backward")
    if not recorder.exists() and groups.by_name() and any(f.f_code.co_name in waits for f in stack):
        channel.notice("warning: torch keeps no record of collectives here, so a wait has no name")
        return [Record("a collective", members=groups.members(groups.world().default_pg))]
    return []


def waiting_in(top: FrameType, pending: list[Record], is_idle: bool) -> Operation | None:
    return next(map(_operation, waits_of(top, pending, is_idle)), None)


def is_in_torch(top: FrameType) -> bool:
    file = top.f_code.co_filename
    return frames.is_ours(file) or file.startswith(loaded_torch().__path__[0])


def failed_operation(stack: list[FrameType]) -> Operation | None:
    """The communication that raised, from a traceback's frames, innermost first."""
    with channel.degrading("tell which collective failed"):
        if groups.is_followed and (record := _called_on(stack) or recorder.last()):
            return _operation(record)
    return None


def _operation(record: Record) -> Operation:
    group = {COLLECTIVE: record.group, MAKER: record.name}.get(record.kind, "")
    return Operation(record.name, group, None if record.members is None else tuple(record.members))


def _called_on(stack: list[FrameType]) -> Record | None:
    call = _outermost_call(stack)
    name = call.f_code.co_name if call else ""
    if name in _GROUP_MAKERS:
        makers = [f for f in stack if f.f_code.co_name == "new_group" and "ranks" in f.f_locals]
        ranks = makers[0].f_locals["ranks"] if makers else None
        return Record(name, MAKER, members=None if ranks is None else list(map(int, ranks)))
    for frame in stack:
        if frame.f_code is _wait_for_store.__code__:
            return Record(name or "a store wait", STORE)
        is_wait = frame.f_code is _wait_for_work.__code__
        if is_wait and (transfer := notes.transfer_of(frame.f_locals["work"])):
            return transfer._replace(name=name or transfer.name)
    if call is None:
        return None
    given = call.f_locals
    group = given.get("group") or groups.world().default_pg
    kind = TRANSFER if name in _TRANSFERS else COLLECTIVE
    record = Record(name, kind, groups.name_of(group), groups.members(group))
    for tensor in (given.get(argument) for argument in _TENSOR_ARGUMENTS):
        if (
            type(tensor) in (loaded_torch().Tensor, loaded_torch().nn.Parameter)
            and tensor is not None
        ):
            dtype = short_name(tensor.dtype)
            return record._replace(shapes=[list(tensor.shape)], dtype=dtype, on_gpu=tensor.is_cuda)
    return record


def _as_recorded(called: Record, pending: list[Record]) -> Record:
    """A call that waits is the last that its thread has started."""
    if called.kind != COLLECTIVE:
        return called
    if same := [record for record in pending if record.group == called.group]:
        sizes = called if called.shapes else same[-1]
        return same[-1]._replace(name=called.name, shapes=sizes.shapes, dtype=sizes.dtype)
    group = groups.by_name().get(called.group)
    if group is None or recorder.exists() or called.on_gpu:
        return called
    number = groups.sequence_number(group)
    return called._replace(
        root=notes.root_of(group, number), number=number if notes.counts_alike(group) else None
    )


def _outermost_call(stack: Iterable[FrameType]) -> FrameType | None:
    file = loaded_torch().distributed.distributed_c10d.__file__
    found = None
    for frame in stack:
        code = frame.f_code
        # The group's own method is native, so only our wrapper of it has a frame.
        is_split = code.co_name == "split_group" and frames.is_ours(code.co_filename)
        if is_split or (code.co_filename == file and is_communication(code.co_name)):
            found = frame
    return found


def _could_be_waiting(top: FrameType) -> bool:
    """A script may sleep, or wait for a queue, while an asynchronous collective is under way."""
    file = top.f_code.co_filename
    return is_in_torch(top) or (
        not frames.is_standard(file)
        and bool(_CALLS_WAIT.search(linecache.getline(file, top.f_lineno or 0)))
    )
