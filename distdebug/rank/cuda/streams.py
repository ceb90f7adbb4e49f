"""Tracks the rank's GPU and current CUDA stream, so that distdebug's threads can use them.

CUDA keeps both per thread. A new thread starts on GPU 0, which is usually another rank's.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from distdebug.rank.core import frames, identity
from distdebug.rank.core.patching import (
    Around,
    PatchedCall,
    hidden_from_compiler,
    loaded_torch,
    observe,
)

DEFAULT = 0  # the id of a device's default stream


class Stream(NamedTuple):
    """The fields by which torch names a stream."""

    stream_id: int
    device_index: int
    device_type: int


has_switched = False  # whether the script has used any stream but the default one
_of_main: Stream | None = None


def follow(torch: Any) -> None:
    def switch(_: PatchedCall) -> Around:
        yield
        current()

    for name in ("_cuda_setStream", "_accelerator_setStream"):
        if hasattr(torch._C, name):
            observe(torch._C, name, switch)


@hidden_from_compiler
def current() -> int:
    """The id of this thread's current stream. CUDA must already be initialised."""
    global _of_main, has_switched
    core = loaded_torch()._C
    stream = Stream(*core._cuda_getCurrentStream(core._cuda_getDevice()))
    has_switched |= stream.stream_id != DEFAULT
    if threading.get_ident() == frames.main_thread().ident:
        _of_main = stream
    return stream.stream_id


def of_main_thread() -> int:
    return _of_main.stream_id if _of_main else DEFAULT


def used_devices() -> list[int]:
    """The GPUs on which this process has a CUDA context. This call creates no context."""
    torch = loaded_torch()
    is_started = getattr(getattr(torch, "cuda", None), "_initialized", False)
    if not (is_started and hasattr(torch._C, "_cuda_hasPrimaryContext")):
        return []
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())))


def own_device() -> int | None:
    """The GPU that the rank works on, if it has used any."""
    used = used_devices()
    preferred = [_of_main.device_index] if _of_main else []
    return next((d for d in (*preferred, identity.local_rank(), *used) if d in used), None)


def adopt_device() -> None:
    """Make the rank's GPU this thread's current device."""
    if (device := own_device()) is not None:
        loaded_torch()._C._cuda_setDevice(device)


def adopt_stream() -> None:
    """Make the rank's GPU and the main thread's stream current on this thread."""
    adopt_device()
    if _of_main is not None:
        loaded_torch()._C._cuda_setStream(**_of_main._asdict())
