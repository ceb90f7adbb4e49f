"""The GPUs that ranks will see, found without loading CUDA."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import re
import signal
import subprocess
from collections.abc import Sequence

from distdebug.model.errors import UsageError

_DEADLINE_SECONDS = 3.0


def visible_gpus() -> list[str]:
    """In the order of LOCAL_RANK. Entries stay strings: they may be indices, UUIDs or MIG ids."""
    listed = listed_gpus()
    return _ask("--query-gpu=index", "--format=csv,noheader").split() if listed is None else listed


def listed_gpus() -> list[str] | None:
    """CUDA_VISIBLE_DEVICES as CUDA reads it: up to one that names no GPU; none if one repeats."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    entries = (entry.strip() for entry in listed.split(","))
    valid = list(itertools.takewhile(re.compile(r"\+?[0-9]|GPU-|MIG-").match, entries))
    return valid if len(set(valid)) == len(valid) else []


def pick(wanted: str) -> list[str]:
    """--gpus."""
    entries, visible = [entry.strip() for entry in wanted.split(",")], visible_gpus()
    if not all(entries) or len(set(entries)) < len(entries):
        raise UsageError(f"--gpus {wanted[:80]!r} is not a list of different GPUs, such as 5,7")
    if listed_gpus() is None and len({entry.isdigit() for entry in entries}) > 1:
        raise UsageError(
            f"--gpus {wanted[:80]} could name one GPU twice; give all indices, or all UUIDs"
        )
    known = set(visible)
    if listed_gpus() is None and any(entry.startswith(("GPU-", "MIG-")) for entry in entries):
        uuids = re.findall(r"UUID: ([^)\s]+)", _ask("-L"))
        # CUDA takes any start of a UUID that is only one GPU's.
        known.update(e for e in entries if e in uuids or sum(u.startswith(e) for u in uuids) == 1)
    if missing := [entry for entry in entries if entry not in known]:
        source = "nvidia-smi" if listed_gpus() is None else "CUDA_VISIBLE_DEVICES"
        raise UsageError(
            f"--gpus {','.join(entries)} names GPU {missing[0]}, which is not visible; "
            f"{source} gives {','.join(visible) or 'none'}"
        )
    return entries


def gpu_of(rank: int, visible: Sequence[str], is_shared: bool) -> str | None:
    return visible[rank % len(visible)] if visible and (is_shared or rank < len(visible)) else None


def _ask(*arguments: str) -> str:
    try:
        query = subprocess.Popen(
            ["nvidia-smi", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
    except OSError:
        return ""
    atexit.register(_kill, query)
    try:
        answer = query.communicate(timeout=_DEADLINE_SECONDS)[0]
    except subprocess.TimeoutExpired:
        _kill(query)
        return ""
    return answer if query.returncode == 0 else ""


def _kill(query: subprocess.Popen[str]) -> None:
    """With no wait: stuck in the driver, it may never die."""
    if query.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(query.pid, signal.SIGKILL)
