"""Which rank holds which part of a distributed tensor. Arithmetic only: no torch."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Runs = tuple[tuple[int, int], ...]  # ranges of one dimension's indices, in the order held
Region = tuple[Runs, ...]


class Placement(NamedTuple):
    """What one dimension of the mesh does to the tensor. With no field set, it replicates."""

    dim: int | None = None
    split_factor: int = 1
    reduction: str = ""

    def __str__(self) -> str:
        if self.dim is None:
            return f"Partial({self.reduction})" if self.reduction else "Replicate"
        if self.split_factor > 1:
            return f"StridedShard({self.dim}, split_factor={self.split_factor})"
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Sharding:
    """A distributed tensor's global shape, mesh and placements, as one rank sees them."""

    shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    mesh_shape: tuple[int, ...]
    ranks: tuple[int, ...]  # the mesh, row by row
    rank: int  # the rank that has this record, which may be outside the mesh
    mesh_names: tuple[str, ...] = ()
    # The mesh dimensions in the order that they shard the tensor. Empty means the mesh's order.
    order: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # on a mesh of one dimension: the parts' sizes, if they are known
    # If the tensor is flattened before it is cut, its real shape. `shape` is then the flat one.
    unflattened: tuple[int, ...] | None = None
    source: str = ""  # who says so, if the tensor is a plain one: "by Megatron"

    @cached_property
    def coordinates(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.ranks, itertools.product(*map(range, self.mesh_shape)), strict=True))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.unflattened is None else self.unflattened

    @property
    def is_partial(self) -> bool:
        return any(p.reduction and size > 1 for p, size in self._by_mesh_dim)

    @property
    def is_sharded(self) -> bool:
        return any(p.dim is not None and size > 1 for p, size in self._by_mesh_dim)

    @property
    def _by_mesh_dim(self) -> list[tuple[Placement, int]]:
        return list(zip(self.placements, self.mesh_shape, strict=True))

    def region(self, rank: int) -> Region:
        held: list[Runs] = [((0, size),) if size else () for size in self.shape]
        for axis in self.order or range(len(self.placements)):
            dim, split_factor, _ = self.placements[axis]
            if dim is not None and self.sizes:
                start = sum(self.sizes[: (index := self.ranks.index(rank))])
                held[dim] = _between(held[dim], start, start + self.sizes[index])
            elif dim is not None:
                count, index = self.mesh_shape[axis], self.coordinates[rank][axis]
                pieces = (_chunk(held[dim], split_factor, n) for n in range(split_factor))
                held[dim] = _joined([run for p in pieces for run in _chunk(p, count, index)])
        return tuple(held)

    def term(self, rank: int) -> tuple[int, ...]:
        """Which of a partial value's terms a rank holds."""
        place = self.coordinates[rank]
        return tuple(place[axis] for axis, p in enumerate(self.placements) if p.reduction)

    def __str__(self) -> str:
        sizes = map(str, self.mesh_shape)
        if self.mesh_names:
            sizes = map("{}={}".format, self.mesh_names, self.mesh_shape)
        text = f"[{', '.join(map(str, self.placements))}] on mesh ({', '.join(sizes)})"
        return f"{text}, {self.source}" if self.source else text


def length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def global_index(region: Region, local: list[int]) -> list[int]:
    return [_between(runs, i, i + 1)[0][0] for runs, i in zip(region, local, strict=True)]


def name_runs(runs: Runs) -> str:
    shown = "+".join(f"{start}:{stop}" for start, stop in runs[:4])
    return f"{shown}+..." if len(runs) > 4 else shown or "0:0"


def name_region(region: Region) -> str:
    return f"[{', '.join(map(name_runs, region))}]"


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Piece `index` of `count`, as in torch.chunk: the last pieces can be short or empty."""
    size = -(-length(runs) // count)
    return _between(runs, index * size, (index + 1) * size)


def _between(runs: Runs, first: int, last: int) -> Runs:
    found, passed = [], 0
    for start, stop in runs:
        low, high = max(first - passed, 0), min(last - passed, stop - start)
        if low < high:
            found.append((start + low, start + high))
        passed += stop - start
    return tuple(found)


def _joined(runs: list[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for start, stop in runs:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return tuple(joined)
