"""Checks what the user has asked to start: a script or module for `run`, a command for `exec`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

from distdebug.model.errors import UsageError
from distdebug.model.printable import shell_word
from distdebug.model.python_command import is_launcher
from distdebug.model.python_text import is_python

_CHECK_SECONDS = 20.0
_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_SHELL_LINE = re.compile(rb"#![^\n]*\b(ba|da|k|z|t?c|fi)?sh\b")
_FIRST_BYTES = 1 << 16
# This looks up only the top package, since finding a submodule would run the user's __init__.py.
_CHECK_INTERPRETER = """
import importlib.util, sys
if sys.version_info < (3, 10): print("old")
elif sys.argv[1] and not importlib.util.find_spec(sys.argv[1]): print("missing")
else: print("fine")
"""


def is_python_file(path: str) -> bool:
    """Judge by the name and the first line. An unreadable file passes, for a later check."""
    if path.endswith(_PYTHON_SUFFIXES) or (start := _start_of(path)) is None:
        return True
    return start.startswith(b"#!") and b"python" in start.partition(b"\n")[0]


def is_for_exec(word: str) -> bool:
    """Whether the first word after `init ... --` starts a command, rather than naming a script."""
    if is_launcher(word) or _is_shell_script(word):
        return True
    if word.endswith(_PYTHON_SUFFIXES) or os.path.isdir(word):
        return False
    return not os.path.exists(word) or (os.access(word, os.X_OK) and not is_python_file(word))


def exec_line(words: Sequence[str], subcommand: str = "exec") -> str:
    return f"distdebug {subcommand} -- {' '.join(map(shell_word, words))}"


def check_script(command: Sequence[str], subcommand: str = "exec") -> None:
    """`subcommand` is what to recommend if this is a launch command, and no script."""
    path = command[0]
    if not os.path.exists(path):
        if path.startswith("python"):
            raise UsageError(f"there is no script {path}; leave `python` out")
        if is_launcher(path) or shutil.which(path):
            line = exec_line(command, subcommand)
            raise UsageError(f"{path} is a command, not a script; use `{line}`")
        raise UsageError(f"there is no script {path}; check the path, or use -m for a module")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise UsageError(f"{path} is a folder with no __main__.py; name the script inside it")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {path}; check its permissions")
    if _is_shell_script(path):
        line = exec_line(["bash", *command], subcommand)
        raise UsageError(f"{path} is a shell script, not a Python one; use `{line}`")


def check_command(command: Sequence[str], subcommand: str = "exec") -> None:
    def use(*before: str) -> str:
        return f"use `{exec_line([*before, *command], subcommand)}`"

    if not command:
        raise UsageError("name the command to run: distdebug exec -- bash train.sh")
    found = shutil.which(word := command[0])
    start = _start_of(found) if found else None
    if start and start.startswith(b"#!") and start.partition(b"\n")[0].endswith(b"\r"):
        raise UsageError(f"{word} has Windows line endings, so it cannot run; save it with LF")
    if found and (start is None or start.startswith(b"#!") or b"\0" in start):
        return
    if found or os.path.isfile(word):
        interpreter = "python" if is_python_file(found or word) else "bash"
        raise UsageError(f"{word} cannot be run by itself; {use(interpreter)}")
    if re.fullmatch(r"\w+=.*", word, re.S):
        raise UsageError(f"{word} is not a command; {use('env')}")
    if len(word.split()) > 1:
        advice = use("bash", "-c")
        raise UsageError(f"there is no command {shell_word(word)}; for a shell line {advice}")
    raise UsageError(f"there is no command {word}; check the name, and activate its environment")


def find_interpreter(path: str | None) -> str:
    if not path:
        return sys.executable
    path = os.path.expanduser(path)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise UsageError(f"--python {path} is not a program; give the path of a Python interpreter")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link


def check_interpreter(python: str, module: str) -> None:
    if module.endswith(".py") and os.path.exists(module):
        raise UsageError(f"{module} is a file, not a module name; leave -m out")
    try:
        answer = subprocess.run(
            [python, "-c", _CHECK_INTERPRETER, module.partition(".")[0]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_CHECK_SECONDS,
        ).stdout.split()[-1:]
    except subprocess.TimeoutExpired:
        return  # a slow file system is no error
    except OSError:
        answer = []
    if answer == [b"missing"]:
        raise UsageError(
            f"{python} finds no module {module}; check the name and the working folder"
        )
    if answer != [b"fine"]:
        raise UsageError(f"{python} is not Python 3.10 or later; choose another --python")


def _is_shell_script(path: str) -> bool:
    """pip can write a Python script whose first line names a shell. Such a script is no match."""
    if path.endswith(_PYTHON_SUFFIXES) or (start := _start_of(path)) is None:
        return False
    looks_so = path.endswith(_SHELL_SUFFIXES) or _SHELL_LINE.match(start)
    return bool(looks_so) and not is_python(start.decode("utf-8-sig", "replace"))


def _start_of(path: str) -> bytes | None:
    """None unless this is a readable plain file: reading a pipe would take the script away."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        return file.read(_FIRST_BYTES)
