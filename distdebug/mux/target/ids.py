"""Session-wide ids for frames and variables, since each rank counts from 1 and reuses its ids."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

from distdebug.mux.stepping.effects import ThreadKey

T = TypeVar("T", bound=Hashable)
_numbers = itertools.count(1)  # shared, since an editor keeps ids across a rerun


class StaleId(Exception):
    """The stop that a request refers to has ended."""


class IdTable(Generic[T]):
    """Owns one kind of id. An id lives as long as its thread's stop, and is never reused."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[ThreadKey, T]] = {}
        self._by_thread: dict[ThreadKey, dict[T, int]] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def issue(self, thread: ThreadKey, value: T) -> int:
        issued = self._by_thread.setdefault(thread, {})
        if value not in issued:
            issued[value] = next(_numbers)
            self._by_id[issued[value]] = (thread, value)
        return issued[value]

    def resolve(self, number: int) -> tuple[ThreadKey, T]:
        if number not in self._by_id:
            raise StaleId
        return self._by_id[number]

    def expire(self, thread: ThreadKey) -> None:
        for number in self._by_thread.pop(thread, {}).values():
            del self._by_id[number]
