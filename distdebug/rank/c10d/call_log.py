"""Logs, as calls start, what the flight recorder leaves out: sends, receives and root ranks."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from distdebug.model import counters
from distdebug.model.hang_evidence import TRANSFER, Record
from distdebug.rank.c10d import groups, nccl2, nccl_calls
from distdebug.rank.core import import_hook
from distdebug.rank.core.patching import (
    Around,
    PatchedCall,
    c10d,
    call_in,
    loaded_torch,
    observe,
    short_name,
    weak_table,
)

_MAX_LANES = 4096
_ROOTS_KEPT = 32


@dataclass
class _Notes:
    """What is logged for one backend of a group: its CPU backend, or its GPU backend."""

    # Transfer counts by direction, peer and tag. None once they may not match the peers' counts.
    posted: dict[tuple[str, int, int], int] | None = field(default_factory=dict)
    roots: deque[tuple[int | None, int, str]] = field(
        default_factory=lambda: deque(maxlen=_ROOTS_KEPT)
    )
    has_gaps: bool = False  # gloo's sequence numbers count transfers too, so may differ by rank
    transfers: int | None = 0  # how many of those numbers are transfers; None if that is unknown


class _Transfer(NamedTuple):
    direction: str
    group: weakref.ref[Any]
    peer: int | None  # the peer's rank within the group
    tag: int
    number: int | None
    shape: Any
    dtype: Any
    on_gpu: bool  # through NCCL


on_transfer: Callable[..., None] | None = None  # the history's, called as each one starts
transfers_started = 0
has_functional_transfers = False  # C++ starts these, so they cannot be counted
destroyed: Counter[str] = Counter()  # calls of destroy_process_group, by counter
_of_group: weakref.WeakKeyDictionary[Any, tuple[_Notes, _Notes]] = weak_table()
_of_work: weakref.WeakKeyDictionary[Any, _Transfer] = weak_table()


def follow(torch: Any) -> None:
    group_class = c10d(torch).ProcessGroup
    observe(group_class, "send", _start_transfer, ("self", "tensors", "dstRank", "tag"))
    observe(group_class, "recv", _start_transfer, ("self", "tensors", "srcRank", "tag"))
    observe(group_class, "recv_anysource", _start_transfer, ("self", "tensors", "tag"))
    for method in ("broadcast", "reduce", "gather", "gather_single", "scatter"):
        if hasattr(group_class, method):
            observe(group_class, method, _note_root)
    observe(group_class, "monitored_barrier", _note_gap)
    import_hook.after_import("torch.distributed._functional_collectives", _follow_functional)


def transfer_in(frame: FrameType) -> Record | None:
    """The send or recv that this frame is starting, if it is the frame of a patched call."""
    call = call_in(frame, _start_transfer)
    return _as_record(call.note) if call and call.note else None


def transfer_of(work: Any) -> Record | None:
    return _as_record(_of_work[work]) if work in _of_work else None


def group_of_cpu_transfer(work: Any) -> Any:
    noted = _of_work.get(work)
    return noted.group() if noted and not noted.on_gpu else None


def counts_alike(group: Any) -> bool:
    """Whether the group's CPU sequence numbers count only collectives, as NCCL's always do."""
    return not (has_functional_transfers or _notes(group, on_gpu=False).has_gaps)


def collectives_started(group: Any, on_gpu: bool) -> int | None:
    """How many collectives the group has had, which is the same count on all of its ranks."""
    number, transfers = groups.sequence_number(group, on_gpu), _notes(group, on_gpu).transfers
    if on_gpu or number is None:
        return number
    return None if transfers is None or has_functional_transfers else number - transfers


def issued() -> dict[str, int]:
    """How many operations this rank has started, by counter."""
    found = dict(destroyed)
    for name, group in groups.by_name().items():
        members = groups.members(group)
        for on_gpu in _sides(group):
            counter, posted = counters.of_group(name, on_gpu), _notes(group, on_gpu).posted
            number = groups.sequence_number(group, on_gpu)
            if number is not None and (on_gpu or counts_alike(group)):
                found[counter] = number
            if members and posted is not None and not has_functional_transfers:
                found[counters.of_lanes(counter)] = len(posted)
                for (direction, peer, tag), count in list(posted.items()):
                    ends = (members[group.rank()], members[peer])
                    found[counters.lane(direction, *ends, counter, tag)] = count
    for counter, number in nccl2.numbers_in_progress().items():
        found[counter] = max(number, found.get(counter, 0))
    return found


def progress() -> int:
    """A number that changes whenever this rank starts to communicate."""
    known = groups.by_name().values()
    numbers = (groups.sequence_number(g, on_gpu) or 0 for g in known for on_gpu in _sides(g))
    return sum(numbers) + len(known) + transfers_started


def root_of(group: Any, number: int | None, on_gpu: bool) -> int | None:
    """The global rank of a collective's root. With no number, that of the last rooted one."""
    members = groups.members(group) or ()
    noted = list(_notes(group, on_gpu).roots)
    roots = [root for its_number, root, _ in noted if number in (None, its_number)]
    return members[roots[-1]] if roots and 0 <= roots[-1] < len(members) else None


