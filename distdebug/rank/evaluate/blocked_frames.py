"""Reads the frames of a main thread that waits in a collective, where no debugger can stop it.

The work is done on a thread of its own, so that a slow expression does not silence the rank.
"""

from __future__ import annotations

import threading
from typing import Any

from distdebug.model.leaves import MAX_LOCALS
from distdebug.model.python_text import is_python
from distdebug.model.wire import Message
from distdebug.rank.core import backward, channel, frames
from distdebug.rank.cuda import streams
from distdebug.rank.evaluate import context, guard, presentation, refusals
from distdebug.rank.tensors import digests, examine

_MAX_TEXT = 10_000


def start(question: Message) -> None:
    thread = threading.Thread(target=_reply, args=(question,), daemon=True)
    channel.hide_from_debugger(thread)
    thread.start()


def _reply(question: Message) -> None:
    try:
        answer = _answer(question)
    except refusals.Refused as error:
        answer = {"error": str(error)}
    except BaseException as error:  # the user's expression may even call sys.exit
        answer = {"error": f"{type(error).__name__}: {error}"[:_MAX_TEXT]}
    channel.send("reply", id=question["id"], **answer)


def _answer(question: Message) -> Message:
    depth, expression = question["depth"], question.get("expression")
    stack = backward.take_stack(frames.main_thread().ident or 0, frames.other_threads())
    found = frames.visible_frames(stack)[depth : depth + 1]
    if [list(frames.describe(frame)) for frame in found] != [question["frame"]]:
        return {"error": "it has moved on since"}
    names = dict(found[0].f_locals)
    streams.adopt_stream()
    if expression is None:
        listed = [
            n for n in names if not n.startswith("__") and not digests.is_definition(names[n])
        ]
        return {"values": {name: _text(names[name]) for name in sorted(listed)[:MAX_LOCALS]}}
    if is_python(expression) and not is_python(expression, "eval"):
        return {"error": refusals.ONLY_READ}
    with guard.guarding(
        context.Evaluation(context.EXPRESSION, expression, only_reads=True)
    ) as look:
        value = eval(expression, {**found[0].f_globals, **names})
    text = value if question.get("is_raw") and isinstance(value, str) else _text(value)
    return {"text": text[:_MAX_TEXT] + f"  ({look.note})" * bool(look.note)}


def _text(value: Any) -> str:
    try:
        with guard.guarding(context.Evaluation(context.SHOWING, only_reads=True)):
            text = presentation.describe(value) if examine.is_tensor(value) else repr(value)
    except Exception as error:
        text = f"{type(value).__name__}: {examine.cannot_read(error)}"
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."
