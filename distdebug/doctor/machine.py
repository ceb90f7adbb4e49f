"""Checks what a job needs from the machine: GPUs, ports, variables, /dev/shm and a job folder."""

from __future__ import annotations

import os
import shutil
import socket
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

from distdebug.doctor.findings import FAILED, OK, WARNING, Finding
from distdebug.host import gpus, jobs, ports
from distdebug.model.addresses import LOOPBACK
from distdebug.model.errors import UsageError
from distdebug.model.printable import shell_word
from distdebug.model.rank_setup import BREAKPOINT_HOOK
from distdebug.model.spec import DEFAULT_PORT, is_option_variable

_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_BYTES = 1 << 30
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK")
_PREFIXES_OF_A_LAUNCHER = ("MASTER_", "TORCHELASTIC_")


def check_gpus(found: dict[str, Any]) -> Iterator[Finding]:
    """Compare the launcher's count of GPUs with torch's, which is in the inventory `found`."""
    problems: list[str] = []
    counted, source = len(gpus.visible_gpus(problems.append, is_awaited=False)), gpus.source()
    for problem in problems:
        yield Finding(WARNING, "GPUs", *problem.removeprefix("warning: ").rsplit("; ", 1))
    if "backends" not in found:
        yield Finding(OK, "GPUs", f"{source} gives {counted}")
    elif counted and not found["cuda"]:
        fact = f"{source} gives {counted}, but this torch is built for the CPU"
        yield Finding(WARNING, "GPUs", fact, "install a CUDA build, or run with --cpu")
    elif "gpus" not in found:
        fact = f"torch cannot list them: {found['error']}"
        yield Finding(FAILED, "GPUs", fact, "check the driver with nvidia-smi, or run with --cpu")
    elif counted != len(found["gpus"]):
        fact = f"{source} gives {counted}, but torch sees {len(found['gpus'])}"
        advice = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {found['cuda']}"
        yield Finding(WARNING, "GPUs", fact, f"{advice}; meanwhile give -n a number")
    elif not counted:
        yield Finding(OK, "GPUs", "none; --cpu runs a script that is written for CUDA")
    else:
        cards = ", ".join(f"{count} x {name}" for name, count in Counter(found["gpus"]).items())
        yield Finding(OK, "GPUs", f"{cards}; CUDA {found['cuda']}")


def check_ports() -> Iterator[Finding]:
    try:
        with ports.listen_for_editor(LOOPBACK, None) as listening:
            port = listening.getsockname()[1]
            socket.create_connection((LOOPBACK, port), timeout=5).close()
    except (UsageError, OSError) as error:
        advice = "bring the loopback interface up (`ip link set lo up`), and check the firewall"
        yield Finding(FAILED, "ports", f"nothing can listen on {LOOPBACK} ({error})", advice)
        return
    if port == DEFAULT_PORT:
        yield Finding(OK, "ports", f"{port} is free for an editor")
    else:
        advice = f"a job would use {port}; attach there, or end what holds {DEFAULT_PORT}"
        yield Finding(WARNING, "ports", f"{DEFAULT_PORT} is in use", advice)


def check_variables() -> Iterator[Finding]:
    """Warn of environment variables that change a run. Their values are never shown."""
    names = sorted(os.environ)
    has_own_hook = os.environ.get("PYTHONBREAKPOINT", "") not in ("", BREAKPOINT_HOOK)
    effects = {
        "another launcher has left these: distdebug replaces them, but plain python would not": [
            n for n in names if n in _OF_A_LAUNCHER or n.startswith(_PREFIXES_OF_A_LAUNCHER)
        ],
        "these act as options of every run": list(filter(is_option_variable, names)),
        "breakpoint() will not stop in distdebug": ["PYTHONBREAKPOINT"] if has_own_hook else [],
        "torch's flight recorder is off, so hangs are explained less well": [
            n
            for n in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
            if os.getenv(n) == "0"
        ]
        + [n for n in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT") if os.getenv(n) == "1"],
    }
    for effect, found in effects.items():
        if found:
            advice = f"unless you mean it: unset {' '.join(map(shell_word, found))}"
            yield Finding(WARNING, "variables", effect, advice)
    if not any(effects.values()):
        yield Finding(OK, "variables", "none is stale")


def check_shared_memory() -> Iterator[Finding]:
    if not os.path.isdir(_SHARED_MEMORY):
        return  # macOS has none
    free = shutil.disk_usage(_SHARED_MEMORY).free
    advice = "NCCL and DataLoader workers need more; under Docker, add --shm-size=8g"
    if not os.access(_SHARED_MEMORY, os.W_OK):
        yield Finding(FAILED, _SHARED_MEMORY, "cannot be written", "mount it with mode 1777")
    elif free < _ENOUGH_SHARED_BYTES:
        yield Finding(WARNING, _SHARED_MEMORY, f"only {free >> 20} MiB free", advice)
    else:
        yield Finding(OK, _SHARED_MEMORY, f"{free >> 30} GiB free")


def check_job_folder() -> Iterator[Finding]:
    try:
        os.rmdir(folder := jobs.create_folder(str(uuid.uuid4())))
    except OSError as error:
        advice = (
            "`attach` and `status` need it; remove it, or set XDG_RUNTIME_DIR to your own folder"
        )
        yield Finding(FAILED, "job folder", str(error), advice)
    else:
        yield Finding(OK, "job folder", os.path.dirname(folder))
