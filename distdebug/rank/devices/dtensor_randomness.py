"""--cpu: DTensor's random numbers, which differ between shards and agree between replicas.

On a GPU, DTensor moves each shard to its own offset in one stream of numbers. The CPU's generator
has no offsets, so here each shard gets a seed of its own, derived from one number of that stream.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core import channel, import_hook
from distdebug.rank.core.patching import assign, loaded_torch
from distdebug.rank.devices import randomness

_SEEDS = 2**32  # the CPU's generator ignores a seed's higher bits


def emulate(torch: Any) -> None:
    import_hook.after_import("torch.distributed.tensor._random", _install)


def _install(module: Any) -> None:
    with channel.degrading("emulate DTensor's random numbers"):
        names = {"OffsetBasedRNGTracker"} | ({"TensorParallelRNGTracker"} & vars(module).keys())
        assign(module, is_rng_supported_mesh=lambda device_mesh: True)
        assign(module, **dict.fromkeys(names, _Tracker))


class _Tracker:
    """Stands in for the tracker that DTensor makes at its first random operation."""

    distribute_region_enabled = True

    def __init__(self, device_mesh: Any = None, run_state_sync: bool = True) -> None:
        torch = loaded_torch()
        # Ranks that draw different amounts on the host must still agree on their replicas.
        randomness.keep_separate()
        if run_state_sync:  # as on a GPU, every rank takes rank 0's state
            with randomness.on_gpu(), torch._C.DisableTorchFunction():
                state = torch.default_generator.get_state()
                torch.distributed.broadcast(state, 0)
                torch.default_generator.set_state(state)

    def _manual_seed(self, *args: Any, base_seed: int = 0) -> None:
        """Before torch 2.9, DTensor is seeded through this."""
        loaded_torch().cuda.manual_seed(next((n for n in args if type(n) is int), base_seed))

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        torch = loaded_torch()
        if not self.distribute_region_enabled:
            yield
            return
        with randomness.on_gpu():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                shared = int(torch.randint(_SEEDS, (), generator=generator, device="cpu"))
            state = torch.default_generator.get_state()
            torch.default_generator.manual_seed((shared + _shard_number(spec)) % _SEEDS)
            try:
                yield
            finally:
                torch.default_generator.set_state(state)


def _shard_number(spec: Any) -> int:
    """A number that is the same on exactly those ranks that hold the same part of the tensor."""
    number = 0
    coordinate = spec.mesh.get_coordinate() or ()
    for placement, position, size in zip(
        spec.placements, coordinate, spec.mesh.shape, strict=False
    ):
        if not (placement.is_replicate() or placement.is_partial()):
            number = number * size + position
    return number
