"""Lets Ctrl-C interrupt the statement that a stopped thread is running."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from distdebug.rank.core import frames

# Only a signal ends a sleep or a read. This one is ignored by default, so a late one is harmless.
_SIGNAL = signal.SIGWINCH

_running: dict[int, bool] = {}  # by thread: whether its statement is to be interrupted
_changing = threading.Lock()


class Interrupted(KeyboardInterrupt):
    """Ends a statement that the user has given up on."""

    __module__ = "distdebug"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    thread = threading.get_ident()
    is_main = thread == threading.main_thread().ident and signal.getsignal(_SIGNAL) is not None
    handler = signal.signal(_SIGNAL, _raise_if_wanted) if is_main else None
    try:
        _running[thread] = False
        yield
    finally:
        with _changing:
            _running.pop(thread, None)
        if is_main and signal.getsignal(_SIGNAL) is _raise_if_wanted:
            signal.signal(_SIGNAL, handler)


def interrupt() -> None:
    """Interrupt every other thread's statement. A native call ends first, unless it only waits."""
    with _changing:
        for thread in _running.keys() - {threading.get_ident()}:
            if thread == threading.main_thread().ident:
                _running[thread] = True
                signal.pthread_kill(thread, _SIGNAL)
            else:
                del _running[thread]  # the exception may keep the thread from doing so
                exception = ctypes.py_object(Interrupted)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


def _raise_if_wanted(number: int, frame: FrameType | None) -> None:
    # The channel may be halfway through a message, and this file through its clean-up.
    file = frame.f_code.co_filename if frame else __file__
    if _running.get(threading.get_ident()) and file != __file__ and not frames.is_channel(file):
        _running[threading.get_ident()] = False
        raise Interrupted
