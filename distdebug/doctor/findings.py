"""The result of a `doctor` check, and how it is printed without secrets."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from distdebug.model.printable import shell_word

OK, WARNING, FAILED = "ok", "warning", "FAILED"

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)KEY($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6
_LOGIN_IN_URL = re.compile(r"://[^/@\s]+@")


class Finding(NamedTuple):
    """One result of a check: its severity, what was found, and what to do about it."""

    level: str
    subject: str
    fact: str
    advice: str = ""

    def lines(self) -> list[str]:
        first, *rest = _without_secrets("\n".join([self.fact, self.advice]).strip()).splitlines()
        return [f"{self.level:9}{self.subject:12}{first}", *(" " * 21 + line for line in rest)]


def path_for_shell(path: str) -> str:
    """Quote a path in advice. The home folder becomes a `~`, which must stay outside the quotes."""
    home = _home()
    rest = path.removeprefix(f"{home}/") if home else path
    return shell_word(path) if rest == path else f"~/{shell_word(rest)}"


def _home() -> str:
    return os.path.expanduser("~").rstrip("/")


def _without_secrets(text: str) -> str:
    """Mask secrets and the home folder, since checks quote other programs' errors."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    home = _home()
    return _LOGIN_IN_URL.sub("://...@", text.replace(f"{home}/", "~/") if home else text)
