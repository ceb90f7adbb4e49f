"""Which values count as different across ranks, and how that is put."""

import pytest

from distdebug.diagnosis.differences import Gap, compare
from distdebug.diagnosis.differences_text import MAX_LISTED, describe, report_on_module, summarize
from distdebug.model.leaves import BUFFER, GRADIENT, MODE, PARAMETER, UNPLACED, Leaf

BY_HAND = "note: if the script shards these by hand, check each dim and type"


def leaf(content, path="", **fields):
    return Leaf(path, str(content), str(content), **fields)


def unread(reason, path="", **fields):
    return Leaf(path, "?", unread=reason, **fields)


def shard(content, part, mesh=(0, 1), form="Shard(0)", **fields):
    return leaf(content, part=part, mesh=mesh, form=form, **fields)


def findings(*values):
    """Each value is a rank's: its leaves, or one leaf."""
    return compare({r: [v] if isinstance(v, Leaf) else v for r, v in enumerate(values)})


def on_two_meshes(**fields):
    """Two meshes hold the same two parts, and disagree on the first."""
    places = [("a", "0", (0, 1)), ("b", "1", (0, 1)), ("c", "0", (2, 3)), ("b", "1", (2, 3))]
    return [shard(*place, **fields) for place in places]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([leaf(1), leaf(1)], "same: 1"),
        ([Leaf("", "at 0x1", "equal"), Leaf("", "at 0x2", "equal")], "same: at 0x1"),
        ([Leaf("", "alike", "a"), Leaf("", "alike", "b")], "differs between rank 0 and rank 1"),
        ([leaf(1), leaf(2)], "differs between rank 0 and rank 1: rank 0 has 1; rank 1 has 2"),
        ([leaf(1), leaf(2), leaf(1)], "differs on rank 1: rank 1 has 2; ranks 0,2 have 1"),
        (
            [leaf(n) for n in range(5)],
            "differs on every rank: rank 0 has 0; rank 1 has 1; rank 2 has 2; rank 3 has 3; ...",
        ),
        ([leaf(1), leaf(1), []], "differs on rank 2: rank 2 has no such value; ranks 0-1 have 1"),
        ([leaf(1, role=PARAMETER), []], "only on rank 0"),
        ([leaf(1), unread("too large")], "not compared: too large, on rank 1"),
        ([unread("pending on rank 2")] * 2, "pending on rank 2"),
        ([[leaf("list"), leaf(1, "[0]")], unread("too deep")], "not compared: too deep, on rank 1"),
        ([shard("a", "0"), shard("b", "1")], "sharded: Shard(0)"),
        ([shard(n, str(n), form="Partial", is_partial=True) for n in (0, 1)], "partial: Partial"),
        (
            [shard("a", "0"), shard("b", "0")],
            "differs between rank 0 and rank 1 (replicas, which must be equal): "
            "rank 0 has a; rank 1 has b",
        ),
        (
            [shard("a", "0"), shard("a", "0", form="Shard(1)")],
            "differs between rank 0 and rank 1: rank 0 has Shard(0); rank 1 has Shard(1)",
        ),
        (on_two_meshes(), "sharded: Shard(0)"),
        (on_two_meshes(role=GRADIENT, is_partial=True), "partial: Shard(0)"),
        (
            on_two_meshes(role=PARAMETER),
            "differs between rank 0 and rank 2: rank 0 has a; rank 2 has c",
        ),
    ],
)
def test_one_value(values, text):
    (finding,) = findings(*values)
    assert describe(finding) == summarize([finding]) == text


@pytest.mark.parametrize(
    ("position", "is_measured", "words"),
    [([1, 2], True, "0.5 at [1, 2]"), ([], True, "0.5"), ([3], False, "at least 0.5 at [3]")],
)
def test_the_largest_difference(position, is_measured, words):
    (finding,) = findings(Leaf("", "tensor", "a"), Leaf("", "tensor", "b"))
    finding.gap, finding.is_measured = Gap(0.5, position, {0: "1.0", 1: "1.5"}), is_measured
    assert describe(finding) == (
        "differs between rank 0 and rank 1: "
        f"largest difference {words} (1.0 on rank 0, 1.5 on rank 1)"
    )


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        ([leaf(1, ".a")], [leaf(1, ".a")], "same"),
        (
            [leaf(1, ".a"), leaf(1, ".b")],
            [leaf(2, ".a"), leaf(2, ".b")],
            "differs in .a (and 1 more) between rank 0 and rank 1: rank 0 has 1; rank 1 has 2",
        ),
        (
            [shard("a", "0", path=".a"), leaf(1, ".b")],
            [shard("b", "1", path=".a"), unread("too large", ".b")],
            "same, apart from these parts: 1 sharded, "
            "1 unknown (.b: not compared: too large, on rank 1)",
        ),
    ],
)
def test_a_value_with_parts(first, second, text):
    assert summarize(findings([leaf("box"), *first], [leaf("box"), *second])) == text


