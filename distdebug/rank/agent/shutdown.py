"""Reports to the launcher how the script ended, before any exit handler can delay the report."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import Any

from distdebug.model.messages.from_rank import Ended, FinalHistory, Leaving, Released
from distdebug.rank.c10d import shared_files
from distdebug.rank.checks import nan_check, replica_check
from distdebug.rank.core import channel, frames, procfs
from distdebug.rank.core.patching import PatchedCall, assign, observe
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.debugger import stops
from distdebug.rank.loading import imports
from distdebug.rank.status import crashes, dead_workers, history_log

_GLOO_SETTLES_SECONDS = 1.0

_reported: list[BaseException] = []
_launchers_pipe: tuple[int, int] | None = None
# The latest call of sys.exit, with the script's outermost frame and its position at that time.
_exit_call: tuple[SystemExit, FrameType, int] | None = None
_ended_in: int | None = None  # the pid that has reported its end, since a fork inherits this


def silence_reported_errors() -> None:
    """Skip the tracebacks that the launcher prints for the job.

    A script's own hook still runs, and a standard error that it has redirected gets the traceback.
    """
    global _launchers_pipe
    previous, _launchers_pipe = sys.excepthook, _standard_error()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # torch's own hook calls this one with a StringIO as sys.stderr, which is no redirection.
        is_in_file = _standard_error() not in (_launchers_pipe, None)
        if is_in_file or not any(error is reported for reported in _reported):
            previous(kind, error, trace)

    assign(sys, excepthook=hook)


def _standard_error() -> tuple[int, int] | None:
    """The identity of the file that sys.stderr writes to. None for a wrapper, such as a tee."""
    with contextlib.suppress(Exception):
        if type(sys.stderr) is io.TextIOWrapper:
            found = os.fstat(sys.stderr.fileno())
            return found.st_dev, found.st_ino
    return None


def let_gloo_settle() -> None:
    """Wait briefly at exit until gloo's threads are idle.

    A gloo thread frees a collective's tensors just after the collective ends, and needs the GIL for
    that. If the interpreter is shutting down by then, a rank that has succeeded aborts.
    """
    if "torch" not in sys.modules or not os.path.isdir("/proc/self/task"):
        return
    deadline = time.monotonic() + _GLOO_SETTLES_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.001)
        stats = (procfs.text(f"self/task/{task}/stat") for task in os.listdir("/proc/self/task"))
        if not any("(pt_gloo_runloop) R" in stat for stat in stats):
            return


def report_abrupt_exit() -> None:
    """Report the status given to os._exit, for a launcher that cannot see the exit code."""

    def exit_now(call: PatchedCall) -> None:
        if isinstance(call["status"], int) and not has_ended():
            _send_end(Ended(call["status"] & 0xFF))
            channel.ask(Leaving())

    observe(os, "_exit", exit_now, ("status",))


def report_uncaught_errors() -> None:
    """Report errors through the excepthooks, for a worker, which does not run under `main`."""

    def on_thread(call: PatchedCall) -> None:
        if call["details"].thread is frames.main_thread():
            report_error(call["details"].exc_value)

    observe(sys, "excepthook", lambda call: report_error(call["error"]), ("kind", "error", "trace"))
    observe(threading, "excepthook", on_thread, ("details",))


def report_exit_calls() -> None:
    """Report the status given to sys.exit, in a process that does not run under `main`."""

    def exit_later(call: PatchedCall) -> None:
        global _exit_call
        outward = frames.outward(sys._getframe())
        scripts = [frame for frame in outward if frame.f_globals.get("__name__") == "__main__"]
        if scripts and threading.current_thread() is threading.main_thread():
            _exit_call = (SystemExit(*call.args), scripts[-1], scripts[-1].f_lasti)

    observe(sys, "exit", exit_later)


def _exit_status() -> int:
    """The status of the sys.exit call that has ended the script, or 0."""
    if _exit_call is None:
        return 0
    request, script, position = _exit_call
    # A script that has moved on since the call has caught the exit.
    return crashes.exit_code(request) if script.f_lasti == position else 0


def report_thread_end() -> None:
    """Report that the rank's thread has ended. A worker's process outlives that thread."""
    if not has_ended():
        _send_end(Ended(0))
    channel.hang_up()


def leave() -> None:
    """Report the end, and wait until the launcher has read everything.

    A connection that closes with unread data is reset, which can lose the last messages.
    """
    if not has_ended():
        _send_end(Ended(_exit_status()))
    channel.stop_answering()
    channel.ask(Leaving())


def has_ended() -> bool:
    return _ended_in == os.getpid()


def report_success() -> None:
    debugger.script_has_ended()
    imports.note_other_sources()
    _send_end(Ended(0))


def report(error: BaseException) -> SystemExit:
    """Report what ended the script. Returns a SystemExit with the code that Python would give."""
    if not isinstance(error, SystemExit):
        sys.last_value = error
    report_error(error)
    if isinstance(error, SystemExit):
        return error
    details = sys.last_type, sys.last_value, sys.last_traceback = _details(error)
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    try:
        getattr(sys, "excepthook", sys.__excepthook__)(*details)
    except SystemExit as request:
        return request
    except BaseException as second:
        drop_our_frames(second)
        for title, each in (
            ("Error in sys.excepthook", second),
            ("\nOriginal exception was", error),
        ):
            with contextlib.suppress(Exception):
                print(f"{title}:", file=sys.stderr)
            sys.__excepthook__(*_details(each))
    return SystemExit(crashes.exit_code(error))


def _details(error: BaseException) -> tuple[type[BaseException], BaseException, Any]:
    return type(error), error, error.__traceback__


def report_error(error: BaseException) -> None:
    """Send the launcher the error that is ending the script, and stop in it if that is wanted."""
    debugger.script_has_ended()
    _skip_our_first_frames(error)
    if channel.setup is not None and not has_ended():
        with channel.degrading("report how the script ended"):
            imports.note_other_sources()
            cause = _unwrap_spawn_error(error)
            _send_error(cause, crashes.exit_code(cause))
    debugger.script_has_ended()  # again: the user may have stepped on from the failure
    drop_our_frames(error)


def drop_our_frames(error: BaseException) -> None:
    for each in crashes.chain(error):
        entry = _skip_our_first_frames(each)
        while entry is not None:
            entry.tb_next = _skip_our_frames(entry.tb_next)
            entry = entry.tb_next


def _skip_our_first_frames(error: BaseException) -> TracebackType | None:
    entry = _skip_our_frames(error.__traceback__)
    BaseException.with_traceback(error, entry)  # a frozen dataclass would refuse an assignment
    return entry


def _skip_our_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and frames.is_ours(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return entry


def _unwrap_spawn_error(error: BaseException) -> BaseException:
    """The child's own exception, if mp.spawn has turned it into a SystemExit. Else `error`."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_torchs = "".join(files[-1:]).endswith("torch/multiprocessing/spawn.py")
    is_wrapped = isinstance(error, SystemExit) and is_torchs
    return error.__context__ if is_wrapped and error.__context__ is not None else error


