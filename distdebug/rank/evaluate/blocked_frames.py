"""Reads the frames of a main thread that waits in a collective, where no debugger can stop it."""

from __future__ import annotations

from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.leaves import MAX_LOCALS
from distdebug.model.messages.answers import FrameContents
from distdebug.model.messages.to_rank import ReadFrame
from distdebug.model.python_text import is_python
from distdebug.rank.core import backward, frames
from distdebug.rank.cuda import streams
from distdebug.rank.evaluate import context, guard, presentation, refusals, view_array
from distdebug.rank.tensors import digests, examine

_MAX_TEXT = 10_000


def read(question: ReadFrame) -> FrameContents:
    try:
        return _read(question)
    except (UsageError, refusals.Refused) as error:
        return FrameContents(error=str(error))
    except BaseException as error:  # the user's expression may even call sys.exit
        return FrameContents(error=f"{type(error).__name__}: {error}"[:_MAX_TEXT])


def _read(question: ReadFrame) -> FrameContents:
    stack = backward.take_stack(frames.main_thread().ident or 0, frames.other_threads())
    found = frames.visible_frames(stack)[question.depth : question.depth + 1]
    if list(map(frames.describe, found)) != [question.frame]:
        return FrameContents(error="it has moved on since")
    streams.adopt_stream()
    if (expression := question.expression) is None:
        names = dict(found[0].f_locals)
        listed = [
            n for n in names if not n.startswith("__") and not digests.is_definition(names[n])
        ]
        return FrameContents(values={n: _text(names[n]) for n in sorted(listed)[:MAX_LOCALS]})
    if question.viewing:
        return FrameContents(view_array.answer(found[0], expression, question.viewing))
    if is_python(expression) and not is_python(expression, "eval"):
        return FrameContents(error=refusals.ONLY_READ)
    evaluation = context.Evaluation(context.EXPRESSION, expression, only_reads=True)
    value = guard.evaluate_in(found[0], evaluation)
    text = (value if question.is_raw and isinstance(value, str) else _text(value))[:_MAX_TEXT]
    return FrameContents(f"{text}  ({evaluation.note})" if evaluation.note else text)


def _text(value: Any) -> str:
    try:
        with guard.guarding(context.Evaluation(context.SHOWING, only_reads=True)):
            text = presentation.describe(value) if examine.is_tensor(value) else repr(value)
    except Exception as error:
        text = f"{type(value).__name__}: {examine.cannot_read(error)}"
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."
