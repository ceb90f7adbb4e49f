"""Starts a DataLoader worker's debugger as the worker enters a function that has a breakpoint.

A debugger takes a worker far longer to load than the worker takes to start, at every epoch. So
until then a worker only looks at each call, and not even that while there is no breakpoint.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from distdebug.model.messages.from_rank import Ready, WorkerIdle
from distdebug.model.messages.to_worker import BreakpointPlaces
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Around, PatchedCall, hidden_from_compiler, observe
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.debugger import stops

_places = BreakpointPlaces({}, [])
_without_breakpoint: dict[int, CodeType] = {}  # the functions that have been looked at, by id
_starting = threading.Lock()


def expect_breakpoints(places: BreakpointPlaces) -> None:
    """On the channel's thread. The worker acts on new breakpoints from its next batch on."""
    global _places, _without_breakpoint
    _places, _without_breakpoint = places, {}


def watch_for_breakpoints() -> None:
    """On a worker's main thread, before the worker's loop."""
    import multiprocessing.queues

    def next_batch(_: PatchedCall) -> Around:
        # Only the loop's own queue counts: a dataset may read from a queue too.
        outward = frames.outward(sys._getframe())
        caller = next(f.f_code for f in outward if not frames.is_ours(f.f_code.co_filename))
        if caller.co_name == "_worker_loop":
            if debugger.end_step_in_worker():
                channel.send(WorkerIdle())
            yield
            _look_at_calls_if_needed()

    observe(multiprocessing.queues.Queue, "get", next_batch)
    _look_at_calls_if_needed()


def _look_at_calls_if_needed() -> None:
    is_needed = any(_places) and not debugger.has_started()
    has_profiler = sys.getprofile() not in (None, _on_call)
    if is_needed and (has_profiler or _places.on_raise):
        _start_debugger(sys._getframe())
    elif not has_profiler:
        sys.setprofile(_on_call if is_needed else None)
        threading.setprofile(_on_call if is_needed else None)


@hidden_from_compiler
def _on_call(frame: FrameType, event: str, argument: object) -> None:
    if event != "call" or id(code := frame.f_code) in _without_breakpoint:
        return
    known = _without_breakpoint  # a new one takes its place if the breakpoints change meanwhile
    if not _has_breakpoint(code, _places):
        known[id(code)] = code
        return
    sys.setprofile(None)
    _start_debugger(frame)


def _start_debugger(frame: FrameType) -> None:
    with _starting, channel.degrading("debug a DataLoader worker"):
        if not debugger.has_started():
            stops.wait_for_launcher(Ready(os.getpid()))
        debugger.trace_from(frame)


def _has_breakpoint(code: CodeType, places: BreakpointPlaces) -> bool:
    """Compare only the ends of paths, since an editor can have the job's folder elsewhere."""
    if code.co_name in places.functions:
        return True
    if not (
        marked := [line for end in _ends_of(code.co_filename) for line in places.lines.get(end, ())]
    ):
        return False
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    return any(code.co_firstlineno <= line <= last for line in marked)


@functools.cache
def _ends_of(file: str) -> set[str]:
    """A library's file is named with its folder, since torch has a dataset.py too."""
    count = 1 if frames.is_users_file(file) else 2
    return {"/".join(path.split(os.sep)[-count:]) for path in (file, os.path.realpath(file))}


def warn_of_missed_breakpoints(torch: Any) -> None:
    """In a rank whose workers are not debugged."""

    def start_workers(call: PatchedCall) -> None:
        if debugger.is_running():
            loader = call["loader"]
            _warn([loader.dataset, loader.collate_fn, loader.worker_init_fn])

    observe(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def _warn(roots: list[Any]) -> None:
    if place := debugger.breakpoint_in(roots):
        channel.notice(
            f"the breakpoint at {place} is in code that DataLoader workers run, and they do not "
            "stop; num_workers=0 makes it stop",
            topic="worker breakpoints",
        )
