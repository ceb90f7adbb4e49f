"""Keeps the rank's latest GPU operations in shared memory, as model/last_calls.py describes."""

from __future__ import annotations

import functools
import mmap
import os
import time

from distdebug.model import last_calls
from distdebug.model.hang_evidence import Record
from distdebug.model.last_calls import CALL, COUNT, RECORD_OFFSET, SLOT_BYTES, SLOTS
from distdebug.model.messages.from_rank import LAST_CALLS
from distdebug.model.snapshot import Frame
from distdebug.rank.c10d import shared_files

_slots: dict[str, int] = {}  # each counter's offset in the shared memory
_NOWHERE = Frame("", 0, "", False)


def publish(
    constant: Record, number: int, name: str, place: Frame | None, is_awaited: bool
) -> None:
    """Write an operation to its counter's slot. `constant` has the fields that never vary."""
    counter = constant.counter
    if counter not in _slots:
        encoded = last_calls.encode_counter(constant)
        if len(_slots) == SLOTS or RECORD_OFFSET + len(encoded) > SLOT_BYTES:
            return
        start = _slots.setdefault(counter, len(_slots) * SLOT_BYTES) + RECORD_OFFSET
        _memory()[start : start + len(encoded)] = encoded
    memory, slot = _memory(), _slots[counter]
    COUNT.pack_into(memory, slot, max(number, *COUNT.unpack_from(memory, slot)))
    if is_awaited:
        file, line, function, _ = place or _NOWHERE
        fields = (number, time.time_ns(), name.encode(), line, os.fsencode(file), function.encode())
        CALL.pack_into(memory, slot + COUNT.size, *fields)


def awaited() -> list[Record]:
    return last_calls.decode(_memory()[: len(_slots) * SLOT_BYTES]).awaited if _slots else []


def forget() -> None:
    """Clear all slots, since new groups reuse destroyed groups' names and count from zero."""
    if used := len(_slots) * SLOT_BYTES:
        _slots.clear()
        _memory()[:used] = bytes(used)


@functools.cache
def _memory() -> mmap.mmap:
    return shared_files.create(LAST_CALLS, SLOTS * SLOT_BYTES)
