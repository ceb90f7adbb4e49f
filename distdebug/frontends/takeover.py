"""Redirects an editor's messages to a front end, and reads what the editor has already set.

The debuggers' private names are used only here, in connection.py and in outer_debugger.py.
"""

from __future__ import annotations

import functools
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from distdebug.dap.channel import Channel
from distdebug.dap.framing import MAX_EDITOR_FRAME_BYTES, Json, frame
from distdebug.frontends import passthrough
from distdebug.frontends.connection import EditorConnection
from distdebug.frontends.pydevd import commands, front_end
from distdebug.frontends.pydevd.breakpoints import exception_arguments

_FrontEnd = Callable[[Channel, Callable[[str], None]], Awaitable[None]]

_IN_BOTH = """_main_lock break_on_caught_exceptions break_on_uncaught_exceptions breakpoints
    reader.join show_return_values writer.add_command writer.sock"""
_IN_PYDEVD = "reader.process_command reader.sock"
_IN_DEBUGPY = """api_received_breakpoints break_on_user_uncaught_exceptions is_attached
    function_breakpoint_name_to_breakpoint get_use_libraries_filter
    reader.process_net_command_json"""


class CannotTakeOver(Exception):
    """The debugger must keep the editor's connection. The message says why."""


def take_connection(pydb: Any) -> _FrontEnd:
    """Take the editor's connection from a debugger, or raise CannotTakeOver."""
    try:
        return _take(pydb)
    finally:
        pydb.break_on_uncaught_exceptions = {}  # or the launcher's exit code would count as one


def _take(pydb: Any) -> _FrontEnd:
    is_debugpy = "debugpy" in sys.modules
    for name in f"{_IN_BOTH} {_IN_DEBUGPY if is_debugpy else _IN_PYDEVD}".split():
        try:
            functools.reduce(getattr, name.split("."), pydb)
        except AttributeError:
            raise CannotTakeOver(f"this version of the debugger has no {name}") from None
    if is_debugpy and not pydb.is_attached():
        raise CannotTakeOver("debugpy has no editor yet (give it --wait-for-client)")
    connection = EditorConnection(pydb)
    taken = (_from_debugpy if is_debugpy else _from_pydevd)(pydb, connection)
    # A thread of the launcher that stopped now could never be resumed.
    pydb.breakpoints.clear()
    pydb.break_on_caught_exceptions = {}
    return taken


def _from_pydevd(pydb: Any, connection: EditorConnection) -> _FrontEnd:
    pydb.reader.process_command = lambda number, seq, text: connection.feed(
        f"{number}\t{seq}\t{text}\n".encode()
    )
    pydb.reader.sock = _Redirected(pydb.reader.sock, connection)
    with pydb._main_lock:  # pydevd holds this while it handles a command that came just before
        earlier: list[commands.Command] = [
            commands.SetBreakpoint(path, line, p.suspend_policy, p.condition, p.expression)
            for path, points in pydb.breakpoints.items()
            for line, p in points.items()
        ]
        earlier += _exception_breakpoints(pydb)
        earlier.append(commands.ShowReturnValues(bool(pydb.show_return_values)))
    threads = [vars(thread).get("__pydevd_id__") for thread in threading.enumerate()]
    return functools.partial(front_end.run, connection, earlier, list(filter(None, threads)))


class _Redirected:
    """Stands for pydevd's socket, so that the editor's bytes pass by pydevd's own parser.

    That parser has no size limit, and fails if one of its reads ends inside a UTF-8 character.
    """

    def __init__(self, sock: socket.socket, connection: EditorConnection) -> None:
        self.shutdown, self.close = sock.shutdown, sock.close
        self._file = sock.makefile("rb")
        self._connection = connection
        self._may_be_inside_line = True

    def recv(self, size: int) -> bytes:
        if self._may_be_inside_line:  # pydevd may hold the first part of a line
            self._may_be_inside_line = False
            return self._file.readline(MAX_EDITOR_FRAME_BYTES)
        while data := self._file.read1():
            self._connection.feed(data)
        return b""


def _exception_breakpoints(pydb: Any) -> Iterator[commands.SetExceptionBreakpoint]:
    raised, uncaught = pydb.break_on_caught_exceptions, pydb.break_on_uncaught_exceptions
    for name, point in {**raised, **uncaught}.items():
        on_raise = (2 if point.notify_on_first_raise_only else 1) if name in raised else 0
        yield commands.SetExceptionBreakpoint(
            name, point.condition, on_raise, name in uncaught, bool(point.ignore_libraries)
        )


def _from_debugpy(pydb: Any, connection: EditorConnection) -> _FrontEnd:
    handle = pydb.reader.process_net_command_json
    pydb.reader.process_net_command_json = lambda _, body: connection.feed(frame(body))

    def give_back(disconnect: bytes) -> None:
        connection.give_back()
        pydb.reader.process_net_command_json = handle
        handle(pydb, disconnect)

    with pydb._main_lock:  # debugpy holds this while it handles a request that came just before
        earlier = _earlier_requests(pydb)
    pydb.function_breakpoint_name_to_breakpoint = {}
    pydb.break_on_user_uncaught_exceptions = {}
    mappings = getattr(sys.modules.get("pydevd_file_utils"), "_last_client_server_paths_set", [])
    settings = {
        "justMyCode": bool(pydb.get_use_libraries_filter()),
        "showReturnValue": bool(pydb.show_return_values),
        "pathMappings": [{"localRoot": local, "remoteRoot": remote} for local, remote in mappings],
    }
    # debugpy does not keep the editor's name, but VS Code runs the copy inside its extension.
    is_vscode = "ms-python" in str(sys.modules["debugpy"].__file__)
    editor = passthrough.Editor("vscode" if is_vscode else "debugpy", settings, earlier, give_back)
    return functools.partial(passthrough.run, connection, editor)


def _earlier_requests(pydb: Any) -> list[passthrough.Earlier]:
    """The requests that set the breakpoints which debugpy holds, each with debugpy's ids."""
    files: dict[str, dict[int, Json]] = {}
    for _, given in pydb.api_received_breakpoints.values():
        path, kind, number, line, condition, _, logged, _, hits = given[:9]
        point = {"line": line, "condition": condition, "hitCondition": hits}
        point["logMessage"] = logged and passthrough.log_message(logged)
        if kind == "python-line":
            files.setdefault(path, {})[number] = point
    functions = [
        {"name": name, "condition": point.condition, "hitCondition": point.hit_condition}
        for name, point in pydb.function_breakpoint_name_to_breakpoint.items()
    ]
    exceptions = exception_arguments(_exception_breakpoints(pydb))
    exceptions["exceptionOptions"] += [
        {
            "path": [{"names": ["Python Exceptions"]}, {"names": [name]}],
            "breakMode": "userUnhandled",
        }
        for name in pydb.break_on_user_uncaught_exceptions
    ]
    return [
        passthrough.Earlier("setFunctionBreakpoints", {"breakpoints": functions}, []),
        passthrough.Earlier("setExceptionBreakpoints", exceptions, []),
        *(
            passthrough.Earlier(
                "setBreakpoints", {"source": {"path": path}, "breakpoints": [*ids.values()]}, [*ids]
            )
            for path, ids in files.items()
        ),
    ]
