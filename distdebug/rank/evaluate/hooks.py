"""The hooks that the debugger calls as a thread stops, and around whatever it evaluates."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from distdebug.model.leaves import FRAME_CALL_MARK, GUARD_MARK
from distdebug.model.snapshot import short_place
from distdebug.rank.core import channel
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.evaluate import (
    context,
    frame_calls,
    guard,
    interrupts,
    nodes,
    presentation,
    refusals,
)
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.tensors import examine, readiness

_ASKS_FOR_LOCAL = re.compile(r"\.(to_local\(|_local_tensor\b)")


class Hooks:
    """All that a debugger backend needs to guard its evaluations and to display tensors."""

    for_text = presentation.FOR_TEXT
    for_children = presentation.FOR_CHILDREN
    refusal = refusals.Refused  # distdebug reports this error itself, without a traceback
    childless = presentation.CHILDLESS
    attributes_of = staticmethod(presentation.shape_and_dtype)

    def __init__(self, has_session: bool) -> None:
        self.has_session = refusals.has_session = has_session

    def stopped(self, wait: Callable[[], Any]) -> Any:
        readiness.begin_grace()
        return self.showing(wait)

    def showing(self, show: Callable[[], Any]) -> Any:
        with guard.guarding(Evaluation(context.SHOWING)):
            return show()

    def expression(self, evaluate: Callable[[str], Any], text: str, frame: FrameType | None) -> Any:
        _, is_frame_call, number = text.rpartition(FRAME_CALL_MARK)
        if is_frame_call and number.isdecimal() and frame is not None:
            return frame_calls.serve(int(number), frame)
        source, is_guarded, number = text.rpartition(GUARD_MARK)
        if is_guarded and number.isdecimal():
            evaluation = Evaluation(context.EXPRESSION, source, int(number))
        else:
            evaluation = Evaluation(context.EXPRESSION, text)
        with guard.guarding(evaluation):
            try:
                with interrupts.interruptible():
                    result = evaluate(evaluation.source)
            except interrupts.Interrupted:
                return nodes.Text("interrupted")
            except SystemExit:  # the debugger would never answer the request
                return nodes.Text("an expression cannot end a rank; stop the job, or detach")
        is_error = type(result).__name__ == "ExceptionOnEvaluate"  # pydevd has caught it
        if is_error and isinstance(result.result, interrupts.Interrupted):
            return nodes.Text("interrupted")
        note = evaluation.note or (
            _ASKS_FOR_LOCAL.search(evaluation.source) and "this rank's local part"
        )
        if not note or is_error or _shows_sharding(result):
            return result
        if result is None:  # a statement, or print()
            print(f"({note})")
            return result
        return presentation.noted(result, note)

    def statement(self, run: Callable[[], Any], source: str) -> Any:
        """Guard a statement in a console that prints its own results, as PyCharm's does."""
        with guard.guarding(Evaluation(context.EXPRESSION, source)) as evaluation:
            outcome = run()
        if evaluation.note:
            print(f"({evaluation.note})")
        return outcome

    def condition_raised(self, error: str, frame: FrameType) -> None:
        place = short_place(frame.f_code.co_filename, frame.f_lineno)
        if "distdebug.Refused" not in error:
            channel.notice(f"the condition at {place} raised {error}, so it does not stop")

    def condition(self, test: Callable[[], Any], source: str | None, frame: FrameType) -> Any:
        """Guard a breakpoint's condition. A refused one stops the thread, so no hit is missed."""
        with guard.guarding(Evaluation(context.CONDITION, source or "", frame=frame)) as evaluation:
            result = test()
            try:
                result = bool(result)  # else the debugger would call bool() outside the guard
            except Exception:
                result = True
        place = short_place(frame.f_code.co_filename, frame.f_lineno)
        if evaluation.refusal:
            reason = re.sub(
                r" on rank \d+ without ranks? [\d,-]+", " on one rank,", evaluation.refusal
            )
            channel.notice(f"the breakpoint's expression at {place} is refused: {reason}")
        elif evaluation.note:
            channel.notice(f"the breakpoint's expression at {place} sees {evaluation.note}")
        return result or bool(evaluation.refusal)


def _shows_sharding(result: Any) -> bool:
    """Whether the result's own summary already shows that it is sharded."""
    if not examine.is_tensor(result):
        return False
    with unobserved():
        found = examine.examine(result, read=False)
    return bool(found.sharding or found.sharded_by)
