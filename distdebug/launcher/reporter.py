"""What the launcher says, in order with what the current run's ranks print."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import BinaryIO

from distdebug.display.screen import Screen
from distdebug.supervisor.output import Output


class Reporter:
    def __init__(self, on_error: Callable[[int, OSError], None], mirror_only: bool) -> None:
        self.screen = Screen(self._note_pressure, on_error, mirror_only)
        self.screen.before_answer = lambda: self.output.drain()
        self._is_full = False
        self.begin_run([], None)

    def begin_run(self, logs: list[BinaryIO], shown: Set[int] | None) -> None:
        self._said: set[str] = set()
        self.output = Output(logs, shown, self.screen.show, self.screen.say)
        self.output.set_reading(not self._is_full)

    def tell(self, text: str) -> None:
        """After what the ranks have printed so far."""
        self.output.drain()
        self.screen.say(text)

    def say_once(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self.screen.say(text)

    def _note_pressure(self, is_full: bool) -> None:
        self._is_full = is_full
        self.output.set_reading(not is_full)
