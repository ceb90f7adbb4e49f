"""Reads torch's flight recorders, which also see what C++ starts (DDP, DTensor, FSDP)."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distdebug.model.snapshot import Frame
from distdebug.model.survey import TRANSFER, Record, lane
from distdebug.rank import captures, frames, groups, notes
from distdebug.rank.patching import c10d, loaded_torch

CPU, GPU = "_dump_fr_trace", "_dump_nccl_trace"
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING, _YES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"), tuple("1yYtT")
_KEPT_OF_A_GROUP = 16
_MAX_UNFINISHED = 256
_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")  # this rank first, in the group's count
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}

# By recorder: the summary then, whether the records have lines, and the records.
_cached: dict[str, tuple[Any, bool, list[Record]]] = {}


def exists(recorder: str = CPU) -> bool:
    # With blocking waits NCCL retires no entry, and keeps pointers to events that have gone.
    if recorder == GPU and any(os.environ.get(name, "")[:1] in _YES for name in _BLOCKING):
        return False
    size = next((os.environ[name] for name in _SIZES if name in os.environ), None)
    return groups.is_followed and size != "0" and hasattr(c10d(loaded_torch()), f"{recorder}_json")


def switch_on(torch: Any) -> None:
    """Older versions keep no entries unless they are asked to."""
    if torch.__version__ < (2, 13) and not any(name in os.environ for name in _SIZES):
        is_renamed = hasattr(c10d(torch), f"{CPU}_json")  # the old name then earns a warning
        os.environ[_SIZES[0] if is_renamed else _SIZES[1]] = "2000"


def unfinished() -> list[Record]:
    """What this rank has started and has not finished, oldest first."""
    return [*_unfinished(CPU), *_unfinished(GPU)]


def unfinished_on(device: Any) -> list[Record]:
    return _unfinished(_recorder_for(device))


def sees_everything_on(device: Any) -> bool:
    """Whether `unfinished_on` would list any functional collective that is under way."""
    return not notes.has_functional_transfers and bool(_status(_recorder_for(device)))


def recent() -> list[Record]:
    """The unfinished ones, with the lines that started them, and each group's last few."""
    return [r for name in (CPU, GPU) if _status(name) for r in _read(name, with_lines=True)]


def last() -> Record | None:
    return next(
        (found[-1] for name in (CPU, GPU) if _status(name) and (found := _read(name))), None
    )


def parse(entries: Sequence[Any], members_of: Mapping[str, Sequence[int] | None]) -> list[Record]:
    """The entries that are worth keeping, in their order."""
    records = []
    kept: Counter[str] = Counter()
    newest: dict[str, int] = {}
    batches: dict[tuple[str, int, int], tuple[bool, bool]] = {}  # is it done; has it its own name
    for entry in reversed(entries):
        group = entry["process_group"][0]  # its pg_id differs between ranks
        backend, _, name = str(entry["profiling_name"]).partition(":")
        if newest.setdefault(group, entry["pg_id"]) != entry["pg_id"]:
            continue  # of a group that was destroyed, and whose name has been used again
        # gloo's `state` never changes. NCCL's says so before its watchdog retires the entry.
        is_done = entry["retired"] or entry["state"] == "completed"
        transfer = _TRANSFER.fullmatch(name)
        # A batch's parts are never retired. They come before its own entry, with the same counts.
        counts = (group, entry["collective_seq_id"], entry.get("p2p_seq_id", 0))
        if is_part := counts in batches:
            is_done, has_name = batches[counts]
            if has_name:
                continue  # such as the broadcasts that make up an uneven all_gather
        elif name.endswith("coalesced"):
            batches[counts] = (is_done, name != "coalesced")
            if name == "coalesced":
                continue
        if is_done and (transfer or kept[group] >= _KEPT_OF_A_GROUP):
            continue
        kept[group] += 1
        members = members_of.get(group)
        dtype = next(iter(entry.get("input_dtypes") or entry.get("output_dtypes") or ()), "")
        record = Record(
            name.strip("_") or "a collective",
            group=group,
            members=members,
            number=entry["collective_seq_id"],
            operation=name,
            shapes=(entry["input_sizes"] or entry["output_sizes"])[:8],
            dtype=_DTYPES.get(dtype, dtype.lower()),
            on_gpu=backend != "gloo",
            is_done=is_done,
            started_at=_users_line(entry.get("frames") or ()),
        )
        if transfer:
            record = record._replace(
                name=transfer[1], kind=TRANSFER, number=None, is_batched=is_part
            )
            if members and max(int(transfer[2]), int(transfer[3])) < len(members):
                rank, peer = members[int(transfer[2])], members[int(transfer[3])]
                record = record._replace(
                    members=[peer], lane=lane(transfer[1], rank, peer, group, 0)
                )
        records.append(record)
    records.reverse()
    late = [n for n, record in enumerate(records) if not record.is_done][_MAX_UNFINISHED:]
    return records[: late[0]] if late else records


