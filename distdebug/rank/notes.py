"""Notes, as calls start, what the flight recorder leaves out: sends, receives and roots."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distdebug.model.survey import TRANSFER, Record, lane
from distdebug.rank import groups, import_hook
from distdebug.rank.patching import Function, c10d, loaded_torch, short_name, wrap

_MAX_LANES = 4096
_ROOTS_KEPT = 32


@dataclass
class _Notes:
    # By direction, peer and tag. None once they cannot be trusted to pair up.
    posted: dict[tuple[str, int, int], int] | None = field(default_factory=dict)
    roots: deque[tuple[int | None, int, str]] = field(
        default_factory=lambda: deque(maxlen=_ROOTS_KEPT)
    )
    has_gaps: bool = False  # transfers take sequence numbers too, so the ranks' no longer agree


class _Transfer(NamedTuple):
    direction: str
    group: weakref.ref[Any]
    peer: int | None  # in the group's count
    tag: int
    number: int | None
    shape: Any
    dtype: Any
    is_cpu: bool


transfers_started = 0
has_functional_transfers = False  # C++ starts these, unseen
_of_group: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()
_of_work: weakref.WeakKeyDictionary[Any, _Transfer] = weakref.WeakKeyDictionary()


def follow(torch: Any) -> None:
    group_class = c10d(torch).ProcessGroup
    for method in ("send", "recv", "recv_anysource"):
        wrap(group_class, method, _noting_transfer(method))
    for method in ("broadcast", "reduce", "gather", "gather_single", "scatter"):
        if hasattr(group_class, method):
            wrap(group_class, method, functools.partial(_note_root, method))
    wrap(group_class, "monitored_barrier", _note_gap)
    import_hook.after_import("torch.distributed._functional_collectives", _follow_functional)


def transfer_of(work: Any) -> Record | None:
    if work not in _of_work:
        return None
    direction, held, peer, tag, number, shape, dtype, _ = _of_work[work]
    group: Any = held()
    members = groups.members(group)
    record = Record(
        direction,
        TRANSFER,
        groups.name_of(group),
        members,
        shapes=[list(shape)],
        dtype=short_name(dtype),
    )
    if not members or peer is None:
        return record
    name = lane(direction, members[group.rank()], members[peer], record.group, tag)
    return record._replace(members=[members[peer]], lane=name, number=number)


def group_of_cpu_transfer(work: Any) -> Any:
    noted = _of_work.get(work)
    return noted.group() if noted and noted.is_cpu else None


def counts_alike(group: Any) -> bool:
    """Whether its sequence numbers count collectives alone."""
    has_gaps = has_functional_transfers or _notes(group).has_gaps
    return not has_gaps and groups.has_one_backend(group)


def issued() -> dict[str, int]:
    """A lane that is missing has had nothing posted, unless its group's `lanes NAME` is too."""
    found = {}
    for name, group in groups.by_name().items():
        members, posted = groups.members(group), _notes(group).posted
        if counts_alike(group) and (number := groups.sequence_number(group)) is not None:
            found[name] = number
        if members and posted is not None and not has_functional_transfers:
            found[f"lanes {name}"] = len(posted)
            for (direction, peer, tag), count in list(posted.items()):
                found[lane(direction, members[group.rank()], members[peer], name, tag)] = count
    return found


def root_of(group: Any, number: int | None) -> int | None:
    """The global rank that was the root of a collective; with no number, of the last."""
    members = groups.members(group) or ()
    roots = [root for noted, root, _ in list(_notes(group).roots) if number in (None, noted)]
    return members[roots[-1]] if roots and 0 <= roots[-1] < len(members) else None


def rooted_calls() -> list[Record]:
    """Where there is no recorder, these still show the root of a rank that has got through."""
    return [
        Record(method, group=name, number=number, root=root_of(group, number), is_done=True)
        for name, group in groups.by_name().items()
        if counts_alike(group)
        for number, _, method in list(_notes(group).roots)
    ]


def _notes(group: Any) -> _Notes:
    return _of_group.get(group) or _of_group.setdefault(group, _Notes())


def _noting_transfer(method: str) -> Function:
    direction = method[:4]

    def start(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
        global transfers_started
        work = original(group, *args, **kwargs)
        transfers_started += 1
        notes = _notes(group)
        notes.has_gaps = True
        tensor = args[0][0] if args and args[0] else None
        peer, tag = args[1:] if len(args) == 3 else (None, 0)
        tag = 0 if tensor is not None and tensor.is_cuda else tag  # NCCL ignores tags
        number = None
        if peer is None or notes.posted is None or len(notes.posted) > _MAX_LANES:
            notes.posted = None
        else:
            key = (direction, peer, tag)
            number = notes.posted[key] = notes.posted.get(key, 0) + 1
        if work is not None and tensor is not None:
            facts = (tensor.shape, tensor.dtype, tensor.is_cpu)
            _of_work[work] = _Transfer(direction, weakref.ref(group), peer, tag, number, *facts)
        return work

    return start


def _note_root(method: str, original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    work = original(group, *args, **kwargs)
    root = getattr(kwargs.get("opts") or (args[-1] if args else None), "rootRank", None)
    if root is not None:
        _notes(group).roots.append((groups.sequence_number(group), root, method))
    return work


def _note_gap(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    _notes(group).has_gaps = True
    return original(group, *args, **kwargs)


def _follow_functional(module: Any) -> None:
    def transfer(original: Function, *args: Any, **kwargs: Any) -> Any:
        global has_functional_transfers
        if not loaded_torch().compiler.is_compiling():
            has_functional_transfers = True
        return original(*args, **kwargs)

    for name in ("isend_inplace", "irecv_inplace", "batch_p2p_ops_inplace"):
        if hasattr(module, name):
            wrap(module, name, transfer)
