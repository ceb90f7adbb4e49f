"""What debugpy and PyCharm's debugger share: both are built on pydevd."""

from __future__ import annotations

import abc
import contextlib
import dis
import importlib
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from distdebug.model import user_code
from distdebug.rank.core import channel, frames, unobtrusive
from distdebug.rank.core.patching import (
    Around,
    Function,
    PatchedCall,
    hidden_from_compiler,
    observe,
    replace,
)

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.backward_threads import BackwardThreads
    from distdebug.rank.evaluate.hooks import Hooks

_NOT_ON_LINES = (
    "function_breakpoint_name_to_breakpoint",
    "break_on_caught_exceptions",
    "break_on_user_uncaught_exceptions",
    "has_plugin_line_breaks",
    "has_plugin_exception_breaks",
)


def part(name: str) -> Any:
    return importlib.import_module(f"_pydevd_bundle.{name}")


class Pydevd(abc.ABC):
    """The base class of the backends. Holds pydevd's debugger object, and controls tracing."""

    def __init__(self) -> None:
        """Find the global debugger. A subclass must connect before it calls this."""
        self.pydevd: Any = sys.modules["pydevd"]
        self.pydb = self.pydevd.get_global_debugger()
        # A forked child has a debugger of its own, but inherits the patches of pydevd's modules.
        self.is_first_in_process = not hasattr(self.pydevd, "_distdebug_has_adapted")
        vars(self.pydevd)["_distdebug_has_adapted"] = True
        # Import these modules now, since a step could enter a later import.
        self.commands = part("pydevd_comm_constants")
        self.constants = part("pydevd_constants")
        self.backward_threads: BackwardThreads | None = None
        self._thread_info = part("pydevd_additional_thread_info").set_additional_thread_info

    @property
    @abc.abstractmethod
    def uses_monitoring(self) -> bool:
        """Whether the debugger uses sys.monitoring, which sys.gettrace() does not show."""

    @abc.abstractmethod
    def adjust(self) -> None:
        """Hide distdebug's frames, and apply this debugger's other settings."""

    @abc.abstractmethod
    def stop_in(self, frame: FrameType) -> None:
        """Stop at once. pydevd's settrace stops at the next line, which may be in the caller."""

    @abc.abstractmethod
    def stop_at_error(self, error: BaseException, always: bool) -> None: ...

    @abc.abstractmethod
    def breakpoint_lines(self, file: str) -> set[int]: ...

    def route_evaluations(self, hooks: Hooks) -> None:
        """Route all display and evaluation of values through `hooks`. Subclasses extend this."""

        def stop(original: Function, *args: Any, **kwargs: Any) -> Any:
            return hooks.stopped(lambda: original(*args, **kwargs))

        replace(self.pydb, "do_wait_suspend", stop)
        hidden_from_compiler(stop)  # with all that it calls: a stop can be inside compiled code
        if not self.is_first_in_process:
            return
        types = part("pydevd_xml")._TYPE_RESOLVE_HANDLER
        types._initialize()
        types._resolve_providers = [hooks.for_children, *types._resolve_providers]
        types._str_providers = [hooks.for_text, *types._str_providers]
        types._default_type_map = [(hooks.childless, None), *types._default_type_map]

    def keep_quiet_about(self, error: type[Exception]) -> None:
        """Keep pydevd from printing a condition's error. Each editor's attach resets this."""
        if error not in self.pydb.skip_print_breakpoint_exception:
            self.pydb.skip_print_breakpoint_exception += (error,)

    def skips_libraries(self) -> bool:
        return False

    def breakpoint_files(self) -> list[str]:
        return [file for file, lines in list(self.pydb.breakpoints.items()) if lines]

    def can_break_anywhere(self) -> bool:
        return any(getattr(self.pydb, name, None) for name in _NOT_ON_LINES)

    def may_stop_in(self, package: str) -> bool:
        """Whether importing a library could lead to a stop, in it or in a library that it calls."""
        holders = map(user_code.package_of, filter(user_code.is_library, self.breakpoint_files()))
        if any(holder in (package, "") or holder in sys.modules for holder in holders):
            return True
        steps_in = self.thread_info().pydev_step_cmd == self.commands.CMD_STEP_INTO
        return not self.skips_libraries() and (steps_in or self.can_break_anywhere())

    def join_backward_threads(self, has_session: bool) -> None:  # noqa: B027 (only debugpy can)
        pass

    def step_by_modules(self) -> None:  # noqa: B027 (only debugpy can)
        pass

    def trace_only_on_need(self) -> None:  # noqa: B027 (PyCharm's debugger always traces)
        pass

    def thread_info(self, thread: threading.Thread | None = None) -> Any:
        return self._thread_info(thread or threading.current_thread())

    def dap_id(self, own: object) -> int:
        """The number by which debugpy's messages name a thread or a frame."""
        return int(part("_debug_adapter.pydevd_base_schema").BaseSchema._translate_id_to_dap(own))

    def send_event(self, name: str, **body: Any) -> None:
        event = {"type": "event", "event": name, "body": body}
        command = part("pydevd_net_command").NetCommand
        self.pydb.writer.add_command(command(self.commands.CMD_RETURN, 0, event, is_json=True))

    def is_tracing(self) -> bool:
        return self.uses_monitoring or sys.gettrace() is not None

    def stop_tracing(self) -> None:
        self.pydb.disable_tracing()

    def start_tracing(self) -> None:
        self.pydb.enable_tracing()

    def switch_for_import(self, is_off: bool) -> None:
        if not self.uses_monitoring:
            (self.stop_tracing if is_off else self.start_tracing)()

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """Turn tracing off, as a trace function does, so that expressions hit no breakpoint."""
        self.stop_tracing()
        try:
            yield
        finally:
            self.start_tracing()

    def trace_native_thread(self) -> None:
        self.thread_info()  # pydevd ignores a thread that `threading` does not know
        self.start_tracing()

    def leave_stop(self) -> None:
        """After a stop that Ctrl-C has ended, keep pydevd from stopping again on the next line."""
        self.thread_info().pydev_state = self.constants.STATE_RUN

    def end_step(self) -> None:
        info = self.thread_info()
        info.suspended_at_unhandled = True
        info.pydev_step_cmd, info.pydev_step_stop = -1, None

    def drop_in_child(self) -> None:
        # With no debugger to dispose of, stoptrace leaves the parent's connection alone.
        self.constants.set_global_debugger(None)
        self.pydevd.stoptrace()
        # Clear the thread's step state and id, which would be stale if the child becomes a rank.
        vars(threading.current_thread()).update(additional_info=None, __pydevd_id__=None)


