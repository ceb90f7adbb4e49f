"""Keeps our thread away from CUDA while the script captures a graph.

A dump of NCCL's recorder queries CUDA events, which by default spoils a capture on any thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from distdebug.rank.patching import Function, wrap

_turn = threading.RLock()
_capturing: set[int] = set()  # graphs, by id


def follow(graph_class: type) -> None:
    def begin(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _turn:
            _capturing.add(id(graph))
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            _capturing.discard(id(graph))
            raise

    def end(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            _capturing.discard(id(graph))

    wrap(graph_class, "capture_begin", begin)
    wrap(graph_class, "capture_end", end)


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """Gives whether CUDA may be queried. If so, no capture begins until the block ends."""
    with _turn:
        yield not _capturing
