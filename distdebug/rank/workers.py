"""Warns of a breakpoint that only a DataLoader worker would reach. Workers are not debugged."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from distdebug.model.snapshot import short_place
from distdebug.rank import channel, debugger, frames
from distdebug.rank.patching import Function, wrap

_MAX_OBJECTS = 2000
_MAX_ITEMS = 16  # enough for a list of transforms or datasets; longer lists are data
_RUN_IN_THE_RANK = ("__init__", "__len__")


def warn_of_missed_breakpoints(torch: Any) -> None:
    def start_workers(original: Function, iterator: Any, loader: Any, *args: Any) -> None:
        if debugger.is_running():
            with channel.degrading("look for breakpoints in a dataset"):
                _warn([loader.dataset, loader.collate_fn, loader.worker_init_fn])
        original(iterator, loader, *args)

    wrap(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def _warn(roots: list[Any]) -> None:
    for code in _reachable_code(roots):
        if marked := debugger.breakpoint_lines(code.co_filename):
            hit = marked & {line for _, _, line in code.co_lines()}
            if hit:
                channel.send(
                    "notice",
                    topic="worker breakpoints",
                    text=f"the breakpoint at {short_place(code.co_filename, min(hit))} is in code "
                    "that DataLoader workers run, and they do not stop; "
                    "num_workers=0 makes it stop",
                )
                return


def _reachable_code(roots: list[Any]) -> Iterator[CodeType]:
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
    """Reads only dictionaries, so that none of the user's code runs."""
    kind = type(value)
    if kind is CodeType:
        return [constant for constant in value.co_consts if type(constant) is CodeType]
    if kind is FunctionType:
        code = value.__code__
        if frames.is_library(code.co_filename):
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
        return [m for c in classes for name, m in vars(c).items() if name not in _RUN_IN_THE_RANK]
    if kind.__module__ == "builtins":
        return []
    try:
        return [kind, *object.__getattribute__(value, "__dict__").values()]
    except AttributeError:
        return [kind]
