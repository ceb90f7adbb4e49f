"""The backend for PyCharm's pydevd, when that runs the launcher. debugpy cannot run beside it."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.rank.core import frames
from distdebug.rank.core.patching import Function, replace
from distdebug.rank.debugger.backends.pydevd_core import (
    Pydevd,
    frames_of,
    part,
    start_threads_without_signals,
)

if TYPE_CHECKING:
    from distdebug.rank.evaluate.hooks import Hooks


class PyCharm(Pydevd):
    """Connects the rank to PyCharm with PyCharm's own copy of pydevd."""

    def __init__(self, order: StartDebugger) -> None:
        sys.path.append(str(order.pydevd))
        hook = sys.excepthook
        # No patch_multiprocessing, or each DataLoader worker would join the session.
        pydevd = importlib.import_module("pydevd")
        start_threads_without_signals()
        pydevd.settrace(order.host, port=order.port, suspend=False)
        sys.excepthook = hook
        super().__init__()
        self._files: Any = sys.modules["pydevd_file_utils"]
        self._breakpoints = part("pydevd_breakpoints")
        # pydevd resets its excepthook whenever tracing starts, and would stop and print twice.
        self.pydevd.set_fallback_excepthook = lambda: None

    @property
    def uses_monitoring(self) -> bool:
        return bool(getattr(self.constants, "USE_LOW_IMPACT_MONITORING", False))

    def adjust(self) -> None:
        """Hide our files under the name of one of pydevd's, since it hides files by base name."""
        for file in map(str, Path(PACKAGE_FOLDER).rglob("*.py")):
            self._files.NORM_PATHS_AND_BASE_CONTAINER[file] = (
                file,
                os.path.realpath(file),
                "pydevd_comm.py",
            )

    def route_evaluations(self, hooks: Hooks) -> None:
        def expression(original: Function, thread: str, frame: str, text: str, flag: Any) -> Any:
            return hooks.expression(lambda code: original(thread, frame, code, flag), text, None)

        def console(original: Function, thread: str, frame: str, text: str, pydb: Any) -> Any:
            return hooks.statement(lambda: original(thread, frame, text, pydb), text)

        def show(original: Function, *args: Any, **kwargs: Any) -> Any:
            return hooks.showing(lambda: original(*args, **kwargs))

        def condition(original: Function, pydb: Any, info: Any, point: Any, frame: Any) -> Any:
            self.keep_quiet_about(hooks.refusal)
            return hooks.condition(
                lambda: original(pydb, info, point, frame), point.condition, frame
            )

        def logpoint(original: Function, point: Any, info: Any, frame: FrameType) -> None:
            hooks.condition(lambda: original(point, info, frame), "", frame)

        super().route_evaluations(hooks)
        if not self.is_first_in_process:
            return
        replace(part("pydevd_vars"), "evaluate_expression", expression)
        replace(part("pydevd_console_integration"), "console_exec", console)
        # PyCharm's pydevd loads long values on threads of its own.
        replace(part("pydevd_xml"), "_get_default_var_string_representation", show)
        # Each of pydevd's tracer modules has its own reference to the two handlers.
        for name, module in list(sys.modules.items()):
            if name.startswith("_pydevd_") and hasattr(module, "handle_breakpoint_condition"):
                replace(module, "handle_breakpoint_condition", condition)
                replace(module, "handle_breakpoint_expression", logpoint)

    def stop_in(self, frame: FrameType) -> None:
        thread = threading.current_thread()
        self.pydb.set_suspend(thread, self.commands.CMD_SET_BREAK)
        self.pydb.do_wait_suspend(thread, frame, "line", None)

    def stop_at_error(self, error: BaseException, always: bool) -> None:
        wanted = self._breakpoints.get_exception_breakpoint(
            type(error), self.pydb.break_on_uncaught_exceptions
        )
        if not isinstance(error, Exception) or not (always or wanted):
            return
        stack = frames_of(error)
        own = list(filter(frames.is_users, stack))
        self.thread_info().pydev_message = f"python-{wanted.qname if wanted else 'BaseException'}"
        hook = sys.excepthook
        self._breakpoints.disable_excepthook()  # the launcher prints the traceback
        try:
            self.pydb.stop_on_unhandled_exception(
                threading.current_thread(),
                (own or stack)[-1],
                {id(frame): frame for frame in stack},
                (type(error), error, error.__traceback__),
            )
        finally:
            sys.excepthook = hook

    def breakpoint_lines(self, file: str) -> set[int]:
        real_path = self._files.get_abs_path_real_path_and_base_from_file(file)[1]
        return set(self.pydb.breakpoints.get(real_path, ()))
