"""Writes a rank's index and its safetensors files, straight from the tensors' memory."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import struct
from typing import Any, NamedTuple

from distdebug.model import recording
from distdebug.model.errors import UsageError
from distdebug.model.recording import End, Entry, Header, Order, Unusable
from distdebug.model.writing import write_all
from distdebug.rank.core import unobtrusive
from distdebug.rank.core.patching import short_name
from distdebug.rank.recording import sketches
from distdebug.rank.tensors import checksums

# A safetensors file begins with a table of its tensors, which is known only at the end. The format
# allows that table to be padded with spaces, so this much room is left for it.
_TABLE_BYTES = 64 * 1024 - 8
_SMALL_BYTES = 64 * 1024  # a tensor of up to this size is never a sketch
_NAMES = {torchs: name for name, torchs in recording.DTYPES.items()}


class Stored(NamedTuple):
    """The fields of an Entry that say where its values are."""

    part: int
    key: str
    dtype: str
    shape: tuple[int, ...]
    checksum: int
    is_sketch: bool


class LargerJob(Exception):
    """The files are those of ranks that this process has started, as mp.spawn does."""


def can_store(tensor: Any) -> bool:
    return short_name(tensor.dtype) in _NAMES


class Files:
    """Owns one rank's files. Any method can raise OSError."""

    def __init__(self, order: Order, folder: str, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._room = folder, rank, order.budget
        self._stored: dict[object, Stored] = {}  # so that equal tensors are written once
        self._table: list[str] = []
        self._part = self._table_bytes = self._offset = 0
        self._data: int | None = None
        self._lines: list[Entry | End] = []  # of this step
        os.makedirs(folder, exist_ok=True)
        self._remove_earlier_run(order.job, world_size)
        self._index = _create(recording.index_file(folder, rank))
        header = Header(recording.FORMAT, recording.VERSION, order.job, rank, world_size)
        write_all(self._index, recording.encode(header))

    def store(self, tensor: Any, must_be_whole: bool = False) -> Stored:
        """Call this inside `unobserved`, with a plain tensor."""
        values = tensor.detach().resolve_neg().contiguous()
        dtype, shape = _NAMES[short_name(values.dtype)], tuple(values.shape)
        (checksum,) = checksums.of_tensors([values])
        if (stored := self._stored.get((dtype, shape, checksum))) is None:
            is_sketch = values.nbytes > max(self._room, _SMALL_BYTES) and not must_be_whole
            written = sketches.of_tensor(values).cpu() if is_sketch else values.cpu()
            own = checksums.of_tensors([written])[0] if is_sketch else checksum
            stored = Stored(*self._write(written), dtype, shape, own, is_sketch)
            self._stored[dtype, shape, checksum] = stored
        return stored

    def add(self, entry: Entry) -> None:
        self._lines.append(entry)

    def drop_step(self) -> None:
        self._lines = [
            line for line in self._lines if getattr(line, "phase", "") == recording.WEIGHTS
        ]

    def end_step(self) -> None:
        self._end_part()
        write_all(self._index, b"".join(map(recording.encode, self._lines)))
        self._lines.clear()

    def end(self, end: End) -> None:
        self._lines.append(end)
        self.end_step()
        os.close(self._index)

    def _write(self, values: Any) -> tuple[int, str]:
        def row() -> str:
            facts = {"dtype": _NAMES[short_name(values.dtype)], "shape": values.shape}
            offsets = [self._offset, self._offset + values.nbytes]
            return f'"{len(self._table)}":{json.dumps({**facts, "data_offsets": offsets})}'

        if self._table_bytes + len(row()) + 2 > _TABLE_BYTES:
            self._end_part()
        if self._data is None:
            self._data = _create(recording.part_file(self._folder, self._rank, self._part))
            os.lseek(self._data, 8 + _TABLE_BYTES, os.SEEK_SET)
        if values.nbytes:
            memory = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())
            write_all(self._data, memoryview(memory).cast("B"))
        self._table.append(row())
        self._table_bytes += len(self._table[-1]) + 1
        self._offset += values.nbytes
        self._room -= values.nbytes
        return self._part, str(len(self._table) - 1)

    def _end_part(self) -> None:
        if self._data is not None:
            table = ("{" + ",".join(self._table) + "}").ljust(_TABLE_BYTES).encode()
            os.lseek(self._data, 0, os.SEEK_SET)
            write_all(self._data, struct.pack("<Q", _TABLE_BYTES) + table)
            os.close(self._data)
            self._data, self._table, self._table_bytes, self._offset = None, [], 0, 0
            self._part += 1

    def _remove_earlier_run(self, job: str, world_size: int) -> None:
        """Remove this rank's files if the same job has written them, before it was rerun."""
        with contextlib.suppress(UsageError, Unusable, FileNotFoundError):
            if (earlier := recording.header_of(self._folder, self._rank)).job == job:
                if earlier.world_size > world_size:
                    raise LargerJob
                os.remove(recording.index_file(self._folder, self._rank))
                part = 0
                while True:
                    os.remove(recording.part_file(self._folder, self._rank, part))
                    part += 1


def _create(path: str) -> int:
    """Never replaces a file."""
    return unobtrusive.renumbered(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
