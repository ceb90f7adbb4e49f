"""Lists the rank's operations, including those that C++ starts for DDP, DTensor and FSDP.

The records come from torch's flight recorders for gloo and ProcessGroupNCCL, and from nccl2.py.
"""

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

from distdebug.model import counters
from distdebug.model.hang_evidence import TRANSFER, Record
from distdebug.model.snapshot import Frame
from distdebug.rank.c10d import call_log, groups, nccl2
from distdebug.rank.core import backward, frames
from distdebug.rank.core.patching import c10d, loaded_torch
from distdebug.rank.cuda import graph_capture

CPU, GPU = "_dump_fr_trace", "_dump_nccl_trace"
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING, _YES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"), tuple("1yYtT")
_KEPT_OF_A_GROUP = 16
_MAX_UNFINISHED = 256
_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")  # group ranks, this rank first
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

# By recorder: its summary at the last dump, whether that dump had source lines, and its records.
_cached: dict[str, tuple[Any, bool, list[Record]]] = {}
_has_wrapped = False  # whether NCCL's recorder has dropped its oldest entries


def exists(recorder: str = CPU) -> bool:
    # With blocking waits, NCCL's recorder retires no entry, and keeps pointers to freed events.
    if recorder == GPU and any(os.environ.get(name, "")[:1] in _YES for name in _BLOCKING):
        return False
    size = next((os.environ[name] for name in _SIZES if name in os.environ), None)
    return groups.is_followed and size != "0" and hasattr(c10d(loaded_torch()), recorder)


def can_read(backend: groups.GpuBackend) -> bool:
    return backend.has_hooks if backend.is_nccl2 else backend.has_flight_recorder and exists(GPU)


def switch_on(torch: Any) -> None:
    """Turn the recorder on before torch 2.13, where it is off by default."""
    if torch.__version__ < (2, 13) and not any(name in os.environ for name in _SIZES):
        is_renamed = hasattr(c10d(torch), f"{CPU}_json")  # the old variable then causes a warning
        os.environ[_SIZES[0] if is_renamed else _SIZES[1]] = "2000"


def unfinished() -> list[Record]:
    """What this rank has started and has not finished, oldest first."""
    return unfinished_on_cpu() + unfinished_on_gpu()


def unfinished_on_cpu() -> list[Record]:
    return [] if _is_idle(_status(CPU)) else [r for r in _read(CPU) if not r.is_done]


def unfinished_on_gpu() -> list[Record]:
    return [record for record in _on_gpu(with_lines=False) if not record.is_done]


def sees_everything(on_gpu: bool) -> bool:
    """Whether every functional collective in progress on the GPU, or the CPU, can be listed."""
    is_readable = all(map(can_read, groups.gpu_backends())) if on_gpu else bool(_status(CPU))
    return is_readable and not call_log.has_functional_transfers


def recent() -> list[Record]:
    """The unfinished operations with their source lines, and each group's last few."""
    return (_read(CPU, with_lines=True) if _status(CPU) else []) + _on_gpu(with_lines=True)


def whole() -> list[Record]:
    """All that the recorders still have, with source lines. This can take a second."""
    known, found = groups.by_name(), nccl2.records()
    members = {name: groups.members(group) for name, group in known.items()}
    for recorder in filter(_is_in_use, (CPU, GPU)):
        with graph_capture.held_off() as may_query:
            if may_query and "torch" in sys.modules:
                entries = list(_dump(recorder, True, with_lines=True).get("entries") or ())
                found += [_with_notes(r, known) for r in parse(entries, members, len(entries))]
    return found


def last() -> Record | None:
    return next(reversed((_read(CPU) if _status(CPU) else []) or _on_gpu(with_lines=False)), None)


def completions() -> object:
    """A value that is cheap to get, and changes whenever an operation on the GPU finishes."""
    counts = [each["last_completed_collective"] for each in _status(GPU).values()]
    return counts, nccl2.completions()


