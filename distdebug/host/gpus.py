"""The GPUs that ranks will see, found without loading CUDA."""

from __future__ import annotations

import itertools
import os
import subprocess

_DEADLINE_SECONDS = 3.0


def visible_gpus() -> list[str]:
    """In the order of LOCAL_RANK. Entries stay strings: they may be indices, UUIDs or MIG ids."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        entries = (entry.strip() for entry in listed.split(","))
        return list(itertools.takewhile(lambda entry: entry and entry[0] != "-", entries))
    try:
        query = subprocess.Popen(
            ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
    except OSError:
        return []
    try:
        answer = query.communicate(timeout=_DEADLINE_SECONDS)[0]
    except subprocess.TimeoutExpired:
        query.kill()  # and no wait: stuck in the driver, it may never die
        return []
    return answer.split() if query.returncode == 0 else []
