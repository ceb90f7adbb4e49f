"""Starts and controls the rank's debugger.

Before `start`, and in a forked child, there is no debugger and the other functions do nothing.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from distdebug.model.messages.from_rank import DebuggerFailed, DebuggerStarted
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.snapshot import short_place
from distdebug.rank.core import backward, channel, frames, import_hook, shadowing, unobtrusive
from distdebug.rank.core.patching import Around, Bracket, PatchedCall, hidden_from_compiler, observe
from distdebug.rank.debugger import paused_signals
from distdebug.rank.modules import counts
from distdebug.rank.status.reachable import reachable_code

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.debugpy_backend import Debugpy
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd

_FORK_WAIT_SECONDS = 30  # `start` may need a module that the forking thread is importing

_starting = threading.RLock()
_started = _is_prepared = False
_backend: Pydevd | None = None
_forking = threading.local()
_importing = threading.local()
_connect_link: Callable[[], socket.socket] | None = None
_link: socket.socket | None = None


def is_running() -> bool:
    return _backend is not None


def has_started() -> bool:
    """Whether `start` has been called, even if the debugger has failed."""
    return _started


def start(order: StartDebugger) -> None:
    """Start the debugger, at most once. Returns after its handshake with the other side."""
    global _started, _backend, _is_prepared
    with _starting, shadowing.loading_debugger():
        if _started:
            channel.send(DebuggerFailed("its debugger has been closed"))
            return
        _started = True
        try:
            _backend = _connect(order)
        except Exception as error:
            channel.send(DebuggerFailed(f"{type(error).__name__}: {error}"))
            return
        from distdebug.rank.debugger.backends import pydevd_core

        if _backend.is_first_in_process:
            os.register_at_fork(
                before=_before_fork, after_in_parent=_after_fork, after_in_child=_drop_in_child
            )
        with channel.degrading("hide distdebug's frames from the debugger"):
            _backend.adjust()
        with channel.degrading("keep the debugger away from the script's signals and compiler"):
            observe(_backend.pydb, "do_wait_suspend", paused_signals.during_stop)
            import_hook.after_import("torch._dynamo", lambda _: pydevd_core.hide_from_compiler())
        has_session = not order.thread_name
        with channel.degrading("make looking at tensors safe"):
            from distdebug.rank.evaluate.hooks import Hooks

            _backend.route_evaluations(Hooks(has_session))
        with channel.degrading("step through backward as one thread"):
            _backend.join_backward_threads(has_session)
        with channel.degrading("stop tracing while there is no breakpoint"):
            _backend.trace_only_on_need()
            _is_prepared = True
        if has_session:
            with channel.degrading("step by modules"):
                _backend.step_by_modules()
            if channel.setup is not None:  # a DataLoader worker has no steps to count calls in
                with channel.degrading("count the calls of modules"):
                    counts.count_calls()
        channel.send(DebuggerStarted())


def connect_through(connect: Callable[[], socket.socket]) -> None:
    """Make debugpy get its connection from `connect`, in place of dialling an address."""
    global _connect_link
    _connect_link = connect


def abandon() -> None:
    """Drop the breakpoints and resume, without waiting for debugpy to see its connection close."""
    if _link is not None:
        with contextlib.suppress(OSError):
            _link.shutdown(socket.SHUT_RDWR)
    if _backend is not None:
        of_session().disconnect()


def _connect(order: StartDebugger) -> Pydevd:
    global _link
    from distdebug.rank.debugger.backends.debugpy_backend import Debugpy
    from distdebug.rank.debugger.backends.pycharm_backend import PyCharm

    if "pydevd" in sys.modules and sys.modules["pydevd"].get_global_debugger() is not None:
        raise RuntimeError("the script has started a debugger of its own; remove that call")
    if name := order.thread_name:
        frames.main_thread().name = name  # before connecting: PyCharm ignores later renames
    hook = sys.breakpointhook
    _link = _connect_link() if _connect_link else _dial_launcher(order)
    try:
        return PyCharm(order) if order.pydevd else Debugpy(order, _link)
    finally:
        # The debuggers' hooks ignore PYTHONBREAKPOINT, and whether an editor is attached.
        sys.breakpointhook = hook


def _dial_launcher(order: StartDebugger) -> socket.socket | None:
    """Connect in debugpy's place, to choose the descriptor. None if the address is an editor's."""
    if order.pydevd or order.parent_pid:
        return None
    dialled = socket.create_connection((order.host, order.port), timeout=None)
    link = socket.socket(fileno=unobtrusive.renumbered(dialled.detach()))
    link.settimeout(None)  # the script may have set a default timeout
    return link


def hold_forks_during_start() -> None:
    """Make a fork wait while another thread runs `start`, as it does when the user attaches.

    The child would inherit half a debugger, and import locks that no thread will release. An
    at-fork hook cannot do the waiting, since logging's hook takes a lock that `start` needs.
    """

    def fork(_: PatchedCall) -> Around:
        lock = _starting  # the child gets a new one
        if lock.acquire(timeout=_FORK_WAIT_SECONDS):
            try:
                yield
            finally:
                lock.release()

    observe(os, "fork", fork)


def _before_fork() -> None:
    """Stop tracing for a fork: a child has the breakpoints but no connection, so would hang.

    This cannot wait until after the fork, since other at-fork hooks run in the child before ours.
    """
    _forking.was_traced = _backend is not None and _backend.is_tracing()
    if _backend is not None and _forking.was_traced:
        _backend.stop_tracing()


def _after_fork() -> None:
    if _backend is not None and _forking.was_traced:
        _backend.start_tracing()


def _drop_in_child() -> None:
    global _backend, _started, _starting, _is_prepared
    _started = _is_prepared = False  # the child may become a rank
    _starting = threading.RLock()
    if _link is not None:
        _link.close()
    if _backend is not None:
        backend, _backend = _backend, None
        backend.drop_in_child()


@hidden_from_compiler
def trace_this_thread() -> None:
    if _backend is None or threading.get_ident() == frames.main_thread().ident:
        return
    if not _backend.is_tracing() and not is_busy_here():
        with channel.degrading("trace a native thread"):
            _backend.trace_native_thread()


def add_autograd_thread() -> None:
    """Register the calling thread, which is autograd's thread for a device, with the debugger."""
    if _backend is not None:
        backward.name_this_thread()
        trace_this_thread()
        if _backend.backward_threads is not None:
            _backend.backward_threads.add_this_thread()


