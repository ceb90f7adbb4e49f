"""Finds the DataLoader worker whose death has caused the script's error.

Depending on when the worker dies, torch raises its own error, or one about a connection or a file.
"""

from __future__ import annotations

import signal
import time
import traceback
from typing import Any

from distdebug.model.failure import signal_name
from distdebug.rank.core.patching import weak_table

_LOADER_FILES = ("/torch/utils/data/dataloader.py", "/torch/utils/data/_utils/signal_handling.py")
_DYING_SECONDS = 0.5  # a process's sockets close a moment before it can be waited for

_workers = weak_table()  # by multiprocessing's Process: the worker's number


def note(process: Any, number: int) -> None:
    _workers[process] = number


def ignore_later_deaths() -> None:
    """Once the script has failed, keep torch's SIGCHLD handler from raising in our report."""
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.utils.data"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def behind(errors: list[Exception]) -> str:
    """Say which worker has died, if these errors are what a DataLoader raises then."""
    files = (f.f_code.co_filename for e in errors for f, _ in traceback.walk_tb(e.__traceback__))
    if not (_workers and any(file.endswith(_LOADER_FILES) for file in files)):
        return ""
    is_lost = any(isinstance(error, (OSError, EOFError)) for error in errors)
    deadline = time.monotonic() + _DYING_SECONDS * is_lost
    while True:
        for process, number in list(_workers.items()):
            # torch ends its healthy workers with SIGTERM.
            if not process._closed and process.exitcode not in (None, 0, -signal.SIGTERM):
                code = process.exitcode
                how = (
                    f"exited with code {code}"
                    if code > 0
                    else f"was killed by {signal_name(-code)}"
                )
                return f"its DataLoader worker {number} (pid {process.pid}) {how}"
        if time.monotonic() >= deadline:
            return ""
        time.sleep(0.01)
