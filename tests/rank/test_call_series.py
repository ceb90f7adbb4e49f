"""Which calls a rank may make under --check-collectives without asking the launcher."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.model.calls import Call
from distdebug.rank.checks.call_series import Series


def call(letter):
    splits = (1, 2) if letter == "x" else ()
    return Call(letter, "0", (0, 1), sends=splits, receives=splits)


def turns(letters, may_skip=True, series=None):
    series = series or Series()
    return [series.add(call(letter), f"line {letter}", may_skip) for letter in letters]


@pytest.mark.parametrize(
    ("letters", "asked"),
    [
        ("aaaaaa", "aa...."),
        ("abcabcabc", "abca....."),
        ("aaabaaabaaab", "aa.ba......."),
        ("ababacab", "aba..cab"),
        ("axaxax", "ax.x.x"),
    ],
)
def test_a_rank_asks_only_before_calls_that_break_the_pattern(letters, asked):
    pairs = zip(letters, turns(letters), strict=True)
    assert "".join(letter if turn.must_ask else "." for letter, turn in pairs) == asked
    assert all(turn.must_ask for turn in turns(letters, may_skip=False))


def test_a_recall_gives_a_call_that_was_made_unasked_and_makes_a_later_one_ask():
    turns("aaaa", series=(series := Series()))
    assert [series.recall(number) for number in (1, 3, 5)] == [None, (call("a"), "line a"), None]
    assert [turn.must_ask for turn in turns("aaa", series=series)] == [False, True, False]


@given(st.text("abx", max_size=40), st.permutations("abx"), st.booleans())
def test_after_equal_calls_a_different_one_always_makes_the_launcher_look(common, last, may_skip):
    mine, theirs = turns(common + last[0])[-1], turns(common + last[1], may_skip)[-1]
    assert mine.must_ask or (theirs.must_ask and theirs.has_expectation)
    assert theirs.must_ask or (mine.must_ask and mine.has_expectation)
