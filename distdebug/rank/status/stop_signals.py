"""Reads what the script does with the signals that tell it to stop, without changing anything."""

from __future__ import annotations

import functools
import signal
from collections.abc import Sequence
from types import CodeType, FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Every handler seen so far, since a handler often begins by uninstalling itself.
_handler_codes: dict[int, CodeType] = {}  # by id: code that torch.compile writes may have no hash


def ignored() -> tuple[int, ...]:
    return tuple(int(n) for n in _SIGNALS if signal.getsignal(n) is signal.SIG_IGN)


def handled() -> tuple[int, ...]:
    """The signals for which the script has a handler of its own."""
    return tuple(int(n) for n in _SIGNALS if _code_of(signal.getsignal(n)) is not None)


def running_handler(stack: Sequence[FrameType]) -> FrameType | None:
    """The innermost frame of `stack` that belongs to such a handler."""
    codes = filter(None, (_code_of(signal.getsignal(n)) for n in _SIGNALS))
    _handler_codes.update((id(code), code) for code in codes)
    return next((frame for frame in stack if id(frame.f_code) in _handler_codes), None)


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return code if isinstance(code, CodeType) else None
