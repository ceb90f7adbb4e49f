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

from distdebug.rank.core import channel, unobtrusive
from distdebug.rank.core.patching import Around, PatchedCall

# These tell a rank to end, so they must reach a rank that is stopped too.
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_LEAVING_SECONDS = 0.02  # time for the main thread to leave the debugger's trace function


def during_stop(_: PatchedCall) -> Around:
    if threading.current_thread() is not threading.main_thread() or channel.setup is None:
        return
    arrived: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        arrived.add(number)

    timer = signal.setitimer(signal.ITIMER_REAL, 0) if channel.setup.lift_timeouts else (0, 0)
    numbers = [n for n in signal.valid_signals() - _ENDING if callable(signal.getsignal(n))]
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:  # else the user has set one in the console
                signal.signal(number, handler)
        if timer[0]:
            signal.setitimer(signal.ITIMER_REAL, max(timer[0], _LEAVING_SECONDS), timer[1])
        if arrived:
            with unobtrusive.signals_blocked():
                _thread.start_new_thread(_deliver, (arrived, threading.get_ident()))


def _deliver(numbers: set[int], thread: int) -> None:
    time.sleep(_LEAVING_SECONDS)
    for number in numbers:
        signal.pthread_kill(thread, number)
