"""Puts a distributed tensor together on one rank, from parts that the launcher relays."""

from __future__ import annotations

import itertools
import math
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.leaves import MAX_GATHER_BYTES
from distdebug.model.sharding import Region, Runs, length
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.tensors import summary
from distdebug.rank.tensors.examine import Examined

_COMBINATIONS = {"sum": "add", "avg": "add", "product": "mul", "max": "maximum", "min": "minimum"}


class Gather:
    """Collects one tensor's shards, and assembles them. Use it inside `unobserved`."""

    def __init__(self, found: Examined | None) -> None:
        if found is None or found.sharding is None:
            raise UsageError(
                "gather needs a DTensor or another marked shard. For a tensor that the script cuts "
                "by hand, write `gather EXPR dim=D` or `gather EXPR sum`; "
                "for other values use `all: EXPR` or `compare EXPR`"
            )
        self._sharding = sharding = found.sharding
        self._dtype = getattr(loaded_torch(), found.dtype)
        if (size := math.prod(sharding.shape) * self._dtype.itemsize) > MAX_GATHER_BYTES:
            raise UsageError(
                f"the whole is {size / 2**20:.0f} MiB, and gather's limit is "
                f"{MAX_GATHER_BYTES >> 20} MiB; look at each rank's part with `all: EXPR`"
            )
        if summary.is_irregular(found):
            raise UsageError("its shards are not the sizes that its placements give")
        kinds = zip(sharding.placements, sharding.mesh_shape, strict=True)
        reductions = {p.reduction for p, size in kinds if p.reduction and size > 1}
        self._reduction = min(reductions, default="sum")
        self._power = _power(self._reduction)
        if len(reductions) > 1 or not (self._power or self._reduction in _COMBINATIONS):
            raise UsageError(
                f"gather cannot reduce {sharding}; `all: EXPR.full_tensor()` asks torch to"
            )
        self._chunks: dict[int, list[Any]] = {}

    def holders(self) -> list[list[int]]:
        """Return, for each part that is needed, the ranks that hold a replica of it."""
        found: dict[object, list[int]] = {}
        for rank in self._sharding.ranks:
            if all(region := self._sharding.region(rank)):
                found.setdefault((region, self._sharding.term(rank)), []).append(rank)
        return list(found.values())

    def take(self, rank: int, chunk: Any) -> None:
        self._chunks.setdefault(rank, []).append(chunk)

    def whole(self) -> Any:
        torch = loaded_torch()
        terms: dict[Region, list[Any]] = {}
        for rank, chunks in self._chunks.items():
            region = self._sharding.region(rank)
            part = torch.cat(chunks).reshape(list(map(length, region)))
            terms.setdefault(region, []).append(part)
        whole = torch.zeros(self._sharding.shape, dtype=self._dtype, device="cpu")
        for region, parts in terms.items():
            reduced = self._reduce(parts)
            for block in itertools.product(*map(_slices, region)):
                whole[tuple(to for to, _ in block)] = reduced[tuple(of for _, of in block)]
        return whole.reshape(self._sharding.whole_shape)

    def _reduce(self, terms: list[Any]) -> Any:
        if len(terms) == 1:
            return terms[0]
        if self._power:
            return loaded_torch().linalg.vector_norm(loaded_torch().stack(terms), self._power, 0)
        total = terms[0]
        for term in terms[1:]:
            total = getattr(total, _COMBINATIONS[self._reduction])(term)
        return total / len(terms) if self._reduction == "avg" else total


def _power(reduction: str) -> float | None:
    """Return p for a "p-norm" reduction, and None for any other."""
    return float(reduction.removesuffix("-norm")) if reduction.endswith("-norm") else None


def _slices(runs: Runs) -> list[tuple[slice, slice]]:
    """Return two slices for each range of indices: into the whole tensor, and into the shard."""
    starts = itertools.accumulate((stop - start for start, stop in runs), initial=0)
    return [(slice(a, b), slice(at, at + b - a)) for (a, b), at in zip(runs, starts, strict=False)]