def rooted_calls() -> list[Record]:
    """Recent rooted CPU collectives, which show this rank's roots if gloo has no recorder."""
    return [
        Record(method, group=name, number=number, root=root_of(group, number, False), is_done=True)
        for name, group in groups.by_name().items()
        if counts_alike(group)
        for number, _, method in list(_notes(group, on_gpu=False).roots)
    ]


def _sides(group: Any) -> list[bool]:
    """One `on_gpu` value for each backend that the group has."""
    has = {False: groups.has_cpu_backend(group), True: groups.gpu_backend(group) is not None}
    return [on_gpu for on_gpu in has if has[on_gpu]]


def _notes(group: Any, on_gpu: bool) -> _Notes:
    return (_of_group.get(group) or _of_group.setdefault(group, (_Notes(), _Notes())))[on_gpu]


def _as_record(transfer: _Transfer) -> Record:
    group: Any = transfer.group()
    members = groups.members(group)
    record = Record(
        transfer.direction,
        TRANSFER,
        groups.name_of(group),
        members,
        shapes=[list(transfer.shape)],
        dtype=short_name(transfer.dtype),
        on_gpu=transfer.on_gpu,
    )
    if not members or transfer.peer is None:
        return record
    ends = (members[group.rank()], members[transfer.peer])
    lane = counters.lane(transfer.direction, *ends, record.counter, transfer.tag)
    return record._replace(members=ends[1:], lane=lane, number=transfer.number)


def _start_transfer(call: PatchedCall) -> Around:
    """Count a transfer before the call, since NCCL's first transfer to a peer blocks in it."""
    global transfers_started
    transfers_started += 1
    direction, group = call.patch.name[:4], call["self"]
    transfer = call.note = _count(direction, group, call.arguments)
    try:
        yield
    except GeneratorExit:
        nccl2.abandon()
        _notes(group, transfer is not None and transfer.on_gpu).posted = None
        raise
    if transfer is not None and call.result is not None:
        _of_work[call.result] = transfer
    if transfer is not None and transfer.on_gpu and transfer.number is not None:
        constant = _as_record(transfer)._replace(shapes=(), dtype="")
        nccl_calls.note_start(constant, direction, transfer.number, call.result)


def _count(direction: str, group: Any, given: dict[str, Any]) -> _Transfer | None:
    tensor = given["tensors"][0] if given.get("tensors") else None
    on_gpu = tensor is not None and tensor.is_cuda and groups.gpu_backend(group) is not None
    peer = given.get("dstRank", given.get("srcRank"))
    tag = 0 if on_gpu or peer is None else given["tag"]  # NCCL ignores tags
    notes, number = _notes(group, on_gpu), None
    notes.has_gaps = True
    notes.transfers = None if notes.transfers is None else notes.transfers + 1
    if peer is None or notes.posted is None or len(notes.posted) > _MAX_LANES:
        notes.posted = None
    else:
        key = (direction, peer, tag)
        number = notes.posted[key] = notes.posted.get(key, 0) + 1
    if tensor is None:
        return None
    if on_transfer is not None:
        on_transfer(direction, group, on_gpu, peer, number, tensor)
    facts = (tensor.shape, tensor.dtype, on_gpu)
    return _Transfer(direction, weakref.ref(group), peer, tag, number, *facts)


def _note_root(call: PatchedCall) -> Around:
    group = call.args[0]
    root = getattr(call.kwargs.get("opts") or call.args[-1], "rootRank", None)
    if root is not None:
        before = groups.sequence_number(group, on_gpu=True)
        yield
        on_gpu = groups.sequence_number(group, on_gpu=True) != before
        number = groups.sequence_number(group, on_gpu)
        _notes(group, on_gpu).roots.append((number, root, call.patch.name))


def _note_gap(call: PatchedCall) -> None:
    notes = _notes(call.args[0], on_gpu=False)
    notes.has_gaps, notes.transfers = True, None


def _follow_functional(module: Any) -> None:
    def note_transfer(_: PatchedCall) -> None:
        global has_functional_transfers
        has_functional_transfers |= not loaded_torch().compiler.is_compiling()

    for name in ("isend_inplace", "irecv_inplace", "batch_p2p_ops_inplace"):
        if hasattr(module, name):
            observe(module, name, note_transfer)