def weight(content, path=".w", **fields):
    return leaf(content, path, role=PARAMETER, **fields)


def differs(path):
    return f"  m{path} differs between rank 0 and rank 1: rank 0 has 0; rank 1 has 1"


@pytest.mark.parametrize(
    ("module", "lines"),
    [
        (
            lambda rank: [leaf(True, ".training", role=MODE, has_content=False)],
            ["nothing compared on ranks 0-1: it has no tensors"],
        ),
        (
            lambda rank: [weight(1), leaf(None, ".w.grad", role=GRADIENT)],
            ["same on ranks 0-1: 1 equal"],
        ),
        (
            lambda rank: [weight(1, f".stage{rank}")],
            [
                "nothing compared on ranks 0-1: 2 on some ranks only",
                "  m.stage0: only on rank 0",
                "  m.stage1: only on rank 1",
            ],
        ),
        (
            lambda rank: [weight(1), unread("too large", ".v", role=PARAMETER)],
            [
                "no difference found on ranks 0-1: 1 equal, 1 not read",
                "  m.v: not compared: too large",
            ],
        ),
        (
            lambda rank: [weight(rank, form="flat", part=f"{UNPLACED} {rank}")],
            [
                "nothing compared on ranks 0-1: 1 sharded; no two ranks hold the same part",
                "note: some shards do not say who has their replicas, so none were compared",
            ],
        ),
        (
            lambda rank: [
                leaf(rank, ".n.running_mean", role=BUFFER),
                weight(rank, ".split", shape=[2, 4]),
                leaf(rank, ".split.grad", role=GRADIENT),
                weight(1),
                leaf(rank, ".w.grad", role=GRADIENT),
            ],
            [
                "4 differences on ranks 0-1:",
                *map(differs, [".w.grad", ".n.running_mean", ".split", ".split.grad"]),
                "the others: 1 equal",
                f"{BY_HAND} `shard split dim=0`",
                "note: under DDP, BatchNorm's statistics differ until the next forward",
            ],
        ),
        (
            lambda rank: [leaf(rank, f".w{n}.grad", role=GRADIENT) for n in range(MAX_LISTED + 2)],
            [
                f"{MAX_LISTED + 2} differences on ranks 0-1:",
                *(differs(f".w{n}.grad") for n in range(MAX_LISTED)),
                "  and 2 more",
            ],
        ),
        (
            lambda rank: [weight(1), leaf(1, ".w.grad", role=GRADIENT, nan=3, inf=1)],
            [
                "no difference found on ranks 0-1: 2 equal, but:",
                "  m.w.grad holds 3 NaN and 1 Inf on ranks 0-1",
            ],
        ),
        (
            lambda rank: [leaf(1, ".mask", role=BUFFER, inf=6)],
            ["same on ranks 0-1: 1 equal", "  m.mask holds 6 Inf on ranks 0-1"],
        ),
        (
            lambda rank: [
                weight(1),
                shard("a", str(rank), path=".twin", role=PARAMETER, should_be_unique=True),
                shard("a", str(rank), path=".zeros", role=PARAMETER),
            ],
            [
                "no difference found on ranks 0-1: 1 equal, 2 sharded, but:",
                "  m.twin has bit-identical shards on ranks 0-1, as if they had one seed",
            ],
        ),
        (
            lambda rank: [leaf(rank, f".layers.{n}.w.grad", role=GRADIENT) for n in (3, 7, 8)],
            [
                "3 differences on ranks 0-1:",
                "  m.layers.*.w.grad (3 times: 3,7-8) differs between rank 0 and rank 1; "
                "in the first, rank 0 has 0; rank 1 has 1",
            ],
        ),
        (
            lambda rank: [
                weight(rank, shape=[2, 2], is_under_ddp=True),
                leaf(rank, ".cache", role=BUFFER),
            ],
            ["2 differences on ranks 0-1:", differs(".w"), differs(".cache")],
        ),
        (
            lambda rank: [weight(rank, ".layers.0.w", stage=str(rank))],
            ["nothing compared on ranks 0-1: 1 with no peer"],
        ),
        (
            lambda rank: [weight(1, has_content=False, shape=[0])],
            ["nothing compared on ranks 0-1: 1 without data"],
        ),
    ],
)
def test_a_module(module, lines):
    assert report_on_module("m", findings(module(0), module(1)), {0: {}, 1: {}}) == lines


