"""Handles each kind of message from the launcher, on the channel's thread."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from distdebug.model.messages import to_rank
from distdebug.model.messages.answers import Pulse, Usage
from distdebug.model.wire import Message, Reply
from distdebug.rank.agent import detached, shutdown
from distdebug.rank.c10d import groups, rendezvous
from distdebug.rank.checks import collectives, nan_transfers
from distdebug.rank.core import channel, frames, procfs, sampled_frames
from distdebug.rank.cuda import graph_capture, streams
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import imports
from distdebug.rank.status import hang_evidence, history, snapshots


def handle(message: Message, reply: Reply) -> None:
    if not frames.main_thread_exists():
        shutdown.report_thread_end()
        return
    if groups.gpu_backends() and not graph_capture.is_capturing():
        # A recorder dump queries CUDA events, which would otherwise create a context on GPU 0.
        streams.adopt_device()
    with sampled_frames.released_by_main_thread():
        HANDLERS[type(message)](message, reply)


def _pulse() -> Pulse:
    imports.note_other_sources()
    debugger.reconsider_tracing()
    return hang_evidence.pulse()._replace(resident_bytes=_usage().resident_bytes)


def _usage() -> Usage:
    pages = procfs.text("self/statm").split()
    resident = int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None
    return Usage(time.monotonic(), time.process_time(), resident)


def _read_frame(message: to_rank.ReadFrame, reply: Reply) -> None:
    from distdebug.rank.evaluate import blocked_frames

    _on_hidden_thread(lambda: reply(blocked_frames.read(message)))


def _drop_store(message: to_rank.DropStore, reply: Reply) -> None:
    rendezvous.drop_store()
    reply()


def _start_debugger(message: to_rank.StartDebugger, reply: Reply) -> None:
    channel.hide_from_debugger(threading.current_thread())
    _on_hidden_thread(lambda: debugger.start(message))


def _on_hidden_thread(work: Callable[[], None]) -> None:
    """Run slow work on a new thread, so that the channel's thread stays free to answer."""
    thread = threading.Thread(target=work, daemon=True)
    channel.hide_from_debugger(thread)
    thread.start()  # it inherits this thread's blocked signals


HANDLERS: dict[type, Callable[[Any, Reply], None]] = {
    to_rank.GetSnapshot: lambda message, reply: reply(snapshots.take(message.is_urgent)),
    to_rank.GetSnapshotIfUnwinding: lambda _, reply: reply(
        snapshots.take() if snapshots.unwinding() else None
    ),
    to_rank.GetPulse: lambda _, reply: reply(_pulse()),
    to_rank.GetHangEvidence: lambda _, reply: reply(hang_evidence.take()),
    to_rank.GetHistory: lambda _, reply: reply(history.take()),
    to_rank.GetPosition: lambda _, reply: reply(hang_evidence.position_in_model()),
    to_rank.GetTransfersChecked: lambda _, reply: reply(nan_transfers.progress()),
    to_rank.RecallCollective: lambda message, reply: reply(collectives.recall(message)),
    to_rank.GetUsage: lambda _, reply: reply(_usage()),
    to_rank.Heartbeat: lambda _, reply: reply(),
    to_rank.ReadFrame: _read_frame,
    to_rank.DropStore: _drop_store,
    to_rank.StartDebugger: _start_debugger,
    to_rank.Farewell: lambda message, _: detached.on_farewell(message.reason),
}
