"""Answers the launcher's watch for hangs, from the channel's thread: a cheap pulse, or a survey."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType

from distdebug.model.survey import TRANSFER, Record, Survey
from distdebug.model.wire import Message
from distdebug.rank import communication, frames, groups, notes, recorder
from distdebug.rank.reachable import reachable_code

_SETTLED_SECONDS = 0.3  # a rank that has communicated since is spared the recorder's dump
_QUIET_WINDOW_SECONDS = 0.35
_QUIET_SHARE_OF_CPU = 0.1
_ASYNCHRONOUS = ("isend", "irecv", "batch_isend_irecv")


class _Unchanged:
    """For how long a value has been seen to stay the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since


class _Load:
    """Whether some threads' CPU clock has nearly stood still of late."""

    def __init__(self) -> None:
        self._last = (0.0, 0.0)
        self._is_quiet = False

    def is_quiet(self, clock: Callable[[], float]) -> bool:
        now, (then, before) = time.monotonic(), self._last
        if now - then >= _QUIET_WINDOW_SECONDS:
            self._last = (now, clock())
            is_recent = now - then < 20 * _QUIET_WINDOW_SECONDS
            share = (self._last[1] - before) / (now - then)
            self._is_quiet = is_recent and 0 <= share < _QUIET_SHARE_OF_CPU
        return self._is_quiet


_position, _top, _progress = _Unchanged(), _Unchanged(), _Unchanged()
_main_load, _native_load = _Load(), _Load()  # gloo moves data on native threads


def pulse() -> Message:
    tops = _other_threads()
    is_paused, stack = _is_paused(tops), _leading_stack(tops)
    progress = communication.progress()
    _progress.seconds(progress)
    _is_idle(stack)
    is_alone = groups.is_followed and not groups.has_full_group
    return {
        "still_for": _still_for(stack, progress),
        "is_paused": is_paused,
        "trains_alone": is_alone and any(f.f_code.co_name == "backward" for f in stack),
    }


def take() -> Survey:
    progress = communication.progress()
    is_settled = _progress.seconds(progress) >= _SETTLED_SECONDS
    issued = notes.issued()  # first: what starts meanwhile then counts as not yet begun
    records = recorder.recent() if is_settled else []
    tops = _other_threads()
    is_paused, stack = _is_paused(tops), _leading_stack(tops)
    top = stack[0] if stack else None

    pending = _numbered([record for record in records if not record.is_done], issued)
    waits = communication.waits_of(top, pending, _is_idle(stack)) if top and not is_paused else []
    elsewhere = [w for t in tops.values() for w in communication.waits_of(t, [], is_idle=False)]
    is_sure = bool(waits and top and (waits[0].on_gpu or communication.is_in_torch(top)))
    if not waits and any(_is_standard(frame, "result") for frame in stack[:3]):
        waits = elsewhere  # a future's, which may be any thread's work
    return Survey(
        stack=frames.visible_stack(top),
        still_for=_still_for(stack, communication.progress()),
        progress=progress,
        waits=waits,
        is_sure=is_sure,
        records=[*([] if recorder.exists() else notes.rooted_calls()), *records, *elsewhere],
        issued=issued,
        groups_made=groups.world().group_count if groups.is_followed else 0,
        is_quiet=_native_load.is_quiet(_native_cpu_seconds),
        has_helper=any(_may_communicate(thread) for thread in tops.values()),
        is_paused=is_paused,
    )


def _other_threads() -> dict[int, FrameType]:
    """With our own frame it would be a cycle, which keeps the script's values alive."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    return tops


def _leading_stack(tops: dict[int, FrameType]) -> list[FrameType]:
    """The main thread's, or that of the thread that it has joined. Both are taken out of `tops`."""
    stack = list(frames.outward(tops.pop(_main(), None)))
    for frame in stack[:3]:
        joined = frame.f_locals.get("self") if _is_standard(frame, "join") else None
        if isinstance(joined, threading.Thread) and joined.ident in tops:
            return list(frames.outward(tops.pop(joined.ident)))
    return stack


def _is_idle(stack: list[FrameType]) -> bool:
    """A thread that computes inside torch is not waiting, whatever is under way beside it."""
    is_in_place = _top.seconds([(id(f), f.f_lasti) for f in stack[:1]]) >= _SETTLED_SECONDS
    is_main = bool(stack) and stack[-1] is _bottom_of_main()
    is_quiet = _main_load.is_quiet(frames.main_cpu_seconds)
    return is_in_place and is_quiet and is_main


def _bottom_of_main() -> FrameType | None:
    return [None, *frames.outward(frames.top_of_main())][-1]


def _main() -> int:
    return frames.main_thread().ident or 0


def _still_for(stack: list[FrameType], progress: int) -> float:
    own = [frame for frame in stack if frames.is_users(frame)][:1] or stack[:1]
    return _position.seconds(
        ([(id(f), f.f_lasti) for f in own], progress, communication.store_waits)
    )


def _is_paused(tops: dict[int, FrameType]) -> bool:
    return "pydevd" in sys.modules and any(map(frames.is_suspended, tops.values()))


def _numbered(pending: list[Record], issued: dict[str, int]) -> list[Record]:
    """The recorder does not number NCCL's transfers, but they finish in the order posted."""
    left = Counter(record.lane for record in pending)
    numbered = []
    for record in pending:
        if record.kind == TRANSFER and record.lane in issued:
            left[record.lane] -= 1
            record = record._replace(number=issued[record.lane] - left[record.lane])
        numbered.append(record)
    return numbered


def _is_standard(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and frames.is_standard(frame.f_code.co_filename)


def _may_communicate(top: FrameType) -> bool:
    """Whether the script's code on this thread leads to a function that communicates."""
    roots: list[object] = []
    for frame in frames.outward(top):
        if frames.is_users(frame):
            code = frame.f_code
            roots += [code, *map(frame.f_globals.get, code.co_names)]
        elif _is_standard(frame, "_bootstrap_inner"):
            # Not the script's own f_locals: reading those keeps what it then deletes alive.
            thread = frame.f_locals["self"]
            target = getattr(thread, "_target", None) or getattr(thread, "function", None)
            roots += [type(thread), target, type(getattr(target, "__self__", None))]
    own = (code for code in reachable_code(roots) if not frames.is_library(code.co_filename))
    names = {name for code in own for name in code.co_names}
    return any(communication.is_communication(name) or name in _ASYNCHRONOUS for name in names)


def _native_cpu_seconds() -> float:
    if sys.platform != "linux":
        return time.process_time() - time.thread_time()
    others = {t.native_id for t in threading.enumerate() if t is not frames.main_thread()}
    others.add(threading.get_native_id())
    ticks = 0
    for task in set(map(int, os.listdir("/proc/self/task"))) - others:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat", "rb") as stat:
            ticks += sum(map(int, stat.read().rpartition(b")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")
