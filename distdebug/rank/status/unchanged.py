"""For how long a value has been seen to stay the same."""

from __future__ import annotations

import time


class Unchanged:
    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since
