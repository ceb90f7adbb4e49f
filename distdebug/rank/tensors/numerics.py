"""Computes statistics, digests and differences of plain tensors, a chunk at a time on the CPU."""

from __future__ import annotations

import ctypes
import hashlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.tensors import on_host, readiness

CHUNK_ELEMENTS = 1 << 19


class TooSlow(Exception):
    """The deadline passed before the whole value was read."""


class Statistics(NamedTuple):
    """A tensor's counts of NaN and Inf, and the range and mean of its finite values, if any."""

    min: float | None
    max: float | None
    mean: float | None
    nan: int
    inf: int


class Digests(NamedTuple):
    """A digest for each chunk of a tensor, and what was seen on the way."""

    chunks: list[str]
    nan: int
    inf: int
    low: float  # the range of its floating-point values, in the chunks that have only finite ones
    high: float


def views(data: Any) -> Iterator[Any]:
    """Yield views that cover the tensor in row-major order. The cuts depend on its shape alone."""
    if data.numel() <= CHUNK_ELEMENTS:
        yield data
    elif rows := CHUNK_ELEMENTS // (data.numel() // len(data)):
        for start in range(0, len(data), rows):
            yield _rows(data, start, start + rows)
    else:
        for row in range(len(data)):
            yield from views(_rows(data, row, row + 1)[0])


def _rows(data: Any, start: int, stop: int) -> Any:
    if not data.is_quantized or data.qscheme() == loaded_torch().per_tensor_affine:
        return data[start:stop]
    raise NotImplementedError("a large tensor that is quantized by channel cannot be cut")


def plain(view: Any) -> Any:
    """Return the values as a dense CPU tensor, in a dtype that every operation supports."""
    torch = loaded_torch()
    values = _on_cpu(view.dequantize() if view.is_quantized else view)
    values = values.resolve_conj().resolve_neg()
    if values.is_complex():
        return values if values.dtype == torch.complex128 else values.to(torch.complex64)
    if values.is_floating_point():
        return values if values.dtype == torch.float64 else values.float()
    signed = values.long()
    return values.double() if values.dtype == torch.uint64 and (signed < 0).any() else signed


def _on_cpu(view: Any) -> Any:
    needs_kernel = view.is_cuda and not view.is_contiguous()
    return on_host.copy(view) if needs_kernel and readiness.kernel_could_block() else view.cpu()


def chunks(data: Any, deadline: float, widen: bool = True) -> Iterator[Any]:
    for view in views(data):
        if time.monotonic() > deadline:
            raise TooSlow
        yield (plain(view) if widen else _on_cpu(view).resolve_neg()).reshape(-1)


def statistics(data: Any, deadline: float) -> Statistics:
    """Compute a tensor's Statistics. Complex values count by their magnitude."""
    lows, highs, count, mean, nan, inf = [], [], 0, 0.0, 0, 0
    for chunk in chunks(data, deadline) if data.numel() else ():
        values = chunk.abs() if chunk.is_complex() else chunk
        low, high = (end.item() for end in values.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            nan += int(values.isnan().sum())
            inf += int(values.isinf().sum())
            values = values[values.isfinite()]
            if not len(values):
                continue
            low, high = (end.item() for end in values.aminmax())
        lows.append(low)
        highs.append(high)
        count += len(values)
        mean += (values.double().mean().item() - mean) * (len(values) / count)
    return Statistics(
        min(lows, default=None), max(highs, default=None), mean if count else None, nan, inf
    )


def digests(data: Any, deadline: float) -> Digests:
    """All NaNs count as equal, and so do 0.0 and -0.0."""
    found, nan, inf, ends = [], 0, 0, []
    is_exact = not (data.is_floating_point() or data.is_complex() or data.is_quantized)
    for chunk in chunks(data, deadline, widen=not is_exact):
        values = loaded_torch().view_as_real(chunk) if chunk.is_complex() else chunk
        if values.is_floating_point():
            values = values + 0.0
            if not values.sum().isfinite():
                nan, inf = nan + int(chunk.isnan().sum()), inf + int(chunk.isinf().sum())
                values.masked_fill_(values.isnan(), math.nan)
            elif len(values):
                ends += [end.item() for end in values.aminmax()]
        found.append(digest(to_bytes(values)))
    return Digests(found, nan, inf, min(ends, default=0.0), max(ends, default=0.0))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def to_bytes(values: Any) -> bytes:
    values = values.contiguous()
    return ctypes.string_at(values.data_ptr(), values.numel() * values.element_size())


def from_bytes(content: bytes, dtype: Any) -> Any:
    torch = loaded_torch()
    if not content:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(content), dtype=dtype)


class Spread:
    """Finds the largest difference between any two ranks' versions of a flat chunk."""

    def __init__(self, rank: int, chunk: Any) -> None:
        owners = loaded_torch().full_like(chunk, rank, dtype=loaded_torch().int32)
        # Each element's lowest value so far and its highest, with the ranks that hold them.
        self._ends = [(chunk, owners), (chunk, owners)]

    def add(self, rank: int, chunk: Any) -> tuple[float, int, dict[int, complex]]:
        """Return this version's largest gap from any earlier one, its index, and both values."""
        found = []
        for side, (end, owners) in enumerate(self._ends):
            common = loaded_torch().promote_types(chunk.dtype, end.dtype)
            new, old = chunk.to(common), end.to(common)
            gap, at = _largest_difference(new, old)
            found.append((gap, at, {rank: new[at].item(), int(owners[at]): old[at].item()}))
            if not new.is_complex():  # complex values have no order, so the first version stays
                beyond = new > old if side else new < old
                self._ends[side] = (new.where(beyond, old), owners.masked_fill(beyond, rank))
        return max(found, key=lambda candidate: candidate[0])


def _largest_difference(mine: Any, theirs: Any) -> tuple[float, int]:
    """Return the largest difference and its index. A NaN is infinitely far from any number."""
    if mine.is_floating_point() or mine.is_complex():
        wide = loaded_torch().complex128 if mine.is_complex() else loaded_torch().float64
        gaps = (mine.to(wide) - theirs.to(wide)).abs().nan_to_num(math.inf, math.inf)
        gaps[(mine == theirs) | (mine.isnan() & theirs.isnan())] = 0
    else:
        gaps = (mine.maximum(theirs) - mine.minimum(theirs)).double()
        gaps[gaps < 0] += 2.0**64  # the subtraction has wrapped round
    position = int(gaps.argmax())
    return gaps[position].item(), position
