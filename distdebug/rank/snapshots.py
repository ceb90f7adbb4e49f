"""Takes a snapshot from the channel's thread. It starts no communication and waits for none."""

from __future__ import annotations

import sys
import threading
import time
from types import FrameType

from distdebug.model.snapshot import Snapshot
from distdebug.rank import communication, crashes, frames

# A thread that is passing through a call is not waiting in it.
_STANDSTILL_SECONDS = 0.02

_last_positions: dict[int, tuple[int, int, int]] = {}


def take() -> Snapshot:
    global _last_positions
    main = threading.main_thread().ident
    earlier = _last_positions
    tops, positions = _sample()
    if positions.get(main or 0) != earlier.get(main or 0) and not _in_debugger(tops.get(main or 0)):
        time.sleep(_STANDSTILL_SECONDS)
        earlier = positions
        tops, positions = _sample()
    _last_positions = positions

    still = [ident for ident in tops if positions[ident] == earlier.get(ident)]
    must_know_entered = main in still or _in_debugger(tops.get(main or 0))
    pending = communication.unfinished() if must_know_entered else []
    waits = {
        ident: communication.waiting_in(tops[ident], pending if ident == main else [])
        for ident in still
        if not _in_debugger(tops[ident])
    }
    left_group = communication.has_left_group()
    unwinding = _exception_in_thread(main) if left_group else None
    return Snapshot(
        stack=frames.visible_stack(tops.get(main or 0)),
        blocked_in=waits.pop(main or 0, None),
        other_waits=tuple(wait for wait in waits.values() if wait),
        entered=tuple({operation.group for operation in pending}),
        progress=communication.progress(),
        left_group=left_group,
        handling=crashes.describe(unwinding) if isinstance(unwinding, Exception) else None,
    )


def _sample() -> tuple[dict[int, FrameType], dict[int, tuple[int, int, int]]]:
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    progress = communication.progress()
    return tops, {ident: (id(top), top.f_lasti, progress) for ident, top in tops.items()}


def _in_debugger(top: FrameType | None) -> bool:
    # The debugger wraps every new thread, so its frames at the very bottom say nothing.
    stack = list(frames.outward(top))[:-1]
    return any(frames.is_debugger(frame.f_code.co_filename) for frame in stack)


def _exception_in_thread(ident: int | None) -> object:
    found: object = sys._current_exceptions().get(ident or 0)
    return found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
