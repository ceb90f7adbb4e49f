"""Blame, who waits for whom, and claims that cannot work."""

import itertools
import socket

import pytest

from distdebug.diagnosis import rendezvous, waits
from distdebug.host import peers
from distdebug.model.failure import Crash
from distdebug.model.snapshot import Operation, RendezvousArgs, Snapshot
from distdebug.supervisor import faults
from distdebug.supervisor.blame import Ending, judge

BOOM = Crash("ValueError: boom", "traceback")
LOST = Crash("RuntimeError: Connection closed by peer", "echo", lost_peer=True, operation="recv")


def echo(rank):
    return Ending(rank, 1, LOST, raised=True)


@pytest.mark.parametrize(
    ("cause", "headline", "code"),
    [
        (Ending(2, 1, BOOM, raised=True), "ValueError: boom", 1),
        (Ending(2, 5, BOOM), "exited with code 5", 5),
        (Ending(2, -9), "SIGKILL", 137),
        (Ending(2, 0), "exited while ranks 0-1 were in recv", 1),
    ],
)
def test_the_cause_is_found_in_every_order(cause, headline, code):
    for endings in itertools.permutations([echo(0), echo(1), cause]):
        verdict = judge(endings, {})
        assert (verdict.rank, verdict.headline, verdict.exit_code) == (2, headline, code)


def test_a_rank_that_left_the_group_and_runs_on_is_the_cause():
    verdict = judge([echo(0)], {1: Snapshot(), 2: Snapshot(left_group=True)})
    assert (verdict.rank, verdict.headline) == (
        2,
        "destroyed its process group while rank 0 was in recv",
    )


def test_with_no_other_evidence_the_first_echo_is_shown():
    assert judge([echo(1), echo(0)], {2: Snapshot()}).traceback == "echo"


def test_a_different_failure_is_not_folded_away():
    verdict = judge([Ending(1, 1, BOOM, raised=True), Ending(0, 7)], {})
    assert verdict.notes == ("rank 0 also failed: exited with code 7",)


def waiting(name, group, *ranks):
    return Snapshot(blocked_in=Operation(name, group, ranks))


def test_waits_are_followed_through_other_ranks_and_round_cycles():
    snapshots = {
        0: waiting("recv", "", 1),
        1: waiting("all_reduce", "g", 1, 2, 3),
        2: waiting("send", "", 0),
    }
    assert waits.needed_among(0, {3, 4}, snapshots, 5) == {3}


def test_a_rank_is_stranded_only_when_no_living_rank_is_missing():
    reduce = waiting("reduce", "g", 0, 1, 2)
    assert waits.stranded({2}, {0: reduce, 1: Snapshot()}, 3) == {}
    assert waits.stranded({2}, {0: reduce, 1: reduce}, 3) == {0: {2}, 1: {2}}


def claim(rank, size, port=1, attempt=0):
    return RendezvousArgs(attempt, rank, size, "127.0.0.1", port, True, False)


@pytest.mark.parametrize(
    ("claims", "problem"),
    [
        ([claim(1, 2), claim(0, 2)], None),
        ([claim(0, 1, port=1), claim(0, 1, port=2)], None),
        ([claim(0, 2, port=1), claim(1, 2, port=2, attempt=1)], None),
        ([claim(0, 2, port=1), claim(1, 2, port=2)], "different MASTER_PORT"),
        ([claim(0, 1), claim(1, 1)], "joins as RANK 1 with WORLD_SIZE 1"),
        ([claim(0, 1), claim(1, 2)], "WORLD_SIZE to 2 here and to 1 on rank 0"),
    ],
)
def test_claims(claims, problem):
    found = rendezvous.conflict(1, dict(enumerate(claims)), 2)
    assert problem in found if problem else found is None


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_peer_has_an_owner_only_while_it_is_connected(monkeypatch, platform):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        accepted, remote = server.accept()
        with accepted, monkeypatch.context() as patch:
            patch.setattr(peers, "sys", type("sys", (), {"platform": platform}))
            assert peers.is_trusted(peers.owner(server.getsockname(), remote))
            client.close()
            assert peers.owner(server.getsockname(), remote) is None


@pytest.mark.parametrize("peers", [(0, 1), None])
def test_a_rank_that_finished_long_before_is_not_blamed(peers):
    lost = Ending(0, 1, LOST._replace(peers=peers), raised=True)
    assert judge([Ending(2, 0), Ending(1, 0), lost], {}).rank == 1


def test_an_error_that_was_being_handled_is_a_cause_only_if_there_is_no_other():
    handling = Ending(0, 1, LOST._replace(handling="StopIteration"), raised=True)
    verdict = judge([Ending(1, 0), handling], {})
    assert (verdict.rank, verdict.notes) == (1, ("rank 0 was then handling StopIteration",))
    assert judge([echo(1), handling], {}).headline == "StopIteration"


def on_gpu(group, number, *ranks):
    return Operation("all_reduce", group, ranks, f"{group}/gpu", number)


def test_a_peer_that_has_started_a_collective_can_be_held_up_by_an_earlier_one():
    first, second = on_gpu("a", 1, 1, 2), on_gpu("b", 4, 0, 1)
    snapshots = {
        0: Snapshot(blocked_in=second, issued={"b/gpu": 4}, gpu_queue=(second,)),
        1: Snapshot(issued={"a/gpu": 1, "b/gpu": 4}, gpu_queue=(first, second)),
        2: Snapshot(issued={"a/gpu": 0}),
    }
    assert waits.needed_among(0, {1, 2}, snapshots, 3) == {2}
    snapshots[1] = Snapshot(issued={"a/gpu": 1, "b/gpu": 3}, gpu_queue=(on_gpu("b", 3, 0, 1),))
    assert waits.needed_among(0, {1, 2}, snapshots, 3) == {1}


@pytest.mark.parametrize(
    ("name", "counter", "final_counts", "is_stranded"),
    [
        ("recv", "recv 1>0 0/gpu 0", {"send 1>0 0/gpu 0": 2}, False),
        ("recv", "recv 1>0 0/gpu 0", {"send 1>0 0/gpu 0": 1}, True),
        ("all_reduce", "0/gpu", {"0/gpu": 2}, True),
        ("destroy_process_group", "destroy:0", {"destroy:0": 2}, False),
        ("destroy_process_group", "destroy:0", {}, True),
    ],
)
def test_a_rank_that_has_done_its_part_on_the_gpu_may_exit(
    name, counter, final_counts, is_stranded
):
    snapshots = {0: Snapshot(blocked_in=Operation(name, "", (1,), counter, 2))}
    assert bool(waits.stranded({1}, snapshots, 2, {1: final_counts})) == is_stranded


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)", "timed out"),
        ("Aborting process on rank 0 due to timeout - timeout watchdog detected", "timed out"),
        ("ncclRemoteError: A call failed possibly due to a network error", "lost a peer"),
        ("Aborting process on rank 1 due to error - timeout watchdog detected operation error", ""),
        ("WorkNCCL(SeqNum=1, Timeout(ms)=600000) raised: CUDA error: device-side assert", ""),
    ],
)
def test_an_abort_is_a_consequence_only_if_a_peer_was_missing(line, reason):
    abort = faults.reason_for_abort(["other output", line])
    assert abort.summary.endswith(reason) and abort.lost_peer if reason else abort is None
