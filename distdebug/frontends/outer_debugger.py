"""Finds the debugger that runs the launcher, and keeps it away from distdebug's own processes.

This file is loaded before the rest of distdebug, whose imports could hit the user's breakpoints.
"""

from __future__ import annotations

import sys
import threading
from typing import Any


def find() -> Any:
    """PyCharm's pydevd or debugpy's, or None. Importing pydevd to find out would start it."""
    pydevd: Any = sys.modules.get("pydevd")
    return pydevd.get_global_debugger() if hasattr(pydevd, "get_global_debugger") else None


def keep_away() -> None:
    """Keep the debugger, if there is one, from stopping this thread and from following children."""
    if (pydb := find()) is None:
        return
    vars(threading.current_thread())["pydev_do_not_trace"] = True
    pydb.disable_tracing()
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        sys.monitoring.set_events(sys.monitoring.DEBUGGER_ID, 0)  # or it would see every call
    if monkey := sys.modules.get("_pydev_bundle.pydev_monkey"):
        vars(monkey).update(patch_args=lambda args, *_, **__: args, warn_multiproc=lambda: None)
