"""Describes an exception for the launcher's report."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

from distdebug.model.failure import Crash, is_lost_peer
from distdebug.rank import communication, frames

_MAX_SUMMARY = 300
_MAX_TRACEBACK = 256 * 1024


def describe(error: BaseException) -> Crash:
    # The oldest error decides: clean-up after a real failure often loses a connection too.
    errors = [e for e in chain(error) if isinstance(e, Exception)]
    causes = [e for e in errors if not is_lost_peer(type(e).__name__, _text(e))]
    lost_peer = bool(errors) and errors[-1] not in causes
    operation = None
    if lost_peer:
        error_frames = [frame for frame, _ in traceback.walk_tb(errors[-1].__traceback__)]
        operation = communication.failed_operation(reversed(error_frames))
    shown = causes[0] if causes and not lost_peer else error
    return Crash(_summary(shown), _traceback(error), lost_peer, operation)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it, newest first."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _summary(error: BaseException) -> str:
    first_line = next(iter(_text(error).strip().splitlines()), "")
    summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return summary if len(summary) <= _MAX_SUMMARY else summary[: _MAX_SUMMARY - 3] + "..."


def _traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    parts = [report]
    while parts:
        part = parts.pop()
        part.stack[:] = [
            frame
            for frame in part.stack
            if not frames.is_ours(frame.filename)
            and not frames.is_debugger(frame.filename)
            and not frame.filename.startswith("<frozen importlib")
        ]
        nested = [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or [])]
        parts += [other for other in nested if other is not None]
    text = "".join(report.format())
    if len(text) > _MAX_TRACEBACK:
        half = _MAX_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return text
