"""An expression's collective starts only when its whole group is about to start the same."""

import pytest

from distdebug.model.calls import Call
from distdebug.mux.ballots import Ballot

GO, CANCELLED = {"go": True}, {}
PAIR = Call("all_reduce", "pair", (0, 1), "[2]", "float32", "SUM")
WORLD = PAIR._replace(group="world", members=(0, 1, 2))
OTHER_PAIR = PAIR._replace(group="other", members=(2, 3))
SEND = Call("send", "", (0, 1))
BUSY = (
    "rank 1 is in one of the program's own collectives, which it would pair with; "
    "step the other ranks past that first"
)


def refused(reason, name="all_reduce"):
    return {"reason": f"{name} is refused: {reason}"}


class Vote:
    def __init__(self, ranks, stopped=None):
        self.ballot = Ballot(set(ranks), set(stopped or ranks))
        self.answers = {}

    def propose(self, rank, call, is_quiet=True, count=0):
        def answer(**verdict):
            assert rank not in self.answers, "it was answered twice"
            self.answers[rank] = verdict

        self.ballot.propose(rank, call, is_quiet, count, answer)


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
    vote = Vote([0, 1], stopped)
    vote.propose(0, call)
    assert vote.answers == {0: answer}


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
            {"reason": "refused: the ranks use different groups"},
        ),
    ],
)
def test_both_ranks_get_one_answer_when_the_last_arrives(second, answer):
    vote = Vote([0, 1])
    vote.propose(0, PAIR, count=3)
    assert vote.answers == {}
    vote.propose(1, **{"call": PAIR, "count": 3, **second})
    assert vote.answers == {0: answer, 1: answer}


@pytest.mark.parametrize("leaves_first", [True, False])
def test_a_rank_that_ends_its_expression_refuses_those_that_need_it(leaves_first):
    vote = Vote([0, 1])
    steps = [lambda: vote.ballot.leave(1), lambda: vote.propose(0, PAIR)]
    for step in steps if leaves_first else reversed(steps):
        step()
    assert vote.answers == {0: refused("rank 1 did not start it")}
    assert not vote.ballot.is_over
    vote.ballot.leave(0)
    assert vote.ballot.is_over


def test_each_group_is_decided_alone():
    vote = Vote(range(4))
    for rank, call in [(0, PAIR), (2, OTHER_PAIR), (1, PAIR)]:
        vote.propose(rank, call)
    assert vote.answers == {0: GO, 1: GO}
    vote.ballot.leave(3)
    assert vote.answers == {0: GO, 1: GO, 2: refused("rank 3 did not start it")}


def test_an_expression_can_run_one_collective_after_another():
    vote = Vote([0, 1])
    for count in range(2):
        vote.propose(0, PAIR, count=count)
        assert vote.answers == {}
        vote.propose(1, PAIR, count=count)
        assert vote.answers == {0: GO, 1: GO}
        vote.answers.clear()


def test_cancelling_releases_the_waiting_ranks_once_and_starts_nothing():
    vote = Vote(range(3))
    vote.propose(0, WORLD)
    vote.propose(1, WORLD)
    vote.ballot.cancel()
    vote.ballot.leave(2)
    assert vote.answers == {0: CANCELLED, 1: CANCELLED}
