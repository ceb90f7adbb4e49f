"""Answers the launcher's hang monitor with a cheap Pulse, or with full HangEvidence.

This runs on the channel's thread.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from distdebug.model import user_code
from distdebug.model.hang_evidence import HangEvidence, Thread
from distdebug.model.messages.answers import Pulse
from distdebug.model.position import Position
from distdebug.model.snapshot import short_place
from distdebug.rank.c10d import call_log, flight_recorder, groups, meshes, timeouts, waits
from distdebug.rank.core import backward, frames, procfs
from distdebug.rank.modules import counts, position
from distdebug.rank.modules import stack as module_stack
from distdebug.rank.status import blocking
from distdebug.rank.status.idleness import Idleness
from distdebug.rank.status.reachable import reachable_code
from distdebug.rank.status.unchanged import Unchanged

_SETTLED_SECONDS = 0.3  # skip the slow recorder dump if the rank has communicated within this time
_QUIET_WINDOW_SECONDS = 0.35
_QUIET_SHARE_OF_CPU = 0.1
_MAX_THREADS = 8
_ASYNCHRONOUS = ("isend", "irecv", "batch_isend_irecv")


class _CpuLoad:
    """Tracks whether a CPU clock has barely advanced in the last sampling window."""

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


_position, _top, _progress = Unchanged(), Unchanged(), Unchanged()
_batch, _idleness = Unchanged(), Idleness()
_main_load, _native_load = _CpuLoad(), _CpuLoad()  # gloo moves data on native threads


def pulse() -> Pulse:
    tops = frames.other_threads()
    is_paused, (stack, is_main) = _is_paused(tops), _leading_stack(tops)
    progress = call_log.progress()
    _progress.seconds(progress)
    _standstill(stack, is_main)
    is_alone = groups.is_followed and not groups.has_full_group
    trains_alone = is_alone and any(f.f_code.co_name == "backward" for f in stack)
    advance = (progress, backward.count, counts.step, flight_recorder.completions())
    _idleness.observe(stack, advance, is_paused)
    _loader_wait(stack)
    place = next((short_place(*frames.describe(f)[:2]) for f in stack if frames.is_users(f)), "")
    return Pulse(_still_for(stack, progress), is_paused, trains_alone, _idleness.seconds, place)


def _loader_wait(stack: list[FrameType]) -> tuple[float | None, float]:
    """The lifted timeout of the DataLoader that the stack waits for, and for how long it has."""
    frame, timeout = timeouts.of_loader_in(stack) or (None, None)
    batch = frame and (id(frame), getattr(frame.f_locals["self"], "_rcvd_idx", 0))
    return timeout, _batch.seconds(batch)


def take() -> HangEvidence:
    progress = call_log.progress()
    is_settled = _progress.seconds(progress) >= _SETTLED_SECONDS
    # Read first, so that a call that starts meanwhile counts as not begun.
    issued = call_log.issued()
    records = flight_recorder.recent() if is_settled else []
    tops = frames.other_threads()
    is_paused, (stack, is_main) = _is_paused(tops), _leading_stack(tops)

    pending = [record for record in records if not record.is_done]
    blocked = blocking.decide([] if is_paused else stack, pending, *_standstill(stack, is_main))
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [
        Thread(names.get(ident, "native"), frames.visible_stack(frames.outward(top)), wait)
        for ident, top in tops.items()
        for wait in blocking.in_call(top)
    ]
    elsewhere = [thread.wait for thread in threads if thread.wait]
    loader_timeout, loader_seconds = _loader_wait(stack)
    if not blocked.waits and any(_is_standard(frame, "result") for frame in stack[:3]):
        # The thread waits in Future.result(), and any other thread may be running that future.
        on_gpu = (
            blocking.decide(list(frames.outward(t)), pending, 0, False) for t in tops.values()
        )
        blocked = blocking.Blocked(elsewhere or [wait for each in on_gpu for wait in each.waits])
    queued = [record._replace(is_queued=True) for record in blocked.queued]
    return HangEvidence(
        stack=frames.visible_stack(stack),
        still_for=_still_for(stack, call_log.progress()),
        progress=progress,
        waits=blocked.waits,
        is_sure=blocked.is_sure,
        records=[
            *([] if flight_recorder.exists() else call_log.rooted_calls()),
            *records,
            *elsewhere,
            *queued,
        ],
        issued=issued,
        groups_made=groups.world().group_count if groups.is_followed else 0,
        is_quiet=_native_load.is_quiet(_native_cpu_seconds),
        has_helper=any(_may_communicate(thread) for thread in tops.values()),
        is_paused=is_paused,
        needs_all=blocked.needs_all,
        last_calls=blocked.last_calls,
        idle_for=_idleness.seconds,
        threads=threads[:_MAX_THREADS],
        loader_timeout=loader_timeout,
        loader_seconds=loader_seconds,
        mesh=meshes.dimensions(),
    )


def position_in_model() -> Position:
    """This may search all of Python's objects, and so is asked for apart from the evidence."""
    stack, _ = _leading_stack(frames.other_threads())
    shown = frames.visible_frames(stack)  # without what a debugger's expression has called
    return position.of_stack(shown, module_stack.calls(shown, False), False)


