"""Reads a command line that starts Python: what it runs, and where boot.py can go in it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from distdebug.model.paths import BOOT_FILE

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# One word of Python's own options: flags without a value, then perhaps one that has a value.
_OPTIONS = re.compile(r"-(?P<flags>[bBdEhiIOPqRsSuvVx]*)(?:(?P<last>[cmWX])(?P<value>.*))?", re.S)
# Programs that run the rest of their command line, and leave it its descriptors and environment.
_PREFIXES = ("env", "numactl", "taskset", "nice", "ionice", "chrt", "stdbuf", "timeout", "nohup")
_SETTING = re.compile(r"-.*|\w+=.*|\d[\w.,:-]*|all", re.S)  # their options and values
_CLEARS_ENVIRONMENT = ("-", "-i", "--ignore-environment")
# The commands and modules that start ranks.
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|deepspeed(\.launcher\.\w+)?"
    r"|accelerate(-launch|\.commands\.\w+)?|colossalai"
)


def is_launcher(name: str) -> bool:
    """Whether a command's path or a module's name is that of a known launcher of ranks."""
    return bool(_LAUNCHER.fullmatch(os.path.basename(name)))


def with_boot(words: Sequence[str]) -> list[str] | None:
    """Put boot.py before the script of a Python command, which may follow `env` or `numactl`."""
    at = next((n for n, word in enumerate(words) if not _is_prefix(word, is_first=n == 0)), None)
    if at is None or not _PYTHON.fullmatch(os.path.basename(words[at])):
        return None
    start, rest = list(words[: at + 1]), list(words[at + 1 :])
    while rest and rest[0].startswith("-") and rest[0] != "--":
        option = _OPTIONS.fullmatch(word := rest.pop(0))
        if option is None or word == "-":
            return None
        is_apart = option["last"] and not option["value"]
        value = rest.pop(0) if is_apart and rest else option["value"]
        if option["last"] in ("c", "m"):
            flags = ["-" + option["flags"]] if option["flags"] else []
            return (
                [*start, *flags, BOOT_FILE, "-" + option["last"], value, *rest] if value else None
            )
        start += [word, value] if is_apart else [word]
    rest = rest[1:] if rest[:1] == ["--"] else rest
    return [*start, BOOT_FILE, *rest] if rest else None


def _is_prefix(word: str, is_first: bool) -> bool:
    """Whether a word can come before the command that `env`, `numactl` or the like will run."""
    if word in _CLEARS_ENVIRONMENT:
        return False
    return os.path.basename(word) in _PREFIXES or (not is_first and bool(_SETTING.fullmatch(word)))
