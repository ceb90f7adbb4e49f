"""--cpu: gives ColossalAI's CPU accelerator the RNG methods that its parallel layers need."""

from __future__ import annotations

from typing import Any

from distdebug.model.rank_setup import RankSetup
from distdebug.rank.core.patching import assign, loaded_torch


def adapt(module: Any, setup: RankSetup) -> None:
    if not setup.emulates_gpus:
        return
    host = loaded_torch().default_generator
    assign(
        module.CpuAccelerator,
        get_rng_state=lambda self, device=None: host.get_state(),
        set_rng_state=lambda self, new_state, device=None: host.set_state(new_state),
        initial_seed=lambda self: host.initial_seed(),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda _, seed: host.manual_seed(seed)),
    )
