"""Reads from a thread's stack which torch.distributed call the thread is in."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType
from typing import Any

from distdebug.model.hang_evidence import COLLECTIVE, MAKER, STORE, TRANSFER, Record
from distdebug.model.snapshot import INIT_PROCESS_GROUP, Operation
from distdebug.rank.c10d import call_log, flight_recorder, groups, nccl_calls
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import (
    Around,
    PatchedCall,
    c10d,
    call_in,
    loaded_torch,
    observe,
    short_name,
)

_ROOTED = ("broadcast", "gather", "reduce", "scatter")
_COLLECTIVE_PREFIXES = ("all_gather", "all_reduce", "all_to_all", "barrier", "monitored_barrier")
_GROUP_MAKERS = (INIT_PROCESS_GROUP, "new_group", "new_subgroups", "split_group")
_TRANSFERS = ("send", "recv", "send_object_list", "recv_object_list")
_BATCH = "batch_isend_irecv"
_TENSOR_ARGUMENTS = ("tensor", "input_tensor", "input")

store_waits = 0


def follow(torch: Any) -> None:
    def register(call: PatchedCall) -> Around:
        yield
        _follow_group(call["group"])

    observe(c10d(torch).Work, "wait", _wait_for_work)
    observe(c10d(torch).Store, "wait", _wait_for_store)
    observe(c10d(torch).Store, "get", _wait_for_store)
    flight_recorder.switch_on(torch)
    call_log.follow(torch)
    groups.follow(torch)
    python_side = torch.distributed.distributed_c10d
    observe(python_side, "_register_process_group", register, ("group_name", "group"))
    for group in groups.by_name().values():  # a worker may join after it has made its groups
        _follow_group(group)


def _follow_group(group: Any) -> None:
    with channel.degrading("follow a group's operations on the GPU"):
        nccl_calls.follow_group(group)
        backend = groups.gpu_backend(group)
        if backend is not None and not flight_recorder.can_read(backend):
            channel.notice(
                "warning: NCCL's flight recorder is off or cannot be read, so a hang may be missed "
                "or be explained less well. If TORCH_FR_BUFFER_SIZE=0 or TORCH_NCCL_BLOCKING_WAIT "
                "is set, unset it"
            )


def _wait_for_work(call: PatchedCall) -> None:
    nccl_calls.note_wait(call.args[0])


def _wait_for_store(_: PatchedCall) -> None:
    global store_waits
    store_waits += 1


def awaited_in(frame: FrameType) -> Any:
    """The Work that this frame waits for, if it is the frame of the patched Work.wait."""
    call = call_in(frame, _wait_for_work)
    return call.args[0] if call else None


def is_communication(name: str) -> bool:
    """Whether torch.distributed's function of this name can wait for another rank."""
    return name.startswith(_COLLECTIVE_PREFIXES + _ROOTED) or name in _GROUP_MAKERS + _TRANSFERS


def failed_operation(stack: list[FrameType]) -> Operation | None:
    """The communication that raised, from a traceback's frames, innermost first."""
    with channel.degrading("tell which collective failed"):
        if groups.is_followed and (record := called_on(stack, None) or flight_recorder.last()):
            return record.as_operation()
    return None


def called_on(stack: list[FrameType], on_cpu: list[Record] | None) -> Record | None:
    """The communication call that a stack is in, if any.

    `on_cpu` lists the unfinished CPU operations, if known, to tell a group's two backends apart.
    """
    call = _outermost_call(stack)
    name = call.f_code.co_name if call else ""
    if name in _GROUP_MAKERS:
        return Record(name, MAKER, members=_needed_to_make(stack))
    for frame in stack:
        if (patched := call_in(frame)) and isinstance(patched.note, Record):
            return patched.note  # an observer has named the wait, as for destroy_process_group
        if call_in(frame, _wait_for_store):
            return Record(name or "a store wait", STORE)
        is_wait = (work := awaited_in(frame)) is not None
        transfer = call_log.transfer_of(work) if is_wait else call_log.transfer_in(frame)
        if transfer is not None and (is_wait or transfer.on_gpu):
            return transfer._replace(name=name if name in _TRANSFERS else transfer.name)
    record = None if call is None else _from_arguments(name, call.f_locals, on_cpu)
    # Outside the backend, a GPU call may be pickling or copying, and have started nothing yet.
    is_in_backend = any(nccl_calls.is_starting(f) or call_in(f, _wait_for_work) for f in stack)
    return record if record is None or is_in_backend or not record.on_gpu else None


def _from_arguments(name: str, given: Any, on_cpu: list[Record] | None) -> Record | None:
    torch = loaded_torch()
    group = given.get("group") or groups.world().default_pg
    kind = TRANSFER if name in (*_TRANSFERS, _BATCH) else COLLECTIVE
    record = Record(name, kind, groups.name_of(group), groups.members(group))
    on_gpu = group is not None and groups.gpu_backend(group) is not None
    tensors = (given.get(argument) for argument in _TENSOR_ARGUMENTS)
    tensor = next((t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter)), None)
    if tensor is not None:
        on_gpu &= tensor.is_cuda
        record = record._replace(shapes=[list(tensor.shape)], dtype=short_name(tensor.dtype))
    elif on_gpu and groups.has_cpu_backend(group):  # a barrier, or a collective of objects
        is_on_cpu = on_cpu is None or not flight_recorder.exists() or name == "monitored_barrier"
        on_gpu = name == _BATCH or not (
            is_on_cpu or record.group in (r.group for r in on_cpu or ())
        )
    if not on_gpu:
        return None if name == _BATCH else record
    number = call_log.issued().get(record._replace(on_gpu=True).counter)
    return record._replace(on_gpu=True, number=number if kind == COLLECTIVE else None)


def _needed_to_make(stack: list[FrameType]) -> list[int] | None:
    """The ranks that a new group waits for, or None for all ranks.

    If the default group is bound to a GPU, torch splits that group, which takes all of its ranks.
    """
    makers = [f for f in stack if f.f_code.co_name == "new_group" and "ranks" in f.f_locals]
    ranks = makers[0].f_locals["ranks"] if makers else None
    is_split = getattr(groups.world().default_pg, "bound_device_id", None) is not None
    return None if ranks is None or is_split else list(map(int, ranks))


def _outermost_call(stack: Iterable[FrameType]) -> FrameType | None:
    file = loaded_torch().distributed.distributed_c10d.__file__
    found = None
    for frame in stack:
        code = frame.f_code
        # ProcessGroup.split_group is native, so its frame is `patching._called_by_name`'s.
        is_split = code.co_name == "split_group" and frames.is_ours(code.co_filename)
        can_wait = is_communication(code.co_name) or code.co_name == _BATCH
        if is_split or (code.co_filename == file and can_wait):
            found = frame
    return found
