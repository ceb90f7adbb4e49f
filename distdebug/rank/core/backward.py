"""Links autograd's threads to the thread that called backward().

On a GPU, backward runs on one native autograd thread for each device, while the caller sleeps
inside the engine. It takes both stacks to say where the rank is.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distdebug.model.snapshot import Frame
from distdebug.rank.core import frames
from distdebug.rank.core.patching import Around, PatchedCall, loaded_torch, observe

ENGINE = "_engine_run_backward"


@dataclass
class Call:
    """One call of backward() or autograd.grad() by one of the script's threads."""

    thread: threading.Thread
    place: Frame | None
    started_ns: int
    ended_ns: int | None = None


count = 0  # how many calls the rank has made
_running: dict[int, Call] = {}  # by the caller's thread
_recent: deque[Call] = deque(maxlen=256)  # the host can be many steps ahead of its GPU


def follow(torch: Any) -> None:
    observe(torch.autograd, ENGINE, _note_call)


def _note_call(_: PatchedCall) -> Around:
    global count
    if threading.get_ident() in _running or is_in_engine():
        return  # a nested call belongs to the outer one
    call = Call(threading.current_thread(), users_line(sys._getframe(1)), time.time_ns())
    _running[threading.get_ident()] = call
    _recent.append(call)
    count += 1
    try:
        yield
    finally:
        call.ended_ns = time.time_ns()
        del _running[threading.get_ident()]


def is_running() -> bool:
    return bool(_running)


def is_running_on(thread: threading.Thread) -> bool:
    return thread.ident in _running


def name_this_thread() -> None:
    """Give an autograd thread a readable name, in place of Python's `Dummy-7`."""
    threading.current_thread().name = "backward"


def caller() -> Call | None:
    """The backward call that this thread is serving, or None if it is no autograd thread."""
    if not _running or threading.get_ident() in _running or not is_in_engine():
        return None
    calls = dict(_running)
    return calls.get(frames.main_thread().ident or 0) or next(iter(calls.values()), None)


def call_at(time_ns: int) -> Call | None:
    """The backward call that was running at `time_ns`, if any."""
    for call in reversed(list(_recent)):
        if call.started_ns <= time_ns:
            return call if time_ns <= (call.ended_ns or time_ns) else None
    return None


def users_line(top: FrameType) -> Frame | None:
    """The innermost line of user code on this thread, or else the line that called backward()."""
    for frame in frames.outward(top):
        if frames.is_users(frame):
            return frames.describe(frame)
    call = caller()
    return call.place if call else None


def callers_frames() -> list[FrameType]:
    """On an autograd thread, the frames of the thread that called backward(). Else empty."""
    call = caller()
    return list(frames.outward(sys._current_frames().get(call.thread.ident or 0))) if call else []


def take_stack(thread: int, tops: dict[int, FrameType]) -> list[FrameType]:
    """A thread's stack, innermost first, including the autograd thread that runs its backward.

    `tops` holds each thread's innermost frame. The threads that are used are removed from it.
    """
    stack = list(frames.outward(tops.pop(thread, None)))
    if stack and stack[0].f_code.co_name == ENGINE:
        for other in list(tops):
            inner = list(frames.outward(tops[other]))
            if _is_native(other, inner[-1]):
                del tops[other]
                return inner + stack
    return stack


def is_in_engine() -> bool:
    """Whether autograd has called the code that this thread is running."""
    return bool(loaded_torch()._C._current_graph_task_id() != -1)


def _is_native(thread: int, bottom: FrameType) -> bool:
    """Whether C++ started the thread. The channel's thread only looks native, so is excluded."""
    known = vars(threading)["_active"].get(thread)
    is_pythons = known is not None and type(known).__name__ != "_DummyThread"
    file = bottom.f_code.co_filename
    return not (is_pythons or frames.is_channel(file) or frames.is_debugger(file))
