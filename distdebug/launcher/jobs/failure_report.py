"""The last words of a failed job: the first cause once, the rest in a line each."""

from __future__ import annotations

import signal

from distdebug.display.screen import Screen
from distdebug.launcher.jobs import gpu_notices
from distdebug.model.ranks import PARENT
from distdebug.model.spec import JobSpec
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.faults import crashed_stack
from distdebug.supervisor.output import Output


def print_failure(
    verdict: Failure, spec: JobSpec, output: Output, screen: Screen, killed_for_memory: bool
) -> None:
    rank = verdict.rank
    evidence = verdict.traceback.splitlines() or crashed_stack(output.fault_dump(rank))
    if not verdict.traceback:  # the reason may be in output that --show-ranks hid
        evidence = [*output.hidden_errors(rank), *evidence]
    if evidence:
        screen.say("\n".join(evidence), rank)
    for note in verdict.notes:
        screen.say(note)
    if not spec.is_served and (
        hint := gpu_notices.advice(spec, "\n".join([verdict.headline, *_messages(evidence)]))
    ):
        screen.say(hint)
    if verdict.signal == signal.SIGKILL:
        screen.say(
            "the kernel killed a process for lack of memory during this job; "
            "use fewer ranks or workers, or smaller batches"
            if killed_for_memory
            else "distdebug did not send this SIGKILL; its usual sender is an out-of-memory killer"
        )
    screen.say(
        f"{'the parent' if rank == PARENT else f'rank {rank}'} failed first: {verdict.headline}"
    )


def _messages(traceback: list[str]) -> list[str]:
    """Its indented lines are the script's source, which names CUDA whatever went wrong."""
    return [line for line in traceback if not line.startswith(" ")]
