"""Measures how long a value has stayed the same."""

from __future__ import annotations

import time


class Unchanged:
    """Holds the last value seen, and the time at which that value first appeared."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since