def parse(
    entries: Sequence[Any],
    members_of: Mapping[str, Sequence[int] | None],
    done_of_a_group: int = _KEPT_OF_A_GROUP,
) -> list[Record]:
    """Turn a recorder's entries into records, oldest first, dropping those of no use."""
    records = []
    kept: Counter[str] = Counter()
    newest: dict[str, int] = {}
    # Each batch's state, and whether it is a named collective.
    batches: dict[tuple[str, int, int], tuple[str, bool]] = {}
    for entry in reversed(entries):
        group = entry["process_group"][0]  # the group's name, since pg_id differs between ranks
        backend, _, name = str(entry["profiling_name"]).partition(":")
        on_gpu, started_ns = backend != "gloo", entry["time_created_ns"]
        if newest.setdefault(group, entry["pg_id"]) != entry["pg_id"]:
            continue  # the entry's group was destroyed, and its name has been reused
        if on_gpu and graph_capture.was_capturing(started_ns):
            continue
        # gloo's `state` never changes. NCCL's is also "completed" before the end event is recorded.
        state = "retired" if entry["retired"] else entry["state"]
        transfer = _TRANSFER.fullmatch(name)
        # A batch's parts are never retired. They precede the batch's entry, and have its counts.
        counts = (group, entry["collective_seq_id"], entry.get("p2p_seq_id", 0))
        if counts in batches:
            state, has_name = batches[counts]
            if has_name:
                continue  # a part of a named collective, such as an uneven all_gather's broadcast
        elif name.endswith("coalesced"):
            batches[counts] = (state, name != "coalesced")
            if name == "coalesced":
                continue
        if state == "retired" and (transfer or kept[group] >= done_of_a_group):
            continue
        kept[group] += 1
        members = members_of.get(group)
        dtype = next(iter(entry.get("input_dtypes") or entry.get("output_dtypes") or ()), "")
        during = backward.call_at(started_ns) if on_gpu else None
        record = Record(
            name.strip("_").replace("all_reduce_barrier", "barrier") or "a collective",
            group=group,
            members=members,
            number=entry["collective_seq_id"],
            operation=name,
            shapes=(entry["input_sizes"] or entry["output_sizes"])[:8],
            dtype=_DTYPES.get(dtype, dtype.lower()),
            on_gpu=on_gpu,
            is_done=state == "retired",
            is_connecting=state == "completed",
            started_ns=started_ns,
            started_at=_users_line(entry.get("frames") or ()) or (during.place if during else None),
        )
        if transfer:
            record = record._replace(name=transfer[1], kind=TRANSFER, number=None)
            if members and max(int(transfer[2]), int(transfer[3])) < len(members):
                rank, peer = members[int(transfer[2])], members[int(transfer[3])]
                lane = counters.lane(transfer[1], rank, peer, record.counter, 0)
                record = record._replace(members=[peer], lane=lane)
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


def _on_gpu(with_lines: bool) -> list[Record]:
    records = nccl2.records()
    if _is_in_use(GPU):
        with graph_capture.held_off() as may_query:
            if may_query:
                records += _from_nccls_recorder(with_lines)
    issued = call_log.issued() if any(record.kind == TRANSFER for record in records) else {}
    return _with_numbered_transfers(records, issued)


def _from_nccls_recorder(with_lines: bool) -> list[Record]:
    backends = [backend for backend in groups.gpu_backends() if backend.has_flight_recorder]
    numbers = {backend.name: backend.sequence_number() for backend in backends}
    status = _status(GPU)
    records = list(_read(GPU, with_lines))
    # A group counts its first collective before it connects, but records it only afterwards.
    for backend in backends:
        is_recorded = any(r.group == backend.name and r.kind != TRANSFER for r in records)
        # A group with a row in the summary has had entries, which newer ones may have replaced.
        has_row = str(getattr(backend.backend, "uid", "")) in status
        is_first = not has_row or (numbers[backend.name] == 1 and not _has_wrapped)
        if numbers[backend.name] and not is_recorded and is_first:
            records.append(
                backend.constant._replace(number=numbers[backend.name], is_connecting=True)
            )
    return records


