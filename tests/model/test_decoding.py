"""Typed messages: each survives the wire, and anything of another form is malformed."""

import json
from typing import Any, NamedTuple

import pytest

from distdebug.model import wire
from distdebug.model.decoding import Malformed, decode
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.messages import answers, from_rank, guardian, to_rank
from distdebug.model.rank_setup import RankSetup
from distdebug.model.snapshot import Snapshot

from harness.messages import example, malformed

MODULES = (answers, from_rank, guardian, to_rank)
KINDS = [RankSetup, Snapshot, HangEvidence, *(k for m in MODULES for k in wire.kinds_in(m))]


class Point(NamedTuple):
    x: int
    label: str = ""


@pytest.mark.parametrize(
    ("kind", "value", "decoded"),
    [
        (float, 2, 2),
        (int | None, None, None),
        (Any, {"a": [None]}, {"a": [None]}),
        (list[int], [1, 2], [1, 2]),
        (tuple[int, ...], [1, 2], (1, 2)),
        (Point | None, [1, "a"], Point(1, "a")),
        (dict[str, list[Point]], {"k": [[1, "a"]]}, {"k": [Point(1, "a")]}),
    ],
)
def test_json_becomes_the_annotated_type(kind, value, decoded):
    assert repr(decode(kind, value)) == repr(decoded)  # a plain tuple would equal a Point


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        (int, True, "expected int, and got bool"),
        (bool, 1, "expected bool, and got int"),
        (int, 1.0, "expected int, and got float"),
        (float, True, "expected float, and got bool"),
        (str, None, "expected str, and got NoneType"),
        (int | None, "1", "expected int, and got str"),
        (list[str], "ab", "expected list, and got str"),
        (dict[str, int], {"k": "1"}, "expected int, and got str"),
        (Point, {"x": 1, "label": ""}, "expected list, and got dict"),
        (Point, [1], "a Point has 2 fields, not 1"),
        (Point, [1, "a", 2], "a Point has 2 fields, not 3"),
        (list[Point], [[1, 2]], "expected str, and got int"),
    ],
)
def test_a_value_of_another_form_is_malformed(kind, value, reason):
    with pytest.raises(Malformed) as caught:
        decode(kind, value)
    assert str(caught.value) == reason


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_kind_is_read_back_and_no_faulty_copy_of_it_is(kind):
    sent = example(kind)
    (line,) = wire.Decoder().feed(wire.pack(sent))
    assert repr(wire.unpack(line, [kind])) == repr(sent)
    for fields in malformed(kind):
        with pytest.raises(Malformed):
            wire.unpack(json.loads(wire.encode(kind.__name__, fields=fields)), [kind])


def test_a_sound_message_is_malformed_where_it_is_not_expected():
    line = json.loads(wire.pack(to_rank.GetPulse()))
    with pytest.raises(Malformed, match="no such message is expected here"):
        wire.unpack(line, wire.kinds_in(from_rank))


def test_a_modules_kinds_are_not_those_that_it_imports():
    kinds = wire.kinds_in(answers)
    assert answers.Proceed in kinds and answers.StartDebugger not in kinds
