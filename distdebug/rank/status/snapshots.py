"""Takes a snapshot of the rank on the channel's thread, without communicating with peers."""

from __future__ import annotations

import itertools
import sys
import time
from types import FrameType

from distdebug.model.hang_evidence import COLLECTIVE
from distdebug.model.snapshot import DESTROYING, Snapshot
from distdebug.rank.c10d import call_log, flight_recorder, groups, meshes
from distdebug.rank.core import backward, frames
from distdebug.rank.cuda import host_waits
from distdebug.rank.status import blocking, crashes, stop_signals
from distdebug.rank.status.unchanged import Unchanged

# How long a thread must stay in a call to count as waiting in it, rather than passing through.
_STANDSTILL_SECONDS = 0.02
# The same for a snapshot that is not urgent. Reading a recorder holds the GIL for tens of
# milliseconds, which would slow a running job.
_UNHURRIED_STANDSTILL_SECONDS = 1.0
_IDLE_SHARE_OF_CPU = 0.05
_STUCK_SECONDS = 1.0
_MAX_QUEUE = 64

_Position = tuple[int, int, int]

_last_positions: dict[int, _Position] = {}
_last_clocks = (0.0, 0.0)
_main_position, _progress = Unchanged(), Unchanged()


def take(is_urgent: bool = True) -> Snapshot:
    """Describe the rank now. Unless urgent, report a wait only if the rank has stopped moving."""
    global _last_positions, _last_clocks
    main = frames.main_thread().ident or 0
    earlier, earlier_clocks = _last_positions, _last_clocks
    stack, tops, positions = _sample(main)
    is_stopped = _in_debugger(tops.get(main))
    if positions.get(main) != earlier.get(main) and is_urgent and not is_stopped:
        earlier, earlier_clocks = positions, _clocks()
        time.sleep(_STANDSTILL_SECONDS)
        stack, tops, positions = _sample(main)
    _last_positions, _last_clocks = positions, _clocks()
    passed, worked = (now - then for now, then in zip(_last_clocks, earlier_clocks, strict=True))
    is_idle = worked < passed * _IDLE_SHARE_OF_CPU and not frames.main_thread_is_runnable()
    seconds = _main_position.seconds(positions.get(main))
    progress = call_log.progress()
    may_read = _progress.seconds(progress) >= _UNHURRIED_STANDSTILL_SECONDS or is_urgent

    still = [i for i in tops if positions[i] == earlier.get(i) and not _in_debugger(tops[i])]
    issued = call_log.issued() if groups.gpu_backends() or call_log.destroyed else {}
    pending = flight_recorder.unfinished() if may_read and (is_stopped or main in still) else []
    blocked = blocking.decide(stack if main in still else [], pending, seconds, is_idle)
    others = (wait for i in still if i != main for wait in blocking.in_call(tops[i]))
    destroying = [record for record in blocked.queued if record.name == DESTROYING]
    queue = [*(blocking.gpu_queue(pending) or blocked.waits)[:_MAX_QUEUE], *destroying]
    left_group = groups.has_left()
    error = unwinding() if left_group or blocked.waits else None
    handler = stop_signals.running_handler(stack)
    return Snapshot(
        stack=frames.visible_stack(stack),
        blocked_in=blocked.waits[0].as_operation() if blocked.waits else None,
        other_waits=tuple(wait.as_operation() for wait in others),
        entered=tuple({r.group for r in pending if r.kind == COLLECTIVE and not r.on_gpu}),
        progress=progress,
        left_group=left_group,
        handling=crashes.describe(error) if error else None,
        issued=issued,
        gpu_queue=tuple(dict.fromkeys(r.as_operation() for r in queue if r.on_gpu)),
        last_calls=tuple(record.as_operation() for record in blocked.last_calls),
        ignored_signals=stop_signals.ignored(),
        handled_signals=stop_signals.handled(),
        is_unwinding=handler is not None or in_flight() is not None,
        is_held=_is_held(stack, handler),
        is_stuck=not is_stopped
        and seconds >= _STUCK_SECONDS
        and is_idle
        and _is_in_one_call(stack),
        coordinates=meshes.coordinates(),
    )


def unwinding() -> Exception | None:
    """The exception whose `except` or `finally` block the main thread is in."""
    error = in_flight()
    return error if isinstance(error, Exception) else None


def in_flight() -> object:
    """The exception that the main thread is handling, of any kind, or None."""
    found: object = sys._current_exceptions().get(frames.main_thread().ident or 0)
    return found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12


def _is_in_one_call(stack: list[FrameType]) -> bool:
    """A loop of the script's own that sleeps is always seen on one line, but is not stuck there."""
    return bool(stack) and not (
        frames.is_users(stack[0]) and "sleep" in host_waits.callees(stack[0])
    )


def _is_held(stack: list[FrameType], handler: FrameType | None) -> bool:
    """A signal handler runs on top of whatever holds the thread, so look only inside it."""
    inner = itertools.takewhile(lambda frame: frame is not handler, stack)
    is_stopped = bool(stack) and frames.is_suspended(stack[0]) and not frames.is_suspended(handler)
    return is_stopped or any(frames.is_channel(frame.f_code.co_filename) for frame in inner)


def _clocks() -> tuple[float, float]:
    return time.monotonic(), frames.main_cpu_seconds()


def _sample(main: int) -> tuple[list[FrameType], dict[int, FrameType], dict[int, _Position]]:
    """The main thread's stack, each thread's innermost frame, and where that frame is."""
    tops = frames.other_threads()
    if stack := backward.take_stack(main, tops):
        tops[main] = stack[0]
    progress = call_log.progress()
    return stack, tops, {ident: (id(top), top.f_lasti, progress) for ident, top in tops.items()}


def _in_debugger(top: FrameType | None) -> bool:
    # The debugger wraps every new thread, so skip the outermost frame.
    stack = list(frames.outward(top))[:-1]
    return any(frames.is_debugger(frame.f_code.co_filename) for frame in stack)
