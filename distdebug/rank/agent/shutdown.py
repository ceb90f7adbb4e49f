"""Reports to the launcher how the script ended, before any exit handler can delay the report."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from types import TracebackType

from distdebug.model.messages.from_rank import Ended, Leaving, Released
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import PatchedCall, assign, observe
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.debugger import stops
from distdebug.rank.loading import imports
from distdebug.rank.status import crashes

_GLOO_SETTLES_SECONDS = 1.0

_reported: list[BaseException] = []
_ended_in: int | None = None  # the pid that has reported its end, since a fork inherits this


def silence_reported_errors() -> None:
    """Skip the tracebacks that the launcher prints for the job. A script's own hook still runs."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not any(error is reported for reported in _reported):
            previous(kind, error, trace)

    assign(sys, excepthook=hook)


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
        if not any(map(_is_running_gloo_worker, os.listdir("/proc/self/task"))):
            return


def _is_running_gloo_worker(thread: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        return b"(pt_gloo_runloop) R" in stat.read()
    return False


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
        _send_end(Ended(0))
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
    report_error(error)
    if isinstance(error, SystemExit):
        return error
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    sys.excepthook(type(error), error, error.__traceback__)
    return SystemExit(crashes.exit_code(error))


def report_error(error: BaseException) -> None:
    """Send the launcher the error that is ending the script, and stop in it if that is wanted."""
    debugger.script_has_ended()
    error.__traceback__ = _skip_our_frames(error.__traceback__)
    if channel.setup is not None and not has_ended():
        with channel.degrading("report how the script ended"):
            imports.note_other_sources()
            cause = _unwrap_spawn_error(error)
            _send_error(cause, crashes.exit_code(cause))
    debugger.script_has_ended()  # again: the user may have stepped on from the failure
    drop_our_frames(error)


def drop_our_frames(error: BaseException) -> None:
    for each in crashes.chain(error):
        entry = each.__traceback__ = _skip_our_frames(each.__traceback__)
        while entry is not None:
            entry.tb_next = _skip_our_frames(entry.tb_next)
            entry = entry.tb_next


def _skip_our_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and frames.is_ours(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return entry


def _unwrap_spawn_error(error: BaseException) -> BaseException:
    """The child's own exception, if mp.spawn has turned it into a SystemExit. Else `error`."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_torchs = "".join(files[-1:]).endswith("torch/multiprocessing/spawn.py")
    return error.__context__ or error if isinstance(error, SystemExit) and is_torchs else error


def _send_end(message: Ended) -> None:
    global _ended_in
    _ended_in = os.getpid()
    channel.send(message)


def _send_error(error: BaseException, code: int) -> None:
    if code == 0:
        _send_end(Ended(0))
        return
    cause: BaseException | None = error
    if isinstance(error, SystemExit):
        # Hydra and many scripts catch an error, print it and exit.
        cause = next((e for e in crashes.chain(error) if isinstance(e, Exception)), None)
    crash = None if cause is None else crashes.describe(cause)
    _send_end(Ended(code, crash, raised=cause is error, held=True))
    _reported.append(error)
    try:
        stops.after_failure(cause or error, crash)
    except KeyboardInterrupt:
        pass  # Ctrl-C while the rank was held: the failure is already reported
    finally:
        channel.send(Released())
