"""The debugpy backend. It connects to the launcher, or to the adapter that runs the launcher."""

from __future__ import annotations

import importlib.util
import itertools
import os
import socket
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from distdebug.model import user_code
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.rank.core import channel, frames, import_hook
from distdebug.rank.core.patching import Around, Function, PatchedCall, assign, observe, replace
from distdebug.rank.debugger.backends import (
    exception_details,
    idle_tracing,
    one_line_loops,
    session_requests,
)
from distdebug.rank.debugger.backends.backward_threads import BackwardThreads
from distdebug.rank.debugger.backends.module_steps import ModuleSteps
from distdebug.rank.debugger.backends.pydevd_core import (
    Pydevd,
    frames_of,
    part,
    start_threads_without_signals,
)

if TYPE_CHECKING:
    from distdebug.rank.evaluate.hooks import Hooks

_VALIDATION = "PYDEVD_DISABLE_FILE_VALIDATION"
_SHALLOW_FRAMES = 50


class Debugpy(Pydevd):
    """Owns the rank's debugpy, and offers the extra controls that distdebug's session needs."""

    def __init__(self, order: StartDebugger, link: socket.socket | None) -> None:
        self._debugpy = load(order.debugpy)
        start_threads_without_signals()
        if link is not None:
            _use(link)
        self._idle: idle_tracing.IdleTracing | None = None
        if order.parent_pid:  # an adapter shows only children of a process that it debugs
            sys.modules["pydevd"].SetupHolder.setup = {"ppid": order.parent_pid}
        address = link.getpeername()[:2] if link else (order.host, order.port)
        self._debugpy.connect(address, access_token=order.token)
        super().__init__()
        self._api = part("pydevd_api").PyDevdAPI()
        self._files: Any = sys.modules["pydevd_file_utils"]

    @property
    def uses_monitoring(self) -> bool:
        return bool(self.constants.PYDEVD_USE_SYS_MONITORING)

    def adjust(self) -> None:
        folders = (PACKAGE_FOLDER, os.path.dirname(self._debugpy.__file__))
        hidden = [form(folder) + os.sep for folder in folders for form in (str, os.path.realpath)]
        self._api.set_dont_trace_start_end_patterns(self.pydb, hidden, [])
        # pydevd writes header and body separately, so Nagle's algorithm would add 40 ms a message.
        self.pydb.writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_disconnect = self.pydb.on_disconnect

        def forget_path_mappings() -> None:
            on_disconnect()
            self._files.setup_client_server_paths([])

        def log(original: Function, text: str, *args: Any) -> None:
            # pydevd complains of a thread that is just starting, such as a worker's queue thread.
            if not str(text).startswith("thread._ident is None"):
                original(text, *args)

        def find_tracer(original: Function, pydb: Any, frame: FrameType) -> Any:
            """After a step, pydevd would walk the whole stack again for each frame that resumes."""
            is_deep = next(itertools.islice(frames.outward(frame), _SHALLOW_FRAMES, None), None)
            known = is_deep and self.thread_info().thread_tracer
            return (known, False) if known else original(pydb, frame)

        if self.uses_monitoring:
            with channel.degrading("pause a loop on one line"):
                one_line_loops.allow_pause(self)
        else:
            with channel.degrading("leave a deep stack quickly"):
                replace(self.pydb, "fix_top_level_trace_and_get_trace_func", find_tracer)
        self.pydb.on_disconnect = forget_path_mappings
        replace(sys.modules["_pydev_bundle.pydev_log"], "critical", log)
        with channel.degrading("use the settings of PyCharm's exception breakpoints"):
            exception_details.install(self)
        with channel.degrading("debug installed packages as the user's code"):
            session_requests.debug_packages(self)
        if self.is_first_in_process:
            with channel.degrading("change one breakpoint at a time"):
                session_requests.change_single_breakpoints()

    def route_evaluations(self, hooks: Hooks) -> None:
        def expression(original: Function, pydb: Any, frame: Any, text: str, is_exec: bool) -> Any:
            return hooks.expression(lambda code: original(pydb, frame, code, is_exec), text, frame)

        def condition(original: Function, info: Any, point: Any, frame: FrameType) -> Any:
            def test() -> Any:
                # pydevd records a condition's error only if that error is to stop the thread.
                self.pydb.skip_suspend_on_breakpoint_exception = ()
                result = original(info, point, frame)
                failure = info.conditional_breakpoint_exception
                info.conditional_breakpoint_exception = None
                if failure:
                    hooks.condition_raised(failure[0].partition("Error:\n")[2].strip(), frame)
                return False if failure else result

            self.keep_quiet_about(Exception)
            return hooks.condition(test, point.condition, frame)

        def logpoint(original: Function, point: Any, info: Any, frame: FrameType) -> None:
            hooks.condition(lambda: original(point, info, frame), "", frame)

        def described(original: Function, variable: Any, *args: Any, **kwargs: Any) -> Any:
            shown = original(variable, *args, **kwargs)
            if attributes := hooks.attributes_of(variable.value):
                hint = shown.setdefault("presentationHint", {})
                hint["attributes"] = [*hint.get("attributes", ()), *attributes]
            return shown

        super().route_evaluations(hooks)
        if hooks.has_session:  # the session reports a late answer itself, in one line
            self.constants.PYDEVD_WARN_EVALUATION_TIMEOUT = 1e6
        # Showing a tensor can take the second that NCCL's watchdog needs to notice a completion.
        part("pydevd_utils").PYDEVD_WARN_SLOW_RESOLVE_TIMEOUT = 2.0
        if self.is_first_in_process:
            replace(part("pydevd_vars"), "evaluate_expression", expression)
        replace(self.pydb, "handle_breakpoint_condition", condition)
        replace(self.pydb, "handle_breakpoint_expression", logpoint)
        if self.is_first_in_process:
            with channel.degrading("tell the editor the shapes of tensors"):
                replace(
                    part("pydevd_suspended_frames")._AbstractVariable, "get_var_data", described
                )

    def skips_libraries(self) -> bool:
        return bool(self.pydb.get_use_libraries_filter())

    def join_backward_threads(self, has_session: bool) -> None:
        self.backward_threads = BackwardThreads(self, has_session)

    def step_by_modules(self) -> None:
        ModuleSteps(self)

    def trace_only_on_need(self) -> None:
        if self._idle is None and idle_tracing.is_possible(self):
            self._idle = idle_tracing.IdleTracing(self)
        if self._idle is not None:
            self._idle.reconsider()

    def stop_tracing(self) -> None:
        if self._idle and self._idle.is_here():
            self._idle.hold_off(True)
        else:
            super().stop_tracing()
            if self.uses_monitoring:
                # disable_tracing() does nothing on a thread that has had no event yet.
                getattr(self.pydevd.pydevd_sys_monitoring, "suspend_current_thread_tracing", bool)()

    def start_tracing(self) -> None:
        if self._idle and self._idle.is_here():
            self._idle.hold_off(False)
        else:
            super().start_tracing()

    def switch_for_import(self, is_off: bool) -> None:
        super().switch_for_import(is_off)
        if sys.version_info >= (3, 12) and self.uses_monitoring:
            # sys.monitoring's events are process-wide, so turn them off only if there is no other
            # thread, which would skip its breakpoints.
            own = [t for t in threading.enumerate() if not hasattr(t, "is_pydev_daemon_thread")]
            if not is_off:
                self.pydevd.pydevd_sys_monitoring.update_monitor_events()
            elif len(own) == 1 and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
                sys.monitoring.set_events(sys.monitoring.DEBUGGER_ID, 0)

    def drop_in_child(self) -> None:
        super().drop_in_child()
        if self.uses_monitoring:
            self.pydevd.pydevd_sys_monitoring.reset_thread_local_info()

    def stop_in(self, frame: FrameType) -> None:
        thread = threading.current_thread()
        self.pydb.set_suspend(thread, self.commands.CMD_SET_BREAK, suspend_requested=True)
        self.pydb.do_wait_suspend(thread, frame, "line", None)

    def stop_at_error(self, error: BaseException, always: bool) -> None:
        thread = threading.current_thread()
        details = (type(error), error, error.__traceback__)
        if not always:
            self.pydb.stop_on_unhandled_exception(self.pydb, thread, self.thread_info(), details)
            return
        stack = frames_of(error)
        written = [f for f in stack if not user_code.is_generated(f.f_code.co_filename)]
        points = self.pydb.break_on_uncaught_exceptions.values()
        skips = self.skips_libraries() or any(point.ignore_libraries for point in points)
        own = [f for f in written if not skips or self.pydb.in_project_scope(f)]
        by_id = {id(frame): frame for frame in stack}
        self.pydb.do_stop_on_unhandled_exception(thread, (own or stack)[-1], by_id, details)

    def breakpoint_lines(self, file: str) -> set[int]:
        return set(self.pydb.breakpoints.get(self._files.canonical_normalized_path(file), ()))

    def end_step(self) -> None:
        super().end_step()
        self.thread_info().pydev_original_step_cmd = -1
        self.thread_info().update_stepping_info()

    # Called only for distdebug's own session

    def stop_at_next_line(self, frame: FrameType) -> None:
        self.pydevd.settrace(
            stop_at_frame=frame, trace_only_current_thread=True, notify_stdin=False
        )
        # So that the stop is reported as a step, not as a breakpoint.
        self.thread_info().pydev_original_step_cmd = self.commands.CMD_STEP_OVER
        if self.backward_threads is not None:
            self.backward_threads.pass_step_on()

    def trace_frames(self, innermost: FrameType) -> None:
        self.thread_info()
        self.pydb.set_trace_for_frame_and_parents(threading.get_ident(), innermost)

    def stop_on_entry(self) -> None:
        self._api.stop_on_entry()

    def disconnect(self) -> None:
        self.pydb.function_breakpoint_name_to_breakpoint.clear()
        self._api.request_disconnect(self.pydb, resume_threads=True)

    def resume_this_thread(self) -> None:
        self._api.request_resume_thread(
            self.constants.get_current_thread_id(threading.current_thread())
        )


