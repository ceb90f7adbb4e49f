"""Builds what PyCharm receives. No I/O.

PyCharm percent-decodes a whole payload, parses it as XML, and then decodes each attribute again,
except a frame's `file`.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from distdebug.dap.framing import Json

THREAD_STARTED, THREAD_ENDED, STOPPED, RUNNING, CONSOLE, ERROR = 103, 104, 105, 106, 116, 901
# Why a thread has stopped. Each is the id of the command that causes such a stop.
PAUSE, STEP, BREAKPOINT, EXCEPTION, JUMP = 105, 108, 111, 122, 127
ANY_BUILD = "@@BUILD_NUMBER@@"  # PyCharm does not compare this one with its own
_COMPLETION_KINDS = {"module": 0, "class": 1, "function": 2, "field": 3, "keyword": 4}
_VARIABLE = 5


class Event(NamedTuple):
    """A message that answers no command."""

    id: int
    payload: str


def encode(number: int, seq: int, payload: str) -> bytes:
    safe = '/<>_=" \t'
    return f"{number}\t{seq}\t{quote(payload, safe, errors='backslashreplace')}\n".encode()


def element(tag: str, children: str = "", /, **attributes: object) -> str:
    """An XML element. Attributes that are None are left out."""
    text = "".join(
        f' {name}="{quote(str(value), "/_= ", errors="backslashreplace")}"'
        for name, value in attributes.items()
        if value is not None
    )
    return f"<{tag}{text}>{children}</{tag}>" if children else f"<{tag}{text} />"


def document(elements: Iterable[str]) -> str:
    return f"<xml>{''.join(elements)}</xml>"


def thread_started(thread: str, name: str) -> Event:
    return Event(THREAD_STARTED, document([element("thread", name=name, id=thread)]))


def stopped(thread: str, reason: int, frames: list[Json], message: str | None) -> Event:
    stack = "".join(map(_frame, frames))
    found = element("thread", stack, id=thread, stop_reason=reason, message=message)
    return Event(STOPPED, document([found]))


def _frame(frame: Json) -> str:
    path = (frame.get("source") or {}).get("path") or "<unknown>"
    path = "".join(letter if letter.isprintable() else "?" for letter in path)
    start = element("frame", id=frame["id"], name=frame["name"], line=frame["line"])
    return f"{start.removesuffix('/>')}file={quoteattr(path)} />"


def console(text: str, is_error: bool = False) -> Event:
    return Event(CONSOLE, document([element("io", s=text, ctx=2 if is_error else 1)]))


def variable(name: str, found: Json) -> str:
    """`found` is a DAP variable, or the body of the answer to `evaluate`."""
    kind, text = found.get("type") or "", str(found.get("value", found.get("result", "")))
    if kind == "str":
        with contextlib.suppress(SyntaxError, ValueError):
            text = ast.literal_eval(text)  # PyCharm adds the quotes itself
    hints = (found.get("presentationHint") or {}).get("attributes") or ()
    details = dict(hint.split(": ", 1) for hint in hints if ": " in hint)
    if details.get("dtype", "").startswith("torch."):
        kind = "Tensor"  # PyCharm offers View as Array by type, and not for Parameter or DTensor
    return element(
        "var",
        name=name,
        type=kind,
        value=f"{kind}: {text}",  # PyCharm removes this prefix, even from a value that has it
        isContainer=True if found.get("variablesReference") else None,
        shape=details.get("shape"),
        arrayElementType=details.get("dtype"),
    )


def failed_variable(name: str, message: str) -> str:
    error = message.strip().rpartition("\n")[2]  # a traceback's last line is the error
    return element("var", name=name, type="str", value=error, isErrorOnEval=True)


def console_answer(needs_more: bool, has_failed: bool = False) -> str:
    flags = {"": needs_more, "exception_occurred": has_failed}
    return document(element("var", name=name, type="bool", value=on) for name, on in flags.items())


def completions(targets: list[Json]) -> str:
    return document(
        element("comp", p0=t["label"], p1="", p2="", p3=_COMPLETION_KINDS.get(t["type"], _VARIABLE))
        for t in targets
    )
