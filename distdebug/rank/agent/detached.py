"""A joined rank that is left without `serve`: it resumes, and gets its own timeouts back."""

from __future__ import annotations

import contextlib
import os
import time

from distdebug.model.hang_evidence import LONG_WAIT_SECONDS, users_frame
from distdebug.model.printable import printable
from distdebug.model.snapshot import short_place
from distdebug.rank.agent import shutdown
from distdebug.rank.c10d import timeouts
from distdebug.rank.core import channel, frames
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status import hang_evidence

_LOOK_SECONDS = 1.0
_REPEAT_SECONDS = 600.0

_news = "has lost `distdebug serve`"


def say(rank: int | None, text: str) -> None:
    """In one write, since the ranks of a machine share their standard error."""
    line = printable(text)
    with contextlib.suppress(OSError):
        os.write(2, f"distdebug: {'' if rank is None else f'rank {rank}: '}{line}\n".encode())


def let_go(reason: str) -> None:
    """`serve` has said farewell. Closing the channel leads to `go_on`."""
    global _news
    _news = reason
    channel.hang_up()


def go_on(rank: int) -> None:
    """Runs on the channel's thread, once the channel has closed."""
    try:
        with channel.in_torch() as may_enter:
            if may_enter:
                timeouts.restore()
        outlook = "running on, with the script's own timeouts"
    except Exception as error:
        outlook = f"running on, but the script's timeouts cannot be restored ({error})"
    if not shutdown.has_ended():
        say(rank, f"{_news}; {outlook}")
    with contextlib.suppress(Exception):
        debugger.abandon()  # last, so that what it resumes has those timeouts
    with contextlib.suppress(Exception):
        _tell_of_endless_waits(rank)


def _tell_of_endless_waits(rank: int) -> None:
    """torch cannot shorten the timeout of a wait that has begun, nor in old versions of others."""
    told_at = -_REPEAT_SECONDS
    while frames.main_thread_exists():
        time.sleep(_LOOK_SECONDS)
        with channel.in_torch() as may_enter:
            if not may_enter:
                return
            if hang_evidence.pulse().still_for < LONG_WAIT_SECONDS:
                told_at = -_REPEAT_SECONDS
                continue
            survey = hang_evidence.take()
            timeout = timeouts.own_seconds(survey.waits[0].group) if survey.waits else None
        waited = survey.still_for
        if timeout and waited > max(timeout + LONG_WAIT_SECONDS, told_at + _REPEAT_SECONDS):
            told_at, frame = waited, users_frame(survey.stack)
            at = f" at {short_place(frame.file, frame.line)}" if frame else ""
            say(
                rank,
                f"has waited in {survey.waits[0].name}{at} for {waited:.0f} s, past the script's "
                f"timeout of {timeout:g} s. That wait still has a lifted timeout, so torch will "
                "not end it; end the job yourself if it is stuck",
            )
