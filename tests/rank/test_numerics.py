"""Chunked figures against torch's whole-tensor ones, and the rule for a busy GPU."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distdebug
from distdebug.rank.tensors import numerics

NUMBERS = st.sampled_from([0.0, 1.0, -2.5, 7.0, math.nan, math.inf])


@pytest.fixture(scope="module")
def torch():
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numerics, "CHUNK_ELEMENTS", 5)
        yield torch


@given(st.lists(NUMBERS, min_size=24, max_size=24), st.permutations([0, 1, 2]))
def test_figures_do_not_depend_on_chunks_or_strides(torch, numbers, order):
    data = torch.tensor(numbers).reshape(2, 3, 4).permute(order)
    assert max(view.numel() for view in numerics.views(data)) <= 5
    finite = data[data.isfinite()].tolist()
    expected = [min(finite), max(finite), sum(finite) / len(finite)] if finite else [None] * 3
    expected += [data.isnan().sum().item(), data.isinf().sum().item()]
    assert list(numerics.statistics(data, math.inf)) == pytest.approx(expected)
    assert numerics.digests(data, math.inf) == numerics.digests(data.contiguous(), math.inf)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "bool", "complex64"])
def test_one_changed_element_changes_one_digest(torch, dtype):
    before = torch.zeros(12, dtype=getattr(torch, dtype))
    after = before.clone()
    after[7] = 1
    pairs = zip(*(numerics.digests(each, math.inf).chunks for each in (before, after)), strict=True)
    assert [a == b for a, b in pairs] == [True, False, True]


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3), min_size=2))
def test_the_spread_is_the_largest_difference_of_any_pair(torch, versions):
    spread = numerics.Spread(0, torch.tensor(versions[0]))
    gaps = [spread.add(rank, torch.tensor(v))[0] for rank, v in enumerate(versions) if rank]
    expected = max(max(column) - min(column) for column in zip(*versions, strict=True))
    assert max(gaps) == pytest.approx(expected)


def test_layout_outside_a_job(torch, capsys):
    assert "a plain tensor" in distdebug.layout(torch.ones(2))
    assert "float32[2] cpu" in capsys.readouterr().out
