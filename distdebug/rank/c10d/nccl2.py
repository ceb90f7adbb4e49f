"""Records the operations of ProcessGroupNCCL2, which is "nccl" from torch 2.15 on.

That backend writes to no flight recorder in torch 2.14, so this module uses the hooks that a
process group calls around each operation. No Work is kept, since that would keep the operation's
tensors alive. Completions come from the backend's watchdog, up to LAG_SECONDS late.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from distdebug.model import counters
from distdebug.model.hang_evidence import TRANSFER, Record
from distdebug.model.snapshot import Frame
from distdebug.rank.c10d.groups import GpuBackend
from distdebug.rank.core.patching import short_name
from distdebug.rank.cuda import graph_capture

LAG_SECONDS = 1.0
_KEPT_OF_A_GROUP = 16
_MAX_OPEN = 2000
_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "_base": "_single",
}


@dataclass
class _Call:
    group: GpuBackend
    hook_name: Any  # torch's HookOpName
    number: int
    root_or_peer: int
    shapes: list[Any]
    dtype: Any
    place: Frame | None
    started_ns: int
    result: Any = None  # a future, once the operation is on its stream

    @property
    def is_done(self) -> bool:
        return self.result is not None and self.result.done()


_ids = itertools.count()
_open: dict[int, _Call] = {}  # enqueued on a stream, and not yet seen to be done
_starting: dict[int, _Call] = {}  # by thread: the call between its pre-hook and its post-hook
_batches: dict[int, list[_Call]] = {}  # by thread: between the start and the end of coalescing
_finished: dict[str, deque[_Call]] = {}  # by group: the last few collectives
_completions = 0


def begin(group: GpuBackend, call: Any, place: Frame | None) -> None:
    """Record the start of an operation. `call` is torch's PreHookArgs."""
    if not graph_capture.is_capturing() and call.name.name not in ("SPLIT", "NEW_WINDOW"):
        tensors = (call.input_tensors or call.output_tensors)[:8]
        _starting[threading.get_ident()] = _Call(
            group,
            call.name,
            group.sequence_number() + 1,
            call.root,
            [tensor.shape for tensor in tensors],
            tensors[0].dtype if tensors else "",
            place,
            time.time_ns(),
        )


def enqueued(work: Any) -> None:
    thread = threading.get_ident()
    if (call := _starting.pop(thread, None)) is not None:
        call.number = call.group.sequence_number()
        if thread in _batches:
            _batches[thread].append(call)
        else:
            _follow([call], work)


def abandon() -> None:
    """Forget this thread's call if it has raised, since its post-hook will not run."""
    _starting.pop(threading.get_ident(), None)


def begin_batch() -> None:
    _batches[threading.get_ident()] = []


def end_batch(work: Any) -> None:
    _follow(_batches.pop(threading.get_ident(), []), work)


def _follow(calls: list[_Call], work: Any) -> None:
    try:
        result = work.get_future_result() if calls and work is not None else None
    except RuntimeError:  # torch 2.14 gives a placeholder for a transfer in a batch that C++ makes
        return
    for call in calls if result is not None else ():
        call.result = result
        _open[next(_ids)] = call
    if len(_open) > _MAX_OPEN:
        completions()


def completions() -> int:
    """Retire the finished operations, and return how many have finished so far."""
    global _completions
    for key, call in list(_open.items()):
        if (call.is_done or len(_open) > _MAX_OPEN) and _open.pop(key, None) is not None:
            _completions += 1
            if not _is_transfer(call):
                _finished.setdefault(call.group.name, deque(maxlen=_KEPT_OF_A_GROUP)).append(call)
    return _completions


def records() -> list[Record]:
    """Each group's last few collectives, and all that is unfinished, oldest first."""
    completions()
    finished = [call for calls in list(_finished.values()) for call in list(calls)]
    unfinished = [*_open.values(), *_connecting()]
    found = [_record(call, True) for call in finished] + [_record(c, False) for c in unfinished]
    return sorted(found, key=lambda record: record.started_ns)


def numbers_in_progress() -> dict[str, int]:
    """The numbers of collectives that are still connecting, which torch 2.14 has not counted."""
    return {call.group.counter: call.number for call in _connecting() if not _is_transfer(call)}


def forget(group: GpuBackend) -> None:
    _finished.pop(group.name, None)
    for key, call in list(_open.items()):
        if call.group is group:
            _open.pop(key, None)


def name_of(hook_name: Any) -> str:
    name: str = hook_name.name.lower()
    for theirs, ours in _NAMES.items():
        name = name.replace(theirs, ours)
    return name


def _connecting() -> list[_Call]:
    return [*(call for batch in list(_batches.values()) for call in batch), *_starting.values()]


def _is_transfer(call: _Call) -> bool:
    return call.hook_name.name in ("SEND", "RECV")


def _record(call: _Call, is_done: bool) -> Record:
    group, name = call.group, name_of(call.hook_name)
    members = group.constant.members or ()
    other = members[call.root_or_peer] if 0 <= call.root_or_peer < len(members) else None
    record = group.constant._replace(
        name=name,
        operation=name,
        shapes=list(map(list, call.shapes)),
        dtype=short_name(call.dtype),
        is_done=is_done,
        is_connecting=call.result is None,
        started_ns=call.started_ns,
        started_at=call.place,
    )
    if not _is_transfer(call):
        return record._replace(number=call.number, root=other)
    if other is None:
        return record._replace(kind=TRANSFER)
    lane = counters.lane(name, members[group.rank], other, group.counter, 0)
    return record._replace(kind=TRANSFER, members=[other], lane=lane)
