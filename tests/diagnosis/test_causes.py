"""From histories to a cause: generated schedules with one planted fault, and tables of the rest."""

from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from distdebug.diagnosis import causes, explanations, hangs, history_text, partings, status_text
from distdebug.model.hang_evidence import TRANSFER, HangEvidence, Record
from distdebug.model.history import Call, History, NewGroup, Site
from distdebug.model.ranks import format_ranks
from distdebug.model.snapshot import Frame

GROUPS = {"0": range(6), "1": [0, 1, 2], "2": [3, 4, 5], "3": [0, 2, 3, 5]}
OPERATIONS = ["all_reduce", "barrier", "all_gather", "broadcast"]


def at(line):
    return (Frame("/project/train.py", line, "main", False),)


def site(operation, line, group="0", **more):
    members = more.pop("members", format_ranks(GROUPS[group]))
    return Site(operation, group=group, members=members, stack=at(line), **more)


def history(*sites, keep=1024, shapes=(), **more):
    """What a rank logs as it calls from these sites in turn."""
    indexes, totals, numbers, calls = {}, Counter(), Counter(), []
    for time, each in enumerate(sites):
        totals[each] += 1
        numbers[key := (each.group, each.peer, each.peer is not None and each.operation)] += 1
        shape = dict(shapes).get(time, (4,))
        index = indexes.setdefault(each, len(indexes))
        number = None if each.operation == "backward" else numbers[key]
        calls.append(Call(time + 1, index, totals[each], number, "float32", shape))
    return History(list(indexes), [totals[each] for each in indexes], calls[-keep:], **more)


@st.composite
def schedules(draw):
    """Each rank's calls in a healthy loop. Some collectives are called from two different lines."""
    kinds = st.sampled_from(["plain", "plain", "by role", "roots take turns"])
    choices = st.tuples(st.sampled_from(list(GROUPS)), st.sampled_from(OPERATIONS), kinds)
    body, steps = draw(st.lists(choices, min_size=1, max_size=6)), draw(st.integers(2, 7))
    calls = {rank: [] for rank in GROUPS["0"]}
    for step in range(steps):
        for number, (group, operation, kind) in enumerate(body):
            members = list(GROUPS[group])
            turn = {"plain": None, "by role": members[0]}.get(kind, members[step % len(members)])
            operation = "broadcast" if kind == "roots take turns" else operation
            for rank in members:
                calls[rank].append(site(operation, 10 * number + 10 + (rank == turn), group))
    return calls, body


def takes_turns(body):
    return any(kind == "roots take turns" for _, _, kind in body)


@given(schedules(), st.data())
def test_a_healthy_schedule_has_no_cause_however_far_each_rank_has_come(schedule, data):
    calls, body = schedule
    keep = data.draw(st.sampled_from([3, 8, 1024]))
    assert (
        causes.explain({r: history(*own, keep=keep) for r, own in calls.items()}, {0}, {1}) is None
    )
    # Until a second rank has been the root, the first root's call looks just like an extra call.
    late = data.draw(st.sampled_from(list(calls)))
    least = 2 * len(body) * takes_turns(body)
    calls[late] = calls[late][: least + data.draw(st.integers(0, len(calls[late])))]
    assert causes.explain({r: history(*own) for r, own in calls.items()}, set(), set()) is None