def start_threads_without_signals() -> None:
    """Make each thread that pydevd starts block signals. Call this before pydevd connects."""

    def start(_: PatchedCall) -> Around:
        with unobtrusive.signals_blocked():
            yield

    with channel.degrading("keep signals away from the debugger's threads"):
        observe(sys.modules["pydevd"].PyDBDaemonThread, "start", start)


def hide_from_compiler() -> None:
    """Keep torch.compile from compiling the debugger's trace function, and whatever that calls."""
    theirs = [m for name, m in list(sys.modules.items()) if m and "pydev" in name]
    for function in _functions_in(theirs):
        if frames.is_debugger(function.__code__.co_filename):
            hidden_from_compiler(function)
    hidden_from_compiler(dis.findlinestarts)  # pydevd's native part calls this directly
    # The trace function calls these modules too, and an old torch hides no function's callees.
    ours = [m for name, m in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    for module in (user_code, *ours):
        codes = [f.__code__ for f in _functions_in([module])]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            if code.co_filename == module.__file__:
                hidden_from_compiler(cast(Function, SimpleNamespace(__code__=code)))


def _functions_in(modules: list[Any]) -> set[FunctionType]:
    """Their classes' methods too."""
    classes = [v for module in modules for v in vars(module).values() if issubclass(type(v), type)]
    values = (v for each in (*modules, *classes) for v in vars(each).values())
    return {value for value in values if type(value) is FunctionType}


def frames_of(error: BaseException) -> list[FrameType]:
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame for frame in stack if not frames.is_ours(frame.f_code.co_filename)] or stack
