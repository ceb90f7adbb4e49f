"""Finds how one of the job's tensors best fits the reference's, under the rules for its phase."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distdebug.rank.comparing import errors
from distdebug.rank.comparing.errors import Error, FactorFor
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.recording import layouts
from distdebug.rank.recording.layouts import Layout, Pair
from distdebug.rank.recording.reading import Piece
from distdebug.rank.recording.sketches import widened

_REMEMBERED = 4  # layouts for each shape
_UNKNOWN_LAYOUT_ERROR = 0.25


class Rules(NamedTuple):
    """What may explain a difference."""

    good_enough: float  # an error at which the search can end
    may_sum: bool = False
    factor_for: FactorFor = errors.no_factor
    floor: float = 0.0
    may_search: bool = True  # False keeps to the layouts that have fitted before, if there are any


class Fit(NamedTuple):
    """The best fit."""

    error: Error
    layout: str = ""
    summed: tuple[int, ...] = ()
    # Pairs up other pieces of the same shapes in the same way.
    pair_up: Any = None


class Fitter:
    """Owns the layouts that have fitted, which are tried first for tensors of the same shapes."""

    def __init__(self) -> None:
        self._known: dict[object, list[Layout]] = {}

    def fit(self, reference: Sequence[Piece], job: Sequence[Piece], rules: Rules) -> Fit | None:
        """None if the pieces cannot be paired."""
        best: Fit | None = None
        for found in self._fits(reference, job, rules):
            best = found if best is None or found.error.relative < best.error.relative else best
            if best.error.relative <= rules.good_enough:
                break
        # How the reference's own ranks have cut a plain tensor is only a guess.
        is_guess = len({id(p.tensor) for p in reference if p.call == reference[0].call}) > 1
        if best and is_guess and not _are_alike(reference, job):
            return best if best.error.relative < _UNKNOWN_LAYOUT_ERROR else None
        return best

    def _fits(
        self, reference: Sequence[Piece], job: Sequence[Piece], rules: Rules
    ) -> Iterator[Fit]:
        if _are_alike(reference, job):
            error = errors.of_pairs(_directly(reference, job), rules.factor_for, rules.floor)
            yield Fit(error, "as in the reference", (), _directly)
            if len({piece.rank for piece in reference}) > 1 or len(reference) == 1:
                return
        calls = [
            [piece.call for piece in job if piece.rank == rank] for rank in {p.rank for p in job}
        ]
        if any(own != calls[0] for own in calls):
            return
        if len(calls[0]) > 1 and sorted({piece.call for piece in reference}) == calls[0]:
            each = [self.fit(_of_call(reference, n), _of_call(job, n), rules) for n in calls[0]]
            if all(each):
                yield max(filter(None, each), key=lambda fit: fit.error.relative)
        for way in range(len(wholes := _wholes(reference, job))):
            yield from self._with_layouts(wholes[way], way, job, rules)

    def _with_layouts(
        self, whole: Any, way: int, job: Sequence[Piece], rules: Rules
    ) -> Iterator[Fit]:
        shapes = (whole.shape, *((piece.rank, piece.tensor.shape) for piece in job))
        known = self._known.setdefault(shapes, [])
        allowed = [layout for layout in known if rules.may_sum or not layout.summed]
        # A sum is tried last: a tensor of zeros fits as a sum too, and is no evidence of one.
        tried = sorted(allowed, key=lambda layout: bool(layout.summed))

        def candidates() -> Iterator[Layout]:
            yield from tried
            if rules.may_search or not tried:
                found = layouts.likeliest(whole, job, rules.may_sum, rules.factor_for)
                yield from (layout for layout in found if layout not in tried)

        for layout in candidates():
            error = errors.of_pairs(
                layouts.pairs(layout, whole, job), rules.factor_for, rules.floor
            )
            if error.relative <= rules.good_enough:
                known[:] = [layout, *(each for each in known if each != layout)][:_REMEMBERED]
            summed = layouts.summed_ranks(layout, job) if whole.numel() > 1 else ()
            pair_up = functools.partial(_by_layout, layout, way)
            yield Fit(error, layouts.describe(layout), summed, pair_up)


def _are_alike(reference: Sequence[Piece], job: Sequence[Piece]) -> bool:
    """Whether each rank and call has a tensor of the same shape in both runs."""
    return [(*p[:2], p.tensor.shape) for p in reference] == [(*p[:2], p.tensor.shape) for p in job]


def _directly(reference: Sequence[Piece], job: Sequence[Piece]) -> list[Pair]:
    found: dict[object, Pair] = {}
    for theirs, own in zip(reference, job, strict=True):
        pair = Pair(own.tensor, theirs.tensor, (), id(theirs.tensor))
        pair = found.get(key := (id(own.tensor), id(theirs.tensor)), pair)
        found[key] = pair._replace(ranks=(*pair.ranks, own.rank))
    return list(found.values())


def _by_layout(
    layout: Layout, way: int, reference: Sequence[Piece], job: Sequence[Piece]
) -> list[Pair]:
    return layouts.pairs(layout, _wholes(reference, job)[way], job)


def _of_call(pieces: Sequence[Piece], call: int) -> list[Piece]:
    return [piece for piece in pieces if piece.call == call]


def _wholes(reference: Sequence[Piece], job: Sequence[Piece]) -> list[Any]:
    """The reference's tensor. If that has pieces too, each way in which they may make one."""
    torch, first = loaded_torch(), reference[0].tensor
    parts = list({(piece.call, id(piece.tensor)): piece.tensor for piece in reference}.values())
    if all(part is first for part in parts) and first.numel() > 1:
        is_flattened = first.dim() > 1 and all(piece.tensor.dim() == 1 for piece in job)
        found = [first.reshape(-1) if is_flattened else first]
        if len(parts) == 1:
            return found
    else:
        found = []
    for dim in range(first.dim()):
        if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) == 1:
            found.append(torch.cat(parts, dim))
    if len({part.shape for part in parts}) == 1 and (first.is_floating_point() or len(parts) == 1):
        found.append(sum(map(widened, parts)))
    return found
