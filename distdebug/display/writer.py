"""Writes on a thread, so that a reader that stalls never stalls the launcher."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable

from distdebug.display import direct
from distdebug.model.streams import STDERR
from distdebug.model.writing import encoded, is_out_of_space, write_all

_HIGH_WATER_BYTES = 1 << 20


class Writer:
    """Owns the output thread and its queue, and reports when the queue is full or a write fails."""

    def __init__(
        self, on_pressure: Callable[[bool], None], on_error: Callable[[OSError], None]
    ) -> None:
        """`on_error` gets each descriptor's first error. Later text is still tried."""
        self._on_pressure = on_pressure
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._waiting = 0
        self._is_full = False
        self._failed: set[int] = set()
        self._loop = asyncio.get_running_loop()
        self.idle = asyncio.Event()
        self.idle.set()
        threading.Thread(target=self._run, name="distdebug output", daemon=True).start()

    def write(self, descriptor: int, text: str) -> None:
        if data := encoded(text):
            self._queue.put((descriptor, data))
            self._account(len(data))

    def _account(self, change: int) -> None:
        self._waiting += change
        if self._waiting:
            self.idle.clear()
        else:
            self.idle.set()
        if self._is_full != (self._waiting > _HIGH_WATER_BYTES):
            self._is_full = not self._is_full
            self._on_pressure(self._is_full)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while True:
                descriptor, data = self._queue.get()
                try:
                    write_all(descriptor, data)
                except OSError as error:
                    if descriptor == STDERR and is_out_of_space(error):
                        direct.report_full_stderr(error)
                    elif descriptor not in self._failed:
                        self._failed.add(descriptor)
                        self._loop.call_soon_threadsafe(self._on_error, error)
                self._loop.call_soon_threadsafe(self._account, -len(data))
