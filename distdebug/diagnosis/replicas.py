"""Decides which ranks hold replicas of an optimizer's parameters, and when those have parted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distdebug.model.ranks import group_ranks, sides_by
from distdebug.model.replicas import NOT_COMPARED, Checksums, Parameter, Start

WEIGHT, GRADIENT, SETTING = "weight", "gradient", "setting"


class Difference(NamedTuple):
    """One thing on which ranks disagree."""

    name: str  # a parameter's path, or a setting
    what: str
    sides: list[list[int]]  # the ranks by what they hold, the largest group first
    is_marked: bool = True  # something other than their equal start says that they are replicas


@dataclass
class _Copies:
    """One parameter on the ranks that have held the same values so far."""

    path: str
    indexes: dict[int, int]  # by rank: the parameter's position in the optimizer
    is_marked: bool
    is_constant: bool  # all its elements started equal
    # For a parameter that may be equal only by its initial value: the checksum of that value.
    undecided: int | None = None


@dataclass
class Replicas:
    """The replicas of one optimizer's parameters. `begin` finds them, and `compare` checks them."""

    shards: list[str] = field(default_factory=list)  # unmarked parameters that differ at the start
    # In a model with such shards: the constants that the last step made differ for the first time.
    constant_shards: list[str] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)  # those that share a parameter with another
    holders: set[int] = field(default_factory=set)  # those that marks say must have this optimizer
    _copies: list[_Copies] = field(default_factory=list)
    _alike: list[list[int]] = field(default_factory=list)  # ranks whose settings must agree
    _may_reduce: bool = False

    def begin(self, reports: Mapping[int, Checksums]) -> list[Difference]:
        starts = {rank: each.start for rank, each in sorted(reports.items()) if each.start}
        self._may_reduce = any(start.may_reduce for start in starts.values())
        same_part: dict[tuple[str, str], dict[int, int]] = {}
        for rank, start in starts.items():
            for index, parameter in enumerate(start.parameters):
                same_part.setdefault((parameter.path, parameter.part), {})[rank] = index
                self.holders.update(parameter.holders)
        differences: list[Difference] = []
        classes = []
        for (path, _), indexes in same_part.items():
            sums = {rank: reports[rank].weights[index] for rank, index in indexes.items()}
            described = {rank: starts[rank].parameters[index] for rank, index in indexes.items()}
            for holders, ranks in group_ranks({r: p.holders for r, p in described.items()}).items():
                if holders and len(sides := sides_by(ranks, sums.get)) > 1:
                    differences.append(Difference(path, WEIGHT, sides))
            equal = sides_by(indexes, sums.get)
            if len(equal) > 1 and not described[equal[0][0]].holders:
                self.shards.append(path)
            classes += [(described[ranks[0]], ranks, indexes, sums[ranks[0]]) for ranks in equal]
        doubts = {rank: _doubtful(start, set(self.shards)) for rank, start in starts.items()}
        for parameter, ranks, indexes, checksum in classes:
            own = {rank: indexes[rank] for rank in ranks}
            undecided = checksum if doubts[ranks[0]](parameter) else None
            is_marked, is_constant = bool(parameter.holders), parameter.is_constant
            self._copies.append(_Copies(parameter.path, own, is_marked, is_constant, undecided))
        self._copies = [copies for copies in self._copies if len(copies.indexes) > 1]
        self._find_alike(starts)
        return differences + self._settings(reports)

    def compare(self, reports: Mapping[int, Checksums]) -> list[Difference]:
        """What differs after a step. Gradients alone count only if they must have been reduced."""
        differences: list[Difference] = []
        kept = []
        self.constant_shards = []
        for copies in self._copies:
            indexes = {rank: index for rank, index in copies.indexes.items() if rank in reports}
            weights = {rank: reports[rank].weights[index] for rank, index in indexes.items()}
            gradients = {rank: reports[rank].gradients[index] for rank, index in indexes.items()}
            gradients = {} if NOT_COMPARED in gradients.values() else gradients
            if copies.undecided is not None:
                both = {rank: (weights[rank], gradients.get(rank)) for rank in indexes}
                sides = sides_by(both, both.get)
                kept += _decided(copies, sides, weights)
                if len(sides) > 1 and self.shards and copies.is_constant:
                    self.constant_shards.append(copies.path)
                continue
            kept.append(copies)
            for what, sums in ((WEIGHT, weights), (GRADIENT, gradients)):
                if len(set(sums.values())) > 1:
                    sides = sides_by(sums, sums.get)
                    differences.append(Difference(copies.path, what, sides, copies.is_marked))
        self._copies = kept
        if self._may_reduce and not any(each.what == WEIGHT for each in differences):
            differences = []
        return differences + self._settings(reports)

    def are_known_to_share(self, rank: int, other: int) -> bool:
        if {rank, other} <= self.holders:
            return True
        return any({rank, other} <= c.indexes.keys() for c in self._copies if c.undecided is None)

    def _find_alike(self, starts: Mapping[int, Start]) -> None:
        """Ranks that train parts of one model have the same settings. Those of a sweep do not."""
        self.ranks = self.holders | {rank for each in self._copies for rank in each.indexes}
        sure = (each.indexes for each in self._copies if each.undecided is None)
        models = {
            rank: (starts[rank].optimizer, *(each.path for each in starts[rank].parameters))
            for rank in sorted(self.holders.union(*sure) & starts.keys())
        }
        self._alike = list(group_ranks(models).values())

    def _settings(self, reports: Mapping[int, Checksums]) -> list[Difference]:
        differences = []
        for ranks in self._alike:
            settings = {rank: reports[rank].settings for rank in ranks if rank in reports}
            for name in dict.fromkeys(name for own in settings.values() for name in own):
                values = {rank: own.get(name) for rank, own in settings.items()}
                if len(sides := sides_by(values, values.get)) > 1:
                    differences.append(Difference(name, SETTING, sides))
        return differences


def _doubtful(start: Start, shards: set[str]) -> Callable[[Parameter], bool]:
    """Which of a rank's parameters may be shards or another stage's, though they start equal."""
    sharded_modules = {path.rpartition(".")[0] for path in shards}
    varied = [each.path for each in start.parameters if not each.is_constant]
    shares_none = bool(varied) and shards.issuperset(varied)

    def is_doubtful(parameter: Parameter) -> bool:
        if parameter.holders:
            return False
        # A column-parallel layer's zero bias is cut as its weight is.
        is_beside_shard = parameter.path.rpartition(".")[0] in sharded_modules
        may_be_shard = is_beside_shard or shares_none or parameter.is_master
        return start.has_transfers or (parameter.is_constant and may_be_shard)

    return is_doubtful


def _decided(copies: _Copies, sides: list[list[int]], weights: Mapping[int, int]) -> list[_Copies]:
    """The ranks that still agree once the parameter has first changed hold replicas."""
    found = []
    for ranks in sides:
        undecided = copies.undecided if weights[ranks[0]] == copies.undecided else None
        if len(ranks) > 1:
            indexes = {rank: copies.indexes[rank] for rank in ranks}
            found.append(replace(copies, indexes=indexes, undecided=undecided))
    return found
