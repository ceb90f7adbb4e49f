"""Makes autograd's threads and the thread that called backward() debug as one thread.

A stop on an autograd thread shows the caller's frames below its own. A step or a pause of any of
these threads ends on whichever of them next runs the user's code.
"""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING

from distdebug.model.wire import BACKWARD_THREAD_EVENT
from distdebug.rank.core import backward, frames
from distdebug.rank.core.patching import Around, PatchedCall, observe
from distdebug.rank.debugger.backends.pydevd_core import part

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd

_NO_STEP = -1


class BackwardThreads:
    """Tracks autograd's threads, and passes steps and pauses between them and their caller."""

    def __init__(self, backend: Pydevd, has_session: bool) -> None:
        self._backend = backend
        self._has_session = has_session
        self._workers: set[threading.Thread] = set()  # autograd's threads
        self._stop_after_backward: set[threading.Thread] = set()  # callers of backward()
        self._one_stop_at_a_time = threading.RLock()
        observe(backend.pydb, "do_wait_suspend", self._stop)
        observe(backend.pydb, "set_suspend", self._pause)
        # pydevd calls this as a thread resumes, before it drops a step that has no frame to end in.
        observe(backend.pydb, "cancel_async_evaluation", self._resume)
        if backend.is_first_in_process:
            observe(
                part("pydevd_frame_utils"), "create_frames_list_from_frame", _add_callers_frames
            )

    def add_this_thread(self) -> None:
        self._workers.add(threading.current_thread())

    def backward_begins(self) -> None:
        """On the caller's thread: let a Step Into continue into the backward hooks."""
        command = self._backend.thread_info().pydev_step_cmd
        if command in (self._backend.commands.CMD_STEP_INTO, self._into_my_code):
            for worker in self._workers:
                self._set_state(worker, command)

    def backward_has_ended(self) -> None:
        """On the caller's thread: take over a step that began in a backward hook."""
        backend, thread = self._backend, threading.current_thread()
        for worker in self._workers:
            self._set_state(worker, _NO_STEP)
        must_stop = thread in self._stop_after_backward
        self._stop_after_backward.discard(thread)
        # Continue clears the command, if the user has given up on the step meanwhile.
        if must_stop and backend.thread_info().pydev_step_cmd != _NO_STEP:
            is_mine_only = backend.skips_libraries()
            self._set_state(
                thread, self._into_my_code if is_mine_only else backend.commands.CMD_STEP_INTO
            )
            backend.pydb.set_trace_for_frame_and_parents(thread.ident, sys._getframe())
            backend.start_tracing()

    def pass_step_on(self) -> None:
        """On an autograd thread: let the caller finish a step that outlasts the current hook."""
        if (call := backward.caller()) is not None:
            self._stop_after_backward.add(call.thread)
            self._set_state(call.thread, self._backend.commands.CMD_STEP_OVER)

    @property
    def _into_my_code(self) -> int:
        return int(self._backend.commands.CMD_STEP_INTO_MY_CODE)

    def _stop(self, _: PatchedCall) -> Around:
        call, thread = backward.caller(), threading.current_thread()
        if call is None and not backward.is_running_on(thread):
            return
        with self._one_stop_at_a_time:
            if call is not None:
                backward.name_this_thread()
                self.add_this_thread()
                self._announce(thread, call.thread)
            self._cancel_other_steps(call.thread if call else thread)
            yield

    def _cancel_other_steps(self, caller: threading.Thread) -> None:
        """Cancel the step or pause of the other threads, except one that is about to stop too."""
        self._stop_after_backward.discard(caller)
        tops = frames.other_threads()
        for other in {caller, *self._workers} - {threading.current_thread()}:
            top = tops.get(other.ident or 0)
            if top is None or top.f_code.co_name == backward.ENGINE:
                self._set_state(other, _NO_STEP)

    def _resume(self, _: PatchedCall) -> None:
        if self._backend.thread_info().pydev_step_cmd != _NO_STEP:
            self.pass_step_on()

    def _pause(self, call: PatchedCall) -> None:
        is_pause = call["stop_reason"] == self._backend.commands.CMD_THREAD_SUSPEND
        if is_pause and backward.is_running_on(call["thread"]):
            for worker in list(self._workers):
                call.patch.function(**{**call.arguments, "thread": worker})
                if top := sys._current_frames().get(worker.ident or 0):
                    self._backend.pydb.set_trace_for_frame_and_parents(worker.ident, top)

    def _set_state(self, thread: threading.Thread, command: int) -> None:
        info = self._backend.thread_info(thread)
        info.pydev_state = self._backend.constants.STATE_RUN
        info.pydev_step_cmd = command
        # After a Step Into, pydevd would print a note on each library frame that it skips.
        info.pydev_original_step_cmd = (
            _NO_STEP if command == _NO_STEP else self._backend.commands.CMD_STEP_OVER
        )
        info.pydev_step_stop = info.step_in_initial_location = None
        info.update_stepping_info()

    def _announce(self, worker: threading.Thread, caller: threading.Thread) -> None:
        """Send the event that makes the session show the worker's stop as the caller's."""
        if self._has_session:
            own, callers = (
                self._backend.dap_id(self._backend.constants.get_thread_id(thread))
                for thread in (worker, caller)
            )
            self._backend.send_event(BACKWARD_THREAD_EVENT, threadId=own, callerId=callers)


def _add_callers_frames(call: PatchedCall) -> Around:
    yield
    if call["frame"] in frames.outward(sys._getframe()):  # else it is another thread's stack
        for outer in backward.callers_frames():
            call.result.append(outer)
