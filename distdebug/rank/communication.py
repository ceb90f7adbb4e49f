"""Finds the communication that a thread is waiting in, without taking part in any.

Three sources: torch.distributed's frames on the stack; the peer of each send and recv, noted when
it starts; and the flight recorder, for collectives that C++ starts (DDP, DTensor, FSDP).
"""

from __future__ import annotations

import json
import linecache
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from distdebug.model.snapshot import JOINING, Operation
from distdebug.rank import channel, frames, import_hook
from distdebug.rank.patching import Function, c10d, wrap

_COLLECTIVE_PREFIXES = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "monitored_barrier",
    "reduce",
    "scatter",
)
_GROUP_MAKERS = (JOINING, "new_group", "new_subgroups", "split_group")
_TRANSFERS = ("send", "recv", "send_object_list", "recv_object_list")
_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")

_torch: Any = None
_ever_joined = False
_has_functional_transfers = False
_transfers_started = 0
_transfers: weakref.WeakKeyDictionary[Any, tuple[str, weakref.ref[Any], int | None]]
_transfers = weakref.WeakKeyDictionary()
_destroyed: dict[int, tuple[int, ...] | None] = {}  # a `finally` destroys them before we report
_recorded: dict[str, tuple[Any, list[Operation]]] = {}


def follow(torch: Any) -> None:
    global _torch

    def joined(original: Function, *args: Any, **kwargs: Any) -> Any:
        global _ever_joined
        _ever_joined = _ever_joined or any(group is not None for group in args)
        return original(*args, **kwargs)

    def destroy(original: Function, *args: Any, **kwargs: Any) -> Any:
        _destroyed.update({id(group): members(group) for group in _world().pg_group_ranks})
        return original(*args, **kwargs)

    wrap(torch.distributed.distributed_c10d, "_update_default_pg", joined)
    wrap(torch.distributed, "destroy_process_group", destroy)
    for method in ("send", "recv", "recv_anysource"):
        wrap(c10d(torch).ProcessGroup, method, _noting_peer(method))
    wrap(c10d(torch).Work, "wait", _wait_for_work)
    wrap(c10d(torch).Store, "wait", _wait_for_store)
    wrap(c10d(torch).Store, "get", _wait_for_store)
    _torch = torch
    import_hook.after_import("torch.distributed._functional_collectives", _follow_functional)


def _follow_functional(module: Any) -> None:
    def transfer(original: Function, *args: Any, **kwargs: Any) -> Any:
        global _has_functional_transfers
        if not _torch.compiler.is_compiling():
            _has_functional_transfers = True
        return original(*args, **kwargs)

    for name in ("isend_inplace", "irecv_inplace", "batch_p2p_ops_inplace"):
        if hasattr(module, name):
            wrap(module, name, transfer)


