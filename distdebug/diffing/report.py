"""Prints the result of `diff`, and writes its page."""

from __future__ import annotations

import json
import os

from distdebug.diagnosis import diff_page, diff_text
from distdebug.diagnosis.diff_text import Result
from distdebug.diagnosis.first_difference import DIFFERS, NOT_COMPARABLE, SAME
from distdebug.display import direct
from distdebug.model.errors import UsageError
from distdebug.model.printable import printable
from distdebug.model.streams import STDERR
from distdebug.model.writing import encoded, write_all

EXIT_CODES = {SAME: 0, DIFFERS: 1, NOT_COMPARABLE: 3}


def check_page(path: str) -> None:
    """Raise UsageError unless the page can be written there. Only an earlier page is replaced."""
    beginning = diff_page.BEGINNING.encode()
    try:
        if os.path.lexists(path):
            if not os.path.isfile(path):
                raise UsageError(f"--html {path} is not a file; name a new one")
            with open(path, "rb") as file:
                if file.read(len(beginning)) not in (beginning, b""):
                    raise UsageError(f"--html {path} is another file of yours; name a new one")
        elif not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise UsageError(f"--html {path} cannot be made; name a file in a writable folder")
    except OSError as error:
        raise UsageError(f"--html {path}: {error.strerror}; name a new file") from None


def show(result: Result, as_json: bool, page: str | None) -> int:
    """Return the exit code."""
    first, *details = map(printable, diff_text.lines(result))
    _print("\n".join([f"distdebug: {first}", *details]), diff_text.as_json(result), as_json)
    if page is not None:
        try:
            check_page(page)  # the script has run since the first check
            with open(page, "wb") as file:
                file.write(encoded(diff_page.page(result)))
        except OSError as error:
            raise UsageError(f"cannot write {page} ({error.strerror})") from None
    return EXIT_CODES[result.verdict.kind]


def show_failure(reason: str, as_json: bool) -> int:
    summary = f"not comparable: {reason}"
    _print(f"distdebug: {printable(summary)}", diff_text.json_of(NOT_COMPARABLE, summary), as_json)
    return EXIT_CODES[NOT_COMPARABLE]


def _print(text: str, document: object, as_json: bool) -> None:
    if as_json:
        write_all(STDERR, encoded(text + "\n"))
    direct.answer(json.dumps(document, indent=2) if as_json else text)
