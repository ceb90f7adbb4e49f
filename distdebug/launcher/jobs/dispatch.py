"""The table of handlers: where each kind of message from a rank goes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from distdebug.launcher.jobs.children import Children
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.ranks.table import Process
from distdebug.model.messages import from_rank as m
from distdebug.model.wire import Message, Reply

Handler = Callable[[Process, Any, Reply], None]


class Receivers(NamedTuple):
    """The objects that handle messages. A job under `serve` has only `run`."""

    run: Run
    reruns: Reruns | None = None
    children: Children | None = None


class WhenEnding(enum.Enum):
    """What becomes of a message while the launcher is ending the run."""

    HANDLE = enum.auto()
    ANSWER_EMPTY = enum.auto()  # the rank goes on
    IGNORE = enum.auto()  # the rank must not go on, so it waits until it is ended
    CHECK = enum.auto()  # IGNORE after a check's finding; otherwise a clean-up runs unchecked


class Route(NamedTuple):
    """How one kind of message is handled. If `find` gives no handler, the answer is empty."""

    find: Callable[[Receivers], Handler | None]
    when_ending: WhenEnding = WhenEnding.ANSWER_EMPTY
    from_parent: bool = False  # also handle the message from a process that has no rank
    from_worker: bool = False  # also handle the message from a DataLoader worker


def _answer_empty(process: Process, message: Message, reply: Reply) -> None:
    reply()


def _never_answer(process: Process, message: Message, reply: Reply) -> None:
    """Do nothing: the rank must wait until it is ended."""


_ALWAYS, _IGNORE, _CHECK = WhenEnding.HANDLE, WhenEnding.IGNORE, WhenEnding.CHECK

ROUTES: dict[type, Route] = {
    m.Notice: Route(lambda r: r.run.handle_notice, _ALWAYS, from_parent=True, from_worker=True),
    m.ReadInput: Route(lambda r: r.run.handle_input, from_parent=True),
    m.SharedFile: Route(lambda r: r.run.handle_shared_file, _ALWAYS),
    m.FinalHistory: Route(lambda r: r.run.handle_final_history, _ALWAYS),
    # The debugger
    m.Ready: Route(lambda r: r.run.handle_ready, _ALWAYS, from_worker=True),
    m.Hold: Route(lambda r: r.run.handle_hold, from_parent=True, from_worker=True),
    m.DebuggerStarted: Route(lambda r: r.run.debugging.handle_started, from_worker=True),
    m.DebuggerFailed: Route(lambda r: r.run.debugging.handle_failed, from_worker=True),
    m.LostTracing: Route(lambda r: r.run.handle_lost_tracing),
    m.OwnDebugger: Route(lambda r: r.run.handle_own_debugger, _ALWAYS, from_parent=True),
    m.Replaced: Route(lambda r: r.run.handle_replaced, _ALWAYS),
    m.FrameCallTurn: Route(lambda r: r.run.handle_for_session, from_worker=True),
    m.GuardedCollective: Route(lambda r: r.run.handle_for_session),
    # DataLoader workers
    m.WorkerStarted: Route(lambda r: _answer_empty),
    m.WorkerIdle: Route(lambda r: r.run.handle_for_session, from_worker=True),
    m.EndingWorker: Route(lambda r: w.handle_ending if (w := r.run.debugging.workers) else None),
    # How a rank ends
    m.Ended: Route(lambda r: r.run.handle_ended, _ALWAYS, from_parent=True),
    m.Released: Route(lambda r: r.run.exits.handle_released, from_parent=True),
    m.Parked: Route(lambda r: r.run.exits.handle_released),
    m.Destroying: Route(lambda r: r.run.exits.handle_destroying),
    m.Destroyed: Route(lambda r: r.run.exits.handle_destroyed),
    m.KeepingStore: Route(lambda r: r.run.handle_keeping_store, _ALWAYS),
    m.Leaving: Route(lambda r: _answer_empty),
    # Process groups and collectives
    m.RendezvousBegun: Route(lambda r: r.run.exits.handle_rendezvous, _IGNORE),
    m.RendezvousEnded: Route(lambda r: r.run.exits.handle_rendezvous_end),
    m.UsesTorch: Route(lambda r: r.run.hangs.handle_uses_torch, _ALWAYS),
    m.FormedGroup: Route(lambda r: r.run.hangs.handle_formed_group, _ALWAYS),
    # Checks
    m.Collective: Route(lambda r: r.run.collectives.handle_collective, _CHECK),
    m.FoundNonFinite: Route(lambda r: r.run.nans.handle_found, _CHECK),
    m.SentNonFinite: Route(lambda r: r.run.nans.handle_sent),
    m.TransfersChecked: Route(lambda r: r.run.nans.handle_checked),
    m.WhereToStop: Route(lambda r: r.run.handle_where_to_stop),
    m.Stepped: Route(lambda r: r.run.replicas.handle_stepped, _CHECK),
    m.MayStep: Route(lambda r: r.run.replicas.handle_may_step, _CHECK),
    m.LeftJoin: Route(lambda r: r.run.replicas.handle_left_join),
    m.FindingSeen: Route(lambda r: r.run.findings.handle_seen, _IGNORE),
    m.ParkedAtFinding: Route(lambda r: _never_answer, _IGNORE),
    # Recordings
    m.Recorded: Route(lambda r: r.run.handle_recorded),
    m.RecordingIsOver: Route(lambda r: _never_answer, _IGNORE),
    # Ray
    m.RayStarted: Route(lambda r: r.run.ray.handle_started, from_parent=True),
    m.RayWanted: Route(lambda r: r.run.ray.handle_wanted, from_parent=True),
    m.RayReady: Route(lambda r: r.run.ray.handle_ready, from_parent=True),
    # Reruns. ProcessSet answers the spares, so a process whose message comes here is a rank.
    m.SourceLoaded: Route(lambda r: r.reruns.handle_source if r.reruns else None, _ALWAYS, True),
    m.LibraryImported: Route(
        lambda r: r.reruns.handle_library if r.reruns else None, _ALWAYS, True
    ),
    m.NeedsColdStart: Route(
        lambda r: r.reruns.handle_cold_start if r.reruns else None, _ALWAYS, True
    ),
    m.SpareIdle: Route(lambda r: _answer_empty),
    # Ranks that the script starts
    m.ChildReaped: Route(lambda r: r.children and r.children.handle_reaped, _ALWAYS, True),
    m.EndingChild: Route(lambda r: r.children and r.children.handle_ending, _ALWAYS, True),
    m.ParentBecomesRank: Route(lambda r: r.children and r.children.handle_parent, _ALWAYS, True),
}


def dispatch(receivers: Receivers, process: Process, message: Message, reply: Reply) -> None:
    route = ROUTES[type(message)]
    handler = route.find(receivers) or _answer_empty
    is_heard = route.from_worker if process.id.is_worker else process.is_rank or route.from_parent
    if not is_heard:
        handler = _answer_empty
    elif receivers.run.is_ending and route.when_ending is not WhenEnding.HANDLE:
        has_finding = route.when_ending is _CHECK and receivers.run.findings.failure is not None
        handler = _never_answer if has_finding or route.when_ending is _IGNORE else _answer_empty
    handler(process, message, reply)
