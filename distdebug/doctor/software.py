"""Checks of the interpreter, torch and debugpy. torch is asked in the ranks' own interpreter."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from distdebug.doctor.findings import FAILED, OK, WARNING, Finding, path_for_shell
from distdebug.model import versions
from distdebug.model.paths import INVENTORY_FILE

_DEADLINE_SECONDS = 180
_PYTHONS = ((3, 10), (3, 14))
_OLDEST_DEBUGPY = (1, 8, 14)
_OTHER_PYTHON = "or name the right interpreter with --python"


def take_inventory(python: str) -> dict[str, Any]:
    """Ask the interpreter `python` about itself, torch and the GPUs.

    The facts arrive a line at a time, so after a crash the earlier ones are kept, and "error" says
    why the others are missing.
    """
    try:
        done = subprocess.run(
            [python, INVENTORY_FILE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DEADLINE_SECONDS,
        )
        printed, problem = done.stdout, f"it ended with code {done.returncode}"
    except subprocess.TimeoutExpired as error:
        printed, problem = error.stdout or b"", f"it took over {_DEADLINE_SECONDS} s"
    except OSError as error:
        printed, problem = b"", str(error.strerror)
    found = {"error": problem}
    for line in printed.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            found.update(json.loads(line))
    return found


def check_launcher(version: str) -> Iterator[Finding]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    yield Finding(OK, "distdebug", f"{version} on Python {platform.python_version()}, {system}")
    try:
        debugpy = importlib.metadata.version("debugpy")
    except importlib.metadata.PackageNotFoundError:
        debugpy = "not installed"
    if versions.numbers(debugpy) < _OLDEST_DEBUGPY:
        advice = f"run: {path_for_shell(sys.executable)} -m pip install -U debugpy"
        yield Finding(FAILED, "debugpy", debugpy, advice)
    else:
        yield Finding(OK, "debugpy", debugpy)


def check_ranks(python: str, found: dict[str, Any]) -> Iterator[Finding]:
    if "python" not in found:
        yield Finding(FAILED, "python", f"{python}: {found['error']}", "choose another --python")
        return
    fact, version = f"{found['python']} at {python}", versions.numbers(found["python"])[:2]
    if version < _PYTHONS[0]:
        yield Finding(FAILED, "python", fact, f"install Python 3.10 or later, {_OTHER_PYTHON}")
    elif version > _PYTHONS[1]:
        yield Finding(WARNING, "python", fact, "this is untested; if the trial fails, use 3.14")
    else:
        yield Finding(OK, "python", fact)
    yield from _check_torch(found)


def _check_torch(found: dict[str, Any]) -> Iterator[Finding]:
    if "backends" not in found:
        fact = f"cannot be imported: {found['error']}"
        yield Finding(FAILED, "torch", fact, f"install torch 2.4 or later, {_OTHER_PYTHON}")
        return
    backends = found["backends"]
    fact = f"{found['torch']}, with {', '.join(backends) or 'no backend'}"
    if versions.numbers(found["torch"]) < versions.OLDEST_TORCH:
        yield Finding(FAILED, "torch", fact, "upgrade to torch 2.4 or later")
    elif "gloo" not in backends:
        yield Finding(FAILED, "torch", fact, "install a build with torch.distributed and gloo")
    elif untested := versions.untested_torch(found["torch"]):
        yield Finding(WARNING, "torch", fact, untested)
    elif "nccl" in backends and not found.get("records_nccl"):
        advice = "distdebug cannot read its recorder for NCCL, so a hang on the GPU may be missed"
        yield Finding(WARNING, "torch", fact, advice)
    elif not found["records_gloo"]:
        advice = "it has no recorder for gloo, so some hangs get no verdict; a newer torch has one"
        yield Finding(WARNING, "torch", fact, advice)
    else:
        yield Finding(OK, "torch", fact)
