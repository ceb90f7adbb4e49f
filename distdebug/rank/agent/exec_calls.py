"""Keeps a rank a rank when its script calls os.exec* to start Python again.

Under `run`, the new interpreter is made to start from boot.py, and inherits the channel and the
rank's setup. Under `exec`, the process leaves the job, and is found again like any other.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from distdebug.model.following import COMMAND_VARIABLE, Following, hook_variables
from distdebug.model.python_command import with_boot
from distdebug.model.rank_setup import CHANNEL_VARIABLE, EXEC_VARIABLE, FOUND, LAUNCHED
from distdebug.model.rank_variables import INHERITED_VARIABLE
from distdebug.rank.agent import shutdown
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Function, replace

_MAX_SHEBANG_BYTES = 256


def follow() -> None:
    """Every os.exec* function ends in one of these two."""
    real_execve = os.execve

    def try_as_rank(path: Any, argv: Any, env: Any) -> None:
        with channel.degrading("follow os.exec"):
            if channel.setup is None or not _can_work(path, argv):
                return
            if channel.setup.origin == FOUND:
                _exec_to_be_found(real_execve, path, argv, env)
            elif command := _as_rank(path, argv):
                _exec_as_rank(real_execve, *command, env)

    def execv(original: Function, path: Any, argv: Any, /) -> None:
        try_as_rank(path, argv, os.environ)
        original(path, argv)

    def execve(original: Function, /, path: Any, argv: Any, env: Any) -> None:
        try_as_rank(path, argv, env)
        original(path, argv, env)

    replace(os, "execv", execv)
    replace(os, "execve", execve)


def _can_work(path: Any, argv: Any) -> bool:
    is_valid = isinstance(path, (str, bytes, os.PathLike)) and isinstance(argv, (list, tuple))
    return is_valid and bool(argv) and os.path.isfile(path) and os.access(path, os.X_OK)


def _exec_to_be_found(execve: Function, path: Any, argv: Any, env: Any) -> None:
    """Returns only if the exec fails."""
    assert channel.setup is not None
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    env.pop(INHERITED_VARIABLE, None)  # so that the new program can claim this process's rank
    ours = hook_variables(COMMAND_VARIABLE, Following(channel.setup), env)
    shutdown.leave()
    with contextlib.suppress(OSError, TypeError, ValueError):
        execve(path, argv, {**env, **ours})


def _as_rank(path: Any, argv: Any) -> tuple[str, list[str]] | None:
    """The program and arguments that keep this process a rank, or None to exec as asked."""
    assert channel.setup is not None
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
