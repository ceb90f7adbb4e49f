"""Lets Pause stop a loop that is written on one line, such as `while not done(): time.sleep(1)`.

Such a loop causes no line events. From Python 3.13 on, debugpy listens for no jumps either.
"""

from __future__ import annotations

import sys
import threading
from types import CodeType
from typing import TYPE_CHECKING

from distdebug.rank.core import frames
from distdebug.rank.core.patching import Around, PatchedCall, hidden_from_compiler, observe

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd


def allow_pause(backend: Pydevd) -> None:
    if sys.version_info < (3, 13):
        return
    monitoring = sys.monitoring

    @hidden_from_compiler
    def on_jump(code: CodeType, source: int, target: int) -> object:
        if target > source or not frames.is_users_file(code.co_filename):
            return monitoring.DISABLE
        frame, info = sys._getframe(1), backend.thread_info()
        if info.pydev_state != backend.constants.STATE_SUSPEND or frames.is_suspended(frame):
            # Disabling the event is for all threads, and another may yet have to pause here.
            return None if pausing() else monitoring.DISABLE
        if _line_at(code, source) == _line_at(code, target):  # else a line event follows
            info.trace_suspend_type = "sys_monitor"
            backend.pydb.do_wait_suspend(threading.current_thread(), frame, "line", None)
        return None

    def pausing() -> bool:
        infos = (getattr(thread, "additional_info", None) for thread in threading.enumerate())
        return any(info and info.pydev_state == backend.constants.STATE_SUSPEND for info in infos)

    def listen(call: PatchedCall) -> Around:
        yield
        if call["is_pause"]:  # debugpy has switched jump events on for the thread's frames
            monitoring.register_callback(monitoring.DEBUGGER_ID, monitoring.events.JUMP, on_jump)
            monitoring.restart_events()

    observe(backend.pydb, "set_suspend", listen)


def _line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)
