"""What the system says of a rank's process. psutil is imported late, since that is slow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable


def is_suspended(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


class Meter:
    """CPU use is measured from when this is made."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._before = {pid: (time.monotonic(), _read(pid)) for pid in pids}

    def read(self, pid: int | None) -> tuple[float | None, int | None]:
        """Percent of one core, and resident bytes; None for a process that has gone."""
        if pid is None:
            return None, None
        (then, before), now = self._before[pid], _read(pid)
        if before is None or now is None:
            return None, None
        return round(100 * (now[0] - before[0]) / (time.monotonic() - then)), now[1]


def _read(pid: int) -> tuple[float, int] | None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        times = process.cpu_times()
        return times.user + times.system, process.memory_info().rss
    return None
