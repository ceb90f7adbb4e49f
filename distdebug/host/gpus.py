"""Finds the GPUs that the ranks will see, without loading CUDA."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from distdebug.model.errors import UsageError

# With persistence mode off, nvidia-smi takes up to 3 s for each GPU.
_DEADLINE_SECONDS = 30.0
_SLOW_SECONDS = 3.0
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"

Say = Callable[[str], None]


def visible_gpus(say: Say, is_awaited: bool = True) -> list[str]:
    """Return the GPUs in the order of LOCAL_RANK, as strings: indices, UUIDs or MIG ids.

    `say` gets a warning if the list may be wrong and, with `is_awaited`, a notice if nvidia-smi is
    slow.
    """
    if (listed := listed_gpus()) is not None:
        return listed
    answer = _run_nvidia_smi(["--query-gpu=index", "--format=csv,noheader"], say, is_awaited)
    return [line for line in map(str.strip, answer.splitlines()) if line.isdigit()] or _amd_gpus()


def source() -> str:
    """Name the source of `visible_gpus`: a variable that lists the GPUs, or else nvidia-smi."""
    # On ROCm, HIP's variable overrides CUDA's. Slurm sets ROCR's on machines of any make.
    order = (_HIP, _CUDA, _ROCR) if _AMD_NODES.exists() else (_CUDA, _HIP, _ROCR)
    return next((name for name in order if name in os.environ), "nvidia-smi")


def listed_gpus() -> list[str] | None:
    """Return the GPUs that a *_VISIBLE_DEVICES variable lists, or None if none is set.

    As in CUDA, the list ends at the first invalid entry, and a repeated entry makes it empty.
    """
    listed = os.environ.get(source())
    if listed is None:
        return None
    entries = (entry.strip() for entry in listed.split(","))
    valid = list(itertools.takewhile(re.compile(r"\+?[0-9]|GPU-|MIG-").match, entries))
    if source() == _ROCR:  # ROCr renumbers the GPUs that it lists from 0
        return list(map(str, range(len(valid))))
    return valid if len(set(valid)) == len(valid) else []


def pick(wanted: str, say: Say) -> list[str]:
    """Parse the value of --gpus, and check that it names different, visible GPUs."""
    entries, visible = [entry.strip() for entry in wanted.split(",")], visible_gpus(say)
    if not all(entries) or len(set(entries)) < len(entries):
        raise UsageError(f"--gpus {wanted[:80]!r} is not a list of different GPUs, such as 5,7")
    if listed_gpus() is None and len({entry.isdigit() for entry in entries}) > 1:
        raise UsageError(
            f"--gpus {wanted[:80]} could name one GPU twice; give all indices, or all UUIDs"
        )
    known = set(visible)
    if listed_gpus() is None and any(entry.startswith(("GPU-", "MIG-")) for entry in entries):
        uuids = re.findall(r"UUID: ([^)\s]+)", _run_nvidia_smi(["-L"], say))
        # CUDA accepts any unique prefix of a UUID.
        known.update(e for e in entries if e in uuids or sum(u.startswith(e) for u in uuids) == 1)
    if missing := [entry for entry in entries if entry not in known]:
        raise UsageError(
            f"--gpus {','.join(entries)} names GPU {missing[0]}, which is not visible; "
            f"{source()} gives {','.join(visible) or 'none'}"
        )
    return entries


def gpu_of(rank: int, visible: Sequence[str], is_shared: bool) -> str | None:
    return visible[rank % len(visible)] if visible and (is_shared or rank < len(visible)) else None


def _amd_gpus() -> list[str]:
    """List the GPUs of ROCm's driver. It has nodes for CPUs too, but those have no SIMD units."""
    count = 0
    for node in _AMD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a container cannot read the GPUs that it lacks
            count += bool(re.search(r"^simd_count [1-9]", node.read_text(), re.MULTILINE))
    return list(map(str, range(count)))


def _run_nvidia_smi(arguments: list[str], say: Say, is_awaited: bool = True) -> str:
    """Return nvidia-smi's output, even if it fails: with one broken GPU it still lists the rest."""
    advice = f"set {_CUDA} to the GPUs that you want"
    try:
        query = subprocess.Popen(
            ["nvidia-smi", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        if shutil.which("nvidia-smi"):
            say(f"warning: nvidia-smi cannot be run ({error.strerror}); {advice}")
        return ""
    atexit.register(_kill, query)
    answer = _output_within(query, _SLOW_SECONDS)
    if answer is None and is_awaited:
        say(f"waiting up to {_DEADLINE_SECONDS:g} s for nvidia-smi; to skip it, {advice}")
    answer = _output_within(query, _DEADLINE_SECONDS - _SLOW_SECONDS) if answer is None else answer
    if answer is None:
        _kill(query)
        silence = f"gave no answer in {_DEADLINE_SECONDS:g} s"
        say(f"warning: nvidia-smi {silence}, so no GPU is known; {advice}")
    elif query.returncode != 0:
        words = [
            line for line in map(str.strip, answer.splitlines()) if line and not line.isdigit()
        ]
        reason = words[0][:200] if words else f"exit code {query.returncode}"
        say(f"warning: nvidia-smi failed ({reason}), so GPUs may be missing; {advice}")
    return answer or ""


def _output_within(query: subprocess.Popen[str], seconds: float) -> str | None:
    try:
        return query.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        return None


def _kill(query: subprocess.Popen[str]) -> None:
    """Kill nvidia-smi without waiting for it: if it is stuck in the driver, it may never die."""
    if query.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(query.pid, signal.SIGKILL)
