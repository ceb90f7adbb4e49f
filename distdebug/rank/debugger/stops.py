"""Stops a rank at a `breakpoint()`, a failure or a mismatch, starting the debugger if need be."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.failure import Crash
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.from_rank import Hold, Parked, ParkedAtFinding, Ready
from distdebug.model.rank_setup import BREAKPOINT_HOOK
from distdebug.model.ranks import parse_ranks
from distdebug.model.snapshot import short_place
from distdebug.rank.core import channel
from distdebug.rank.core.patching import assign
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status import crashes

_has_warned_in_child = False
_failure_shown: BaseException | None = None


def breakpoint_hook(*args: Any, **kwargs: Any) -> None:
    """The hook that PYTHONBREAKPOINT names, in the ranks and in the processes that they start."""
    user_breakpoint(sys._getframe(1), kwargs.get("ranks"))


def user_breakpoint(frame: FrameType, ranks: int | str | Iterable[int] | None) -> None:
    setting = os.environ.get("PYTHONBREAKPOINT")
    if setting == "0":
        return
    place = short_place(frame.f_code.co_filename, frame.f_lineno)
    if (setup := channel.setup or channel.worker_of) is None:
        if setting == BREAKPOINT_HOOK:
            _warn_in_child(place)
        return
    if not threading.current_thread().is_alive():
        channel.notice(f"the breakpoint at {place} is skipped: debuggers end before exit handlers")
    elif _is_chosen(ranks, setup.rank, setup.world_size, place) and not debugger.is_busy_here():
        with channel.degrading("stop at a breakpoint() call"):
            if _wait_for_editor(f"reached a breakpoint at {place}"):
                debugger.stop_in(frame)
            elif channel.worker_of is not None:
                _warn_in_child(place)


def after_failure(error: BaseException, crash: Crash | None) -> None:
    """Stop at a failure once, though both destroy_process_group and the exit may report it."""
    global _failure_shown
    assert channel.setup is not None
    if error is _failure_shown:
        return
    if channel.setup.post_mortem or debugger.is_running():
        _failure_shown = error
    if not (channel.setup.post_mortem and crash and isinstance(error, Exception)):
        if not (crash and crash.lost_peer):
            debugger.stop_at_error(error, always=False)
    elif crash.lost_peer:
        channel.ask(Parked())  # wait silently while the user debugs the rank that failed first
    else:
        at_failure(error, crash)


def at_failure(error: Exception, crash: Crash) -> None:
    place = crashes.raised_at(error)
    if place and _wait_for_editor(f"raised {crash.summary} at {place}", failure=True):
        debugger.stop_at_error(error, always=True)


def post_mortem(error: BaseException) -> None:
    """Stop where an error was raised, because the script has asked pdb to."""
    if channel.setup is not None and not debugger.is_busy_here():
        with channel.degrading("stop for pdb's post-mortem"):
            if _wait_for_editor(f"has asked for a post-mortem at {crashes.raised_at(error)}"):
                debugger.stop_at_error(error, always=True)


def at_finding(frame: FrameType, reason: str, is_culprit: bool) -> None:
    if not (is_culprit or debugger.is_running()):
        channel.ask(ParkedAtFinding())  # never answered: the job ends once a rank resumes
    elif not debugger.is_busy_here() and _wait_for_editor(reason):
        debugger.stop_in(frame)


def at_origin(frame: FrameType, operator: str) -> None:
    """Stop a rerun before the operator from which the last run's NaN or Inf has come."""
    place = short_place(frame.f_code.co_filename, frame.f_lineno)
    channel.notice(f"the origin is the call of {operator} that is about to run at {place}")
    if _wait_for_editor(f"has reached the origin at {place}"):
        debugger.stop_in(frame)


def at_difference(frame: FrameType) -> None:
    """Stop a rerun where `diff` has found the first difference."""
    place = short_place(frame.f_code.co_filename, frame.f_lineno)
    if _wait_for_editor(f"has reached the first difference at {place}"):
        debugger.stop_in(frame)


def replace_torch_breakpoint(torch: Any) -> None:
    """Replace torch's breakpoint, which starts pdb and sets each group's timeout to an hour."""
    passes: Counter[tuple[CodeType, int]] = Counter()

    def breakpoint(rank: int = 0, skip: int = 0, timeout_s: float | None = None) -> None:
        caller = sys._getframe(1)
        passes[caller.f_code, caller.f_lineno] += 1
        if passes[caller.f_code, caller.f_lineno] <= skip:
            return
        if torch.distributed.get_rank() == rank:
            user_breakpoint(caller, None)
        with torch._C._DisableTorchDispatch():  # as torch does: the barrier must be a real one
            torch.distributed.barrier()

    assign(torch.distributed, breakpoint=breakpoint)


def wait_for_launcher(question: Ready | Hold) -> bool:
    """Wait for the launcher, starting the debugger if it says so. Returns whether to stop."""
    while (answer := channel.ask(question, Proceed)) and answer.start_debugger:
        debugger.start(answer.start_debugger)
    return answer is not None and answer.stop


def _wait_for_editor(reason: str, failure: bool = False) -> bool:
    return wait_for_launcher(Hold(reason, failure))


def _is_chosen(
    ranks: int | str | Iterable[int] | None, rank: int, world_size: int, place: str
) -> bool:
    if ranks is None:
        return True
    try:
        text = str(ranks) if isinstance(ranks, (int, str)) else ",".join(map(str, ranks))
        return bool(text) and rank in parse_ranks(text, world_size)
    except (UsageError, TypeError) as error:
        channel.notice(f"the breakpoint at {place} is skipped: {error}")
        return False


def _warn_in_child(place: str) -> None:
    global _has_warned_in_child
    if not _has_warned_in_child:
        _has_warned_in_child = True
        advice = "in a DataLoader, num_workers=0 makes it stop"
        if channel.worker_of is not None:
            advice = "a DataLoader worker stops under --terminal, or with an editor attached"
        print(
            f"distdebug: the breakpoint at {place} is in a child process, and is skipped; "
            + advice,
            file=sys.stderr,
        )
