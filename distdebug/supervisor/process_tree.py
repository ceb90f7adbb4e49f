"""Finds and ends the processes of a job, and no others."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

MARKER = "DISTDEBUG_RUN_ID"
_KILL_WAIT_SECONDS = 5.0  # a process stuck in a driver call outlives even SIGKILL


def members(guardian: int | None, run_id: str | None) -> list[psutil.Process]:
    """The guardian's descendants, and any process that has `run_id` in its environment.

    On Linux the guardian adopts orphans, so its descendants are the whole job. The run id is needed
    on other systems, and once the guardian itself has been killed.

    The guardian's descendants are listed with parents first, which is the order in which to signal
    them: a shell whose child ended first would go on to its next command.
    """
    import psutil

    found: dict[psutil.Process, None] = {}
    if guardian is not None:
        with contextlib.suppress(psutil.Error):
            found |= dict.fromkeys(psutil.Process(guardian).children(recursive=True))
    for process in psutil.process_iter() if run_id else ():
        with contextlib.suppress(psutil.Error, OSError):
            if process not in found and process.environ().get(MARKER) == run_id:
                found |= dict.fromkeys([process, *process.children(recursive=True)])
    return [process for process in found if process.pid != os.getpid() and _is_alive(process)]


def ancestors(pid: int) -> list[int]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in psutil.Process(pid).parents()]
    return []


def values_of(variable: str, processes: list[psutil.Process]) -> set[str]:
    import psutil

    values = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            values.add(process.environ()[variable])
    return values


def describe(process: psutil.Process) -> str:
    import psutil

    try:
        words = process.cmdline() or [process.name()]
    except psutil.Error:
        words = ["ended"]
    command = " ".join(" ".join([os.path.basename(words[0]), *words[1:]]).split())
    return f"pid {process.pid} ({command[:80]})"


def end_all(
    find: Callable[[], list[psutil.Process]],
    kill_at: Callable[[], float],
    told: Set[int] = frozenset(),
) -> None:
    """Send SIGTERM, then SIGKILL from `kill_at` on, until `find` finds nothing.

    `find` is called in each round, since a process may fork while it is being ended. The pids in
    `told` have had a signal already, and get no SIGTERM.
    """
    import psutil

    warned: set[psutil.Process] = set()
    while (processes := find()) and time.monotonic() < kill_at() + _KILL_WAIT_SECONDS:
        for process in processes:
            with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
                if time.monotonic() >= kill_at():
                    process.kill()
                elif process not in warned and process.pid not in told:
                    process.send_signal(signal.SIGTERM)
                    warned.add(process)
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    import psutil

    try:
        # A process whose first thread has ended looks like a zombie while the others run.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
