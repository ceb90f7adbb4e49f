"""Answers the launcher's watch for hangs, from the channel's thread: a cheap pulse, or a survey."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from types import FrameType

from distdebug.model.survey import TRANSFER, Record, Survey
from distdebug.model.wire import Message
from distdebug.rank import communication, frames, groups, notes, recorder

_SETTLED_SECONDS = 0.3  # a rank that has communicated since is spared the recorder's dump
_QUIET_WINDOW_SECONDS = 0.4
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
    """Whether native threads, or the main one, are working: gloo moves data on those."""

    def __init__(self) -> None:
        self._last = (0.0, 0.0)
        self._is_quiet = False

    def is_quiet(self) -> bool:
        now, (then, before) = time.monotonic(), self._last
        if now - then >= _QUIET_WINDOW_SECONDS:
            self._last = (now, _native_cpu_seconds())
            is_recent = now - then < 10 * _QUIET_WINDOW_SECONDS
            share = (self._last[1] - before) / (now - then)
            self._is_quiet = is_recent and 0 <= share < _QUIET_SHARE_OF_CPU
        return self._is_quiet


_position, _progress, _load = _Unchanged(), _Unchanged(), _Load()


def pulse() -> Message:
    tops = sys._current_frames()
    stack = list(frames.outward(tops.get(_main())))
    progress = communication.progress()
    _progress.seconds(progress)
    is_alone = groups.is_followed and not groups.has_full_group
    return {
        "still_for": _still_for(stack, progress),
        "is_paused": _is_paused(tops),
        "trains_alone": is_alone and any(f.f_code.co_name == "backward" for f in stack),
    }


def take() -> Survey:
    progress = communication.progress()
    is_settled = _progress.seconds(progress) >= _SETTLED_SECONDS
    issued = notes.issued()  # first: what starts meanwhile then counts as not yet begun
    records = recorder.recent() if is_settled else []
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    is_paused, top = _is_paused(tops), tops.pop(_main(), None)
    stack = list(frames.outward(top))
    still_for = _still_for(stack, communication.progress())

    pending = _numbered([record for record in records if not record.is_done], issued)
    is_idle = still_for >= _SETTLED_SECONDS
    waits = communication.waits_of(top, pending, is_idle) if top and not is_paused else []
    by_thread = [(t, communication.waits_of(t, [], is_idle=False)) for t in tops.values()]
    elsewhere = [wait for _, found in by_thread for wait in found]
    is_sure = bool(waits and top and (waits[0].on_gpu or communication.is_in_torch(top)))
    if not waits and any(_joins_a_thread(frame) for frame in stack[:3]):
        waits = elsewhere
    return Survey(
        stack=frames.visible_stack(top),
        still_for=still_for,
        progress=progress,
        waits=waits,
        is_sure=is_sure,
        records=[*records, *elsewhere],
        issued=issued,
        groups_made=groups.world().group_count if groups.is_followed else 0,
        is_quiet=_load.is_quiet(),
        has_helper=any(_may_communicate(thread) for thread in tops.values()),
        is_paused=is_paused,
    )


def _main() -> int:
    return threading.main_thread().ident or 0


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


def _joins_a_thread(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("join", "result") and frames.is_standard(
        frame.f_code.co_filename
    )


def _may_communicate(top: FrameType) -> bool:
    """Whether the script's code on this thread names a function that communicates."""
    codes = [frame.f_code for frame in frames.outward(top) if frames.is_users(frame)]
    for frame in frames.outward(top):
        if frame.f_code is threading.Timer.run.__code__:
            function = frame.f_locals["self"].function
            codes += [function.__code__] if hasattr(function, "__code__") else []
    names = {name for code in codes for name in (code.co_name, *code.co_names)}
    return any(communication.is_communication(name) or name in _ASYNCHRONOUS for name in names)


def _native_cpu_seconds() -> float:
    if sys.platform != "linux":
        return time.process_time() - time.thread_time()
    others = {t.native_id for t in threading.enumerate() if t is not threading.main_thread()}
    others.add(threading.get_native_id())
    ticks = 0
    for task in set(map(int, os.listdir("/proc/self/task"))) - others:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat", "rb") as stat:
            ticks += sum(map(int, stat.read().rpartition(b")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")
