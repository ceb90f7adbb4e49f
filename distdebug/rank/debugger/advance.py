"""Advances a stopped thread until it has communicated, and stops it on the next line.

The session calls this through debugpy, for a rank that another rank waits for. A profile function
sees only calls, so plain loops run at full speed. Within backward, autograd's threads count as part
of the thread that called backward().
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from types import FrameType
from typing import NamedTuple

from distdebug.rank.c10d import call_log
from distdebug.rank.core import backward, channel, frames
from distdebug.rank.debugger import lifecycle as debugger


class _Advance(NamedTuple):
    number: int
    progress: int  # the rank's `call_log.progress()` when the advance began


_cancelled: deque[int] = deque(maxlen=64)  # more than the threads that are advanced at once
_advances: dict[int | None, _Advance] = {}  # by the script's thread


def start(number: int) -> None:
    _advances[_owner()] = _Advance(number, call_log.progress())
    if number in _cancelled:
        cancel(number)
    follow_this_thread()
    debugger.of_session().resume_this_thread()


def cancel(number: int) -> None:
    _cancelled.append(number)  # `start` runs on another thread, and may come after this call
    for owner, advance in list(_advances.items()):
        if advance.number == number:
            _advances.pop(owner, None)


def is_under_way() -> bool:
    return bool(_advances)


def follow_this_thread() -> None:
    # If the script has its own profiler, leave it in place: the session then pauses the thread.
    if is_under_way() and sys.getprofile() is None:
        sys.setprofile(_on_event)


def _owner() -> int | None:
    call = backward.caller()
    return call.thread.ident if call else threading.get_ident()


def _on_event(frame: FrameType, event: str, argument: object) -> None:
    running = frame.f_back if event == "return" else frame
    if not is_under_way():
        sys.setprofile(None)
    elif event != "c_call" and running and frames.is_users(running):
        advance = _advances.get(_owner())
        if advance and call_log.progress() != advance.progress:
            cancel(advance.number)
            sys.setprofile(None)
            with channel.degrading("stop an advanced rank"):
                debugger.of_session().stop_at_next_line(running)
