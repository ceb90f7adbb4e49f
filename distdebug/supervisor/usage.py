"""Reads a process's state, CPU time and memory. psutil is slow to import, so it is loaded late."""

from __future__ import annotations

import contextlib
import time

from distdebug.model.messages.answers import Usage


def is_suspended(pid: int) -> bool:
    return _status(pid) in ("stopped", "tracing-stop")


def is_asleep(pid: int) -> bool:
    """Whether the process's main thread waits in a system call."""
    return _status(pid) in ("sleeping", "disk-sleep")


def _status(pid: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error):
        return str(psutil.Process(pid).status())
    return ""


def read(pid: int) -> Usage | None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        times = process.cpu_times()
        return Usage(time.monotonic(), times.user + times.system, process.memory_info().rss)
    return None


def percent(before: Usage, after: Usage) -> float | None:
    """The share of one core that a process has used between two readings."""
    passed = after.clock - before.clock
    return round(100 * (after.cpu_seconds - before.cpu_seconds) / passed) if passed > 0 else None
