"""Traces the main thread only when needed: before Python 3.12, tracing slows every call.

Tracing is needed for a breakpoint, a step or a pause. A thread can set only its own trace function,
so other threads use pydevd's native helper to make the main thread decide at its next call.

A thread has only one trace function. If another tool, such as coverage, has set its own, it is left
in place, and the user is told that breakpoints cannot hit.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

from distdebug.model.messages.from_rank import LostTracing
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Around, PatchedCall, observe
from distdebug.rank.status import snapshots

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd


_ADVICE = "breakpoint() calls still stop, and Python 3.12 and later have no such limit"
_TAKEN = (
    "warning: breakpoints cannot hit and steps cannot stop while {} holds Python's trace function. "
    + _ADVICE
)
_REMOVED = (
    "warning: breakpoints may have been missed. Tracing was turned off for a while, by a "
    "RecursionError, a signal handler's exception, or a tool such as coverage. " + _ADVICE
)


def is_possible(backend: Pydevd) -> bool:
    helper = sys.modules["pydevd_tracing"]._load_python_helper_lib
    return not backend.uses_monitoring and backend.pydb.frame_eval_func is None and bool(helper())


class IdleTracing:
    """Owns the main thread's trace function, and removes it while nothing could stop there."""

    def __init__(self, backend: Pydevd) -> None:
        self._backend = backend
        self._tracing: Any = sys.modules["pydevd_tracing"]
        self._set_trace = self._tracing.TracingFunctionHolder._original_tracing or sys.settrace
        self._main = frames.main_thread()
        self._is_idle = False
        self._is_held_off = False
        # Only Python holds the trace function that was set last, so this dies if that is removed.
        self._installed: weakref.ref[Any] | None = None
        self._reusable: weakref.ref[Any] | None = None
        # While one of these is alive, `_decide` may have taken the place of that trace function.
        self._deciders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tracing.TracingFunctionHolder._warn = False  # `_warn` below says it better

        def then_reconsider(_: PatchedCall) -> Around:
            try:
                yield
            finally:
                self.reconsider()

        def then_settle(_: PatchedCall) -> Around:
            try:
                yield
            finally:
                if self.is_here():
                    self._settle()

        def note_tracing(_: PatchedCall) -> Around:
            """Note that pydevd has turned tracing on, as it does where a breakpoint once was."""
            if self.is_here():
                self._installed = None
            yield
            if self.is_here() and (trace := sys.gettrace()) is not None:
                self._install(trace)

        def note_no_tracing(_: PatchedCall) -> None:
            if self.is_here():
                self._installed = None

        observe(backend.pydb, "enable_tracing", note_tracing)
        observe(backend.pydb, "disable_tracing", note_no_tracing)
        observe(backend.pydb, "on_breakpoints_changed", then_reconsider)
        observe(backend.pydb, "set_suspend", then_reconsider)
        observe(backend.pydb, "do_wait_suspend", then_settle)

    def is_here(self) -> bool:
        return threading.get_ident() == self._main.ident

    def hold_off(self, is_held_off: bool) -> None:
        """On the main thread: force tracing off, or go back to tracing when needed."""
        self._is_held_off = is_held_off
        self._settle()

    def reconsider(self) -> None:
        if self.is_here():
            return
        was_lost = self._is_lost()
        if was_lost or self._is_idle == (self._is_needed() and not self._is_held_off):
            stack = frames.outward(frames.other_threads().get(self._main.ident or 0))
            tool = _other_tool([threading.gettrace(), *(frame.f_trace for frame in stack)])
            if not tool:
                self._deciders.add(decider := functools.partial(self._decide))
                self._tracing.set_trace_to_threads(decider, [self._main.ident], False)
            self._warn(tool, was_lost)

    def _decide(self, frame: FrameType, event: str, argument: object) -> Any:
        self._installed = None
        trace = self._settle()
        return trace(frame, event, argument) if trace else None

    def _settle(self) -> Any:
        tool = _other_tool([sys.gettrace()])
        self._warn(tool, self._is_lost())
        if tool:
            return None
        # Turn tracing off before checking, so that `reconsider` handles a need that arises later.
        self._installed = None
        self._set_trace(None)
        self._is_idle = True
        if self._is_held_off or not self._is_needed():
            return None
        trace = self._backend.pydb.get_thread_local_trace_func()
        self._install(trace)
        return trace

    def _install(self, trace: Any) -> None:
        # Reuse one that is still alive: doctest saves the trace function, and puts it back later.
        watched = self._reusable() if self._reusable else None
        if watched is None or watched.func is not getattr(trace, "func", trace):
            watched = functools.partial(trace)
        self._reusable = weakref.ref(watched)
        self._is_idle, self._installed = False, weakref.ref(watched)
        self._set_trace(watched)

    def _is_lost(self) -> bool:
        installed = self._installed
        is_gone = installed is not None and installed() is None and not self._deciders
        # At exit, pydevd itself removes the function.
        return is_gone and installed is self._installed and self._main.is_alive()

    def _warn(self, tool: str, was_lost: bool) -> None:
        if not (tool or was_lost):
            return
        # Ctrl-C turns tracing off too if it lands in the trace function, but the job is ending.
        errors = (snapshots.in_flight(), getattr(sys, "last_value", None))
        is_interrupted = any(isinstance(error, KeyboardInterrupt) for error in errors)
        if not is_interrupted and self._is_needed():
            channel.send(LostTracing(_TAKEN.format(tool) if tool else _REMOVED))

    def _is_needed(self) -> bool:
        backend = self._backend
        info = backend.thread_info(self._main)
        is_moving = info.pydev_step_cmd != -1 or info.pydev_state != backend.constants.STATE_RUN
        return is_moving or bool(backend.breakpoint_files()) or backend.can_break_anywhere()


def _other_tool(traces: list[Any]) -> str:
    """The package of the first trace function that is neither pydevd's nor ours, or empty."""
    for trace in (getattr(each, "func", each) for each in traces if each is not None):
        module = getattr(trace, "__module__", None) or type(trace).__module__
        if "pydev" not in module and not module.startswith("distdebug."):
            return module.partition(".")[0].replace("__main__", "the script")
    return ""
