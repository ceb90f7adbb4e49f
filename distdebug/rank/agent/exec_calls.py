"""Keeps a rank a rank when its script calls os.exec* to start Python again.

The new interpreter is made to start from boot.py, and inherits the channel and the rank's setup.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.rank_setup import CHANNEL_VARIABLE, EXEC_VARIABLE, LAUNCHED
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Function, replace

_BOOT = os.path.join(PACKAGE_FOLDER, "rank", "boot.py")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# One word of Python's own options: flags without a value, then perhaps one that has a value.
_OPTIONS = re.compile(r"-(?P<flags>[bBdEhiIOPqRsSuvVx]*)(?:(?P<last>[cmWX])(?P<value>.*))?", re.S)
# Programs that run the rest of their command line, and leave it its descriptors and environment.
_PREFIXES = ("env", "numactl", "taskset", "nice", "ionice", "chrt", "stdbuf", "timeout", "nohup")
_SETTING = re.compile(r"-.*|\w+=.*|\d[\w.,:-]*|all", re.S)  # their options and values
_CLEARS_ENVIRONMENT = ("-", "-i", "--ignore-environment")
_MAX_SHEBANG_BYTES = 256


def follow() -> None:
    """Every os.exec* function ends in one of these two."""
    real_execve = os.execve

    def try_as_rank(path: Any, argv: Any, env: Any) -> None:
        with channel.degrading("follow os.exec"):
            if command := _as_rank(path, argv):
                _exec_as_rank(real_execve, *command, env)

    def execv(original: Function, path: Any, argv: Any, /) -> None:
        try_as_rank(path, argv, os.environ)
        original(path, argv)

    def execve(original: Function, /, path: Any, argv: Any, env: Any) -> None:
        try_as_rank(path, argv, env)
        original(path, argv, env)

    replace(os, "execv", execv)
    replace(os, "execve", execve)


def _as_rank(path: Any, argv: Any) -> tuple[str, list[str]] | None:
    """The program and arguments that keep this process a rank, or None to exec as asked."""
    is_valid = isinstance(path, (str, bytes, os.PathLike)) and isinstance(argv, (list, tuple))
    if channel.setup is None or not (
        is_valid and os.path.isfile(path) and os.access(path, os.X_OK)
    ):
        return None
    program, words = os.fsdecode(path), list(map(os.fsdecode, argv))
    name = os.path.basename(program)
    if interpreter := _shebang(program):
        program, words = interpreter[0], [*interpreter, program, *words[1:]]
    # The first word is only a name that the program is given, and need not be its own.
    first = "python" if program == sys.executable else program
    if channel.setup.origin == LAUNCHED and (booted := with_boot([first, *words[1:]])):
        return program, [*words[:1], *booted[1:]]
    channel.notice(
        f"warning: a rank replaces itself with {name} through os.exec, which distdebug cannot "
        "follow. There, breakpoints do not hit, timeouts are not lifted, and torch's store "
        "listens on every interface"
    )
    return None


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
            return [*start, *flags, _BOOT, "-" + option["last"], value, *rest] if value else None
        start += [word, value] if is_apart else [word]
    rest = rest[1:] if rest[:1] == ["--"] else rest
    return [*start, _BOOT, *rest] if rest else None


def _is_prefix(word: str, is_first: bool) -> bool:
    """Whether a word can come before the command that `env`, `numactl` or the like will run."""
    if word in _CLEARS_ENVIRONMENT:
        return False
    return os.path.basename(word) in _PREFIXES or (not is_first and bool(_SETTING.fullmatch(word)))


def _shebang(program: str) -> list[str]:
    """The interpreter that a script's first line names, with its argument if it has one."""
    if not os.access(program, os.R_OK):
        return []
    with open(program, "rb") as file:
        line = file.readline(_MAX_SHEBANG_BYTES)
    return os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []


def _exec_as_rank(execve: Function, program: str, words: list[str], env: Any) -> None:
    """Returns only if the exec fails. The caller then repeats it as asked, to get its error."""
    assert channel.setup is not None
    setup = channel.setup._replace(is_spare=False)
    with channel.quiet_descriptor() as descriptor:
        ours = {CHANNEL_VARIABLE: str(descriptor), EXEC_VARIABLE: json.dumps(setup)}
        inherited: list[int] = []
        try:
            for each in (descriptor, setup.fault_fd):
                os.set_inheritable(each, True)
                inherited.append(each)
            execve(program, words, {**env, **ours})
        except (OSError, TypeError, ValueError):
            for each in inherited:
                os.set_inheritable(each, False)
