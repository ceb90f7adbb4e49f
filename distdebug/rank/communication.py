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
from distdebug.rank import channel, frames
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
_transfers_started = 0
_transfers: weakref.WeakKeyDictionary[Any, tuple[str, weakref.ref[Any], int | None]]
_transfers = weakref.WeakKeyDictionary()
_recorded: dict[str, tuple[Any, list[tuple[str, str]]]] = {}


def follow(torch: Any) -> None:
    global _torch

    def joined(original: Function, *args: Any, **kwargs: Any) -> Any:
        global _ever_joined
        _ever_joined = _ever_joined or any(group is not None for group in args)
        return original(*args, **kwargs)

    wrap(torch.distributed.distributed_c10d, "_update_default_pg", joined)
    for method in ("send", "recv", "recv_anysource"):
        wrap(c10d(torch).ProcessGroup, method, _noting_peer(method))
    wrap(c10d(torch).Work, "wait", _wait_for_work)
    wrap(c10d(torch).Store, "wait", _wait_for_store)
    wrap(c10d(torch).Store, "get", _wait_for_store)
    _torch = torch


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
    started = sum(
        int(group["last_enqueued_collective"]) + 1
        for recorder in _RECORDERS
        for group in _dump(recorder, entries=False).get("pg_status", {}).values()
    )
    return started + _transfers_started + len(_world().pg_names)


def unfinished() -> list[Operation]:
    """Collectives that this rank has started and that have not finished, oldest first."""
    if _torch is None:
        return []
    groups = {name: group for group, name in list(_world().pg_names.items())}
    return [
        Operation(operation, group_name, _members(groups.get(group_name)))
        for recorder in _RECORDERS
        for operation, group_name in _unretired(recorder)
    ]


def waiting_in(top: FrameType, pending: list[Operation]) -> Operation | None:
    """What a thread that stands still at `top` waits for."""
    if _torch is None:
        return None
    stack = list(frames.outward(top))
    call = _outermost_call(stack)
    name = call.f_code.co_name if call else ""
    if name in _GROUP_MAKERS:
        return Operation(name, name, None)
    for frame in stack:
        if frame.f_code is _wait_for_store.__code__:
            return Operation(name or "a store wait", "", None)
        if (
            frame.f_code is _wait_for_work.__code__
            and (work := frame.f_locals["work"]) in _transfers
        ):
            direction, group, peer = _transfers[work]
            members = _members(group())
            peers = (members[peer],) if members and peer is not None else members
            return Operation(name or direction, "", peers)
    if call is not None:
        group = call.f_locals.get("group") or _world().default_pg
        return Operation(name, _world().pg_names.get(group, ""), _members(group))
    if pending and _could_be_waiting(top):
        return pending[0]
    # Before the recorder covered gloo, only the stack shows these waits.
    waits = (_wait_for_work.__name__, "wait_tensor")
    if not hasattr(c10d(_torch), _RECORDERS[0]) and any(f.f_code.co_name in waits for f in stack):
        return Operation("a collective", "", None)
    return None


def failed_operation(stack: Iterable[FrameType]) -> str | None:
    """The name of the communication that raised, from a traceback's frames, innermost first."""
    if _torch is None:
        return None
    if call := _outermost_call(stack):
        return call.f_code.co_name
    with channel.degrading("read the flight recorder"):
        for recorder in _RECORDERS:
            if entries := _dump(recorder, entries=True).get("entries"):
                return _operation_name(entries[-1])
    return None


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
    """A script may sleep or compute while an asynchronous collective is under way."""
    file = top.f_code.co_filename
    return (
        _torch.cuda.is_initialized()  # any line that reads a GPU result blocks
        or frames.is_ours(file)
        or file.startswith(_torch.__path__[0])
        or "wait" in linecache.getline(file, top.f_lineno or 0)
    )


def _unretired(recorder: str) -> list[tuple[str, str]]:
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
            [(_operation_name(e), e["process_group"][0]) for e in entries if not e["retired"]],
        )
    return _recorded[recorder][1]


def _dump(recorder: str, entries: bool) -> Any:
    dump = getattr(c10d(_torch), recorder, None)
    return json.loads(dump(entries, False)) if dump else {}


def _operation_name(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"]).partition(":")[2] or "a collective"


def _members(group: Any) -> tuple[int, ...] | None:
    ranks = _world().pg_group_ranks.get(group)
    return tuple(sorted(ranks, key=ranks.get)) if ranks else None


def _world() -> Any:
    return _torch.distributed.distributed_c10d._world
