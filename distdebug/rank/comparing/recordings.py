"""Two recordings side by side: fits one tensor of the job to the reference's, and describes it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from distdebug.model import recording
from distdebug.model.measurements import WORST_ERROR, Measurement, Summary
from distdebug.model.recording import FORWARD, INPUT, Entry
from distdebug.rank.comparing import errors, pairing
from distdebug.rank.comparing.fitting import Fit, Fitter, Rules
from distdebug.rank.comparing.pairing import Grouped, Key
from distdebug.rank.recording import reading, sketches, values
from distdebug.rank.recording.reading import Piece

_TF32_EPSILON = 2.0**-10
_LARGEST_NOISE = 0.25  # more than this says nothing about rounding


class Side:
    """One recording's entries."""

    def __init__(self, folder: str, grouped: Grouped) -> None:
        self.folder, self.grouped = folder, grouped

    def entry(self, key: Key) -> Entry:
        return self.grouped[key][0].entry

    def has_sketch(self, key: Key) -> bool:
        return any(entry.is_sketch for _, entry in self.grouped[key])

    def pieces(self, key: Key) -> list[Piece]:
        return reading.pieces(self.folder, self.grouped[key], [values.DTENSOR])

    def sketches(self, key: Key) -> errors.Sketched:
        found = []
        for rank, entry in self.grouped[key]:
            tensor = reading.load(self.folder, rank, entry)
            sketch = tensor if entry.is_sketch else sketches.of_tensor(tensor)
            found.append((sketch * entry.weight, entry.shape))
        return found

    def typical_value(self, key: Key) -> float:
        """The root mean square of the first piece."""
        rank, entry = self.grouped[key][0]
        tensor = reading.load(self.folder, rank, entry)
        size = float(tensor[0]) if entry.is_sketch else errors.norm(tensor)
        return size / math.sqrt(math.prod(entry.shape) or 1)


class Recordings:
    """Owns the reference's entries, the job's, and those of any perturbed reference."""

    def __init__(self, reference: str, job: str) -> None:
        theirs, own = recording.read(reference), recording.read(job)
        paired = pairing.pair(theirs, own)
        self.reference, self.job = Side(reference, paired.reference), Side(job, paired.job)
        self.keys, self.unpaired = paired.keys, paired.unpaired
        noisy = os.path.join(reference, recording.NOISE_FOLDER)
        self.has_noise = os.path.isdir(noisy)
        self._noisy = Side(noisy, pairing.grouped(recording.read(noisy)) if self.has_noise else {})
        self.sizes = len(theirs), len(own)
        self._ends = [index.end for index in (*theirs, *own)]
        self.has_plain_updates = all(end.plain_updates for end in self._ends)
        dtypes = {e.dtype for index in (*theirs, *own) for e in index.entries if e.phase == FORWARD}
        epsilons = [recording.EPSILONS[each] for each in dtypes if each in recording.EPSILONS]
        epsilons += [_TF32_EPSILON for end in self._ends if end.uses_tf32]
        self.epsilon = max(epsilons, default=recording.EPSILONS["F32"])
        self._fitter = Fitter()
        self._data = self._data_keys()

    def summary(self) -> Summary:
        return Summary(
            self.sizes,
            tuple(f"{key.phase} {key.name} {key.slot}".strip() for key in self.unpaired),
            self.epsilon,
            self.has_noise,
            any(end.dropout_was_off for end in self._ends),
            tuple(dict.fromkeys(name for end in self._ends for name in end.guessed)),
            (self._ends[0].skipped_steps, self._ends[-1].skipped_steps),
        )

    def is_data(self, key: Key) -> bool:
        return key in self._data

    def has_sketch(self, key: Key) -> bool:
        return self.reference.has_sketch(key) or self.job.has_sketch(key)

    def fit(self, key: Key, rules: Rules, remembers: bool = True) -> Fit | None:
        """`remembers` lets a layout that fits be tried first for later tensors."""
        return self._fit(key, self.job, rules, self._fitter if remembers else Fitter())

    def fit_pieces(self, reference: list[Piece], job: list[Piece], rules: Rules) -> Fit | None:
        return self._fitter.fit(reference, job, rules)

    def noise(self, key: Key, floor: float = 0.0) -> float:
        """How far the perturbed reference is from the reference."""
        if key not in self._noisy.grouped or self._noisy.entry(key).dtype not in recording.EPSILONS:
            return 0.0
        fit = self._fit(key, self._noisy, Rules(math.inf, floor=floor), Fitter())
        return 0.0 if fit is None else min(fit.error.relative, _LARGEST_NOISE)

    def describe(
        self, key: Key, error: float, limit: float, by_ranks: Mapping[tuple[int, ...], float]
    ) -> Measurement:
        theirs, own = self.reference.grouped[key], self.job.grouped[key]
        wanted, entry, ranks = theirs[0].entry, own[0].entry, sorted({rank for rank, _ in own})
        off = sorted({rank for some, each in by_ranks.items() if each > limit for rank in some})
        names = {rank: each.name for rank, each in own}
        is_renamed = set(names.values()) != {key.name}
        contents = {tuple(e.checksum for r, e in own if r == rank) for rank in ranks}
        is_whole = all(each.shape == (wanted.whole_shape or wanted.shape) for _, each in own)
        return Measurement(
            key.step,
            key.phase,
            key.name,
            key.slot,
            min(error, WORST_ERROR),
            limit,
            tuple(off or ranks),
            key.nth,
            wanted.parent,
            entry.file,
            entry.line,
            entry.source,
            own_names=tuple(names.get(rank, "?") for rank in range(self.sizes[1])) * is_renamed,
            is_float=entry.dtype in recording.EPSILONS,
            requires_grad=wanted.requires_grad,
            is_data=self.is_data(key),
            is_random=any(each.entry.is_random for each in (*theirs, *own)),
            is_sketch=self.has_sketch(key),
            is_same_on_ranks=len(ranks) > 1 and len(contents) == 1,
            has_uneven_calls=len(set(map(len, contents))) > 1,
            replicas_differ=len(theirs) == 1 and is_whole and len(contents) > 1,
        )

    def _fit(self, key: Key, other: Side, rules: Rules, fitter: Fitter) -> Fit | None:
        if not (self.reference.has_sketch(key) or other.has_sketch(key)):
            return fitter.fit(self.reference.pieces(key), other.pieces(key), rules)
        # A DTensor that is a partial sum says so, and is right in any phase.
        is_dtensor = other.entry(key).sharded_by == values.DTENSOR
        both = self.reference.sketches(key), other.sketches(key)
        error = errors.of_sketches(
            *both, rules.may_sum or is_dtensor, rules.factor_for, rules.floor
        )
        if error is None:
            return None
        ranks = tuple(sorted({rank for rank, _ in other.grouped[key]}))
        return Fit(
            error, "by its sketch", ranks * (error.is_sum and not is_dtensor and len(ranks) > 1)
        )

    def _data_keys(self) -> set[Key]:
        """The inputs that have come from outside the model.

        A pipeline's outermost module is not compared, so there they are a step's first inputs.
        """
        found: set[Key] = set()
        begun: set[int] = set()  # the steps whose first input has been passed
        for key in self.keys:
            entry = self.reference.entry(key)
            is_first = entry.parent is None or key.step not in begun
            if key.phase == INPUT and is_first and not entry.requires_grad:
                found.add(key)
            if key.phase == FORWARD or (key.phase == INPUT and entry.parent is None):
                begun.add(key.step)
        return found
