"""The launcher's opt-in debug log, for bug reports: tracebacks, and messages without secrets."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO

from distdebug.model.errors import UsageError

VARIABLE = "DISTDEBUG_LOG"
_MAX_MESSAGE_CHARACTERS = 2000
# Fields that hold a token, environment variables, or what the user has typed to the script.
_SECRET_FIELD = re.compile(r"token|^env|^typed$", re.IGNORECASE)
_MAX_DEPTH = 12

# Not from getLogger, so that no other handler in the process ever gets these lines.
log = logging.Logger("distdebug", logging.CRITICAL + 1)


class _LogFile(logging.StreamHandler):  # type: ignore[type-arg]  # generic only from Python 3.11
    """Writes the log until a write fails, and then tells the user once."""

    def __init__(self, path: str, file: TextIO, say: Callable[[str], None]) -> None:
        super().__init__(file)
        self._path = path
        self.say = say

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, OSError) and not isinstance(error, BlockingIOError):
            log.removeHandler(self)
            log.disabled = True
            with contextlib.suppress(OSError):
                self.stream.close()
            self.say(f"cannot write {self._path} ({error.strerror}), so the debug log ends here")


def report_to(say: Callable[[str], None]) -> None:
    """Change how the user is told of a failed write. `say` may be called on any thread."""
    for handler in log.handlers:
        if isinstance(handler, _LogFile):
            handler.say = say


def open_if_asked(say: Callable[[str], None]) -> None:
    """Raises UsageError if DISTDEBUG_LOG names a file that cannot be opened."""
    if not (path := os.environ.get(VARIABLE)):
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); correct {VARIABLE}") from None
    handler = _LogFile(path, open(descriptor, "a", errors="backslashreplace"), say)  # noqa: SIM115
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)


def message(route: str, content: Any) -> None:
    """Log a record or a DAP message. `route` is, for example, `to rank 2`."""
    if log.handlers:
        kind = "DAP" if isinstance(content, dict) else type(content).__name__
        log.debug("%s: %s %.*s", route, kind, _MAX_MESSAGE_CHARACTERS, _redacted(content, 0))


def _redacted(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return "..."
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {
            name: "(hidden)" if _SECRET_FIELD.search(name) else _redacted(item, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_redacted(item, depth + 1) for item in value]
    return value
