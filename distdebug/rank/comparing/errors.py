"""Measures the relative error of pairs of tensors, and of sketches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distdebug.model.measurements import WORST_ERROR
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.recording import sketches
from distdebug.rank.recording.layouts import Pair
from distdebug.rank.recording.sketches import widened

FactorFor = Callable[[float], float]  # turns the factor that would fit best into an allowed one

_CLIPPING_ERROR = 2e-3


class Error(NamedTuple):
    """How far the job's values, divided by `factor`, are from the reference's."""

    relative: float
    factor: float = 1.0
    by_ranks: tuple[tuple[tuple[int, ...], float], ...] = ()
    reference_norm: float = 0.0
    absolute: float = 0.0
    is_sum: bool = False  # of sketches: the pieces fit as the terms of a sum


def no_factor(best: float) -> float:
    return 1.0


def of_pairs(pairs: Sequence[Pair], factor_for: FactorFor = no_factor, floor: float = 0.0) -> Error:
    """Of replicas, the worst counts. `floor` is the least norm that errors are divided by."""
    values = [_comparable(pair.job, pair.reference) for pair in pairs]
    factor = 1.0
    if factor_for is not no_factor:
        both = sum(_dot(job, wanted) for job, wanted in values)
        factor = factor_for(both / (sum(_dot(wanted, wanted) for _, wanted in values) or 1.0))
    gaps = [_gap(job if factor == 1 else job / factor, wanted) for job, wanted in values]
    worst: dict[object, float] = {}
    norms: dict[object, float] = {}
    for pair, gap, (_, wanted) in zip(pairs, gaps, values, strict=True):
        worst[pair.region] = max(worst.get(pair.region, 0.0), gap)
        norms[pair.region] = norms.get(pair.region) or norm(wanted)
    whole = math.hypot(*norms.values())
    scale = max(whole, floor)
    by_ranks = tuple(
        (pair.ranks, _ratio(gap * math.sqrt(len(worst)), scale))
        for pair, gap in zip(pairs, gaps, strict=True)
    )
    gap = math.hypot(*worst.values())
    return Error(_ratio(gap, scale), factor, by_ranks, whole, gap)


def as_clipped(best: float) -> float:
    """Clipping scales all gradients by a norm, whose rounding depends on how they are cut.

    In float32 on a CPU, that is far more than one rounding: 6e-5 in torchtitan's smallest model.
    """
    return best if abs(best - 1) < _CLIPPING_ERROR else 1.0


def _dot(first: Any, second: Any) -> float:
    """Without masks and NaN. A sum is computed in pairs, and so is more exact than a norm."""
    return float((first * second).nan_to_num_(0, 0, 0).sum())


def norm(tensor: Any) -> float:
    """Without masks."""
    torch, values = loaded_torch(), widened(tensor)
    found = float(torch.linalg.vector_norm(values))
    if math.isfinite(found) and found > 1e-15:
        return found
    return float(
        torch.linalg.vector_norm(values.where(values.abs() < sketches.MASK_SIZE, 0).double())
    )


def _comparable(job: Any, wanted: Any) -> tuple[Any, Any]:
    torch = loaded_torch()
    wide = torch.promote_types(torch.promote_types(job.dtype, wanted.dtype), torch.float32)
    wide = wide if wanted.is_floating_point() else torch.float64
    return job.to(wide), wanted.to(wide)


def _gap(job: Any, wanted: Any) -> float:
    """The norm of the difference. Masks, Inf and NaN are equal if both sides have them."""
    gap = float(loaded_torch().linalg.vector_norm(difference := job - wanted))
    if math.isfinite(gap) and gap > 1e-15:
        return gap
    if gap == 0 and not difference.any():
        return 0.0
    are_masks = (job.abs() > sketches.MASK_SIZE) & (wanted.abs() > sketches.MASK_SIZE)
    is_same = (are_masks & (job.sign() == wanted.sign())) | (job.isnan() & wanted.isnan())
    gap = float(loaded_torch().linalg.vector_norm(difference.masked_fill(is_same, 0).double()))
    return math.inf if math.isnan(gap) else gap


def _ratio(gap: float, scale: float) -> float:
    return 0.0 if not gap else min(gap / scale, WORST_ERROR) if scale else WORST_ERROR


Sketched = Sequence[tuple[Any, tuple[int, ...]]]  # each piece's sketch and shape


def of_sketches(
    reference: Sketched, job: Sketched, may_sum: bool, factor_for: FactorFor, floor: float
) -> Error | None:
    """None if the job's pieces do not hold the reference's values a whole number of times."""
    size, total = (sum(math.prod(shape) for _, shape in side) for side in (reference, job))
    shapes = [shape for _, shape in (*reference, *job)]
    if not size or total % size or len(set(map(len, shapes))) > 1:
        return None
    is_uncut = [len(set(sizes)) == 1 for sizes in zip(*shapes, strict=True)]
    uncut = [
        dim
        for dim, is_same in enumerate(is_uncut)
        if is_same and all(math.prod(shape) > shape[dim] for shape in shapes)
    ]

    def sums(side: Sketched) -> Any:
        def own(sketch: Any, shape: tuple[int, ...]) -> Any:
            along = [sketches.sums_along(sketch, shape, dim) for dim in uncut]
            return loaded_torch().cat([sketches.sums_along(sketch, shape, 0).sum().view(1), *along])

        return sum(own(*piece) for piece in side)

    given, wanted, copies = sums(job), sums(reference), total // size
    given_norm, wanted_norm = (
        math.hypot(*(float(s[0]) for s, _ in side)) for side in (job, reference)
    )
    scale = max(wanted_norm, floor)
    sums_scale = max(scale * math.sqrt(1 + len(uncut)), norm(wanted))
    found = []
    # Each copy is a replica, or else some copies are terms of a sum, whose norms say nothing.
    for replicas in (
        n for n in range(copies, 0, -1) if copies % n == 0 and (may_sum or n == copies)
    ):
        own_norm = given_norm / math.sqrt(copies)
        best = own_norm / (wanted_norm or 1.0)
        if replicas < copies:
            best = float(given @ wanted) / replicas / (float(wanted @ wanted) or 1.0)
        factor = factor_for(best)
        error = _ratio(_gap(given / (replicas * factor), wanted), sums_scale)
        if replicas == copies:
            error = max(error, _ratio(abs(own_norm / factor - wanted_norm), scale))
        found.append(Error(error, factor, (), wanted_norm, error * scale, replicas < copies))
    return min(found, key=lambda error: error.relative)
