"""Gives debugpy's exception breakpoints the settings that PyCharm has, and DAP has no words for.

They come as `distdebugDetails`, in each item of the request's `exceptionOptions`.
"""

from __future__ import annotations

import traceback
from types import TracebackType
from typing import Any

from distdebug.rank.core.patching import Around, Function, PatchedCall, observe, replace
from distdebug.rank.debugger.backends.pydevd_core import Pydevd, part

_ignores_all_exits = False


def install(backend: Pydevd) -> None:
    def is_excluded(original: Function, point: Any, trace: TracebackType) -> bool:
        deeper = (frame for frame, _ in traceback.walk_tb(trace.tb_next))
        has_stopped = getattr(point, "stops_once", False) and any(map(is_users, deeper))
        return bool(has_stopped or original(point, trace))

    def ignores_exit(original: Function, error: SystemExit) -> bool:
        return _ignores_all_exits or bool(original(error))

    is_users = backend.pydb.in_project_scope
    replace(backend.pydb, "exclude_exception_by_filter", is_excluded)
    replace(backend.pydb, "ignore_system_exit_code", ignores_exit)
    if backend.is_first_in_process:
        requests = part("pydevd_process_net_command_json").PyDevJsonCommandProcessor
        observe(requests, "on_setexceptionbreakpoints_request", _apply)
        observe(requests, "_set_debug_options", _note_exits)


def _note_exits(call: PatchedCall) -> None:
    """Follow an empty `breakOnSystemExit`, which older releases of debugpy do not know."""
    global _ignores_all_exits
    _ignores_all_exits = call["args"].get("breakOnSystemExit") == []


def _apply(call: PatchedCall) -> Around:
    yield
    pydb = call["py_db"]
    by_mode = {
        "always": pydb.break_on_caught_exceptions,
        "unhandled": pydb.break_on_uncaught_exceptions,
    }
    for option in call["request"].arguments.exceptionOptions or ():
        details, points = option.get("distdebugDetails"), by_mode.get(option["breakMode"], {})
        names = [name for step in option.get("path", ())[1:] for name in step["names"]]
        for point in filter(None, map(points.get, names if details else ())):
            is_once = bool(details.get("firstRaiseOnly"))
            point.condition = details.get("condition")
            point.ignore_libraries = point.ignore_libraries or bool(details.get("ignoresLibraries"))
            # An error from inside a library stops in the user's frame that it reaches first.
            point.stops_once = is_once and point.ignore_libraries
            point.notify_on_first_raise_only = is_once and not point.ignore_libraries