def _use(link: socket.socket) -> None:
    def dispose(call: PatchedCall) -> None:
        call["self"].ready_to_run = True  # else connect() would wait for ever for the handshake

    def write(call: PatchedCall) -> Around:
        yield
        # At exit, a thread of pydevd waits until all is written, even if the link has broken.
        call["self"].empty = lambda: True

    pydevd = sys.modules["pydevd"]
    observe(part("pydevd_comm").WriterThread, "_on_run", write)
    assign(pydevd, start_client=lambda *_: link)
    observe(pydevd.PyDB, "dispose_and_kill_all_pydevd_threads", dispose)


def load(init_file: str | None) -> Any:
    was_unset = _VALIDATION not in os.environ
    os.environ.setdefault(_VALIDATION, "1")  # else each rank warns about frozen modules
    try:
        debugpy = _import_by_path(init_file) if init_file else importlib.import_module("debugpy")
        debugpy.configure(subProcess=False)  # else a worker process waits for its own session
    finally:
        if was_unset:
            del os.environ[_VALIDATION]
    return debugpy


def _import_by_path(init_file: str) -> Any:
    """Import the launcher's copy of debugpy, since this interpreter may have none."""
    if "debugpy" not in sys.modules:
        spec = importlib.util.spec_from_file_location("debugpy", init_file)
        assert spec and spec.loader
        sys.modules["debugpy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["debugpy"])
        import_hook.note_loaded("debugpy")
    return sys.modules["debugpy"]
