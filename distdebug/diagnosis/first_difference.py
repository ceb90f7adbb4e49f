"""Decides from the measurements of two recordings whether they differ, and where they first do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from distdebug.model.measurements import COARSE_EPSILON, Measurement, Summary
from distdebug.model.recording import BACKWARD, FORWARD, GRADIENT, INPUT, LOSS, UPDATE, WEIGHTS

SAME, DIFFERS, NOT_COMPARABLE = "same", "differs", "not_comparable"
# Why two runs are not comparable.
OTHER_WEIGHTS, OTHER_DATA, RANDOMNESS, GUESSED, NOTHING_PAIRED = range(1, 6)

_UNKNOWN_LAYOUT_ERROR = 0.25  # values in the wrong places give an error of about 1.4
_SMALL_ERROR = 0.01  # one flipped ReLU or router can give this much in float32
_WITHIN_WORST = 10.0


class Verdict(NamedTuple):
    """The result of a comparison."""

    kind: str
    first: Measurement | None = None  # the tensor that is to blame
    module: str = ""
    phase: str = ""
    why: int = 0  # for NOT_COMPARABLE
    shown_by: Measurement | None = None  # the wrong tensor, if `first` is a partial sum before it
    others: tuple[str, ...] = ()  # parameters that are about as wrong as the first
    set_aside: tuple[Measurement, ...] = ()  # tensors that match no layout, and harm nothing


def judge(measurements: Sequence[Measurement], summary: Summary) -> Verdict:
    set_aside: list[Measurement] = []
    verdict = Verdict(SAME)
    for _, group in itertools.groupby(measurements, lambda each: each.step):
        step = list(group)
        results = {(each.phase, each.is_wrong) for each in step if _is_result(each)}
        set_aside += [each for each in step if _is_harmless(each, results)]
        kept = [each for each in step if not _is_harmless(each, results)]
        if any(each.is_wrong for each in kept):
            verdict = _blame(kept)
            break
    if verdict.kind == SAME and not any(
        each.phase not in (WEIGHTS, INPUT) for each in measurements
    ):
        verdict = Verdict(NOT_COMPARABLE, why=NOTHING_PAIRED)
    if verdict.kind == DIFFERS and summary.guessed and verdict.phase != WEIGHTS:
        verdict = verdict._replace(kind=NOT_COMPARABLE, why=GUESSED)
    return verdict._replace(set_aside=tuple(set_aside))


def needs_noise(summary: Summary, verdict: Verdict) -> bool:
    """Whether a perturbed run of the reference could change the verdict."""
    if summary.has_noise or verdict.phase == WEIGHTS or verdict.why not in (0, GUESSED):
        return False
    if summary.epsilon > COARSE_EPSILON:
        return True
    wrong = verdict.shown_by or verdict.first
    return wrong is not None and wrong.error < _SMALL_ERROR


def _is_harmless(tensor: Measurement, results: set[tuple[str, bool]]) -> bool:
    """Whether a tensor is far off though all that the step has computed from it is right.

    It is then cut in a way that is not known, or scaled on purpose. `results` has the phase of
    each of the step's results, and whether that result is wrong.
    """
    if not tensor.is_wrong or tensor.phase not in (INPUT, FORWARD, BACKWARD) or tensor.is_data:
        return False
    if tensor.error < _UNKNOWN_LAYOUT_ERROR or _is_result(tensor):
        return False
    phases = (GRADIENT, UPDATE) if tensor.phase == BACKWARD else (FORWARD, LOSS, GRADIENT, UPDATE)
    return {is_wrong for phase, is_wrong in results if phase in phases} == {False}


def _is_result(tensor: Measurement) -> bool:
    return tensor.phase in (LOSS, GRADIENT, UPDATE) or (
        tensor.phase == FORWARD and tensor.parent is None
    )


def _blame(step: list[Measurement]) -> Verdict:
    at = next(index for index, each in enumerate(step) if each.is_wrong)
    first = step[at]
    if first.phase == WEIGHTS:
        wrong = [each for each in step if each.phase == WEIGHTS and each.is_wrong]
        if parted := [each for each in wrong if each.replicas_differ]:
            return _of_parameters(parted[0], parted)
        return _of_parameters(first, wrong)._replace(kind=NOT_COMPARABLE, why=OTHER_WEIGHTS)
    if first.phase in (GRADIENT, UPDATE):
        # Clipping spreads one gradient's error to all the others, at a smaller size.
        wrong = [each for each in step if each.phase == first.phase and each.is_wrong]
        worst = max(each.error for each in wrong)
        blamed = [each for each in wrong if each.error * _WITHIN_WORST >= worst]
        return _of_parameters(next((each for each in blamed if each.summed), blamed[0]), blamed)
    if first.is_data or first.is_random:
        module = first.parent if first.phase == INPUT and first.is_random else first.name
        why = OTHER_DATA if first.is_data else RANDOMNESS
        return Verdict(NOT_COMPARABLE, first, module or "", first.phase, why)
    if (partial := _first_partial(step[:at], first)) is not None:
        return _of_module(partial)._replace(shown_by=first)
    return _of_module(first)


def _of_parameters(first: Measurement, all_wrong: list[Measurement]) -> Verdict:
    others = tuple(each.name for each in all_wrong if each is not first)
    return Verdict(DIFFERS, first, first.name, first.phase, others=others)


def _first_partial(earlier: list[Measurement], wrong: Measurement) -> Measurement | None:
    """A missing all_reduce looks like a healthy partial sum, until the sum is used unreduced."""
    found = None
    for each in reversed(earlier):
        if (each.phase == BACKWARD) != (wrong.phase == BACKWARD):
            break
        is_side_input = each.phase == INPUT and not (each.requires_grad or each.summed)
        if each.summed and (found is None or each.summed == found.summed):
            found = each
        elif not is_side_input:
            break
    return found


def _of_module(tensor: Measurement) -> Verdict:
    """A tensor that no module has just made is the work of the code that calls the module."""
    is_callers = tensor.phase == INPUT and tensor.is_float
    is_callers |= tensor.phase == BACKWARD and tensor.slot.startswith("output")
    if is_callers and tensor.parent:
        return Verdict(
            DIFFERS, tensor, tensor.parent, FORWARD if tensor.phase == INPUT else BACKWARD
        )
    return Verdict(DIFFERS, tensor, tensor.name, tensor.phase)
