"""Verdicts from records of the shape that NCCL's recorder writes, and from doubtful evidence."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from distdebug.diagnosis import explaining, graph, hangs, stacks
from distdebug.diagnosis.hangs import Rank, judge
from distdebug.model.snapshot import Frame
from distdebug.model.survey import STORE, Record, Survey
from distdebug.rank import captures, communication, groups, recorder

MEMBERS = {"0": (0, 1, 2), "1": (1, 2), "2": (1, 2)}
READING = (Frame("/work/train.py", 90, "main", False),)


def entry(name, number, line, group="0", state="scheduled", retired=False, sizes=(4,), p2p=0):
    """With the fields of FlightRecorder::getCollectiveTrace."""
    return {
        "record_id": number,
        "pg_id": 7,
        "process_group": (group, "default_pg"),
        "collective_seq_id": number,
        "p2p_seq_id": p2p,
        "op_id": number,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": 1,
        "input_sizes": [list(sizes)],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [list(sizes)],
        "output_dtypes": ["BFloat16"],
        "state": "completed" if retired else state,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "retired": retired,
        "timeout_ms": 600000,
        "is_p2p": name.startswith(("send", "recv")),
        "frames": [
            {"name": name, "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 9},
            {"name": "step", "filename": "/work/train.py", "line": line},
        ],
    }


def on_gpu(*entries, issued=None):
    """A rank whose thread has run ahead, and blocks where it reads a result."""
    records = recorder.parse(entries, MEMBERS)
    waits = [record for record in records if not record.is_done][:1]
    issued = issued or {record.group: record.number for record in records if record.number}
    survey = Survey(READING, 5.0, waits=waits, records=records, issued=issued)
    return Rank(hangs.WAITING if waits else hangs.RUNNING, survey, 5.0)


def outcome(*ranks):
    ranks = dict(enumerate(ranks))
    verdict = judge(ranks)
    return verdict.kind, list(verdict.culprits), explaining.summary(verdict, ranks)


def test_the_oldest_gpu_collective_is_the_wait_wherever_the_thread_is(monkeypatch):
    monkeypatch.setattr(groups, "is_followed", True)
    monkeypatch.setattr(communication, "_called_on", lambda stack: None)
    records = recorder.parse([entry("broadcast", 1, 30), entry("all_reduce", 2, 31)], MEMBERS)
    (wait,) = communication.waits_of(sys._getframe(), records, is_idle=False)
    assert (wait.name, wait.started_at.line, wait.dtype) == ("broadcast", 30, "bfloat16")


def test_nccl_ranks_that_disagree_are_named_with_the_lines_that_started_the_calls():
    done = entry("all_reduce", 1, 20, retired=True)
    common = on_gpu(done, entry("all_reduce", 2, 41), entry("all_reduce", 3, 42))
    assert outcome(common, on_gpu(done, entry("broadcast", 2, 38)), common) == (
        "deadlock",
        [1],
        "ranks 0,2 wait in all_reduce at train.py:41; rank 1 is in broadcast at train.py:38",
    )


def test_nccl_sizes_that_differ():
    common, odd = (on_gpu(entry("all_reduce", 1, 41, sizes=(n,))) for n in (4, 8))
    kind, culprits, summary = outcome(common, common, odd)
    assert (kind, culprits) == ("deadlock", [2])
    assert "all_reduce of bfloat16[8]" in summary


def test_an_entry_that_is_complete_but_not_yet_retired_is_no_wait():
    waiting = on_gpu(entry("all_reduce", 1, 40, retired=True), entry("all_reduce", 2, 41))
    late = on_gpu(entry("all_reduce", 1, 40, state="completed"))
    assert outcome(waiting, late, waiting)[:2] == ("straggler", [1])


def test_nccl_groups_in_opposite_orders_are_a_cycle():
    first, second = entry("all_reduce", 1, 40, group="1"), entry("all_reduce", 1, 41, group="2")
    assert outcome(on_gpu(), on_gpu(first, second), on_gpu(second, first))[:2] == (
        "deadlock",
        [1, 2],
    )


def test_a_slow_collective_that_all_have_entered_accuses_no_one():
    assert outcome(*[on_gpu(entry("all_reduce", 1, 41))] * 3)[:2] == ("unknown", [])


def batch(p2p, *parts, retired=False):
    return [entry(name, 1, 10, "1", p2p=p2p) for name in parts] + [
        entry("coalesced", 1, 10, "1", p2p=p2p, retired=retired)
    ]


def test_nccl_transfers_name_global_peers_and_end_with_their_batch(monkeypatch):
    finished = batch(1, "send 0->1", "recv 0<-1", retired=True)
    assert not recorder.parse(finished, MEMBERS)
    records = recorder.parse([*finished, *batch(2, "send 0->1", "recv 0<-1")], MEMBERS)
    monkeypatch.setattr(groups, "is_followed", True)
    monkeypatch.setattr(communication, "_called_on", lambda stack: None)
    send, recv = communication.waits_of(sys._getframe(), records, is_idle=False)
    assert (send.name, send.members, recv.lane) == ("send", [2], "recv 2>1 1 0")


def test_a_transfer_outside_a_batch_does_not_end_with_it():
    entries = [entry("recv 0<-1", 1, 9, "1", p2p=1), *batch(2, "send 0->1", retired=True)]
    assert [record.started_at.line for record in recorder.parse(entries, MEMBERS)] == [9]


def test_the_parts_of_an_uneven_all_gather_are_no_waits():
    parts = [entry("_broadcast_oop", 4, 10)] * 3
    (record,) = recorder.parse([*parts, entry("ALLGATHER_coalesced", 4, 10, retired=True)], MEMBERS)
    assert record.is_done and graph.family(record) == "allgather"


def waiting(*waits, **fields):
    return Rank(hangs.WAITING, Survey(READING, 5.0, waits=waits, **fields), 5.0)


BUSY = Rank(hangs.RUNNING, Survey(READING))


def test_doubtful_evidence_accuses_no_one():
    unnumbered = Record("broadcast", group="0", members=(0, 1, 2))
    assert outcome(waiting(unnumbered), BUSY, BUSY)[:2] == ("unknown", [])
    assert outcome(waiting(Record("a store wait", STORE)), BUSY)[:2] == ("unknown", [])
    # One may still be receiving the broadcast that the others have finished.
    later = Record("all_reduce", group="0", members=(0, 1, 2))
    assert outcome(waiting(unnumbered), waiting(later), waiting(later))[:2] == ("unknown", [])
    briefly_silent = Rank(hangs.UNRESPONSIVE, seconds=0.5, has_answered=False)
    assert outcome(waiting(later), waiting(later), briefly_silent)[:2] == ("unknown", [])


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
            ranks.append(waiting(records[-1], records=records, issued=issued, is_quiet=True))
        else:
            ranks.append(Rank(hangs.RUNNING, Survey(READING, records=records, issued=issued)))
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


def test_nccls_recorder_is_not_dumped_during_a_graph_capture(monkeypatch):
    class Graph:
        def capture_begin(self): ...
        def capture_end(self): ...

    captures.follow(Graph)
    dumps = []
    monkeypatch.setattr(recorder, "_cached", {})
    monkeypatch.setattr(
        recorder, "_status", lambda name: {"0": name} if name == recorder.GPU else {}
    )
    monkeypatch.setattr(recorder, "_entries", lambda name, with_lines: dumps.append(name) or [])
    (graph := Graph()).capture_begin()
    recorder.recent()
    assert not dumps
    graph.capture_end()
    recorder.recent()
    assert dumps == [recorder.GPU]
