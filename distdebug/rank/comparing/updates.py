"""Measures one step's updates, which are the differences of the weights before and after it.

Adam turns a gradient's rounding errors into whole steps. So unless the optimizer is plain SGD, only
an update's size is compared, and the weights' drift becomes part of the next step's tolerance.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence, Set
from typing import Any

from distdebug.model import recording
from distdebug.model.measurements import COARSE_EPSILON, Measurement, Tolerance
from distdebug.rank.comparing import errors
from distdebug.rank.comparing.fitting import Fit, Rules
from distdebug.rank.comparing.pairing import Key
from distdebug.rank.comparing.recordings import Recordings
from distdebug.rank.recording.reading import Piece
from distdebug.rank.recording.sketches import widened

_SIZE_TOLERANCE = 0.25  # for one parameter
_MEDIAN_SIZE_TOLERANCE = 0.01  # over all parameters, in float32
_RELIABLE_UPDATE = 1000  # times the rounding of its weight


class Updates:
    """Owns the sums over one step's parameters."""

    def __init__(self, recordings: Recordings, tolerance: Tolerance, noisy: Set[str]) -> None:
        """`noisy` are the parameters whose gradients are nothing but rounding errors."""
        self._recordings, self._tolerance, self._noisy = recordings, tolerance, noisy
        self._found: list[Measurement] = []
        self._ratios: list[tuple[float, int]] = []  # of reliable sizes, with their places above
        self._drift = self._weights = 0.0  # norms

    def add(self, earlier: Key | None, key: Key) -> None:
        """`earlier` has the same parameter's weights before this update."""
        both = self._recordings
        if earlier is None or both.has_sketch(key) or both.has_sketch(earlier):
            both.unpaired.append(key)
            if (fit := both.fit(key, Rules(_SIZE_TOLERANCE))) is not None:
                self._note_drift(fit, fit.error.reference_norm)
            return
        after = both.reference.pieces(key), both.job.pieces(key)
        theirs = _changes(both.reference.pieces(earlier), after[0])
        own = _changes(both.job.pieces(earlier), after[1])
        # The update shows its layout better than the weights do, which may be all ones.
        rules = Rules(_SIZE_TOLERANCE, factor_for=errors.as_clipped)
        fit = both.fit_pieces(theirs, own, rules) if theirs and own else None
        if fit is None:
            both.unpaired.append(key)
            return
        regions = {pair.region: pair.reference for pair in fit.pair_up(*after)}
        weight_norm = math.hypot(*map(errors.norm, regions.values()))
        self._note_drift(fit, weight_norm)
        self._judge(key, fit, fit.pair_up(theirs, own), weight_norm)

    def conclude(self) -> list[Measurement]:
        found = self._found
        if any(each.is_wrong for each in found):
            return found
        if self._ratios and self._recordings.epsilon < COARSE_EPSILON:
            ratio, at = statistics.median_low(self._ratios)
            if abs(ratio - 1) > _MEDIAN_SIZE_TOLERANCE:
                wrong = found[at]._replace(error=abs(ratio - 1), tolerance=_MEDIAN_SIZE_TOLERANCE)
                return [wrong if index == at else each for index, each in enumerate(found)]
        self._tolerance.note_step(self._drift / (self._weights or 1.0))
        return found

    def _note_drift(self, fit: Fit, weight_norm: float) -> None:
        scaled = (fit.error.factor - 1) * fit.error.reference_norm
        self._drift = math.hypot(self._drift, fit.error.absolute, scaled)
        self._weights = math.hypot(self._weights, weight_norm)

    def _judge(self, key: Key, fit: Fit, pairs: Sequence[Any], weight_norm: float) -> None:
        # An update is seen only as the difference of two rounded weights.
        epsilon = recording.EPSILONS.get(self._recordings.job.entry(key).dtype, 0.0)
        rounding, is_noisy = 2 * epsilon * weight_norm, key.name in self._noisy
        scale = max(fit.error.reference_norm, rounding) or fit.error.absolute or 1.0
        ratios = {}
        for pair in pairs:
            own, wanted = errors.norm(pair.job), errors.norm(pair.reference)
            share = scale / math.sqrt(len({each.region for each in pairs}))
            ratios[pair.ranks] = 1 + (own - wanted) / max(wanted, share)
        ratio = max(ratios.values(), key=lambda each: abs(each - 1))
        if self._recordings.has_plain_updates and not is_noisy:
            error, limit = fit.error.absolute / scale, self._tolerance.limit + rounding / scale
            by_ranks = dict(fit.error.by_ranks)
        else:
            error, limit = (
                0.0 if is_noisy else abs(ratio - 1),
                _SIZE_TOLERANCE + rounding / scale / 4,
            )
            by_ranks = {ranks: abs(each - 1) for ranks, each in ratios.items()}
        if not is_noisy and fit.error.reference_norm > _RELIABLE_UPDATE * rounding:
            self._ratios.append((ratio, len(self._found)))
        found = self._recordings.describe(key, error, limit, by_ranks)
        self._found.append(found._replace(factor=ratio, layout=fit.layout))


def _changes(before: Sequence[Piece], after: Sequence[Piece]) -> list[Piece]:
    """Each rank's update. Empty if the weight's shape or ranks have changed."""
    if [(p.rank, p.tensor.shape) for p in before] != [(p.rank, p.tensor.shape) for p in after]:
        return []
    made: dict[tuple[int, int], Any] = {}
    found = []
    for old, new in zip(before, after, strict=True):
        if (key := (id(old.tensor), id(new.tensor))) not in made:
            made[key] = widened(new.tensor) - widened(old.tensor)
        found.append(new._replace(tensor=made[key]))
    return found
