"""The rules of --check-nan that need no torch: how values are followed, and a scaler's skips."""

import itertools
from types import SimpleNamespace

import pytest

from distdebug.model.non_finite import COMPUTED, CONSTANT, DATA, UNINITIALIZED, UNSEEN
from distdebug.rank.checks import nan_flow
from distdebug.rank.checks.loss_scale import Skips
from distdebug.rank.checks.nan_flow import HAS_MINUS_INF, HAS_NAN, HAS_PLUS_INF, Memory, Region

_orders = itertools.count()


def site(name):
    return SimpleNamespace(name=name, order=next(_orders))


def part(region, start, stop):
    return region._replace(start=start, stop=stop)


def made(name, flags, *inputs, how=COMPUTED, into=None):
    region = into or Region(Memory(), 0, 16, True)
    nan_flow.written(flags, region, site(name), inputs, how)
    return region


def story(region):
    span = nan_flow.worst([region])
    return span and [(event.kind, event.site.name, event.how) for event in span.events]


def test_a_nan_remembers_the_inf_that_it_came_from():
    inf = made("add", HAS_PLUS_INF, made("exp", HAS_PLUS_INF))
    nan = made("mean", HAS_NAN, made("mul", HAS_NAN, inf))
    assert story(nan) == [("Inf", "exp", COMPUTED), ("NaN", "mul", COMPUTED)]


def test_an_overflow_is_blamed_before_an_earlier_mask():
    for mask in (made("fill", HAS_MINUS_INF, how=CONSTANT), made("log", HAS_MINUS_INF)):
        scores = made("add", HAS_PLUS_INF | HAS_MINUS_INF, mask, made("matmul", HAS_PLUS_INF))
        assert story(scores) == [("Inf", "matmul", COMPUTED)]


def test_the_parts_of_a_bucket_are_followed_apart():
    bucket = Region(Memory(), 0, 16, True)
    made("copy", HAS_NAN, made("div", HAS_NAN), into=part(bucket, 0, 8))
    made("copy", 0, into=part(bucket, 4, 16))
    assert story(bucket) == [("NaN", "div", COMPUTED)] and story(part(bucket, 4, 16)) is None
    made("zero", 0, into=part(bucket, 0, 4))
    assert bucket.memory.spans == []


def test_a_strided_write_does_not_clear_what_lies_between_its_elements():
    region = made("div", HAS_NAN)
    made("zero", 0, into=region._replace(is_dense=False))
    assert story(region) == [("NaN", "div", COMPUTED)]


@pytest.mark.parametrize("how", [DATA, UNINITIALIZED])
def test_values_that_arrive_are_blamed_on_their_arrival(how):
    table = Region(Memory(), 0, 16, True)
    nan_flow.arrived(table, how, site("from_numpy"))
    nan_flow.found(0, part(table, 0, 8), site("add"))
    assert story(table) is None
    assert story(made("index", HAS_NAN, table, how=UNSEEN)) == [("NaN", "from_numpy", how)]
    nan_flow.found(HAS_NAN, part(table, 8, 16), site("add"))
    assert story(table) == [("NaN", "from_numpy", how)]


def test_a_weight_that_unseen_code_has_changed_is_blamed_on_its_gradient():
    weight = Region(Memory(), 0, 16, True)
    nan_flow.found(HAS_NAN, weight, site("the weights"), [made("div", HAS_NAN)])
    assert story(weight) == [("NaN", "div", COMPUTED)]


@pytest.mark.parametrize(
    ("scales", "while_running", "at_end"),
    [
        ([2**16, 2**15, 2**14, 2**13, 2**12], False, False),  # the usual search
        ([8, 4, 2, 1, 0.5, 0.25], False, True),  # a large loss may yet be stepped on
        ([8, 4, 2, 1, 0.5, 0.25, 0.25], False, False),
        ([0.5, 0.5, 0.25, 0.125, 0.0625], False, True),
        ([256, 256, 32, 4, 0.5], True, True),
        ([2.0**-n for n in range(16)], True, True),
        ([2**16 * 0.99**n for n in range(51)], True, True),
    ],
)
def test_when_skips_are_endless(scales, while_running, at_end):
    skips = Skips()
    for before, after in itertools.pairwise(scales):
        skips.note_update(before, after)
    assert (skips.are_endless(False), skips.are_endless(True)) == (while_running, at_end)
