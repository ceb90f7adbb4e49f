"""Connects a rank's DataLoader workers to the launcher, so that they can be debugged.

A worker is no rank: it has a channel, but no `channel.setup`. For a hang report, it
gives only its stack.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from typing import Any

from distdebug.model.following import Arrival
from distdebug.model.hang_evidence import Thread
from distdebug.model.messages import to_worker
from distdebug.model.messages.from_rank import EndingWorker, WorkerStarted
from distdebug.model.rank_setup import RankSetup
from distdebug.model.wire import Message, Reply
from distdebug.rank.agent import joining
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import PatchedCall, loaded_torch, observe
from distdebug.rank.debugger import dataloader, stops
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status import crashes, dead_workers

# An attribute of a worker's Process object. It holds only plain values, since spawn pickles it.
_MARK = "_distdebug_worker"


def mark(process: Any) -> bool:
    """In a rank, before a child starts: note in it that it is a worker. Returns whether it is."""
    # torchdata's StatefulDataLoader has a loop of its own, with the same name and parameter.
    code = getattr(getattr(process, "_target", None), "__code__", None)
    if code is None or code.co_name != "_worker_loop":
        return False
    arguments = dict(zip(code.co_varnames, process._args, strict=False))
    if "worker_id" in arguments:
        dead_workers.note(process, arguments["worker_id"])
    if (setup := channel.setup) and setup.follows_workers and "worker_id" in arguments:
        setattr(process, _MARK, (tuple(setup), arguments["worker_id"], debugger.is_running()))
    return "worker_id" in arguments


def note_started(process: Any) -> None:
    if hasattr(process, _MARK):
        setattr(process._popen, _MARK, True)


def before_signal(popen: Any) -> None:
    """Hold the rank while a worker is debugged, since torch ends one that is 5 s late to exit."""
    if hasattr(popen, _MARK) and channel.setup is not None and popen.poll() is None:
        channel.ask(EndingWorker(popen.pid))


def begin_if_marked(process: Any) -> None:
    """In a child, before its target runs."""
    if (marked := vars(process).pop(_MARK, None)) is None:
        return
    fields, number, is_rank_debugged = marked
    setup, joining.options = RankSetup(*fields), None
    with contextlib.suppress(OSError):  # the job has ended
        arrival = Arrival(setup.rank, setup.world_size, os.getpid(), worker=number)
        channel.connect_worker(joining.connect(setup, arrival), setup)
        frames.choose_main_thread()
        channel.serve(_handle, on_loss=lambda: None)
        if is_rank_debugged:  # the launcher sends the breakpoints before it answers
            channel.ask(WorkerStarted())
        dataloader.watch_for_breakpoints()
        if setup.post_mortem:
            observe(loaded_torch()._utils.ExceptionWrapper, "__init__", _stop_at_error)


def _handle(message: Message, reply: Reply) -> None:
    if isinstance(message, to_worker.BreakpointPlaces):
        dataloader.expect_breakpoints(message)
    if isinstance(message, to_worker.GetStack):
        top = frames.other_threads().get(frames.main_thread().ident or 0)
        stack = frames.visible_frames(frames.outward(top))
        # A forked worker's stack goes on into the frames of its rank.
        own = itertools.takewhile(lambda frame: frame.f_code.co_name != "_bootstrap", stack)
        reply(Thread("", tuple(map(frames.describe, own))))
    else:
        reply()


def _stop_at_error(_: PatchedCall) -> None:
    """torch has caught a worker's exception, and is about to send its text to the rank."""
    if isinstance(error := sys.exc_info()[1], Exception):
        stops.at_failure(error, crashes.describe(error))
