"""Reads a recording's tensors, and puts the parts of a distributed tensor together."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from distdebug.model import recording
from distdebug.model.recording import Entry
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.tensors import checksums

_MAX_TABLE_BYTES = 1 << 20


class Listed(NamedTuple):
    """An entry, and the rank that has recorded it."""

    rank: int
    entry: Entry


class Piece(NamedTuple):
    """One rank's values from one call. Pieces with the same values share one tensor."""

    rank: int
    call: int
    tensor: Any


def pieces(folder: str, listed: Sequence[Listed], sharded_by: Sequence[str] = ()) -> list[Piece]:
    """The values, by rank and call. Ranks that hold parts of one of these kinds get the whole."""
    loaded: dict[object, Any] = {}
    copies: dict[object, list[tuple[Entry, Any]]] = {}
    keys: list[object] = []
    key: object
    for rank, entry in listed:
        content = (entry.dtype, entry.shape, entry.checksum, entry.is_sketch)
        if content not in loaded:
            loaded[content] = load(folder, rank, entry)
        is_part = entry.sharded_by in sharded_by and not entry.is_sketch
        keys.append(key := (entry.call, entry.mesh, entry.replica) if is_part else content)
        if is_part:
            copies.setdefault(key, []).append((entry, loaded[content]))
    wholes: dict[object, Any] = {}
    for key, parts in copies.items():
        alike = tuple((entry.region, id(tensor)) for entry, tensor in parts)
        if alike not in wholes:
            wholes[alike] = _whole(folder, parts)
        loaded[key] = wholes[alike]
    found = (
        Piece(r, entry.call, loaded[key]) for (r, entry), key in zip(listed, keys, strict=True)
    )
    return sorted(found, key=lambda piece: piece[:2])


def load(folder: str, rank: int, entry: Entry) -> Any:
    """An entry's tensor, or its sketch. Raises Unusable."""
    torch, path = loaded_torch(), recording.part_file(folder, rank, entry.part)
    try:
        start, table = _table(path)
        row = table[entry.key]
        first, last = row["data_offsets"]
        with open(path, "rb") as file:
            if file.seek(0, 2) < start + last:
                raise recording.cut_short(folder, f"rank {rank} lacks a tensor's end")
            file.seek(start + first)
            file.readinto(content := bytearray(last - first))
        dtype = getattr(torch, recording.DTYPES[row["dtype"]])
        flat = (
            torch.frombuffer(content, dtype=dtype)
            if content
            else torch.empty(0, dtype=dtype, device="cpu")
        )
        tensor = flat.view(row["shape"] if entry.is_sketch else entry.shape)
    except OSError as error:
        raise recording.damaged(folder, f"{error.filename}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RuntimeError, struct.error):
        raise recording.damaged(folder, f"{path} is not as rank {rank} has written it") from None
    if checksums.of_tensors([tensor]) != [entry.checksum]:
        raise recording.damaged(folder, f"a tensor in {path} has the wrong checksum")
    return tensor


@functools.lru_cache(maxsize=256)
def _table(path: str) -> tuple[int, dict[str, Any]]:
    with open(path, "rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        return 8 + size, json.loads(file.read(min(size, _MAX_TABLE_BYTES)))


def indexes_of(region: Sequence[Sequence[Sequence[int]]]) -> tuple[Any, ...]:
    """What selects a region of a tensor."""
    if all(len(runs) == 1 for runs in region):
        return tuple(slice(*runs[0]) for runs in region)
    torch = loaded_torch()
    along = [[index for run in runs for index in range(*run)] for runs in region]
    grid = (torch.tensor(each, dtype=torch.long, device="cpu") for each in along)
    return tuple(each.view(-1, *[1] * (len(region) - 1 - dim)) for dim, each in enumerate(grid))


def _whole(folder: str, parts: list[tuple[Entry, Any]]) -> Any:
    torch, (first, tensor) = loaded_torch(), parts[0]
    if len(parts) == 1 and first.shape == first.whole_shape:
        return tensor
    is_float = tensor.is_floating_point()
    dtype = torch.promote_types(tensor.dtype, torch.float32) if is_float else tensor.dtype
    try:
        whole = torch.zeros(first.whole_shape, dtype=dtype, device="cpu")
        for entry, part in parts:
            if part.numel():
                whole[indexes_of(entry.region)] += (
                    part if entry.weight == 1 else part * entry.weight
                )
    except (RuntimeError, IndexError, TypeError):
        raise recording.damaged(folder, f"the parts of {first.name} do not fit") from None
    return whole
