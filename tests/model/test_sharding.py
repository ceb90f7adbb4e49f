"""Offsets against torch's own, and the drawings."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.model.sharding import Placement, Sharding, global_index, length
from distdebug.rank.tensors.layout import draw

from harness.versions import needs_torch


def sharding(shape, mesh, *placements, rank=0):
    return Sharding(shape, placements, mesh, tuple(range(math.prod(mesh))), rank)


@st.composite
def shardings(draw, split_factors):
    shape = tuple(draw(st.lists(st.integers(0, 13), max_size=4)))
    mesh = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    choices = [Placement(), Placement(reduction="sum")]
    choices += [Placement(dim, factor) for dim in range(len(shape)) for factor in split_factors]
    return sharding(shape, mesh, *(draw(st.sampled_from(choices)) for _ in mesh))


def torchs(placement):
    from torch.distributed.tensor.placement_types import Partial, Replicate, Shard, _StridedShard

    if placement.dim is None:
        return Partial() if placement.reduction else Replicate()
    if placement.split_factor > 1:
        return _StridedShard(placement.dim, split_factor=placement.split_factor)
    return Shard(placement.dim)


@needs_torch(2, 10, reason="has these functions elsewhere")
@given(shardings(split_factors=[1]))
def test_shapes_and_offsets_are_torchs(case):
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    for rank, place in case.coordinates.items():
        shape, offsets = _compute_local_shape_and_global_offset(
            case.shape, case.mesh_shape, list(place), list(map(torchs, case.placements))
        )
        region = case.region(rank)
        assert tuple(map(length, region)) == shape
        if all(region):
            assert tuple(runs[0][0] for runs in region) == offsets


@needs_torch(2, 10, reason="has no _StridedShard there")
@given(shardings(split_factors=[1, 2, 3]))
def test_every_element_is_where_torchs_own_cuts_put_it(case):
    import torch

    whole = torch.arange(math.prod(case.shape)).reshape(case.shape)
    for rank, place in case.coordinates.items():
        theirs, ours, region = whole, whole, case.region(rank)
        for placement, count, index in zip(case.placements, case.mesh_shape, place, strict=True):
            if placement.dim is not None:
                theirs = torchs(placement)._split_tensor(theirs, count, with_padding=False)[0][
                    index
                ]
        for dim, runs in enumerate(region):
            indices = [index for run in runs for index in range(*run)]
            ours = ours.index_select(dim, torch.tensor(indices, dtype=torch.long))
        assert ours.flatten().tolist() == theirs.flatten().tolist()
        if ours.numel():
            last = global_index(region, [size - 1 for size in ours.shape])
            assert whole[tuple(last)] == ours.flatten()[-1]


@given(shardings(split_factors=[1, 2]))
def test_any_sharding_can_be_drawn_and_names_this_rank_or_its_emptiness(case):
    text = draw(case)
    assert ("this is rank 0" in text) == all(case.region(0))
    assert ("nothing" in text) == any(not all(case.region(rank)) for rank in case.ranks)


DRAWINGS = {
    sharding((5,), (4,), Placement(0), rank=1): """\
dim 0    0:2      2:4      4:5
      +--------+--------+--------+
      | rank 0 | rank 1 | rank 2 |
      +--------+--------+--------+
[0:2]  shape [2]  rank 0
[2:4]  shape [2]  rank 1  <- this is rank 1
[4:5]  shape [1]  rank 2
rank 3 holds nothing""",
    sharding((), (2,), Placement(reduction="avg")): """\
[]  shape []  avg over ranks 0-1  <- this is rank 0
Partial: no rank has the true values until the terms are reduced""",
    sharding((), (2,), Placement(), rank=5): """\
[]  shape []  ranks 0-1, a copy each
this is rank 5, which is outside the mesh""",
    sharding((4,), (2,), Placement(0, split_factor=2)): """\
dim 0    0:1      1:2      2:3      3:4
      +--------+--------+--------+--------+
      | rank 0 | rank 1 | rank 0 | rank 1 |
      +--------+--------+--------+--------+
[0:1+2:3]  shape [2]  rank 0  <- this is rank 0
[1:2+3:4]  shape [2]  rank 1""",
}


@pytest.mark.parametrize("case", DRAWINGS, ids=str)
def test_drawings(case):
    assert draw(case) == DRAWINGS[case]


def test_a_third_cut_dimension_gets_a_grid_for_each_slice():
    text = draw(sharding((2, 2, 2), (2, 2, 2), Placement(0), Placement(1), Placement(2)))
    second = text.partition("dim 0 at 1:2")[2]
    assert "dim 1  0:1 | rank 4 | rank 5 |" in second
    assert "dim 1  1:2 | rank 6 | rank 7 |" in second
