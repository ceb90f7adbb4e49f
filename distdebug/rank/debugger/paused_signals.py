"""Holds back the script's alarm and signal handlers while its main thread is stopped.

Python runs a handler inside the debugger's wait. An exception from the handler would end the stop,
and would make Python turn tracing off.
"""

from __future__ import annotations

import _thread
import signal
import threading
import time
from types import FrameType
from typing import Any

from distdebug.rank.core import channel, unobtrusive
from distdebug.rank.core.patching import Around, PatchedCall

# These tell a rank to end, so they must reach a rank that is stopped too.
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_LEAVING_SECONDS = 0.02  # time for the main thread to leave the debugger's trace function
_SIGACTION_BYTES = 256  # more than any platform's `struct sigaction`


def during_stop(_: PatchedCall) -> Around:
    setup = channel.setup or channel.worker_of
    if threading.current_thread() is not threading.main_thread() or setup is None:
        return
    arrived: dict[int, FrameType | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        arrived[number] = frame

    timer = signal.setitimer(signal.ITIMER_REAL, 0) if setup.lift_timeouts else (0, 0)
    numbers = [n for n in signal.valid_signals() - _ENDING if callable(signal.getsignal(n))]
    handlers: dict[int, Any] = {number: _swap_handler(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:  # else the user has set one in the console
                _swap_handler(number, handler)
        for number, frame in arrived.items():
            try:
                handlers[number](number, frame)
            except BaseException as error:
                _raise_in_script(number, error)
        if timer[0]:
            signal.setitimer(signal.ITIMER_REAL, max(timer[0], _LEAVING_SECONDS), timer[1])


def _raise_in_script(number: int, error: BaseException) -> None:
    """Raise a handler's exception a moment from now, when the script's own code is running."""

    def raise_once(number: int, frame: FrameType | None) -> None:
        _swap_handler(number, handler)
        raise error

    def signal_later(thread: int) -> None:
        time.sleep(_LEAVING_SECONDS)
        if callable(signal.getsignal(number)):  # else the signal could now kill the rank
            signal.pthread_kill(thread, number)

    handler = signal.signal(number, raise_once)
    with unobtrusive.signals_blocked():
        _thread.start_new_thread(signal_later, (threading.get_ident(),))


def _swap_handler(number: int, handler: Any) -> Any:
    """Change a signal's Python handler, and keep the native one, which may be faulthandler's."""
    import ctypes

    sigaction, native = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, native)
    previous = signal.signal(number, handler)
    if callable(handler):
        sigaction(number, native, None)
    return previous
