"""Finds the code that some objects could run, without running any of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from distdebug.model import user_code

_MAX_OBJECTS = 2000
_MAX_ITEMS = 16  # enough for a list of transforms or datasets; longer lists are data
_RUN_BEFOREHAND = ("__init__", "__len__")


def reachable_code(roots: list[Any]) -> Iterator[CodeType]:
    queue = list(roots)
    seen = set(map(id, queue))
    for value in queue:
        if type(value) is CodeType:
            yield value
        for neighbour in _neighbours(value):
            if id(neighbour) not in seen and len(queue) < _MAX_OBJECTS:
                seen.add(id(neighbour))
                queue.append(neighbour)


def _neighbours(value: Any) -> list[Any]:
    """The objects that `value` refers to. Reads only dictionaries, so that no user code runs."""
    kind = type(value)
    if kind is CodeType:
        return [constant for constant in value.co_consts if type(constant) is CodeType]
    if kind is FunctionType:
        code = value.__code__
        if user_code.is_library(code.co_filename):
            return [code]
        return [code, *(value.__globals__.get(name) for name in code.co_names)]
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func]
    if kind in (list, tuple):
        return list(value[:_MAX_ITEMS])
    if issubclass(kind, type):
        classes = [
            c for c in value.__mro__ if not str(c.__module__).startswith(("builtins", "torch."))
        ]
        return [m for c in classes for name, m in vars(c).items() if name not in _RUN_BEFOREHAND]
    if kind.__module__ == "builtins":
        return []
    try:
        return [kind, *object.__getattribute__(value, "__dict__").values()]
    except AttributeError:
        return [kind]
