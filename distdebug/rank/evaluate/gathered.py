"""Keeps the tensor that `gather` has last put together on this rank, for use as `_`."""

from __future__ import annotations

from typing import Any

value: Any = None


def recall(name: str) -> Any:
    if value is None:
        raise NameError(f"name {name!r} is not defined")
    return value
