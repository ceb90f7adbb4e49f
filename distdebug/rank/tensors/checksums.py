"""Checksums of tensors' bits, computed where the tensors are, and fetched in one copy.

They have to cost little beside a training step, which rules out a cryptographic hash. A tensor's
bits are summed in lanes, and each lane has its own multiplier, so that neither a change of order
nor two opposite changes cancel out. Integer sums wrap round, and so are the same in any order.

Recordings store these checksums, so the method is part of their format.
"""

from __future__ import annotations

import functools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from distdebug.rank.core.patching import loaded_torch

_LANES = 1021  # a prime, so that the rows of a weight begin in different lanes
_BITS = 2**63 - 1


def of_tensors(tensors: Sequence[Any]) -> list[int]:
    """A checksum of each dense tensor, which is never negative. Call this inside `unobserved`."""
    torch, found = loaded_torch(), [0] * len(tensors)
    by_device: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    for device, indexes in by_device.items():
        lanes = torch.zeros(len(indexes), _LANES, dtype=torch.int64, device=device)
        for index, row in zip(indexes, lanes, strict=True):
            _add_to_lanes(tensors[index], row)
        sums = (lanes * _multipliers(device)).sum(1).tolist()
        for index, value in zip(indexes, sums, strict=True):
            found[index] = value & _BITS
    return found


def _add_to_lanes(tensor: Any, lanes: Any) -> None:
    torch = loaded_torch()
    as_integers = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    bits = tensor.resolve_conj().contiguous().view(-1).view(as_integers)
    whole = len(bits) // _LANES * _LANES
    if whole:
        lanes.copy_(bits[:whole].view(-1, _LANES).sum(0, dtype=as_integers))
    lanes[: len(bits) - whole].add_(bits[whole:])


@functools.cache
def _multipliers(device: Any) -> Any:
    torch, generator = loaded_torch(), random.Random(0)
    odd_numbers = [generator.getrandbits(63) | 1 for _ in range(_LANES)]
    return torch.tensor(odd_numbers, dtype=torch.int64, device=device)