@given(schedules(), st.sampled_from(["extra", "left out", "size"]), st.data())
def test_one_planted_fault_is_named(schedule, fault, data):
    calls, body = schedule
    rank = data.draw(st.sampled_from([rank for rank in calls if calls[rank]]))
    index = data.draw(st.integers(0, len(calls[rank]) - 1))
    victim, shapes = calls[rank][index], {}
    line = victim.stack[0].line
    assume(body[line // 10 - 1][2] == "plain")
    # Beside roots that take turns, a fault shows only at a site that was called in step before.
    assume(victim in calls[rank][:index] or not takes_turns(body))
    if fault == "extra":
        calls[rank].insert(index, victim._replace(stack=at(line := 999)))
    elif fault == "left out":
        del calls[rank][index]
    else:
        assume(victim.operation in ("all_reduce", "broadcast"))
        # The ranks go no further, since gloo aborts one of them.
        count = calls[rank][: index + 1].count(victim)
        for own in calls.values():
            ends = [n for n, each in enumerate(own) if each == victim][count - 1 : count]
            del own[ends[0] + 1 if ends else len(own) :]
        shapes = {index: (5,)}
    histories = {r: history(*own, shapes=shapes if r == rank else ()) for r, own in calls.items()}
    cause = causes.explain(histories, set(), {rank} if fault == "left out" else set())
    assert cause.culprits == (rank,), cause
    assert f"train.py:{line}" in cause.text


A, B, C = site("barrier", 8), site("barrier", 10), site("all_reduce", 12)
GATHERS = [site("all_gather", 16, module=f"experts.{n}", is_fsdp=True) for n in range(3)]
BACKWARD = Site("backward", stack=at(9))


def send(peer, group="0"):
    return site("send", 20, group, peer=peer)


def recv(peer, group="0"):
    return site("recv", 21, group, peer=peer)


@pytest.mark.parametrize(
    ("ranks", "culprits", "words"),
    [
        (
            [[B, A, B], [B, B], [B, B]],
            (0,),
            "rank 0's barrier at train.py:8 paired with the others' barrier at train.py:10",
        ),
        ([[B, B], [B, A, B]], (1,), "only rank 1 made that call"),
        ([[A], [C]], (), "rank 0's barrier at train.py:8 paired with rank 1's all_reduce"),
        ([GATHERS * 2, [*GATHERS, *GATHERS[::2]]], (1,), "rank 1 did not gather `experts.1`"),
        (
            [[C] * 40, [C] * 40, [C] * 39 + [B]],
            (2,),
            "rank 2 ran the all_reduce at train.py:12 only 39 times, the others 40",
        ),
        ([[B._replace(thread="saver")], [B]], (), "two threads share group 0"),
        ([[send(1, "1")], [recv(0, "3")]], (), "is on group 1, but rank 1's recv from rank 0"),
    ],
)
def test_a_cause_in_words(ranks, culprits, words):
    cause = causes.explain({r: history(*own) for r, own in enumerate(ranks)}, set(), set())
    assert words in cause.text and cause.culprits == culprits


def test_a_rank_that_has_ended_is_judged_by_its_calls_of_backward():
    histories = {rank: history(*[BACKWARD] * (9 if rank == 2 else 10)) for rank in range(3)}
    assert causes.explain(histories, set(), {2}).text == (
        "rank 2 ran the backward at train.py:9 nine times, the others ten"
    )
    assert causes.explain(histories, set(), set()) is None


def test_a_rank_that_waits_for_a_transfer_has_left_nothing_out():
    histories = {0: history(B, recv(1)), 1: history(B, B)}
    assert partings.find(histories) is None
    assert partings.find(histories, passed={0}).odd == (0,)


def test_a_call_that_is_older_than_a_ranks_history_was_not_left_out():
    early = site("barrier", 5, "1")
    histories = {0: history(early, B, B, keep=2), 1: history(early, B, B)}
    assert partings.find(histories, ended={0}) is None


def test_the_first_new_group_on_which_ranks_disagree():
    def made(*given):
        return History(new_groups=[NewGroup(ranks, "train.py:5") for ranks in given])

    histories = {r: made("[0, 1]", "[0, 3]" if r in (0, 3) else "[1, 2]") for r in range(4)}
    assert causes.disagreeing_groups(histories).text.startswith(
        "ranks 0,3 passed [0, 3] to their second `new_group` at train.py:5, "
        "and ranks 1-2 passed [1, 2]"
    )
    late = {0: made("[0, 1]"), 1: made()}
    assert causes.disagreeing_groups(late) is None
    assert causes.disagreeing_groups(late, {1}).culprits == (1,)


def test_pairs_whose_counts_differ_are_listed_unless_a_rank_receives_from_anyone():
    histories = {0: history(*[send(1)] * 3, send(2)), 1: history(recv(0)), 2: history(recv(None))}
    assert causes.unequal_pairs(histories) == [
        "rank 0 has started 3 sends to rank 1, which has started 1 receive from it"
    ]


def waiting(line, **fields):
    wait = Record("all_reduce", group="0", members=[0, 1], number=1, **fields)
    evidence = HangEvidence(at(line), waits=[wait], issued={"0": 1})
    return hangs.Rank(hangs.WAITING, evidence, 40)


@pytest.mark.parametrize(("lines", "is_advised"), [((8, 8), True), ((8, 9), False)])
def test_a_slow_transfer_is_suggested_only_in_the_very_same_call(lines, is_advised):
    verdict = hangs.judge(dict(enumerate(map(waiting, lines))))
    assert (verdict.kind, "may be slow" in verdict.reason) == ("unknown", is_advised)


@pytest.mark.parametrize(
    ("states", "kind"),
    [
        ([("running", 31), ("running", 40)], "stall"),
        ([("running", 31), ("finished", 0)], "stall"),
        ([("running", 31), ("running", 29)], "running"),
        ([("running", 31), ("starting", 0)], "running"),
        ([("running", 31), ("paused", 40)], "paused"),
    ],
)
def test_a_stall_needs_every_living_rank_to_be_idle(states, kind):
    ranks = [hangs.Rank(state, HangEvidence(idle_for=seconds)) for state, seconds in states]
    assert hangs.judge(dict(enumerate(ranks)), stall_after=30).kind == kind


def test_a_report_on_64_ranks_in_64_places_fits_a_screen():
    ranks = {rank: waiting(rank + 1) for rank in range(64)}
    verdict = hangs.Verdict("deadlock", (63,), "why", tuple(ranks), 40, cause="the cause")
    lines = status_text.in_short(explanations.as_json(verdict, ranks))
    assert len(lines) <= 40
    assert lines[1] == "  the cause; look at rank 63" and lines[3].startswith("  rank 63")


def test_histories_stand_side_by_side_and_equal_ones_are_folded():
    own = [[B, C], [B, send(0), A, C], [B, C]]
    ranks = [
        {"rank": r, "history": history_text.as_json(history(*s), 9)} for r, s in enumerate(own)
    ]
    rows = [
        line.replace("(float32[4])", "").split() for line in history_text.lines({"ranks": ranks})
    ]
    assert list(map(" ".join, rows[1:])) == [
        "ranks 0,2 rank 1",
        "#1 barrier train.py:10 barrier train.py:10",
        "send to rank 0 train.py:20",
        "#2 all_reduce train.py:12 barrier train.py:8",
        "#3 all_reduce train.py:12",
    ]


def test_calls_that_are_too_old_to_show_do_not_look_left_out():
    own = [[B, B, B], [B, B, B, C]]
    ranks = [
        {"rank": r, "history": history_text.as_json(history(*s), 2)} for r, s in enumerate(own)
    ]
    assert history_text.lines({"ranks": ranks})[2].split()[::3] == ["#2", "..."]


def test_a_rank_that_ended_before_its_peer_began_to_wait_is_shown_with_its_last_call():
    recv = Record("recv", TRANSFER, group="0", members=(1,))
    ranks = {
        0: hangs.Rank(hangs.WAITING, HangEvidence(at(10), 5.0, waits=(recv,)), 5.0),
        1: hangs.Rank(hangs.FINISHED),
    }
    receives, sends = site("recv", 10, peer=1), site("send", 13, peer=0)
    histories = {0: history(receives, receives), 1: history(sends)}
    verdict = hangs.with_cause(hangs.judge(ranks), ranks, histories)
    assert verdict.cause == "rank 1 has ended; its last call was send to rank 0 at train.py:13"