def _send_end(message: Ended) -> None:
    global _ended_in
    if threading.current_thread() is frames.main_thread():
        with channel.degrading("finish the checks"):
            nan_check.at_end(has_failed=message.code != 0)
            replica_check.at_end()
        if channel.setup is not None and channel.setup.recording is not None:
            from distdebug.rank.recording import steps

            with channel.degrading("finish the recording"):
                steps.at_end(has_failed=message.code != 0)
    _ended_in = os.getpid()
    if not shared_files.is_possible() and (logged := history_log.read()).sites:
        channel.send(FinalHistory(logged))
    channel.send(message)


def _send_error(error: BaseException, code: int) -> None:
    if code == 0:
        _send_end(Ended(0, exit_place=crashes.raised_at(error)))
        return
    cause: BaseException | None = error
    if isinstance(error, SystemExit):
        # Hydra and many scripts catch an error, print it and exit.
        cause = next((e for e in crashes.chain(error) if isinstance(e, Exception)), None)
    crash = None if cause is None else crashes.with_suggestion(crashes.describe(cause), cause)
    if crash and (
        death := dead_workers.behind([e for e in crashes.chain(cause) if isinstance(e, Exception)])
    ):
        crash = crash._replace(summary=f"{death} ({crash.summary})", is_workers_death=True)
    _send_end(Ended(code, crash, raised=cause is error, held=True))
    if channel.is_open() and _standard_error() == _launchers_pipe:
        _reported.append(error)
    try:
        stops.after_failure(error if cause is None else cause, crash)
    except KeyboardInterrupt:
        pass  # Ctrl-C while the rank was held: the failure is already reported
    finally:
        channel.send(Released())
