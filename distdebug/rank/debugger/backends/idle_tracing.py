"""Traces the main thread only when needed: before Python 3.12, tracing slows every call.

Tracing is needed for a breakpoint, a step or a pause. A thread can set only its own trace function,
so other threads use pydevd's native helper to make the main thread decide at its next call.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from distdebug.rank.core import frames
from distdebug.rank.core.patching import Around, PatchedCall, observe

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd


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
            yield
            self._is_idle &= not self.is_here()

        observe(backend.pydb, "enable_tracing", note_tracing)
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
        if not self.is_here() and self._is_idle == (self._is_needed() and not self._is_held_off):
            self._tracing.set_trace_to_threads(self._decide, [self._main.ident], False)

    def _decide(self, frame: FrameType, event: str, argument: object) -> Any:
        trace = self._settle()
        return trace(frame, event, argument) if trace else None

    def _settle(self) -> Any:
        # Turn tracing off before checking, so that `reconsider` handles a need that arises later.
        self._set_trace(None)
        self._is_idle = True
        if self._is_held_off or not self._is_needed():
            return None
        self._is_idle = False
        trace = self._backend.pydb.get_thread_local_trace_func()
        self._set_trace(trace)
        return trace

    def _is_needed(self) -> bool:
        backend = self._backend
        info = backend.thread_info(self._main)
        is_moving = info.pydev_step_cmd != -1 or info.pydev_state != backend.constants.STATE_RUN
        return is_moving or bool(backend.breakpoint_files()) or backend.can_break_anywhere()
