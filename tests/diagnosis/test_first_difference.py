"""Which tensor `diff` blames, and how large an error may be."""

import pytest

from distdebug.diagnosis import diff_text, first_difference
from distdebug.diagnosis.first_difference import DIFFERS, NOT_COMPARABLE, SAME, judge
from distdebug.model.measurements import Measurement, Summary, Tolerance

FP32, BF16 = 2.0**-23, 2.0**-7
SUMMARY = Summary((1, 2), (), FP32, has_noise=False)
SUM = {"summed": (0, 1)}


def tensor(phase, name, error=0.0, slot="output", **facts):
    facts = {"parent": "block" if name else None, "requires_grad": True, **facts}
    return Measurement(0, phase, name, slot, error, 1e-5, **facts)


RIGHT_END = [tensor("forward", ""), tensor("loss", ""), tensor("gradient", "up.weight")]
WRONG_END = [each._replace(error=0.1) for each in RIGHT_END]


@pytest.mark.parametrize(
    ("tensors", "kind", "module", "phase"),
    [
        ([tensor("forward", "down", **SUM), *RIGHT_END], SAME, "", ""),
        ([tensor("forward", "up", 1e-3), *RIGHT_END], DIFFERS, "up", "forward"),
        # A partial sum is blamed for the error that follows it, but not for a later one.
        ([tensor("forward", "down", **SUM), *WRONG_END], DIFFERS, "down", "forward"),
        (
            [tensor("forward", "down", **SUM), tensor("forward", "norm"), *WRONG_END],
            DIFFERS,
            "",
            "forward",
        ),
        # No module has made these tensors, so the calling module's own code has.
        ([tensor("input", "proj", 0.1, "input 0"), *WRONG_END], DIFFERS, "block", "forward"),
        (
            [*RIGHT_END[:2], tensor("backward", "qkv", 0.1), WRONG_END[2]],
            DIFFERS,
            "block",
            "backward",
        ),
        ([tensor("input", "pos", 0.5, is_float=False), *WRONG_END], DIFFERS, "pos", "input"),
        # A tensor that is far off, and has changed nothing, is cut in an unknown way.
        ([tensor("forward", "experts", 1.4), *RIGHT_END], SAME, "", ""),
        ([tensor("forward", "experts", 1.4), *WRONG_END], DIFFERS, "experts", "forward"),
        # Clipping spreads a little of one gradient's error to the others.
        (
            [*RIGHT_END[:2], tensor("gradient", "a", 0.01), tensor("gradient", "b", 0.7)],
            DIFFERS,
            "b",
            "gradient",
        ),
        (
            [tensor("weights", "a", 1), tensor("weights", "b", 1, replicas_differ=True)],
            DIFFERS,
            "b",
            "weights",
        ),
        ([tensor("weights", "a", 1), *WRONG_END], NOT_COMPARABLE, "a", "weights"),
        ([tensor("input", "", 1, is_data=True), *RIGHT_END], NOT_COMPARABLE, "", "input"),
        (
            [tensor("forward", "drop", 1, is_random=True), *WRONG_END],
            NOT_COMPARABLE,
            "drop",
            "forward",
        ),
        ([tensor("weights", "a")], NOT_COMPARABLE, "", ""),
    ],
)
def test_what_is_blamed(tensors, kind, module, phase):
    verdict = judge(tensors, SUMMARY)
    assert (verdict.kind, verdict.module, verdict.phase) == (kind, module, phase)


@pytest.mark.parametrize(
    ("epsilon", "error", "is_needed"),
    [(FP32, 0, False), (FP32, 1e-3, True), (FP32, 0.1, False), (BF16, 0, True)],
)
def test_when_a_perturbed_run_is_needed(epsilon, error, is_needed):
    summary = SUMMARY._replace(epsilon=epsilon)
    verdict = judge([tensor("forward", "", error)], summary)
    assert first_difference.needs_noise(summary, verdict) == is_needed
    assert not first_difference.needs_noise(summary._replace(has_noise=True), verdict)


def passes(tolerance, *errors):
    found = []
    for error in errors:
        measured = tensor("forward", "", error)._replace(tolerance=tolerance.limit)
        tolerance.note(measured)
        found.append(not measured.is_wrong)
    return found


def test_an_error_may_grow_but_not_jump():
    assert passes(Tolerance(FP32, False, False), 1e-6, 1e-5, 1e-3) == [True, True, False]


def test_the_effects_of_a_bug_do_not_raise_the_tolerance():
    creeping = [0.012 * 1.5**n for n in range(4)]
    assert passes(Tolerance(BF16, True, False), *creeping) == [True] * 4
    assert passes(Tolerance(BF16, True, False), 0.5, *creeping) == [
        False,
        True,
        False,
        False,
        False,
    ]


def test_noise_and_a_steps_drift_raise_it():
    tolerance = Tolerance(BF16, True, False)
    tolerance.note_noise(0.05)
    assert passes(tolerance, 0.09) == [True]
    tolerance = Tolerance(FP32, False, False)
    tolerance.note_step(1e-4)
    assert passes(tolerance, 1e-3) == [True]


@pytest.mark.parametrize(
    ("factor", "advice"),
    [(4, "a mean"), (0.5, "a mean"), (0.995, "clipping"), (0.003, "clipping"), (0, "clipping")],
)
def test_only_a_whole_factor_suggests_a_sum_for_a_mean(factor, advice):
    scaled = tensor("gradient", "up.weight", 0.1, factor=factor, ranks=(0, 1))
    assert advice in diff_text._what_is_wrong(scaled, "Its gradient", 2)
