"""The format of the file in which a rank keeps its latest GPU operation under each counter.

Some calls wait for the GPU with the GIL held: torch.save, or x[n] with n on the GPU. The rank then
cannot answer, so the launcher reads this file. It has one slot for each counter. A slot holds the
count and the last call that the host may wait for, packed, and then the rest of a Record as JSON.
"""

from __future__ import annotations

import json
import os
import struct
from typing import NamedTuple

from distdebug.model import decoding
from distdebug.model.hang_evidence import Record
from distdebug.model.snapshot import Frame

SLOT_BYTES, SLOTS = 4096, 512
COUNT = struct.Struct("<q")
# The call's number (0 for none), time and name; then the user's line, file and function.
CALL = struct.Struct("<qq48si1024s128s")
RECORD_OFFSET = COUNT.size + CALL.size


class LastCalls(NamedTuple):
    """The contents of one rank's file: its latest GPU operations, and its counts."""

    awaited: list[Record]  # the operations that the host may be waiting for, oldest first
    issued: dict[str, int]


def encode_counter(record: Record) -> bytes:
    """The JSON that follows a slot's packed fields, ended by a zero byte."""
    return json.dumps(record, separators=(",", ":")).encode() + b"\0"


def decode(content: bytes) -> LastCalls:
    found = LastCalls([], {})
    for start in range(0, len(content), SLOT_BYTES):
        try:
            text = _text(content[start + RECORD_OFFSET : start + SLOT_BYTES])
            record = decoding.decode(Record, json.loads(text))
        except ValueError:  # the first unused slot, or one that is being written
            break
        (found.issued[record.counter],) = COUNT.unpack_from(content, start)
        number, time, name, line, file, function = CALL.unpack_from(content, start + COUNT.size)
        if number:
            place = Frame(_text(file), line, _text(function), False) if line else None
            found.awaited.append(
                record._replace(name=_text(name), number=number, started_ns=time, started_at=place)
            )
    found.awaited.sort(key=lambda record: record.started_ns)
    return found


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
