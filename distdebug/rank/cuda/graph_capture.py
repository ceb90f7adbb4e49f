"""Follows the script's captures of CUDA graphs.

A dump of NCCL's recorder queries CUDA events, which by default invalidates a capture on any thread.
Also, a captured operation does not run, so the recorder never sees it finish.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core.patching import Around, PatchedCall, observe

_capture_lock = threading.RLock()
_began: dict[int, int] = {}  # the start time of each capture in progress, by the graph's id
_periods: deque[range] = deque(maxlen=2000)  # of finished captures, in nanoseconds


def follow(torch: Any) -> None:
    def begin(call: PatchedCall) -> Around:
        with _capture_lock:
            _began[id(call.args[0])] = time.time_ns()
        try:
            yield
        except GeneratorExit:
            _began.pop(id(call.args[0]), None)
            raise

    def end(call: PatchedCall) -> Around:
        try:
            yield
        finally:
            _periods.append(range(_began.get(id(call.args[0]), sys.maxsize), time.time_ns()))
            _began.pop(id(call.args[0]), None)

    generic = getattr(getattr(torch, "accelerator", None), "Graph", None)
    for graph_class in filter(None, (torch.cuda.CUDAGraph, generic)):
        observe(graph_class, "capture_begin", begin)
        observe(graph_class, "capture_end", end)


def is_capturing() -> bool:
    return bool(_began)


def was_capturing(time_ns: int) -> bool:
    for period in reversed(list(_periods)):
        if time_ns >= period.start:
            return time_ns in period
    return False


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """Yield whether CUDA may be queried. If so, no capture begins until the block ends."""
    with _capture_lock:
        yield not _began
