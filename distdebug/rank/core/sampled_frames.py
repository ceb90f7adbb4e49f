"""Has the main thread release those of its frames that another thread has looked at.

If a function returns while another thread holds its frame, its locals are freed on that other
thread. Some of torch's objects, such as those of torch.jit.script, crash the process then.

The exception is a main thread that is inside one of Python's own plain locks. A finalizer that ran
there could need the same lock, as a DataLoader's semaphores do, and would wait for ever.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

# Indexing gives a new function object, which is not shared with the script's use of ctypes.
_call_on_main_thread = ctypes.pythonapi["Py_AddPendingCall"]
_clear_set = ctypes.pythonapi["PySet_Clear"]  # native, so no debugger or compiler sees it run
_IS_SCHEDULED = object()
_LOCKING_MODULES = {"multiprocessing.resource_tracker", "queue"}
_FRAMES_UNDER_A_LOCK = 8  # how deep the calls go that those modules make while they hold a lock

_held: dict[int, list[FrameType]] = {}  # by the thread that is in `released_by_main_thread`
_to_release: set[object] = set()
os.register_at_fork(after_in_child=_held.clear)
os.register_at_fork(after_in_child=_to_release.clear)


def note(tops: dict[int, FrameType]) -> None:
    """Take note of a sample of each thread's innermost frame, which keeps its callers alive too."""
    held = _held.get(threading.get_ident())
    if held is not None and (top := tops.get(threading.main_thread().ident or 0)):
        held.append(top)


@contextlib.contextmanager
def released_by_main_thread() -> Iterator[None]:
    """Keep the frames that this block samples, until the main thread next runs Python code."""
    held = _held[threading.get_ident()] = []
    try:
        yield
    finally:
        del _held[threading.get_ident()]
        if held and _may_hold_a_lock(held):
            held.clear()
        while held:
            _to_release.add(held.pop())
        if _to_release and _IS_SCHEDULED not in _to_release:
            _to_release.add(_IS_SCHEDULED)
            if _call_on_main_thread(_clear_set, ctypes.py_object(_to_release)):
                _to_release.discard(_IS_SCHEDULED)  # Python's queue is full; the next block retries


def _may_hold_a_lock(held: list[FrameType]) -> bool:
    """Look at the main thread once more, and add that sample to `held` too."""
    if (frame := sys._current_frames().get(threading.main_thread().ident or 0)) is not None:
        held.append(frame)
    for _ in range(_FRAMES_UNDER_A_LOCK):
        if frame is None or frame.f_globals.get("__name__") in _LOCKING_MODULES:
            return frame is not None
        frame = frame.f_back
    return False
