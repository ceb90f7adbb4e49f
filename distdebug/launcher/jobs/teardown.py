"""Ends the processes that are left when a run is over."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from distdebug.display.screen import Screen
from distdebug.model.spec import JobSpec
from distdebug.supervisor.output import Output
from distdebug.supervisor.processes import Processes

CHILDREN_GRACE_SECONDS = 5.0
_HELPERS_EXIT_SECONDS = 0.5  # multiprocessing's helper processes exit just after their parent
_CHILDREN_NAMED = 8


async def wait_for_children(
    spec: JobSpec,
    processes: Processes,
    output: Output,
    screen: Screen,
    wait: Callable[[Awaitable[object], float], Awaitable[object]],
) -> None:
    """Wait for the children of ranks that have succeeded, or leave them under --keep-children.

    `wait` also returns when the user interrupts.
    """
    await wait(processes.gone.wait(), _HELPERS_EXIT_SECONDS)
    if processes.gone.is_set() or not (children := processes.leftovers()):
        return
    output.drain()
    more = len(children) - _CHILDREN_NAMED
    names = ", ".join(children[:_CHILDREN_NAMED]) + (f" and {more} more" if more > 0 else "")
    ended, its = ("the command has", "its") if spec.command else ("the ranks have", "their")
    if spec.keep_children:
        screen.say(f"{ended} finished; leaving {its} children: {names}")
        output.hand_over()
        processes.release()
    else:
        screen.say(
            f"{ended} finished; {its} children get {CHILDREN_GRACE_SECONDS:g} s "
            f"to do so too (--keep-children leaves them alone): {names}"
        )
        await wait(processes.gone.wait(), CHILDREN_GRACE_SECONDS)


async def collect(processes: Processes, output: Output, screen: Screen) -> None:
    """Wait for a guardian that has been told to end its processes, and show their last output."""
    if survivors := await processes.wait():
        screen.say(f"warning: even SIGKILL has not yet ended {', '.join(survivors)}")
    output.finish()
