"""An expression's collective starts only when its whole group is about to start the same."""

import pytest

from distdebug.model.calls import Call
from distdebug.model.messages.answers import Permission
from distdebug.mux.console.collective_guard import CollectiveGuard

GO, CANCELLED = Permission(True), None
PAIR = Call("all_reduce", "pair", (0, 1), "[2]", "float32", "SUM")
WORLD = PAIR._replace(group="world", members=(0, 1, 2))
OTHER_PAIR = PAIR._replace(group="other", members=(2, 3))
SEND = Call("send", "", (0, 1))
BUSY = (
    "rank 1 is in one of the program's own collectives, which it would pair with; "
    "step the other ranks past that first"
)


def refused(reason, name="all_reduce"):
    return Permission(False, f"{name} is refused: {reason}")


class Expression:
    def __init__(self, ranks, stopped=None):
        self.guard = CollectiveGuard(set(ranks), set(stopped or ranks))
        self.answers = {}

    def propose(self, rank, call, is_quiet=True, count=0):
        def answer(permission=None):
            assert rank not in self.answers, "it was answered twice"
            self.answers[rank] = permission

        self.guard.propose(rank, call, is_quiet, count, answer)


@pytest.mark.parametrize(
    ("stopped", "call", "answer"),
    [
        ([0, 1, 2], WORLD, refused("it needs rank 2 too; use `all:`")),
        ([0, 1], WORLD, refused("it needs rank 2 too; rank 2 is not stopped in this session")),
        (
            [0, 1, 2],
            SEND._replace(members=(0, 2)),
            refused("it needs rank 2 too; use `all:`", "send"),
        ),
        ([0, 1], SEND, GO),
    ],
)
def test_what_is_decided_without_the_others(stopped, call, answer):
    expression = Expression([0, 1], stopped)
    expression.propose(0, call)
    assert expression.answers == {0: answer}


@pytest.mark.parametrize(
    ("second", "answer"),
    [
        ({}, GO),
        ({"count": None}, GO),
        ({"count": 4}, refused(BUSY)),
        ({"count": 2}, refused(BUSY.replace("rank 1", "rank 0"))),
        ({"is_quiet": False}, refused(BUSY)),
        (
            {"call": PAIR._replace(shapes="[3]")},
            refused(
                "the ranks disagree on the shape (rank 1 has all_reduce(float32[3], op=SUM); "
                "rank 0 has all_reduce(float32[2], op=SUM))"
            ),
        ),
        (
            {"call": PAIR._replace(group="twin")},
            Permission(False, "refused: the ranks use different groups"),
        ),
    ],
)
def test_both_ranks_get_one_answer_when_the_last_arrives(second, answer):
    expression = Expression([0, 1])
    expression.propose(0, PAIR, count=3)
    assert expression.answers == {}
    expression.propose(1, **{"call": PAIR, "count": 3, **second})
    assert expression.answers == {0: answer, 1: answer}


@pytest.mark.parametrize("leaves_first", [True, False])
def test_a_rank_that_ends_its_expression_refuses_those_that_need_it(leaves_first):
    expression = Expression([0, 1])
    steps = [lambda: expression.guard.leave(1), lambda: expression.propose(0, PAIR)]
    for step in steps if leaves_first else reversed(steps):
        step()
    assert expression.answers == {0: refused("rank 1 did not start it")}
    assert not expression.guard.is_over
    expression.guard.leave(0)
    assert expression.guard.is_over


def test_each_group_is_decided_alone():
    expression = Expression(range(4))
    for rank, call in [(0, PAIR), (2, OTHER_PAIR), (1, PAIR)]:
        expression.propose(rank, call)
    assert expression.answers == {0: GO, 1: GO}
    expression.guard.leave(3)
    assert expression.answers == {0: GO, 1: GO, 2: refused("rank 3 did not start it")}


def test_an_expression_can_run_one_collective_after_another():
    expression = Expression([0, 1])
    for count in range(2):
        expression.propose(0, PAIR, count=count)
        assert expression.answers == {}
        expression.propose(1, PAIR, count=count)
        assert expression.answers == {0: GO, 1: GO}
        expression.answers.clear()


def test_cancelling_releases_the_waiting_ranks_once_and_starts_nothing():
    expression = Expression(range(3))
    expression.propose(0, WORLD)
    expression.propose(1, WORLD)
    expression.guard.cancel()
    expression.guard.leave(2)
    assert expression.answers == {0: CANCELLED, 1: CANCELLED}
