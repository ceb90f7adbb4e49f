"""Which values count as different across ranks, and how that is put."""

import pytest

from distdebug.diagnosis.differences import Gap, compare
from distdebug.diagnosis.differences_text import MAX_LISTED, describe, report_on_module, summarize
from distdebug.model.leaves import BUFFER, GRADIENT, MODE, PARAMETER, UNPLACED, Leaf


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
            lambda rank: [leaf(True, ".training", role=MODE)],
            ["same on ranks 0-1: it has no tensors"],
        ),
        (
            lambda rank: [weight(1), leaf(None, ".w.grad", role=GRADIENT)],
            ["same on ranks 0-1: 1 equal"],
        ),
        (
            lambda rank: [weight(1, f".stage{rank}")],
            [
                "no difference found on ranks 0-1: 2 on some ranks only",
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
                "same on ranks 0-1: 1 sharded",
                "note: some shards do not say who has their replicas, so none were compared",
            ],
        ),
        (
            lambda rank: [
                leaf(rank, ".mean", role=BUFFER),
                weight(rank, ".split"),
                leaf(rank, ".split.grad", role=GRADIENT),
                weight(1),
                leaf(rank, ".w.grad", role=GRADIENT),
            ],
            [
                "4 differences on ranks 0-1:",
                *map(differs, [".w.grad", ".mean", ".split", ".split.grad"]),
                "the others: 1 equal",
                "note: any parameter that the script shards by hand is meant to differ",
                "note: under DDP, BatchNorm's statistics differ until the next forward",
            ],
        ),
        (
            lambda rank: [leaf(rank, f".{n}.grad", role=GRADIENT) for n in range(MAX_LISTED + 2)],
            [
                f"{MAX_LISTED + 2} differences on ranks 0-1:",
                *(differs(f".{n}.grad") for n in range(MAX_LISTED)),
                "  and 2 more",
            ],
        ),
    ],
)
def test_a_module(module, lines):
    assert report_on_module("m", findings(module(0), module(1)), [0, 1]).splitlines() == lines