def backward_begins() -> None:
    if _backend is not None and _backend.backward_threads is not None and not is_busy_here():
        _backend.backward_threads.backward_begins()


def backward_has_ended() -> None:
    if _backend is not None and _backend.backward_threads is not None and not is_busy_here():
        with channel.degrading("step out of backward"):
            _backend.backward_threads.backward_has_ended()


def reconsider_tracing() -> None:
    if _backend is not None and _is_prepared:
        _backend.trace_only_on_need()


def is_busy_here() -> bool:
    """Whether this thread is stopped, and is running an expression for the editor."""
    return _backend is not None and frames.is_suspended(sys._getframe())


@hidden_from_compiler
def importing(spec: ModuleSpec) -> Bracket:
    """Turn tracing off for an import that cannot stop, since it doubles torch's import time."""
    if _backend is None:
        return Bracket()
    is_off = getattr(_importing, "is_untraced", False)
    package = spec.name.partition(".")[0]
    is_needless = not frames.is_users_file(str(spec.origin)) and not _backend.may_stop_in(package)
    if is_needless == is_off or not (is_off or _backend.is_tracing()) or is_busy_here():
        return Bracket()
    return Bracket(_switched(_backend, is_needless))


def _switched(backend: Pydevd, is_off: bool) -> Around:
    def switch(off: bool) -> None:
        _importing.is_untraced = off
        backend.switch_for_import(off)

    switch(is_off)
    try:
        yield
    finally:
        if _backend is backend:  # not in a child that the module has forked
            switch(not is_off)


def preload(debugpy_file: str) -> None:
    """In a spare, do the part of `start` that needs no connection."""
    # `start` reports any error later.
    with contextlib.suppress(Exception), shadowing.loading_debugger():
        from distdebug.rank.debugger.backends import debugpy_backend

        debugpy_backend.load(debugpy_file)
        importlib.import_module("distdebug.rank.evaluate.hooks")


def script_begins(stops_on_entry: bool) -> None:
    if _backend is not None:
        if stops_on_entry:
            of_session().stop_on_entry()
        _backend.start_tracing()


def begin_in(caller: FrameType | None, stops_on_entry: bool) -> None:
    """Begin debugging in a process that becomes a rank in the middle of its script."""
    script_begins(False)
    if stops_on_entry and caller is not None:
        stop_in(caller)


def trace_from(frame: FrameType) -> None:
    """Begin debugging on this thread, in a function that has just been entered."""
    if _backend is not None:
        _backend.start_tracing()
        of_session().trace_frames(frame)


def end_step_in_worker() -> bool:
    """End a step that has left a worker's batch. Returns whether there was one."""
    if _backend is None or _backend.thread_info().pydev_step_cmd == -1:
        return False
    script_has_ended()
    return True


def stop_in(frame: FrameType) -> None:
    if _backend is not None:
        with _backend.untraced():
            _backend.stop_in(frame)


def stop_at_error(error: BaseException, always: bool) -> None:
    """Stop in the frame that raised: always, or if the editor breaks on uncaught exceptions."""
    if _backend is not None and error.__traceback__ is not None:
        with _backend.untraced():
            _backend.stop_at_error(error, always)
            _backend.leave_stop()


def script_has_ended() -> None:
    """End any step in progress, so that it stops neither in our exit code nor in Python's."""
    if _backend is not None:
        _backend.stop_tracing()  # first, or the step would end in the library code used here
        with channel.degrading("end the last step"):
            _backend.end_step()
        _backend.start_tracing()


def has_line_breakpoints() -> bool:
    return _backend is not None and bool(_backend.breakpoint_files())


def breakpoint_in(roots: list[Any]) -> str:
    """The place of a breakpoint in code that these objects could run, or empty."""
    for code in reachable_code(roots):
        marked = _backend.breakpoint_lines(code.co_filename) if _backend else set()
        if hit := marked and marked & {line for _, _, line in code.co_lines()}:
            return short_place(code.co_filename, min(hit))
    return ""


def of_session() -> Debugpy:
    """The backend, for requests from distdebug's own session, which always uses debugpy."""
    return cast("Debugpy", _backend)
