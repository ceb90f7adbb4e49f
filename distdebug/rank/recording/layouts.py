"""Works out from the values how the ranks' plain tensors make up the reference's tensor.

A layout says how each dimension is cut, and over which ranks the parts are summed. Microbatches
count as one more dimension of the ranks' grid. Only layouts that cover all of the reference are
tried, so ranks that all hold the same half never fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.recording.reading import Piece
from distdebug.rank.recording.sketches import MASK_SIZE, widened

# How one dimension is cut. In PLAIN each rank has one block, which may be uneven or padded.
PLAIN = "plain"
FUSED = "fused"  # the dimension has `number` equal parts, and each is cut: as a fused QKV is
GROUPED = "grouped"  # it has queries, and then keys and values of `number` each on every rank
ZIGZAG = "zigzag"  # each rank has a block from each end, as in context parallelism

_SAMPLES = 16  # for each piece
_MAX_SAMPLED_PIECES = 32
_MAX_TRIED = 20_000
_BEST_KEPT = 6
_PADDING_FOR_EACH_RANK = 128


class Axis(NamedTuple):
    """One dimension of the grid of pieces: piece p has the coordinate p // stride % size."""

    stride: int
    size: int

    def of(self, piece: int) -> int:
        return piece // self.stride % self.size

    def line(self, piece: int) -> range:
        """The pieces that differ from this one only in this coordinate."""
        first = piece - self.of(piece) * self.stride
        return range(first, first + self.size * self.stride, self.stride)


class Cut(NamedTuple):
    """One cut of a dimension. A second cut divides what the first has left."""

    axis: Axis
    style: str
    number: int = 1


class Layout(NamedTuple):
    """How the pieces make up a tensor."""

    cuts: tuple[tuple[Cut, ...], ...]  # for each dimension
    summed: tuple[Axis, ...] = ()


class Pair(NamedTuple):
    """Some of the job's values, and the reference's values that they should equal."""

    job: Any
    reference: Any
    ranks: tuple[int, ...]
    region: object  # equal in the pairs that are replicas of each other


def pairs(layout: Layout, reference: Any, pieces: Sequence[Piece]) -> list[Pair]:
    found: dict[object, Pair] = {}
    for number in range(len(pieces)):
        if any(axis.of(number) for axis in layout.summed):
            continue
        terms = [pieces[each] for each in _terms(layout.summed, number)]
        region = tuple(cut.axis.of(number) for cuts in layout.cuts for cut in cuts)
        key = (region, *(id(term.tensor) for term in terms))
        if key not in found:
            job, part = _sum([term.tensor for term in terms]), reference
            for dim, cuts in enumerate(layout.cuts):
                if cuts:
                    indexes = _indexes(cuts, reference.shape[dim], pieces, dim, number)
                    part, job = _select(part, dim, indexes), job.narrow(dim, 0, len(indexes))
            found[key] = Pair(job, part, (), region)
        ranks = {*found[key].ranks, *(term.rank for term in terms)}
        found[key] = found[key]._replace(ranks=tuple(sorted(ranks)))
    return list(found.values())


def summed_ranks(layout: Layout, pieces: Sequence[Piece]) -> tuple[int, ...]:
    """The first group of ranks whose pieces are summed. Empty if the sum is not over ranks."""
    ranks = sorted({pieces[each].rank for each in _terms(layout.summed, 0)})
    return tuple(ranks) if len(ranks) > 1 else ()


def describe(layout: Layout) -> str:
    cut = [f"cut along dim {dim}" for dim, cuts in enumerate(layout.cuts) if cuts]
    return ", ".join([*cut, *(["summed"] if layout.summed else [])]) or "whole"


def is_cut_from(reference: Any, pieces: Sequence[Piece]) -> bool:
    """Whether the pieces are exact parts of this tensor."""
    return any(
        all(
            pair.job.equal(pair.reference.to(pair.job.dtype))
            for pair in pairs(each, reference, pieces)
        )
        for each in likeliest(reference, pieces, may_sum=False, factor_for=lambda _: 1.0)
    )


