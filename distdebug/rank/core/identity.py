"""Finds this process's rank: from torch.distributed, or else from environment variables."""

from __future__ import annotations

import os
import sys
from typing import Any

from distdebug.model.rank_setup import FOUND, SPAWNED
from distdebug.model.rank_variables import OTHER_LAUNCHERS
from distdebug.rank.core.patching import loaded_torch

gpus_without_rank = 0  # under `exec`: how many GPUs to show a process that has no rank yet


def rank() -> int:
    return int(joined.get_rank()) if (joined := distributed_if_joined()) else _from_variables()[0]


def local_rank() -> int:
    setup = getattr(sys.modules.get("distdebug.rank.core.channel"), "setup", None)
    # A rank that the script has started inherits its parent's LOCAL_RANK, or has none.
    is_unset = setup and setup.origin == FOUND and number("LOCAL_RANK") is None
    return setup.rank if setup and (setup.origin == SPAWNED or is_unset) else _from_variables()[1]


def world_size() -> int:
    joined = distributed_if_joined()
    return int(joined.get_world_size()) if joined else _from_variables()[2]


def gpu_count() -> int:
    """How many GPUs --cpu and --share-gpus show the script: one for each rank."""
    if is_known() or not gpus_without_rank:
        return world_size()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return max(listed.count(",") + 1 if listed else 0, gpus_without_rank)


def is_known() -> bool:
    return bool(
        distributed_if_joined()
        or _under_other_launcher()
        or {"RANK", "LOCAL_RANK"} & os.environ.keys()
    )


def distributed_if_joined() -> Any:
    """torch.distributed while its default group exists, else None."""
    distributed: Any = getattr(loaded_torch(), "distributed", None)
    return distributed if getattr(distributed, "is_initialized", bool)() else None


def _from_variables() -> tuple[int, int, int]:
    outer = _under_other_launcher()
    own, local, size = map(number, ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    if own is not None:
        return (
            own,
            (outer[1] if outer else 0) if local is None else local,
            size or (outer[2] if outer else 1),
        )
    if outer and (local is None or outer[2] > 1):
        return outer
    if local is None:
        return 0, 0, 1
    # Lightning's own launcher sets no RANK.
    node = number("NODE_RANK") or number("GROUP_RANK") or 0
    return (node and node * _ranks_a_node()) + local, local, size or 1


def _under_other_launcher() -> tuple[int, int, int] | None:
    # A batch script has Slurm's variables too, but is one process until it calls srun.
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    for names in OTHER_LAUNCHERS[: -1 if is_batch_script else None]:
        own, local, size = map(number, names)
        if own is not None and size:
            return own, (number("SLURM_LOCALID") or 0) if local is None else local, size
    return None


def _ranks_a_node() -> int:
    if count := number("LOCAL_WORLD_SIZE"):
        return count
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed or not loaded_torch():
        return (listed or "").count(",") + 1
    return int(loaded_torch().cuda.device_count()) or 1


def number(name: str) -> int | None:
    try:
        return int(os.environ[name])
    except (KeyError, ValueError):
        return None
