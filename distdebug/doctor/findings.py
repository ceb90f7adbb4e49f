"""The result of a `doctor` check, and how it is printed without secrets."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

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


def _without_secrets(text: str) -> str:
    """Mask secrets and the home folder, since checks quote other programs' errors."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    home = os.path.expanduser("~").rstrip("/")
    return _LOGIN_IN_URL.sub("://...@", text.replace(f"{home}/", "~/") if home else text)
