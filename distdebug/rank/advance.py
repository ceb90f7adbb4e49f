"""Runs a stopped thread until it has communicated, and stops it on the line after.

The session calls this through debugpy, for a rank that another needs. A profile function sees
calls only, so plain loops run at full speed.
"""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType

from distdebug.rank import channel, communication, debugger, frames

_cancelled: deque[int] = deque(maxlen=64)  # more than a rank has threads being advanced


def start(number: int) -> None:
    before = communication.progress()

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        running = frame.f_back if event == "return" else frame
        if number in _cancelled:
            sys.setprofile(None)
        elif (
            event != "c_call"
            and running
            and frames.is_users(running)
            and communication.progress() != before
        ):
            sys.setprofile(None)
            with channel.degrading("stop an advanced rank"):
                debugger.of_session().stop_at_next_line(running)

    # Under the script's own profiler, the session's pause has to do.
    if getattr(sys.getprofile(), "__code__", sys.getprofile()) in (None, on_event.__code__):
        sys.setprofile(on_event)
    debugger.of_session().resume_this_thread()


def cancel(number: int) -> None:
    _cancelled.append(number)
