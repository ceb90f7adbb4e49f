"""Verdicts from doubtful evidence, and from ranks anywhere in a healthy program."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.diagnosis import explanations, hangs, stacks
from distdebug.diagnosis.hangs import Rank, judge
from distdebug.model.hang_evidence import STORE, HangEvidence, Record
from distdebug.model.snapshot import Frame

MEMBERS = {"0": (0, 1, 2), "1": (1, 2), "2": (1, 2)}
READING = (Frame("/work/train.py", 90, "main", False),)


def outcome(*ranks):
    ranks = dict(enumerate(ranks))
    verdict = judge(ranks)
    return verdict.kind, list(verdict.culprits), explanations.summary(verdict, ranks)


def waiting(*waits, **fields):
    return Rank(hangs.WAITING, HangEvidence(READING, 5.0, waits=waits, **fields), 5.0)


BUSY = Rank(hangs.RUNNING, HangEvidence(READING))


def test_doubtful_evidence_accuses_no_one():
    unnumbered = Record("broadcast", group="0", members=(0, 1, 2))
    assert outcome(waiting(unnumbered), BUSY, BUSY)[:2] == ("unknown", [])
    assert outcome(waiting(Record("a store wait", STORE)), BUSY)[:2] == ("unknown", [])
    # One may still be receiving the broadcast that the others have finished.
    later = Record("all_reduce", group="0", members=(0, 1, 2))
    assert outcome(waiting(unnumbered), waiting(later), waiting(later))[:2] == ("unknown", [])
    briefly_silent = Rank(hangs.UNRESPONSIVE, seconds=0.5, has_answered=False)
    assert outcome(waiting(later), waiting(later), briefly_silent)[:2] == ("unknown", [])


REDUCE = Record("all_reduce", group="0", members=(0, 1), number=1, on_gpu=True)


@pytest.mark.parametrize(
    ("is_sure", "has_queued_its_part", "kind"),
    [(True, False, "deadlock"), (False, True, "deadlock"), (False, False, "unknown")],
)
def test_a_cycle_needs_a_blocked_thread_or_a_queued_part(is_sure, has_queued_its_part, kind):
    other = REDUCE._replace(group="1")
    first = waiting(
        REDUCE,
        issued={"0/gpu": 1, "1/gpu": int(has_queued_its_part)},
        records=[other._replace(is_queued=True)] * has_queued_its_part,
        is_sure=is_sure,
        needs_all=True,
    )
    second = waiting(other, issued={"0/gpu": 0, "1/gpu": 1}, needs_all=True)
    assert outcome(first, second)[0] == kind


def test_a_silent_rank_may_be_in_the_gpu_collective_itself():
    wait = REDUCE._replace(members=(0, 1, 2))
    silent = Rank(hangs.UNRESPONSIVE, HangEvidence(is_partial=True), 5.0, has_answered=False)
    late = Rank(hangs.RUNNING, HangEvidence(READING, issued={"0/gpu": 0}))
    assert outcome(silent, late, waiting(wait))[:2] == ("straggler", [1])


@given(
    st.lists(
        st.tuples(st.sampled_from(["all_reduce", "broadcast", "reduce"]), st.sampled_from("012")),
        min_size=1,
        max_size=6,
    ),
    st.data(),
)
def test_ranks_anywhere_in_one_legal_order_are_never_deadlocked(program, data):
    ranks = []
    for rank in range(3):
        own = [(name, group) for name, group in program if rank in MEMBERS[group]]
        records, issued = [], dict.fromkeys(MEMBERS, 0)
        for name, group in own[: data.draw(st.integers(0, len(own)))]:
            issued[group] += 1
            records.append(
                Record(
                    name, group=group, members=MEMBERS[group], number=issued[group], is_done=True
                )
            )
        if records and data.draw(st.booleans()):
            records[-1] = records[-1]._replace(is_done=False)
            fields = {"records": records, "issued": issued, "is_quiet": True, "needs_all": True}
            ranks.append(waiting(records[-1], **fields))
        else:
            ranks.append(Rank(hangs.RUNNING, HangEvidence(READING, records=records, issued=issued)))
    kind, culprits, _ = outcome(*ranks)
    assert kind != "deadlock"
    assert all(ranks[culprit].state == hangs.RUNNING for culprit in culprits)


def test_stacks_merge_by_rank_set():
    def stack(*lines):
        return [Frame("/lib.py" if n > 99 else "/a.py", n, "f", n > 99) for n in reversed(lines)]

    tree = stacks.merged(
        {0: stack(1, 2, 100, 101, 102), 1: stack(1, 3), 2: stack(1, 2, 100, 101, 102), 3: stack(1)}
    )
    assert tree == [
        "ranks 0-3",
        "  a.py:1 in f",
        "  ranks 0,2",
        "    a.py:2 in f",
        "    lib.py:100 in f",
        "    lib.py:102 in f",
        "  rank 1",
        "    a.py:3 in f",
    ]
