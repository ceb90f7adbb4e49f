"""Handles a script's own calls of pdb, pytest's pdb, debugpy and PyCharm's pydevd."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from types import FrameType
from typing import Any

from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.from_rank import OwnDebugger
from distdebug.model.rank_setup import BREAKPOINT_HOOK
from distdebug.model.snapshot import short_place
from distdebug.rank.core import channel, import_hook
from distdebug.rank.core.patching import Function, assign, replace
from distdebug.rank.debugger import stops

# The functions that connect a process to an editor, or need that connection.
_CONNECTING = {
    "debugpy": ("listen", "connect", "wait_for_client", "configure", "log_to"),
    "pydevd": ("settrace", "stoptrace"),
    "pydevd_pycharm": ("settrace", "stoptrace"),
}


def take_over_when_imported() -> None:
    import_hook.after_import("pdb", _take_over_pdb)
    import_hook.after_import("_pytest.debugging", _take_over_pytest)
    for module in _CONNECTING:
        import_hook.after_import(module, _skip_if_debugged)


def _takes_breakpoints() -> bool:
    return os.environ.get("PYTHONBREAKPOINT") == BREAKPOINT_HOOK


def _take_over_pdb(pdb: Any) -> None:
    """Replace pdb, which would read EOF on all ranks but one and raise BdbQuit."""

    def set_trace(original: Function, debugger: Any, frame: Any = None, **kwargs: Any) -> None:
        frame = frame or sys._getframe(2)  # the wrapper's caller
        if debugger.stdin is sys.stdin:  # a debugger with a socket or a file of its own can work
            stops.user_breakpoint(frame, None)
        else:
            original(debugger, frame, **kwargs)

    def interaction(original: Function, debugger: Any, frame: Any, failure: Any) -> None:
        """pdb opens its prompt, as for post_mortem, runcall, and pytest's --pdb and --trace."""
        if debugger.stdin is not sys.stdin:
            original(debugger, frame, failure)
        elif frame is not None:
            debugger.set_continue()  # this ends pdb's tracing
            stops.user_breakpoint(frame, None)
        elif (error := _error_of(failure)) is not None:
            stops.post_mortem(error)

    if _takes_breakpoints():
        with channel.degrading("take over pdb"):
            assign(pdb, set_trace=stops.breakpoint_hook)
            replace(pdb.Pdb, "set_trace", set_trace)
            replace(pdb.Pdb, "interaction", interaction)


def _error_of(failure: Any) -> BaseException | None:
    """The exception that pdb is to show. Before Python 3.13, pdb is given only its traceback."""
    if failure is None or isinstance(failure, BaseException):
        return failure
    frames = [frame for frame, _ in traceback.walk_tb(failure)]
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        if error is not None and frames[-1] in dict(traceback.walk_tb(error.__traceback__)):
            return error
    return Exception("post-mortem").with_traceback(failure)


def _take_over_pytest(debugging: Any) -> None:
    """pytest puts this function in the place of pdb.set_trace, and offers it as its own."""
    if _takes_breakpoints():
        with channel.degrading("take over pytest's pdb"):
            assign(debugging.pytestPDB, set_trace=staticmethod(stops.breakpoint_hook))


def _skip_if_debugged(module: Any) -> None:
    with channel.degrading("skip the script's own calls of a debugger"):
        for name in _CONNECTING[module.__name__]:
            if hasattr(module, name):
                replace(module, name, functools.partial(_call_or_skip, module.__name__, name))


def _call_or_skip(module: str, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """In a debugged job, skip the call on every rank: one that waited would block the others."""
    wrapper = sys._getframe(1)
    caller = wrapper.f_back  # None if atexit is the caller
    if caller is None or not _is_from_script(caller):
        return original(*args, **kwargs)
    stops_here = name == "settrace" and kwargs.get("suspend", True)
    if channel.ask(OwnDebugger(), Proceed) is None:
        if stops_here:  # else pydevd would stop in this frame
            kwargs.setdefault("stop_at_frame", caller)
        return original(*args, **kwargs)
    place = short_place(caller.f_code.co_filename, caller.f_lineno)
    if name in ("listen", "connect", "settrace"):
        text = f"{module}.{name}() at {place} connects to nothing: distdebug is debugging this job"
        channel.notice(text, topic="own debugger")
    if stops_here:
        stops.user_breakpoint(caller, None)
    elif name == "listen":
        address = args[0] if args else None
        return ("127.0.0.1", address) if isinstance(address, int) else address
    return None


def _is_from_script(caller: FrameType) -> bool:
    """Whether a call is the script's, as opposed to distdebug's or the debugger's own."""
    module = str(caller.f_globals.get("__name__"))
    return not module.startswith(("distdebug.", "debugpy", "pydevd", "_pydev"))