def _users_line(stack: Sequence[Any]) -> Frame | None:
    for frame in stack:
        file = frame["filename"]
        if file.endswith(".py") and frames.is_users_file(file):
            return Frame(file, frame["line"], frame["name"], False)
    return None


def _recorder_for(device: Any) -> str:
    return CPU if device.type == "cpu" else GPU


def _status(recorder: str) -> dict[str, Any]:
    if not exists(recorder):
        return {}
    dump = getattr(c10d(loaded_torch()), f"{recorder}_json")
    return dict(json.loads(dump(False, False)).get("pg_status") or {})


def _unfinished(recorder: str) -> list[Record]:
    counts = _status(recorder).values()
    # NCCL writes its count of transfers and that of collectives into the same two fields.
    are_sound = recorder == CPU or not (notes.transfers_started or notes.has_functional_transfers)
    is_idle = all(g["last_enqueued_collective"] == g["last_completed_collective"] for g in counts)
    if not counts or (is_idle and are_sound):
        return []
    return [record for record in _read(recorder) if not record.is_done]


def _read(recorder: str, with_lines: bool = False) -> list[Record]:
    if recorder == CPU:
        return _read_now(recorder, with_lines)
    with captures.held_off() as may_query:
        return _read_now(recorder, with_lines) if may_query else []


def _read_now(recorder: str, with_lines: bool) -> list[Record]:
    # A full dump takes tens of milliseconds, so it is made only when the cheap summary changes.
    status: object = _status(recorder)
    seen, has_lines, records = _cached.get(recorder, (None, False, []))
    if recorder == GPU:  # whose summary can stay the same while transfers come and go
        status = (status, notes.transfers_started)
        seen = None if any(record.kind == TRANSFER for record in records) else seen
    with_lines = with_lines and (seen != status or not all(record.is_done for record in records))
    if seen != status or (with_lines and not has_lines):
        known = groups.by_name()
        members = {name: groups.members(group) for name, group in known.items()}
        records = [_with_notes(r, known) for r in parse(_entries(recorder, with_lines), members)]
        _cached[recorder] = (status, with_lines, records)
    return records


def _with_notes(record: Record, known: Mapping[str, Any]) -> Record:
    group = known.get(record.group)
    if group is None or record.kind == TRANSFER:
        return record._replace(number=None)
    root = notes.root_of(group, record.number) if groups.has_one_backend(group) else None
    return record._replace(root=root, number=record.number if notes.counts_alike(group) else None)


def _entries(recorder: str, with_lines: bool) -> list[Any]:
    distributed = c10d(loaded_torch())
    if not with_lines:
        dump = json.loads(getattr(distributed, f"{recorder}_json")(True, False))
    else:
        import pickle

        with _inductor_left_alone():
            dump = pickle.loads(getattr(distributed, recorder)(True, True, False))
    return list(dump.get("entries") or ())


@contextlib.contextmanager
def _inductor_left_alone() -> Iterator[None]:
    """A dump with frames looks at `torch._inductor`, and so imports it, which takes seconds."""
    names, ours = vars(loaded_torch()), threading.get_ident()

    class StandIn:
        def __getattr__(self, name: str) -> Any:
            if threading.get_ident() == ours:
                raise AttributeError(name)
            return getattr(importlib.import_module("torch._inductor"), name)

    stand_in = StandIn()
    if "torch._inductor" not in sys.modules:
        names.setdefault("_inductor", stand_in)
    try:
        yield
    finally:
        if names.get("_inductor") is stand_in:
            del names["_inductor"]