def _noting_peer(method: str) -> Function:
    def start(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
        global _transfers_started
        work = original(group, *args, **kwargs)
        _transfers_started += 1
        if work is not None:
            peer = args[1] if method != "recv_anysource" and len(args) > 1 else None
            _transfers[work] = (method[:4], weakref.ref(group), peer)
        return work

    return start


def _wait_for_work(original: Function, work: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts a frame on the stack, so that the wait and its work can be seen."""
    return original(work, *args, **kwargs)


def _wait_for_store(original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def has_left_group() -> bool:
    return _ever_joined and not _torch.distributed.is_initialized()


def progress() -> int:
    if _torch is None:
        return 0
    groups = list(_world().pg_names)
    return sum(map(_sequence_number, groups)) + len(groups) + _transfers_started


def _sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # not every backend counts
        return 0


def unfinished() -> list[Operation]:
    """Collectives that this rank has started and that have not finished, oldest first."""
    if _torch is None:
        return []
    return [operation for recorder in _RECORDERS for operation in _unretired(recorder)]


def unfinished_on(device: Any) -> list[Operation]:
    return _unretired(_recorder_for(device)) if _torch is not None else []


def sees_everything_on(device: Any) -> bool:
    """Whether `unfinished_on` would list any functional collective that is under way."""
    if _torch is None or _has_functional_transfers:
        return False
    return bool(_dump(_recorder_for(device), entries=False).get("pg_status"))


def _recorder_for(device: Any) -> str:
    return _RECORDERS[device.type != "cpu"]


def waiting_in(top: FrameType, pending: list[Operation], is_idle: bool) -> Operation | None:
    """What a thread that stands still at `top` waits for. An idle one is using no CPU."""
    if _torch is None:
        return None
    stack = list(frames.outward(top))
    if operation := _operation_on(stack):
        return operation
    # Any line that reads a GPU result can block, and spins while it does.
    if not (_torch.cuda.is_initialized() or (is_idle and _could_be_waiting(top))):
        return None
    if pending:
        return pending[0]
    # Before the recorder covered gloo, only the stack shows these waits.
    waits = (_wait_for_work.__name__, "wait_tensor", "_engine_run_backward")
    is_unrecorded = is_idle and not hasattr(c10d(_torch), _RECORDERS[0])
    if is_unrecorded and _world().pg_names and any(f.f_code.co_name in waits for f in stack):
        return Operation("a collective", "", members(_world().default_pg))
    return None


def failed_operation(stack: list[FrameType]) -> Operation | None:
    """The communication that raised, from a traceback's frames, innermost first."""
    if _torch is None:
        return None
    with channel.degrading("tell which collective failed"):
        if operation := _operation_on(stack):
            return operation
        for recorder in _RECORDERS:
            if entries := _dump(recorder, entries=True).get("entries"):
                return _recorded_operation(entries[-1])
    return None


def _operation_on(stack: list[FrameType]) -> Operation | None:
    call = _outermost_call(stack)
    name = call.f_code.co_name if call else ""
    if call is not None and name in _GROUP_MAKERS:
        makers = [
            frame
            for frame in stack
            if frame.f_code.co_name == "new_group" and "ranks" in frame.f_locals
        ]
        ranks = makers[0].f_locals["ranks"] if makers else None
        return Operation(name, name, None if ranks is None else tuple(map(int, ranks)))
    for frame in stack:
        if frame.f_code is _wait_for_store.__code__:
            return Operation(name or "a store wait", "", None)
        if frame.f_code is _wait_for_work.__code__ and frame.f_locals["work"] in _transfers:
            direction, group, peer = _transfers[frame.f_locals["work"]]
            ranks = members(group())
            peers = (ranks[peer],) if ranks and peer is not None else ranks
            return Operation(name or direction, "", peers)
    if call is None:
        return None
    group = call.f_locals.get("group") or _world().default_pg
    return Operation(name, name_of(group), members(group))


def _outermost_call(stack: Iterable[FrameType]) -> FrameType | None:
    file = _torch.distributed.distributed_c10d.__file__
    found = None
    for frame in stack:
        name = frame.f_code.co_name
        if frame.f_code.co_filename == file and (
            name.startswith(_COLLECTIVE_PREFIXES) or name in _GROUP_MAKERS + _TRANSFERS
        ):
            found = frame
    return found


def _could_be_waiting(top: FrameType) -> bool:
    """A script may sleep while an asynchronous collective is under way."""
    file = top.f_code.co_filename
    return (
        frames.is_ours(file)
        or file.startswith(_torch.__path__[0])
        or "wait" in linecache.getline(file, top.f_lineno or 0)
    )


def _unretired(recorder: str) -> list[Operation]:
    # A full dump takes tens of milliseconds, so it is made only when the cheap summary changes.
    status = _dump(recorder, entries=False).get("pg_status", {})
    if all(
        g["last_enqueued_collective"] == g["last_completed_collective"] for g in status.values()
    ):
        return []
    if recorder not in _recorded or _recorded[recorder][0] != status:
        # `state` and `onlyActive` are wrong for gloo; `retired` is right.
        entries = _dump(recorder, entries=True).get("entries", [])
        _recorded[recorder] = (
            status,
            [_recorded_operation(e) for e in entries if not e["retired"]],
        )
    return _recorded[recorder][1]


def _dump(recorder: str, entries: bool) -> Any:
    dump = getattr(c10d(_torch), recorder, None)
    return json.loads(dump(entries, False)) if dump else {}


def _recorded_operation(entry: dict[str, Any]) -> Operation:
    name = str(entry["profiling_name"]).partition(":")[2] or "a collective"
    group_name = entry["process_group"][0]  # its pg_id differs between ranks
    groups = {known_as: group for group, known_as in list(_world().pg_names.items())}
    return Operation(name, group_name, members(groups.get(group_name)))


def members(group: Any) -> tuple[int, ...] | None:
    if ranks := _world().pg_group_ranks.get(group):
        return tuple(sorted(ranks, key=ranks.get))
    return _destroyed.get(id(group))


def name_of(group: Any) -> str:
    return str(_world().pg_names.get(group, ""))


def _world() -> Any:
    return _torch.distributed.distributed_c10d._world
