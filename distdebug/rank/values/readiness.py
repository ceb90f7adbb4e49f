"""Whether a tensor can be read at once, or only when other ranks have moved."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from distdebug.rank import recorder
from distdebug.rank.patching import c10d, loaded_torch

# Ranks that step together stop a moment before their collective is seen to have finished.
_GRACE_SECONDS = 0.2
_POLL_SECONDS = 0.005

_here = threading.local()


def thread_has_stopped() -> None:
    _here.grace_ends = time.monotonic() + _GRACE_SECONDS


def gpu_is_busy(device: Any) -> bool:
    if device.type not in ("cuda", "xpu"):
        return False
    gpu = getattr(loaded_torch(), device.type)
    # Even a question to the stream would spoil the capture of a graph.
    if getattr(gpu, "is_current_stream_capturing", bool)():
        return True
    # A collective on another stream counts too: loading a kernel can wait for all streams.
    return not _soon(
        lambda: gpu.current_stream(device).query() and not recorder.unfinished_on(device)
    )


def results_have_arrived(device: Any) -> bool | None:
    """Whether a wait on any functional collective would return at once; None if unknown."""
    if getattr(c10d(loaded_torch()), "_get_work_registry_size", lambda: None)() == 0:
        return True
    if not recorder.sees_everything_on(device):
        return None
    return _soon(lambda: not recorder.unfinished_on(device))


def group_is_quiet(group: str) -> bool:
    return _soon(lambda: all(record.group != group for record in recorder.unfinished()))


def _soon(condition: Callable[[], bool]) -> bool:
    while not condition():
        if time.monotonic() >= getattr(_here, "grace_ends", 0):
            return False
        time.sleep(_POLL_SECONDS)
    return True
