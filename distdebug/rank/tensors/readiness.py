"""Tells whether a tensor can be read at once, or whether a read would wait for other ranks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from distdebug.model.hang_evidence import Record
from distdebug.rank.c10d import flight_recorder, groups, nccl2, nccl_calls
from distdebug.rank.core.patching import c10d, loaded_torch
from distdebug.rank.cuda import stream_order, streams

# Ranks that step together stop a moment before their collective is seen to have finished.
_GRACE_SECONDS = 0.2
_POLL_SECONDS = 0.005

_here = threading.local()


def begin_grace() -> None:
    """Restart this thread's grace period, in which `soon` waits, at a stop or an evaluation."""
    _here.grace_began = time.monotonic()
    _here.kernel_could_block = None


def stream_is_busy(device: Any) -> bool:
    """Whether a copy from this device would have to wait. Other streams do not hold it up."""
    if device.type not in ("cuda", "xpu"):
        return False
    gpu = getattr(loaded_torch(), device.type)
    # Even querying the stream would invalidate the capture of a CUDA graph.
    if getattr(gpu, "is_current_stream_capturing", bool)():
        return True
    return not soon(gpu.current_stream(device).query)


def device_is_busy() -> bool:
    """Whether waiting for all of the GPU's streams could mean waiting for another rank."""
    return not soon(lambda: not _unfinished_on_gpu(), _lag())


def kernel_could_block() -> bool:
    """Whether launching a kernel could mean waiting for another rank.

    CUDA loads a kernel at its first launch, and may then wait for every stream of the GPU.
    """
    if getattr(_here, "kernel_could_block", None) is None:
        _here.kernel_could_block = not soon(lambda: not _unfinished_on_gpu())
    return bool(_here.kernel_could_block)


def results_have_arrived(device: Any) -> bool | None:
    """Whether a wait on any functional collective would return at once; None if unknown."""
    if getattr(c10d(loaded_torch()), "_get_work_registry_size", lambda: None)() == 0:
        return True
    on_gpu = device.type != "cpu" and bool(groups.gpu_backends())
    if not flight_recorder.sees_everything(on_gpu):
        return None
    if not on_gpu:
        return soon(lambda: not flight_recorder.unfinished_on_cpu())
    return soon(lambda: all(map(nccl_calls.is_from_python, _unfinished_on_gpu())), _lag())


def group_is_quiet(group: str) -> bool:
    def is_quiet() -> bool:
        return all(
            r.group != group for r in flight_recorder.unfinished_on_cpu() + _unfinished_on_gpu()
        )

    return soon(is_quiet, _lag())


def _unfinished_on_gpu() -> list[Record]:
    """Return the communications that are still running on the GPU.

    The flight recorder learns of a completion late, so if the current stream is idle, the
    operations that it has waited for count as done.
    """
    found = [
        nccl_calls.placed(r) for r in flight_recorder.unfinished_on_gpu() if not r.is_connecting
    ]
    if found and loaded_torch().cuda.current_stream().query():
        done = stream_order.awaited_by(streams.current(), found)
        found = [operation for operation in found if operation not in done]
    return [operation.record for operation in found]


def _lag() -> float:
    """Return the extra seconds to allow for a backend that reports completions late."""
    return nccl2.LAG_SECONDS if any(each.is_nccl2 for each in groups.gpu_backends()) else 0.0


def soon(condition: Callable[[], bool], lag: float = 0.0) -> bool:
    """Whether the condition holds now, or by the end of this thread's grace period plus `lag`."""
    while not condition():
        if time.monotonic() >= getattr(_here, "grace_began", 0) + _GRACE_SECONDS + lag:
            return False
        time.sleep(_POLL_SECONDS)
    return True
