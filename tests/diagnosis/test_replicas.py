"""Which ranks hold replicas, and why they have parted."""

import pytest

from distdebug.diagnosis import replicas_text
from distdebug.diagnosis.replicas import Replicas
from distdebug.diagnosis.replicas_text import Evidence
from distdebug.model.replicas import NO_SYNC, NOT_COMPARED, Checksums, Parameter, Start

RANKS = (0, 1, 2, 3)
WEIGHT, BIAS = Parameter("up.weight", ""), Parameter("up.bias", "", is_constant=True)
NORM, SHARED = Parameter("norm.weight", "", is_constant=True), Parameter("pos.weight", "")
UNDER_DDP = WEIGHT._replace(holders=RANKS)


def reports(*weights, gradients=None, start=None, **by_rank):
    """Each parameter's checksums are a word, with one letter for each rank."""

    def sums(words, rank):
        return tuple({"-": None, "?": NOT_COMPARED}.get(w[rank], ord(w[rank])) for w in words)

    return {
        rank: Checksums(
            *(0, 0, 0, 3, "train.py:9", sums(weights, rank), sums(gradients or weights, rank)),
            settings={"lr": by_rank.get("lr", "1111")[rank]},
            backwards=int(by_rank.get("backwards", "1111")[rank]),
            ddp=by_rank.get("ddp", ""),
            start=start,
        )
        for rank in RANKS
    }


def begun(starts, lr="1111", **facts):
    replicas, start = Replicas(), Start("SGD", tuple(starts), **facts)
    return replicas, replicas.begin(reports(*starts.values(), start=start, lr=lr))


def parted(replicas, *weights, **options):
    found = replicas.compare(reports(*weights, **options))
    return {each.name: each.sides for each in found}


def test_unmarked_shards_are_listed_and_their_own_replicas_are_still_compared():
    replicas, differences = begun({WEIGHT: "abab"})
    assert (differences, replicas.shards) == ([], ["up.weight"])
    assert parted(replicas, "cdcd") == {}
    assert parted(replicas, "efeg") == {"up.weight": [[1], [3]]}


def test_marked_replicas_must_start_equal():
    replicas, differences = begun({UNDER_DDP: "aaab"})
    assert [each.sides for each in differences] == [[[0, 1, 2], [3]]] and not replicas.shards


def test_marked_shards_are_compared_only_with_the_same_part():
    replicas, given = Replicas(), reports("abab")
    for rank in RANKS:
        start = Start("SGD", (UNDER_DDP._replace(part=str(rank % 2)),))
        given[rank] = given[rank]._replace(start=start)
    assert replicas.begin(given) == [] and parted(replicas, "cdce") == {"up.weight": [[1], [3]]}


def test_a_constant_beside_a_shard_is_judged_by_its_first_change():
    replicas, _ = begun({WEIGHT: "abab", BIAS: "0000", NORM: "1111", SHARED: "pppp"})
    assert parted(replicas, "abab", "0000", "1111", "pppp") == {}  # the learning rate is zero
    assert parted(replicas, "cdcd", "xyxy", "2222", "qqqq") == {}
    assert replicas.constant_shards == ["up.bias"]
    assert list(parted(replicas, "efef", "xyzy", "3434", "rrrr")) == ["up.bias", "norm.weight"]


@pytest.mark.parametrize(
    ("starts", "facts"),
    [
        ({WEIGHT: "abcd", NORM: "1111"}, {}),  # four separate models
        ({WEIGHT: "aaaa", NORM: "1111"}, {"has_transfers": True}),  # four stages with one seed
    ],
)
def test_ranks_that_share_nothing_may_differ_in_everything(starts, facts):
    replicas, differences = begun(starts, lr="1234", **facts)
    assert differences == [] and parted(replicas, "efgh", "2345", lr="1234") == {}
    assert replicas.constant_shards == (["norm.weight"] if replicas.shards else [])


@pytest.mark.parametrize(
    ("facts", "gradients", "is_found"),
    [({}, "abbb", True), ({"may_reduce": True}, "abbb", False), ({}, "?ab?", False)],
)
def test_gradients_alone_count_only_if_they_should_be_reduced(facts, gradients, is_found):
    replicas, _ = begun({UNDER_DDP: "aaaa"}, **facts)
    assert bool(parted(replicas, "cccc", gradients=[gradients])) == is_found


@pytest.mark.parametrize(
    ("step", "reason", "culprits"),
    [
        ({"lr": "1121"}, "the optimizer's lr is 1 on ranks 0-1,3, and 2 on rank 2", [2]),
        ({"backwards": "1101"}, "rank 2 has skipped a backward", [2]),
        ({"backwards": "1121"}, "the ranks have taken different numbers of steps; rank 2", [2]),
        ({"gradients": ["gg-g"]}, "up.weight got no gradient on rank 2", [2]),
        ({"ddp": NO_SYNC}, "DDP reduced nothing in this backward: the step's last", [2]),
        ({"gradients": ["gggg"]}, "the gradients and settings are equal", [2]),
        ({}, "the gradients differ; is an all_reduce missing?", [2]),
    ],
)
def test_the_reason(step, reason, culprits):
    replicas, _ = begun({UNDER_DDP: "aaaa"})
    given = reports("bbcb", **step)
    starts = dict.fromkeys(RANKS, Start("SGD", (UNDER_DDP,)))
    evidence = Evidence(given, starts, dict.fromkeys(RANKS, 1))
    parting = replicas_text.of_differences(replicas.compare(given), evidence)
    assert parting.headline.startswith(f"the replicas parted at step 3: {reason}")
    assert parting.culprits == culprits