def _with_numbered_transfers(records: list[Record], issued: Mapping[str, int]) -> list[Record]:
    """Number NCCL's transfers, which no recorder does. Those of one lane finish in order."""
    left = Counter(record.lane for record in records)
    numbered = []
    for record in records:
        if record.kind == TRANSFER and record.lane in issued:
            left[record.lane] -= 1
            record = record._replace(number=issued[record.lane] - left[record.lane])
        numbered.append(record)
    return numbered


def _is_in_use(recorder: str) -> bool:
    """Whether a backend uses the recorder yet.

    An earlier dump would fix the recorder's buffer size, which the script may still set.
    """
    if not exists(recorder):
        return False
    if recorder == CPU:
        return any(map(groups.has_cpu_backend, groups.by_name().values()))
    return any(
        backend.has_flight_recorder and (backend.sequence_number() or call_log.transfers_started)
        for backend in groups.gpu_backends()
    )


def _status(recorder: str) -> dict[str, Any]:
    """The recorder's summary: each group's counts, without the entries."""
    return dict(_dump(recorder, False).get("pg_status") or {}) if _is_in_use(recorder) else {}


def _is_idle(status: Mapping[str, Any]) -> bool:
    counts = status.values()
    return all(g["last_enqueued_collective"] == g["last_completed_collective"] for g in counts)


def _read(recorder: str, with_lines: bool = False) -> list[Record]:
    # A full dump takes tens of milliseconds, so it is made only when the cheap summary changes.
    global _has_wrapped
    status = _status(recorder)
    version = (status, call_log.progress() if recorder == GPU else None)
    seen, has_lines, records = _cached.get(recorder, (None, False, []))
    # NCCL's summary can stay the same while transfers come and go, and torch 2.4 has no summary.
    is_unreliable = not status or any(r.kind == TRANSFER or r.is_connecting for r in records)
    is_stale = seen != version or (recorder == GPU and is_unreliable)
    with_lines = with_lines and (is_stale or not all(record.is_done for record in records))
    # A dump with lines imports torch, which would load it again if it were not in sys.modules.
    with_lines &= "torch" in sys.modules
    if is_stale or (with_lines and not has_lines):
        known = groups.by_name()
        members = {name: groups.members(group) for name, group in known.items()}
        entries = list(_dump(recorder, True, with_lines).get("entries") or ())
        _has_wrapped |= recorder == GPU and bool(entries) and entries[0]["record_id"] > 0
        records = [_with_notes(record, known) for record in parse(entries, members)]
        is_early = recorder == CPU and _lacks_an_entry(entries, status)
        _cached[recorder] = (None if is_early else version, with_lines, records)
    return records


def _lacks_an_entry(entries: Sequence[Any], status: Mapping[str, Any]) -> bool:
    """gloo counts a collective just before it records it, so a dump in between lacks the entry."""
    recorded = {(str(entry["pg_id"]), entry["op_id"]) for entry in entries}
    return any(
        (str(group), int(counts["last_enqueued_collective"])) not in recorded
        for group, counts in status.items()
        if not _is_idle({group: counts})
    )


def _with_notes(record: Record, known: Mapping[str, Any]) -> Record:
    group = known.get(record.group)
    if group is None or record.kind == TRANSFER:
        return record._replace(number=None)
    number = record.number if record.on_gpu or call_log.counts_alike(group) else None
    return record._replace(
        root=call_log.root_of(group, record.number, record.on_gpu), number=number
    )


def _dump(recorder: str, with_entries: bool, with_lines: bool = False) -> dict[str, Any]:
    distributed = c10d(loaded_torch())
    as_json = getattr(distributed, f"{recorder}_json", None)  # torch 2.4 has only the pickle
    try:
        if as_json is not None and not with_lines:
            return dict(json.loads(as_json(with_entries, False)))
        import pickle

        with _without_importing_inductor():
            dumped = getattr(distributed, recorder)(with_entries, with_lines, False)
        return dict(pickle.loads(dumped))
    except RuntimeError as error:
        if "CUDA error" not in str(error):
            raise
        return {}  # after the script's CUDA error, torch 2.7 cannot query its operations' events


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """Keep a dump with frames from importing `torch._inductor`, which takes seconds."""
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