def likeliest(
    reference: Any, pieces: Sequence[Piece], may_sum: bool, factor_for: Callable[[float], float]
) -> list[Layout]:
    """The few layouts that fit best at some sampled values. Empty if the shapes allow none.

    `factor_for` turns the factor that would fit best into the one that is allowed.
    """
    torch, axes = loaded_torch(), _axes(pieces)
    if any(piece.tensor.dim() != reference.dim() for piece in pieces):
        return []
    options = [list(_cuts(axes, pieces, dim, size)) for dim, size in enumerate(reference.shape)]
    sums = [(), *((axis,) for axis in axes), *_pairs_of(axes)] if may_sum else [()]
    if len({piece.tensor.shape for piece in pieces}) > 1:
        sums = [each for each in sums if _are_alike(each, pieces)]
    sample = _Sample(reference, pieces)
    scored: list[tuple[float, int, Layout]] = []
    for cuts in itertools.islice(itertools.product(*options), _MAX_TRIED // len(sums)):
        used = [cut.axis for each in cuts for cut in each]
        if not _are_independent(used):
            continue
        wanted, is_inside = sample.of_reference(cuts)
        for summed in (each for each in sums if _are_independent([*used, *each])):
            given = sample.of_job(summed) * is_inside
            factor = factor_for(float(given @ wanted) / (float(wanted @ wanted) or 1.0))
            distance = float(torch.dist(given / factor, wanted))
            scored.append((distance, len(scored), Layout(cuts, summed)))
    return [layout for _, _, layout in sorted(scored)[:_BEST_KEPT]]


class _Sample:
    """The largest values of each piece, which say more than random ones in a sparse tensor."""

    def __init__(self, reference: Any, pieces: Sequence[Piece]) -> None:
        self._reference, self._pieces = reference, pieces
        spread = max(1, len(pieces) // _MAX_SAMPLED_PIECES) | 1
        self._places: dict[int, tuple[Any, ...]] = {}  # by piece: the indexes in each dimension
        for number in range(0, len(pieces), spread):
            if (tensor := pieces[number].tensor).numel():
                sizes = _finite(tensor.reshape(-1)).abs()
                rows = min(_SAMPLES, len(sizes))
                width = len(sizes) // rows
                best = sizes[: rows * width].view(rows, width).argmax(1)
                flat = best + loaded_torch().arange(rows, device="cpu") * width
                steps = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.dim())]
                self._places[number] = tuple(
                    flat // step % size for step, size in zip(steps, tensor.shape, strict=True)
                )
        self._jobs: dict[object, Any] = {}
        self._indexes: dict[object, Any] = {}

    def of_job(self, summed: tuple[Axis, ...]) -> Any:
        if summed not in self._jobs:
            found = [
                _sum(
                    [
                        self._pieces[term].tensor[places].reshape(-1)
                        for term in _terms(summed, number)
                    ]
                )
                for number, places in self._places.items()
            ]
            self._jobs[summed] = _finite(loaded_torch().cat(found)).double()
        return self._jobs[summed]

    def of_reference(self, cuts: tuple[tuple[Cut, ...], ...]) -> tuple[Any, Any]:
        """The values that the samples should have, and which of the samples are not padding."""
        indexes = [self._along(dim, each) for dim, each in enumerate(cuts)]
        if not indexes:
            return _finite(self._reference).double().expand(len(self._places)), 1
        is_inside = loaded_torch().stack(indexes).amin(0) >= 0
        return _finite(self._reference[tuple(indexes)]).double() * is_inside, is_inside

    def _along(self, dim: int, cuts: tuple[Cut, ...]) -> Any:
        if (dim, cuts) not in self._indexes:
            torch, found = loaded_torch(), []
            for number, places in self._places.items():
                own = _indexes(cuts, self._reference.shape[dim], self._pieces, dim, number)
                padded = torch.cat([own, own.new_full([1], -1)])
                found.append(padded[places[dim].clamp(max=len(own))])
            self._indexes[dim, cuts] = torch.cat(found)
        return self._indexes[dim, cuts]


def _finite(values: Any) -> Any:
    """Without NaN and masks, which would hide all other values."""
    values = widened(values)
    return values.where(values.abs() < MASK_SIZE, 0)


def _sum(terms: list[Any]) -> Any:
    if len(terms) == 1:
        return terms[0]
    return sum(terms[1:], widened(terms[0]))


