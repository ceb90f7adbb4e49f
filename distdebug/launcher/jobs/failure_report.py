"""Prints a failed job's last lines: the first cause in full, and other failures in a line each."""

from __future__ import annotations

import signal
from collections.abc import Callable

from distdebug.display.screen import Screen
from distdebug.model.process_id import ProcessId, Role
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.faults import crashed_stack
from distdebug.supervisor.output import Output


def print_failure(
    failure: Failure,
    output: Output,
    screen: Screen,
    advise: Callable[[str], str | None],
    killed_for_memory: bool,
) -> None:
    """`advise` takes a description of the failure, and returns a hint or None."""
    rank = failure.rank if failure.evidence_from is None else failure.evidence_from
    culprit = ProcessId(Role.PARENT) if rank is None else ProcessId.of_rank(rank)
    evidence = failure.traceback.splitlines() or crashed_stack(output.fault_dump(culprit))
    if not failure.traceback:  # the reason may be in output that --show-ranks hid
        evidence = [*output.hidden_errors(culprit), *evidence]
    if evidence:
        screen.say("\n".join(evidence), culprit)
    for note in failure.notes:
        screen.say(note)
    if hint := advise("\n".join([failure.headline, *_messages(evidence)])):
        screen.say(hint)
    if failure.signal == signal.SIGKILL:
        screen.say(
            "the kernel killed a process for lack of memory during this job; "
            "use fewer ranks or workers, or smaller batches"
            if killed_for_memory
            else "distdebug did not send this SIGKILL; its usual sender is an out-of-memory killer"
        )
    screen.say(first_cause_line(failure))


def first_cause_line(failure: Failure) -> str:
    if not failure.is_ranks_fault:
        return f"the job failed: {failure.headline}"
    name = "the parent" if failure.rank is None else f"rank {failure.rank}"
    return f"{name} failed first: {failure.headline}"


def _messages(traceback: list[str]) -> list[str]:
    """Leave out a traceback's lines of source, which can name CUDA whatever went wrong."""
    return [line for line in traceback if not line.startswith(" ")]
