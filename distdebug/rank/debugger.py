"""debugpy inside a rank. pydevd's private functions are called from this file alone."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from distdebug.model.addresses import LOOPBACK
from distdebug.model.wire import Message
from distdebug.rank import channel, frames

_starting = threading.Lock()
_started = False
_pydb: Any = None
_forking = threading.local()


def is_running() -> bool:
    return _pydb is not None


def start(order: Message) -> None:
    """Dial in to the launcher, once. Blocks only until the launcher has greeted debugpy."""
    global _started, _pydb
    with _starting:
        if _started:
            return
        _started = True
        try:
            _pydb = _connect(order)
        except Exception as error:
            channel.send("debugger_failed", reason=f"{type(error).__name__}: {error}")
            return
        with channel.degrading("prepare debugpy for workers and later editors"):
            _adjust()
        channel.send("debugger_started")


def start_from_side_thread(order: Message) -> None:
    """For a rank that is already running. The channel's thread has to stay free, and unseen."""
    starter = threading.Thread(target=start, args=(order,), daemon=True)
    channel.hide_from_debugger(starter)
    starter.start()


def _connect(order: Message) -> Any:
    if "pydevd" in sys.modules and sys.modules["pydevd"].get_global_debugger() is not None:
        raise RuntimeError("the script has started a debugger of its own; remove that call")
    hook = sys.breakpointhook
    with _variable("PYDEVD_DISABLE_FILE_VALIDATION", "1"):  # four lines on frozen modules
        debugpy = _import_debugpy(order["debugpy"])
        debugpy.configure(subProcess=False)  # else a worker waits for a session of its own
    sys.breakpointhook = hook  # debugpy's ignores PYTHONBREAKPOINT, and a missing editor
    debugpy.connect((LOOPBACK, order["port"]), access_token=order["token"])
    return sys.modules["pydevd"].get_global_debugger()


def _import_debugpy(init_file: str) -> Any:
    """The launcher's copy, by path: this interpreter may have none."""
    if "debugpy" not in sys.modules:
        spec = importlib.util.spec_from_file_location("debugpy", init_file)
        assert spec and spec.loader
        sys.modules["debugpy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["debugpy"])
    return sys.modules["debugpy"]


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    was_unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if was_unset:
            del os.environ[name]


def _adjust() -> None:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_drop_in_child
    )
    # pydevd writes a header and a body apart, which costs 40 ms a message under Nagle's rule.
    _pydb.writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    on_disconnect = _pydb.on_disconnect

    def forget_path_mappings() -> None:
        on_disconnect()
        sys.modules["pydevd_file_utils"].setup_client_server_paths([])

    _pydb.on_disconnect = forget_path_mappings


def _before_fork() -> None:
    """A child inherits the breakpoints but no connection, and would stop for ever.

    Tracing ends before the fork, since other at-fork hooks run in the child before ours.
    """
    _forking.was_traced = _pydb is not None and (_uses_monitoring() or sys.gettrace() is not None)
    if _forking.was_traced:
        _pydb.disable_tracing()


def _after_fork() -> None:
    if _forking.was_traced:
        _pydb.enable_tracing()


def _drop_in_child() -> None:
    global _pydb
    if _pydb is None:
        return
    pydb, _pydb = _pydb, None
    # With no threads to its name, stoptrace leaves the parent's connection alone.
    pydb.created_pydb_daemon_threads.clear()
    sys.modules["_pydevd_bundle.pydevd_constants"].set_global_debugger(None)
    sys.modules["pydevd"].stoptrace()


def _uses_monitoring() -> bool:
    return bool(sys.modules["_pydevd_bundle.pydevd_constants"].PYDEVD_USE_SYS_MONITORING)


def trace_this_thread() -> None:
    if _pydb is not None and sys.gettrace() is None and not is_busy_here():
        with channel.degrading("trace a native thread"):
            sys.modules["debugpy"].debug_this_thread()


def is_busy_here() -> bool:
    """Whether this thread is stopped, and is running an expression for the editor."""
    return _pydb is not None and any(
        frame.f_code.co_name == "do_wait_suspend" for frame in frames.outward(sys._getframe())
    )


def stop_in(frame: FrameType) -> None:
    """Stop at once. debugpy's own call stops at the next line, which may be in the caller."""
    constants = sys.modules["_pydevd_bundle.pydevd_comm_constants"]
    with _untraced():
        thread = threading.current_thread()
        _pydb.set_suspend(thread, constants.CMD_SET_BREAK, suspend_requested=True)
        _pydb.do_wait_suspend(thread, frame, "line", None)


def stop_at_next_line(frame: FrameType) -> None:
    constants = sys.modules["_pydevd_bundle.pydevd_comm_constants"]
    with channel.degrading("stop an advanced rank"):
        sys.modules["pydevd"].settrace(
            stop_at_frame=frame, trace_only_current_thread=True, notify_stdin=False
        )
        _thread_info().pydev_original_step_cmd = constants.CMD_STEP_OVER  # not a breakpoint


def resume_this_thread() -> None:
    """From an expression that runs in a stop."""
    thread_id = sys.modules["pydevd"].get_current_thread_id(threading.current_thread())
    sys.modules["pydevd"].PyDevdAPI().request_resume_thread(thread_id)


@contextlib.contextmanager
def importing_library() -> Iterator[None]:
    """Tracing doubles the time that torch takes to import, and under justMyCode finds nothing."""
    skip = _pydb is not None and sys.gettrace() is not None and _pydb.get_use_libraries_filter()
    with _untraced() if skip and not is_busy_here() else contextlib.nullcontext():
        yield


def stop_at_error(error: BaseException, always: bool) -> None:
    """Stop in the frame that raised: always, or if the editor breaks on uncaught exceptions."""
    if _pydb is None or error.__traceback__ is None:
        return
    thread = threading.current_thread()
    details = (type(error), error, error.__traceback__)
    with _untraced():
        if not always:
            _pydb.stop_on_unhandled_exception(_pydb, thread, _thread_info(), details)
            return
        stack = []
        trace: Any = error.__traceback__
        while trace is not None:
            stack.append(trace.tb_frame)
            trace = trace.tb_next
        shown = [frame for frame in stack if not frames.is_ours(frame.f_code.co_filename)]
        if _pydb.get_use_libraries_filter():
            shown = [frame for frame in shown if _pydb.in_project_scope(frame)] or shown
        _pydb.do_stop_on_unhandled_exception(thread, shown[-1], {id(f): f for f in stack}, details)


def script_has_ended() -> None:
    """Keep a last step out of the interpreter's shutdown, and our own exit from stopping."""
    if _pydb is not None:
        _pydb.disable_tracing()  # first, or the step would end in the library code used here
        with channel.degrading("end the last step"):
            info = _thread_info()
            info.suspended_at_unhandled = True
            info.pydev_step_cmd = info.pydev_original_step_cmd = -1
            info.pydev_step_stop = None
            info.update_stepping_info()
        _pydb.enable_tracing()


def breakpoint_lines(file: str) -> set[int]:
    if _pydb is None:
        return set()
    path = sys.modules["pydevd_file_utils"].canonical_normalized_path(file)
    return set(_pydb.breakpoints.get(path, ()))


def _thread_info() -> Any:
    return _pydb.set_additional_thread_info(threading.current_thread())


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """As inside a trace function: expressions that the editor runs hit no breakpoint."""
    _thread_info()
    _pydb.disable_tracing()
    try:
        yield
    finally:
        _pydb.enable_tracing()
