"""Which rank this process is: as torch.distributed has it, else as the environment does."""

from __future__ import annotations

import os
from typing import Any

from distdebug.rank.patching import loaded_torch


def rank() -> int:
    return int(joined.get_rank()) if (joined := _joined()) else _variable("RANK", 0)


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def world_size() -> int:
    return int(joined.get_world_size()) if (joined := _joined()) else _variable("WORLD_SIZE", 1)


def _joined() -> Any:
    distributed: Any = getattr(loaded_torch(), "distributed", None)
    return distributed if getattr(distributed, "is_initialized", bool)() else None


def _variable(name: str, default: int) -> int:
    try:
        return int(os.environ[name])
    except (KeyError, ValueError):
        return default
