"""Finds the wait of a rank that cannot name it, by comparing its last GPU calls with its peers'.

A call that some peer has not started cannot have finished. That is the only evidence when the rank
waits for its GPU with the GIL held, or when its flight recorder is off.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from distdebug.model import counters
from distdebug.model.snapshot import Operation


class Counts(NamedTuple):
    """How many operations a rank has started, by counter."""

    issued: Mapping[str, int]
    is_final: bool = False  # the rank has ended


def is_unfinished(call: Operation, rank: int, counts: Mapping[int, Counts]) -> bool:
    """Whether some peer has not started `call`, which therefore cannot have finished.

    `counts` must be exact, so the caller leaves out ranks that do not answer.
    """
    return any(
        counters.has_matched(call.counter, call.number, *counts[peer]) is False
        for peer in call.peers or ()
        if peer != rank and peer in counts
    )
