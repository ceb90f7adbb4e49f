"""Measures every paired tensor, in order, with only one tensor's pieces in memory at a time.

Four rules keep the search for a layout from explaining a bug away:

1. Some rank must hold each part of the reference.
2. The gradients of activations may carry a factor, but the same one throughout a step.
3. At the optimizer's step, a gradient may be neither a partial sum nor scaled.
4. A partial sum is marked, so that diagnosis/first_difference.py can blame it for what follows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from distdebug.model.measurements import Measurement, Tolerance
from distdebug.model.recording import BACKWARD, EPSILONS, GRADIENT, UPDATE, WEIGHTS
from distdebug.rank.comparing import errors
from distdebug.rank.comparing.errors import FactorFor
from distdebug.rank.comparing.fitting import Fit, Rules
from distdebug.rank.comparing.pairing import Key
from distdebug.rank.comparing.recordings import Recordings
from distdebug.rank.comparing.updates import Updates
from distdebug.rank.recording import layouts

_MAX_SEARCHES_AFTER_ERRORS = 8
_SUM_FACTOR_ERROR = 0.05
# An attention key's bias has a true gradient of 0, so that its healthy error is over 100%. A
# gradient's error is therefore measured against at least this share of its module's largest.
_TINY_GRADIENT = 0.25
_NOISY_GRADIENT = 0.01  # of that share


class Comparison:
    """Owns the tolerance as it grows along the run, and what the rules must remember."""

    def __init__(self, recordings: Recordings) -> None:
        self._both = both = recordings
        self._tolerance = Tolerance(both.epsilon, both.has_noise, len(set(both.sizes)) == 1)
        self._factors: dict[int, float] = {}  # of the activations' gradients, by step
        self._wrong_in_a_row = 0
        self._noisy: set[str] = set()  # parameters whose last gradients were only rounding errors
        self._last_weights: dict[str, Key] = {}

    def measurements(self) -> Iterator[Measurement]:
        for _, group in itertools.groupby(self._both.keys, lambda key: key.step):
            keys = list(group)
            for key in keys:
                if key.phase == WEIGHTS:
                    yield from self._measure_weight(key)
                elif key.phase not in (GRADIENT, UPDATE):
                    yield from self._noted(self._measure_activation(key))
            # The gradients share one tolerance, since clipping spreads an error over all of them.
            yield from self._noted(
                self._measure_gradients([k for k in keys if k.phase == GRADIENT])
            )
            updates = Updates(self._both, self._tolerance, self._noisy)
            for key in (key for key in keys if key.phase == UPDATE):
                updates.add(self._last_weights.get(key.name), key)
                self._last_weights[key.name] = key
            yield from updates.conclude()

    def _noted(self, found: list[Measurement]) -> list[Measurement]:
        for each in found:
            self._tolerance.note(each)
        return found

    def _measure_weight(self, key: Key) -> list[Measurement]:
        """Before any step, weights of one dtype must be equal. Later ones have drifted apart."""
        self._last_weights[key.name] = key
        dtypes = {side.entry(key).dtype for side in (self._both.reference, self._both.job)}
        is_exact = len(dtypes) == 1 and not self._both.has_sketch(key)
        rounding = 0.0 if is_exact else 8 * max(EPSILONS.get(each, 0.0) for each in dtypes)
        found = self._measure(key, Rules(self._tolerance.limit if key.step else rounding), True)
        return [] if found is None else [found[1]]

    def _measure_activation(self, key: Key) -> list[Measurement]:
        entry = self._both.reference.entry(key)
        is_float = entry.dtype in EPSILONS
        self._tolerance.note_noise(self._both.noise(key))
        rules = Rules(self._tolerance.limit if is_float else 0.0, may_sum=is_float)
        if key.phase == BACKWARD and key.step in self._factors:
            factor = self._factors[key.step]
            rules = rules._replace(factor_for=errors.no_factor if factor == 1 else lambda _: factor)
        elif key.phase == BACKWARD or (is_float and math.prod(entry.shape) == 1):
            rules = rules._replace(factor_for=self._simple_factors(key))
        if (found := self._measure(key, rules, self._is_searching)) is None:
            return [self._both.describe(key, math.inf, 0.0, {})] if self._both.is_data(key) else []
        fit, measurement = found
        if key.phase == BACKWARD and not measurement.is_wrong and fit.error.reference_norm:
            self._factors.setdefault(key.step, fit.error.factor)
        elif key.phase == BACKWARD and measurement.is_wrong and self._is_searching:
            measurement = self._with_forbidden_fit(key, measurement, rules)
        return [measurement]

    @property
    def _is_searching(self) -> bool:
        """Once all is wrong, no layout will fit, and the errors are wanted only for the plot."""
        return self._wrong_in_a_row < _MAX_SEARCHES_AFTER_ERRORS

    def _simple_factors(self, key: Key) -> FactorFor:
        """A loss, and so each gradient, may be a sum or a mean over ranks and microbatches."""
        sides = (self._both.reference, self._both.job)
        calls = (len({entry.call for _, entry in side.grouped[key]}) for side in sides)
        multiple = math.prod((*self._both.sizes, *calls))
        divisors = layouts.divisors(multiple)
        ratios = {a / b for a in divisors for b in divisors}

        def nearest(best: float) -> float:
            if not 0 < best < math.inf:
                return 1.0
            loss_scale = 2.0 ** round(math.log2(best))
            return min((*ratios, loss_scale), key=lambda option: abs(math.log(option / best)))

        return nearest

    def _measure_gradients(self, keys: list[Key]) -> list[Measurement]:
        sizes = {key: self._both.reference.typical_value(key) for key in keys}
        largest: dict[str, float] = {}
        for key, size in sizes.items():
            module = key.name.rpartition(".")[0]
            largest[module] = max(largest.get(module, 0.0), size)
        floors, self._noisy = {}, set()
        for key, size in sizes.items():
            entry = self._both.reference.entry(key)
            least = _TINY_GRADIENT * largest[key.name.rpartition(".")[0]]
            floors[key] = least * math.sqrt(math.prod(entry.whole_shape or entry.shape))
            self._noisy |= (
                {key.name}
                if size < least * max(_NOISY_GRADIENT, 16 * self._both.epsilon)
                else set()
            )
            self._tolerance.note_noise(self._both.noise(key, floors[key]))
        found = []
        for key in keys:
            rules = Rules(self._tolerance.limit, factor_for=errors.as_clipped, floor=floors[key])
            if (measured := self._measure(key, rules, True)) is not None:
                each = measured[1]
                found.append(self._with_forbidden_fit(key, each, rules) if each.is_wrong else each)
        return found

    def _with_forbidden_fit(self, key: Key, wrong: Measurement, rules: Rules) -> Measurement:
        """A fit that the rules forbid is the diagnosis: it is right if summed, or if scaled."""
        if math.prod(self._both.reference.entry(key).shape) == 1:
            return wrong  # some factor fits any single number
        # Clipping scales all gradients a little when one of them is wrong.
        near = max(rules.good_enough, wrong.error / 10)
        free = rules._replace(good_enough=near, may_sum=True, factor_for=lambda best: best or 1.0)
        fit = self._both.fit(key, free, remembers=False)
        if fit is None or fit.error.relative > near:
            return wrong
        # Replicas that each rank has scaled in its own way fit as a sum too, with some odd factor.
        usual = self._factors.get(key.step, 1.0) if key.phase == BACKWARD else 1.0
        ratios = (fit.error.factor / usual / terms for terms in (1, len(fit.summed) or 1))
        if fit.summed and all(abs(ratio - 1) > _SUM_FACTOR_ERROR for ratio in ratios):
            return wrong
        return wrong._replace(summed=fit.summed, factor=fit.error.factor)

    def _measure(self, key: Key, rules: Rules, may_search: bool) -> tuple[Fit, Measurement] | None:
        if (fit := self._both.fit(key, rules._replace(may_search=may_search))) is None:
            self._both.unpaired += [] if self._both.is_data(key) else [key]
            return None
        error = fit.error
        found = self._both.describe(key, error.relative, rules.good_enough, dict(error.by_ranks))
        self._wrong_in_a_row = self._wrong_in_a_row + 1 if found.is_wrong else 0
        # The best layout of a tensor that fits none is arbitrary.
        return fit, found if found.is_wrong else found._replace(
            layout=fit.layout, summed=fit.summed
        )
