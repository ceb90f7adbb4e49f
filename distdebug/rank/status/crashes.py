"""Describes an exception for the launcher's report."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import traceback
from collections.abc import Iterator

from distdebug.model.failure import Crash, is_lost_peer
from distdebug.model.snapshot import short_place
from distdebug.rank.c10d import waits
from distdebug.rank.core import frames

_MAX_SUMMARY = 300
_MAX_TRACEBACK = 256 * 1024


def describe(error: BaseException) -> Crash:
    errors = [e for e in chain(error) if isinstance(e, Exception)]
    losses = [e for e in errors if is_lost_peer(type(e).__name__, _text(e))]
    oldest = errors[-1] if errors else error
    at = f" (raised at {place})" if (place := raised_at(oldest)) else ""
    if not losses:
        return Crash(_summary(error), _traceback(error), at=at)
    stack = [frame for frame, _ in traceback.walk_tb(losses[-1].__traceback__)]
    operation = waits.failed_operation(stack[::-1])
    return Crash(
        _summary(error),
        _traceback(error),
        lost_peer=True,
        operation=operation.name if operation else None,
        peers=operation.peers if operation else None,
        handling=None if oldest is losses[-1] else _summary(oldest),
        at=at,
        lost_at=raised_at(losses[-1]),
    )


def raised_at(error: BaseException) -> str:
    """The innermost line of user code in the traceback, such as `train.py:41`."""
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if not frames.is_ours(place[0])]
    own = [place for place in places if frames.is_users_file(place[0])] or places
    return short_place(*own[-1]) if own else ""


def exit_code(error: BaseException) -> int:
    """The exit code that Python gives a script that ends with this error."""
    if isinstance(error, SystemExit):
        return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes, newest first."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        is_explicit = error.__cause__ is not None or error.__suppress_context__
        error = error.__cause__ if is_explicit else error.__context__


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except (Exception, SystemExit):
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


def with_suggestion(crash: Crash, error: BaseException) -> Crash:
    """Add Python's "Did you mean", which before 3.12 only its native printer gives.

    This takes over sys.stderr for a moment, so call it only once the script has ended.
    """
    if sys.version_info >= (3, 12) or not isinstance(error, (NameError, AttributeError)):
        return crash
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        sys.__excepthook__(type(error), error, error.__traceback__)
    found = re.search(r"\. Did you mean: '\w+'\?\n\Z", printed.getvalue())
    return crash._replace(traceback=crash.traceback.rstrip() + found[0]) if found else crash
