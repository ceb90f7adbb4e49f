"""Makes steps pass over a module's wrapper frames, and tells the session where each stop is.

pydevd can skip only whole files. So it steps through wrapper frames as usual, and each stop that it
would make in one is turned into another step before the session hears of it.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from distdebug.model import user_code
from distdebug.model.position import BACKWARD
from distdebug.model.wire import MODULES_EVENT
from distdebug.rank.c10d import meshes
from distdebug.rank.core import backward, channel, frames
from distdebug.rank.core.patching import assign, hidden_from_compiler
from distdebug.rank.modules import position
from distdebug.rank.modules.stack import Call, calls, forward_code, wrapper_depths

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd

_INTO = "CMD_STEP_INTO"


class _Step(NamedTuple):
    """The step that a thread is making, and where it began."""

    command: str  # the name of pydevd's command
    # The id of each frame that was on the stack, and of its module if it was calling one.
    entered: frozenset[tuple[int, int]]
    frame: int  # the id of the frame that it began in
    from_wrapper: bool  # the user has stopped in an installed wrapper frame, and so wants to see it
    has_skipped: bool = False


class ModuleSteps:
    """Owns each thread's step, and decides at each stop whether the thread really stops."""

    def __init__(self, backend: Pydevd) -> None:
        self._backend = backend
        self._steps = threading.local()
        names = (_INTO, "CMD_STEP_OVER", "CMD_STEP_RETURN")
        self._commands = {
            getattr(backend.commands, name + end): name
            for name in names
            for end in ("", "_MY_CODE")
        }
        self._commands[backend.commands.CMD_SMART_STEP_INTO] = _INTO
        wait = backend.pydb.do_wait_suspend

        # This goes outside the observers of `wait`, which must see only real stops.
        def do_wait_suspend(
            thread: Any, frame: FrameType, event: str, *args: Any, **kwargs: Any
        ) -> Any:
            step = None
            with channel.degrading("find the module that is running"):
                if (step := self._arrive(thread, frame, event)) is None:
                    return None
            try:
                return wait(thread, frame, event, *args, **kwargs)
            finally:
                self._leave(step, frame)

        assign(backend.pydb, do_wait_suspend=do_wait_suspend)
        hidden_from_compiler(do_wait_suspend)

    def _arrive(self, thread: Any, frame: FrameType, event: str) -> _Step | None:
        """Returns None if the thread is to step on, or else what a step from here begins as."""
        stack = _stack_from(frame)
        found = calls(stack)
        wrappers = wrapper_depths(stack, found)
        is_in_wrapper = 0 in wrappers and user_code.is_library(frame.f_code.co_filename)
        step: _Step | None = getattr(self._steps, "current", None)
        if step and not step.from_wrapper and thread.stop_reason in self._commands:
            is_new = bool(found) and _entered(stack, found[-1]) not in step.entered
            # The user's own hooks and decorators are skipped only on the way to a forward.
            is_on_the_way = is_new and found[-1].forward is None and self._stops_in(found[-1])
            is_back = step.has_skipped and event == "return" and id(frame) == step.frame
            if is_in_wrapper or is_on_the_way or is_back:
                self._steps.current = step._replace(has_skipped=True)
                self._step_on(step, frame)
                return None
        self._announce(thread, stack, found, wrappers)
        return _Step(
            "", frozenset(_entered(stack, call) for call in found), id(frame), is_in_wrapper
        )

    def _leave(self, step: _Step | None, frame: FrameType) -> None:
        command = self._commands.get(self._backend.thread_info().pydev_step_cmd)
        self._steps.current = step._replace(command=command) if step and command else None
        if self._steps.current and self._backend.pydb.show_return_values:
            with channel.degrading("keep the value that a module returns"):
                self._share_returned_values(frame)

    def _share_returned_values(self, frame: FrameType) -> None:
        """pydevd saves a returned value in the frame that called, which for a forward is hidden."""
        stack = _stack_from(frame)
        for call in calls(stack)[-1:]:
            if call.forward == 0 and 0 < call.entry < len(stack) - 1:
                callers = (f for f in stack[call.entry + 1 :] if not self._is_filtered(f))
                name = self._backend.constants.RETURN_VALUES_DICT
                if caller := next(callers, None):
                    stack[1].f_locals[name] = caller.f_locals[name] = {}

    def _step_on(self, step: _Step, frame: FrameType) -> None:
        backend, info = self._backend, self._backend.thread_info()
        suffix = "_MY_CODE" if backend.skips_libraries() else ""
        info.pydev_step_cmd = getattr(backend.commands, step.command + suffix)
        info.pydev_step_stop = None if step.command == _INTO else frame
        info.step_in_initial_location = None
        info.pydev_state = backend.constants.STATE_RUN
        info.update_stepping_info()
        backend.pydb.set_trace_for_frame_and_parents(threading.get_ident(), frame)

    def _stops_in(self, call: Call) -> bool:
        code = forward_code(call.module)
        return code is not None and not self._is_filtered(
            SimpleNamespace(f_code=code, f_globals={}, f_back=None)
        )

    def _is_filtered(self, frame: Any) -> bool:
        return bool(self._backend.pydb.apply_files_filter(frame, frame.f_code.co_filename, False))

    def _announce(
        self, thread: Any, stack: Sequence[FrameType], found: Sequence[Call], wrappers: set[int]
    ) -> None:
        here = position.of_stack(stack, found, is_stopped=True)
        running = [call.module for call in found]
        labels = {
            call.forward: str(position.name_of(call.module, running))
            for call in found
            if call.forward is not None
        }
        if here.phase:  # the innermost forward says it all, or else the frame that has stopped
            # A pause can land in a library's frame, which the editor is not shown.
            top = next((d for d, frame in enumerate(stack) if not self._is_filtered(frame)), 0)
            labels[top if here.phase == BACKWARD else found[-1].forward or 0] = str(here)
        # Inside wrapper frames, the user needs to see the frames that lead to the stop.
        first = next((depth for depth in range(len(stack)) if depth not in wrappers), 0)
        first = first if user_code.is_library(stack[0].f_code.co_filename) else 0
        folded = [
            stack[depth]
            for depth in wrappers
            if depth > first and user_code.is_library(stack[depth].f_code.co_filename)
        ]
        number = self._backend.dap_id
        self._backend.send_event(
            MODULES_EVENT,
            threadId=number(self._backend.constants.get_thread_id(thread)),
            position=here,
            labels={number(id(stack[depth])): text for depth, text in labels.items()},
            folded=[number(id(frame)) for frame in folded],
            coordinates=meshes.coordinates(),
        )


def _stack_from(frame: FrameType) -> list[FrameType]:
    return [*frames.outward(frame), *(backward.callers_frames() if backward.count else ())]


def _entered(stack: Sequence[FrameType], call: Call) -> tuple[int, int]:
    return id(stack[call.entry]), id(call.module)