def transformer(part, layers=32):
    """The leaves of a model of width 8 that is cut by hand. Ranks with one `part` hold the same."""
    cut = {"wqkv": [12, 8], "wo": [8, 4], "w1": [8, 8], "w2": [8, 8]}
    leaves = [weight("whole", ".norm.weight", shape=[8])]
    for at in (f".layers.{number}" for number in range(layers)):
        leaves += [weight(part, f"{at}.{name}.weight", shape=cut[name]) for name in cut]
        leaves += [leaf(part, f"{at}.{name}.weight.grad", role=GRADIENT) for name in cut]
        leaves.append(leaf(part, f"{at}.k_cache", role=BUFFER, shape=[1, 2, 16, 4]))
    return leaves


def test_a_model_cut_by_hand_gets_four_lines_and_the_commands_for_it():
    lines = report_on_module("m", findings(transformer(0), transformer(1)), {0: {}, 1: {}})
    assert lines[0] == "288 differences on ranks 0-1:"
    assert "m.layers.*.wo.weight (32 times: 0-31)" in lines[1] and "128 gradients" in lines[1]
    assert lines[2:] == [
        "the others: 1 equal",
        f"{BY_HAND} `shard wqkv.weight,w1.weight dim=0` and "
        "`shard wo.weight,w2.weight,*.k_cache dim=1`",
    ]


def test_the_commands_name_the_mesh_dimension_along_which_ranks_differ():
    meshes = {
        rank: {"dp": [rank % 2, rank % 2 + 2], "tp": [rank & 2, rank | 1]} for rank in range(4)
    }
    found = findings(*(transformer(rank % 2, layers=1) for rank in range(4)))
    assert report_on_module("m", found, meshes)[-1].count(" over tp`") == 2


@pytest.mark.parametrize(
    ("bug", "gap"),
    [
        (
            lambda rank: [
                weight(rank, ".ln.weight", shape=[8]),
                weight(rank, ".ln.bias", shape=[8]),
            ],
            None,
        ),
        (
            lambda rank: [
                weight(1, ".wo.weight", shape=[8, 4]),
                weight(rank, ".wo.bias", shape=[8]),
            ],
            None,
        ),
        (lambda rank: [weight(rank, ".fc.weight", shape=[4, 8], magnitude=1.0)], 0.001),
        (
            lambda rank: [
                weight(rank, ".a", shape=[4, 8]),
                shard("ab"[rank], str(rank), path=".b", role=PARAMETER),
            ],
            None,
        ),
    ],
    ids=["a norm", "the bias of a whole weight", "replicas that drift", "beside marked shards"],
)
def test_no_command_is_offered_that_would_hide_a_bug(bug, gap):
    found = findings(bug(0), bug(1))
    found[0].gap = gap and Gap(gap, [0], {0: "1.0", 1: "1.001"})
    lines = report_on_module("m", found, {0: {}, 1: {}})
    assert "differs" in lines[1] and "`shard" not in "".join(lines)


@pytest.mark.parametrize(
    ("contents", "groups", "text"),
    [
        ("aabb", "0011", "same within each group: ranks 0-1 have a; ranks 2-3 have b"),
        ("aabc", "0011", "differs between rank 2 and rank 3: rank 2 has b; rank 3 has c"),
        ("ab", "01", "not compared: no two of the stopped ranks are in one group"),
    ],
)
def test_ranks_are_compared_within_their_groups(contents, groups, text):
    values = {rank: [leaf(content)] for rank, content in enumerate(contents)}
    assert summarize(compare(values, dict(enumerate(groups)))) == text


def a_dict(*keys):
    root = leaf("dict", has_content=False, key_order=f"{''.join(keys)} {', '.join(keys)}")
    return [root, *(leaf(1, f"[{key}]") for key in keys)]


def test_a_dict_with_its_keys_in_another_order_is_noted():
    assert summarize(findings(a_dict("a", "b"), a_dict("b", "a"))) == (
        "same; it has its keys in another order (rank 0 has a, b; rank 1 has b, a)"
    )
    assert "order" not in summarize(findings(a_dict("a", "b"), a_dict("a", "c")))


def test_a_container_of_shards_is_not_called_the_same():
    values = ([leaf("list", has_content=False), shard(n, str(n), path="[0]")] for n in (0, 1))
    assert summarize(findings(*values)) == "nothing compared: 1 sharded"
