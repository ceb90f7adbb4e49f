"""Tells accelerate, and so the Trainer, to form a group on the CPU when there is no GPU."""

from __future__ import annotations

import os
from typing import Any

from distdebug.model.rank_setup import RankSetup
from distdebug.rank.core.patching import PatchedCall, loaded_torch, observe

_VARIABLE = "ACCELERATE_USE_CPU"


def adapt(state: Any, setup: RankSetup) -> None:
    def prepare(call: PatchedCall) -> None:
        """Pass cpu=True, since a PartialState made directly ignores the variable."""
        call["cpu"] = True

    torch = loaded_torch()
    kinds = (getattr(torch, name, None) for name in ("cuda", "xpu", "mps", "npu", "hpu"))
    # device_count(), unlike is_available(), does not start CUDA. The script may yet choose GPUs.
    has_gpu = any(getattr(kind, "device_count", int)() for kind in kinds)
    if setup.world_size > 1 and not has_gpu and _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = "true"
        observe(state.PartialState, "_prepare_backend", prepare)
