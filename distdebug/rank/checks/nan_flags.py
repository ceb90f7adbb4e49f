"""Measures whether tensors have NaN or Inf, without making the host wait for a GPU.

A GPU tensor's minimum and maximum stay on the device. What depends on them waits in a queue until
`read` fetches them all at once. With only CPU tensors, nothing waits.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from distdebug.rank.checks import nan_flow
from distdebug.rank.checks.nan_flow import Memory, Region
from distdebug.rank.core.patching import loaded_torch, weak_table
from distdebug.rank.tensors import on_host, readiness

Extremes = tuple[Any, Any]  # a minimum and a maximum, as floats or as tensors on a GPU
FINITE: Extremes = (0.0, 0.0)

period = 0  # how many times `read` has run
_memories = weak_table()  # by storage
_queue: list[tuple[Extremes, Callable[..., object], tuple[Any, ...]]] = []
_streams: dict[tuple[int, int], Any] = {}  # the CUDA streams that compute the queue's extremes
_lock = threading.RLock()
_measurable: set[Any] = set()  # dtypes


def prepare(torch: Any) -> None:
    _measurable.update((torch.float16, torch.bfloat16, torch.float32, torch.float64))
    _measurable.update((torch.complex64, torch.complex128))


def forget() -> None:
    """In a forked child, which may inherit a held lock."""
    global _lock, period
    _lock, period = threading.RLock(), 0
    _queue.clear()
    _streams.clear()


def region_of(tensor: Any) -> Region | None:
    """None for a tensor that cannot hold a NaN, or whose values cannot be read."""
    if tensor.dtype not in _measurable or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.layout is not loaded_torch().strided or not (count := tensor.numel()):
        return None
    if tensor._is_zerotensor():  # forward-mode AD has these, which have no memory
        return None
    extent = count if tensor.is_contiguous() else on_host.span_of(tensor)
    storage, width = tensor.untyped_storage(), tensor.element_size()
    start = tensor.storage_offset() * width
    if start + extent * width > storage.nbytes():  # FSDP has freed the storage
        return None
    if (memory := _memories.get(storage)) is None:
        memory = _memories[storage] = Memory()
    if memory.period != period:
        memory.period, memory.measured = period, set()
    return Region(memory, start, start + extent * width, extent <= count)


def is_known(tensor: Any) -> bool:
    """Whether any operator has been seen to use the tensor's storage."""
    return tensor.layout is not loaded_torch().strided or tensor.untyped_storage() in _memories


def extremes(tensor: Any, region: Region) -> Extremes:
    """The tensor's minimum and maximum. For a finite CPU tensor, FINITE stands for them."""
    region.memory.measured.add((region.start, region.stop))
    region.memory.is_receiving = False
    if region.is_dense and not tensor.is_contiguous():  # the order does not matter
        tensor = tensor.as_strided([(region.stop - region.start) // tensor.element_size()], [1])
    if tensor.is_complex():
        tensor = loaded_torch().view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    # A sum is the fastest pass over a CPU tensor, but it can overflow.
    if tensor.is_cpu and math.isfinite(tensor.sum().item()):
        return FINITE
    return exact_extremes(tensor)


def exact_extremes(tensor: Any) -> Extremes:
    low, high = tensor.aminmax()
    if tensor.is_cpu:
        return low.item(), high.item()
    if tensor.is_cuda:
        torch, index = loaded_torch(), tensor.get_device()
        if (key := (index, torch._C._cuda_getCurrentRawStream(index))) not in _streams:
            _streams[key] = torch.cuda.current_stream(index)
    return low, high


def with_flags(ends: Extremes, action: Callable[..., object], *args: Any) -> None:
    """Call `action(flags, *args)` once the extremes are known, after all earlier actions."""
    with_values(ends, _give_flags, action, args)


def in_turn(action: Callable[..., object], *args: Any) -> None:
    """Call `action(*args)` after all earlier actions."""
    with_values(FINITE, _give_nothing, action, args)


def with_values(ends: Extremes, action: Callable[..., object], *args: Any) -> None:
    """Call `action(minimum, maximum, *args)` once those are known, after all earlier actions."""
    with _lock:
        if _queue or type(ends[0]) is not float:
            _queue.append((ends, action, args))
        else:
            action(*ends, *args)


def _give_flags(low: float, high: float, action: Callable[..., object], args: Any) -> None:
    action(nan_flow.flags_of(low, high), *args)


def _give_nothing(low: float, high: float, action: Callable[..., object], args: Any) -> None:
    action(*args)


def can_read_soon(seconds: float) -> bool:
    """Whether `read` would return. At a script's end, a GPU may wait for a rank that has gone."""
    readiness.begin_grace()
    return readiness.soon(lambda: all(stream.query() for stream in _streams.values()), seconds)


def read() -> None:
    """Wait once for each GPU, run the queued actions, and begin a new period."""
    global period
    with _lock:
        queued, streams = _queue[:], list(_streams.values())
        _queue.clear()
        _streams.clear()
        period += 1
        for stream in streams:
            if (current := loaded_torch().cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)
        values = _fetch([end for ends, _, _ in queued for end in ends if type(end) is not float])
        for (low, high), action, args in queued:
            action(values.get(id(low), low), values.get(id(high), high), *args)


def _fetch(scalars: list[Any]) -> dict[int, float]:
    """Each scalar's value by its id, with one copy from each device."""
    torch = loaded_torch()
    values: dict[int, float] = {}
    by_device: dict[Any, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for scalar in scalars:
        by_device[scalar.device][scalar.dtype].append(scalar)
    for by_dtype in by_device.values():
        joined = torch.cat([torch.stack(alike) for alike in by_dtype.values()]).tolist()
        ids = (id(scalar) for alike in by_dtype.values() for scalar in alike)
        values.update(zip(ids, joined, strict=True))
    return values
