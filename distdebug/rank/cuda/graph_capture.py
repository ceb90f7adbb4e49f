"""Follows the script's captures of CUDA graphs.

A dump of NCCL's recorder queries CUDA events, which by default spoils a capture on any thread. And
an operation that is captured does not run, so the recorder never sees it finish.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core.patching import Function, wrap

_turn = threading.RLock()
_began: dict[int, int] = {}  # by the id of each graph that is being captured: the time
_periods: deque[range] = deque(maxlen=2000)  # of finished captures, in nanoseconds


def follow(torch: Any) -> None:
    def begin(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _turn:
            _began[id(graph)] = time.time_ns()
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            _began.pop(id(graph), None)
            raise

    def end(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            _periods.append(range(_began.get(id(graph), sys.maxsize), time.time_ns()))
            _began.pop(id(graph), None)

    generic = getattr(getattr(torch, "accelerator", None), "Graph", None)
    for graph_class in filter(None, (torch.cuda.CUDAGraph, generic)):
        wrap(graph_class, "capture_begin", begin)
        wrap(graph_class, "capture_end", end)


def is_capturing() -> bool:
    return bool(_began)


def was_capturing(time_ns: int) -> bool:
    for period in reversed(list(_periods)):
        if time_ns >= period.start:
            return time_ns in period
    return False


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """Gives whether CUDA may be queried. If so, no capture begins until the block ends."""
    with _turn:
        yield not _began
