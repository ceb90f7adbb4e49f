"""Lets a joined rank run on without `serve`: resumes it, and restores the script's timeouts."""

from __future__ import annotations

import contextlib
import os
import time

from distdebug.model.hang_evidence import LONG_WAIT_SECONDS
from distdebug.model.printable import printable
from distdebug.model.snapshot import short_place, users_frame
from distdebug.rank.agent import shutdown
from distdebug.rank.c10d import timeouts
from distdebug.rank.core import channel, frames
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status import hang_evidence

_POLL_SECONDS = 1.0
_REPEAT_SECONDS = 600.0

_reason = "has lost `distdebug serve`"


def say(rank: int | None, text: str) -> None:
    """Print a line to stderr in one write, since the ranks of a machine share that stream."""
    line = printable(text)
    with contextlib.suppress(OSError):
        os.write(2, f"distdebug: {'' if rank is None else f'rank {rank}: '}{line}\n".encode())


def on_farewell(reason: str) -> None:
    """Note why `serve` is leaving, and close the channel, which leads to `run_detached`."""
    global _reason
    _reason = reason
    channel.hang_up()


def run_detached(rank: int) -> None:
    """Undo the effects of debugging. Runs on the channel's thread, after the channel closes."""
    try:
        with channel.in_torch() as may_enter:
            if may_enter:
                timeouts.restore()
        outcome = "running on, with the script's own timeouts"
    except Exception as error:
        outcome = f"running on, but the script's timeouts cannot be restored ({error})"
    if not shutdown.has_ended():
        say(rank, f"{_reason}; {outcome}")
    with contextlib.suppress(Exception):
        debugger.abandon()  # last, so that resumed threads get the restored timeouts
    with contextlib.suppress(Exception):
        _warn_of_endless_waits(rank)


def _warn_of_endless_waits(rank: int) -> None:
    """Warn of a wait that outlasts the script's timeout because it still has a lifted one.

    torch cannot shorten the timeout of a wait that has begun. Old versions cannot shorten that of
    later waits either.
    """
    warned_at = -_REPEAT_SECONDS
    while frames.main_thread_exists():
        time.sleep(_POLL_SECONDS)
        with channel.in_torch() as may_enter:
            if not may_enter:
                return
            if hang_evidence.pulse().still_for < LONG_WAIT_SECONDS:
                warned_at = -_REPEAT_SECONDS
                continue
            evidence = hang_evidence.take()
            timeout = timeouts.own_seconds(evidence.waits[0].group) if evidence.waits else None
        waited = evidence.still_for
        if timeout and waited > max(timeout + LONG_WAIT_SECONDS, warned_at + _REPEAT_SECONDS):
            warned_at, frame = waited, users_frame(evidence.stack)
            at = f" at {short_place(frame.file, frame.line)}" if frame else ""
            say(
                rank,
                f"has waited in {evidence.waits[0].name}{at} for {waited:.0f} s, past the script's "
                f"timeout of {timeout:g} s. That wait still has a lifted timeout, so torch will "
                "not end it; end the job yourself if it is stuck",
            )