def _leading_stack(tops: dict[int, FrameType]) -> tuple[list[FrameType], bool]:
    """The stack that shows where the rank is, and whether that is the main thread's.

    If the main thread is in Thread.join(), the joined thread's stack is used. Both threads are
    removed from `tops`.
    """
    stack = backward.take_stack(frames.main_thread().ident or 0, tops)
    for frame in stack[:3]:
        joined = frame.f_locals.get("self") if _is_standard(frame, "join") else None
        if isinstance(joined, threading.Thread) and joined.ident in tops:
            return backward.take_stack(joined.ident, tops), False
    return stack, True


def _standstill(stack: list[FrameType], is_main: bool) -> tuple[float, bool]:
    """How long the innermost frame has not moved, and whether the thread is idle there.

    A thread that computes inside torch is not waiting, even if a collective is under way.
    """
    seconds = _top.seconds([(id(f), f.f_lasti) for f in stack[:1]])
    is_quiet = _main_load.is_quiet(frames.main_cpu_seconds) and not frames.main_thread_is_runnable()
    return seconds, seconds >= _SETTLED_SECONDS and is_quiet and is_main


def _still_for(stack: list[FrameType], progress: int) -> float:
    """Seconds without progress. A GPU that works through a backlog counts as progress."""
    own = [frame for frame in stack if frames.is_users(frame)][:1] or stack[:1]
    place = [(id(f), f.f_lasti) for f in own]
    return _position.seconds((place, progress, waits.store_waits, flight_recorder.completions()))


def _is_paused(tops: dict[int, FrameType]) -> bool:
    return "pydevd" in sys.modules and any(map(frames.is_suspended, tops.values()))


def _is_standard(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and user_code.is_standard(frame.f_code.co_filename)


def _may_communicate(top: FrameType) -> bool:
    """Whether the script's code on this thread leads to a function that communicates."""
    roots: list[object] = []
    for frame in frames.outward(top):
        if frames.is_users(frame):
            code = frame.f_code
            roots += [code, *map(frame.f_globals.get, code.co_names)]
        elif _is_standard(frame, "_bootstrap_inner"):
            # Avoid the script's own f_locals: reading them keeps alive what the script deletes.
            thread = frame.f_locals["self"]
            target = getattr(thread, "_target", None) or getattr(thread, "function", None)
            roots += [type(thread), target, type(getattr(target, "__self__", None))]
    own = (code for code in reachable_code(roots) if not user_code.is_library(code.co_filename))
    names = {name for code in own for name in code.co_names}
    return any(waits.is_communication(name) or name in _ASYNCHRONOUS for name in names)


def _native_cpu_seconds() -> float:
    if sys.platform != "linux":
        return time.process_time() - time.thread_time()
    others = {t.native_id for t in threading.enumerate() if t is not frames.main_thread()}
    others.add(threading.get_native_id())
    tasks = set(map(int, os.listdir("/proc/self/task"))) - others
    ticks = sum(int(part) for task in tasks for part in procfs.stat(f"self/task/{task}")[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")