def _terms(summed: Sequence[Axis], piece: int) -> list[int]:
    found = [piece]
    for axis in summed:
        found = [other for each in found for other in axis.line(each)]
    return found


def _axes(pieces: Sequence[Piece]) -> list[Axis]:
    """Every way to take one dimension out of a grid of ranks, and the microbatches."""
    ranks = len({piece.rank for piece in pieces})
    calls = len(pieces) // ranks
    found = [
        Axis(stride * calls, size)
        for size in divisors(ranks)[1:]
        for stride in divisors(ranks // size)
    ]
    return [*found, Axis(1, calls)] if calls > 1 else found


def _pairs_of(axes: list[Axis]) -> list[tuple[Axis, ...]]:
    return [two for two in itertools.combinations(axes, 2) if _are_independent(two)]


def _are_independent(axes: Sequence[Axis]) -> bool:
    """Whether every combination of the coordinates belongs to some piece."""
    ordered = sorted(axes)
    return all(b.stride % (a.stride * a.size) == 0 for a, b in itertools.pairwise(ordered))


def _are_alike(summed: Sequence[Axis], pieces: Sequence[Piece]) -> bool:
    return all(
        pieces[term].tensor.shape == piece.tensor.shape
        for number, piece in enumerate(pieces)
        for term in _terms(summed, number)
    )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _cuts(
    axes: list[Axis], pieces: Sequence[Piece], dim: int, whole: int
) -> Iterator[tuple[Cut, ...]]:
    """The ways in which a dimension may have been cut, the most usual first."""
    sizes = [piece.tensor.shape[dim] for piece in pieces]
    own, is_even = sizes[0], len(set(sizes)) == 1
    if is_even and own == whole:
        yield ()
        return
    for axis in [*axes, Axis(1, 1)]:  # the last is for a dimension that is only padded
        totals = {sum(sizes[each] for each in axis.line(number)) for number in range(len(sizes))}
        padding = min(whole - 1, _PADDING_FOR_EACH_RANK * len(pieces))
        is_microbatches = (
            len(pieces) > 1 and axis == Axis(1, axis.size) and pieces[1].call > pieces[0].call
        )
        if len(totals) == 1 and whole <= min(totals) <= whole + padding * (
            not is_microbatches or axis.size == 1
        ):
            yield (Cut(axis, PLAIN),)
    if not (is_even and own):
        return
    for axis in (axis for axis in axes if axis.size * own == whole):
        yield from ((Cut(axis, FUSED, parts),) for parts in divisors(own)[1:])
        yield from [(Cut(axis, ZIGZAG),)] if own % 2 == 0 else []
        groups = (each for each in range(1, own // 3) if (own - 2 * each) % each == 0)
        yield from ((Cut(axis, GROUPED, each),) for each in groups)
    for two in _pairs_of(axes):
        for outer, inner in (two, two[::-1]) if two[0].size * two[1].size * own == whole else ():
            for first, second in itertools.product((1, own * inner.size), divisors(own)):
                yield Cut(outer, FUSED, first), Cut(inner, FUSED, second)


def _indexes(cuts: Sequence[Cut], whole: int, pieces: Sequence[Piece], dim: int, piece: int) -> Any:
    """Where a piece's values are along a dimension of the reference. Padding has no place."""
    torch = loaded_torch()
    found = torch.arange(whole, device="cpu")
    for axis, style, number in cuts:
        at = axis.of(piece)
        if style == PLAIN:
            sizes = [pieces[each].tensor.shape[dim] for each in axis.line(piece)]
            found = found[sum(sizes[:at]) :][: sizes[at]]
        elif style == FUSED:
            found = found.view(number, axis.size, -1)[:, at].reshape(-1)
        elif style == ZIGZAG:
            found = found.view(2 * axis.size, -1)[[at, -1 - at]].reshape(-1)
        else:
            keys = number * axis.size
            parts = found.split([len(found) - 2 * keys, keys, keys])
            found = torch.cat([part.view(axis.size, -1)[at] for part in parts])
    return found


def _select(tensor: Any, dim: int, indexes: Any) -> Any:
    first = int(indexes[0]) if len(indexes) else 0
    is_block = not len(indexes) or bool((indexes.diff() == 1).all())
    return (
        tensor.narrow(dim, first, len(indexes)) if is_block else tensor.index_select(dim, indexes)
    )
