"""Takes torchrun's PET_* variables as the defaults of its flags.

A cluster sets these for torchrun, often unknown to the user. So they yield to flags and to
DISTDEBUG_* variables, and a value that cannot be honoured costs a warning, never the job.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from distdebug.cli import other_launchers
from distdebug.host import ports
from distdebug.model.errors import UsageError
from distdebug.model.ranks import as_count

# Flags of `colossalai run`, and those of torchrun's that read no variable.
_WITHOUT_VARIABLE = (
    *("num-nodes", "host", "hostfile", "include", "exclude", "extra-launch-args"),
    *("logs-specs", "numa-binding", "print-completion"),
)


class TorchrunVariables:
    """Fills in the options that the user has left out."""

    def __init__(self, values: dict[str, Any], say: Callable[[str], None]) -> None:
        self._values = values
        self._say = say

    def take(self, option: str, variable: str, check: Callable[[str], object] = str) -> None:
        """Set an option that has no value, unless `check` raises UsageError."""
        if self._values.get(option) is None and (text := os.environ.get(variable)):
            try:
                check(text)
            except UsageError as error:
                self._ignore(variable, str(error))
            else:
                self._values[option] = text

    def take_simple_options(self, target: str) -> None:
        """Take the variables that can be checked without knowing the job's size."""
        self._warn_of_refused()
        self.take("role", "PET_ROLE")
        self.take("log_dir", "PET_LOG_DIR", _check_writable)
        if _is_on("PET_MODULE") and not self._values["is_module"]:
            if os.path.isfile(target):
                self._ignore("PET_MODULE", f"{target} is a file, not a module name")
            else:
                self._values["is_module"] = True
        has_port = any(self._values.get(name) for name in ("master_port", "rdzv_endpoint"))
        # Under --standalone, torchrun chooses the port and the id itself.
        if not (self._values.get("standalone") or _is_on("PET_STANDALONE")):
            self.take("rdzv_id", "PET_RDZV_ID")
            if not has_port:
                self._take_port("rdzv_endpoint")
            if not (has_port or other_launchers.store_port(self._values)):
                self._take_port("master_port")

    def _take_port(self, option: str) -> None:
        def check(text: str) -> None:
            with ports.reserve_store_port(other_launchers.store_port({option: text})):
                pass

        self.take(option, _variable_of(option), check)

    def _warn_of_refused(self) -> None:
        for flag, (can_honour, reason) in other_launchers.LIMITED.items():
            is_read = flag not in _WITHOUT_VARIABLE and not self._is_given(flag)
            text = os.environ.get(_variable_of(flag))
            if is_read and text and not can_honour(text):
                self._ignore(_variable_of(flag), reason)
        for flag, reason in other_launchers.REFUSED_SWITCHES.items():
            if _is_on(_variable_of(flag)):
                self._ignore(_variable_of(flag), reason)

    def _is_given(self, flag: str) -> bool:
        return self._values.get(flag.replace("-", "_")) is not None

    def _ignore(self, variable: str, reason: str) -> None:
        # What follows a semicolon is advice for someone who has typed the flag.
        reason = reason.rpartition("; ")[0] or reason
        self._say(f"warning: {variable}={os.environ[variable][:80]} is ignored: {reason}")


def _variable_of(flag: str) -> str:
    return f"PET_{flag.upper().replace('-', '_')}"


def _is_on(variable: str) -> bool:
    return bool(as_count(os.environ.get(variable, "")))


def _check_writable(folder: str) -> None:
    existing = os.path.abspath(folder)
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"{existing} is not a folder that can be written to")
