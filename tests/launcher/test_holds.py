"""When a rank that waits for the debugger is let go: before its first line, or at a stop."""

from unittest.mock import Mock

import pytest

from distdebug.launcher.debug.holds import Holds
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.process_id import ProcessId

RUN, STOP = Proceed(False), Proceed(True)
ORDER = StartDebugger("token")


class Ranks:
    """Three ranks, of which `present` have connected. `answers` has what each has been told."""

    def __init__(self, present=range(3), may_begin=False, unavailable=()):
        self.table, self.answers = ProcessTable(3), {}
        self.holds = Holds(self.table, may_begin)
        for rank in present:
            self.table.add(Process(ProcessId.of_rank(rank), Mock()))
        for rank in unavailable:
            self[rank].debugger.unavailable = "no debugger"

    def __getitem__(self, rank):
        return self.table.of_rank(rank)

    def reply_to(self, rank):
        def reply(answer):
            assert rank not in self.answers, "it was answered twice"
            self.answers[rank] = answer

        return reply

    def ready(self):
        for process in self.table:
            process.at_entry = self.reply_to(process.rank)
        return self

    def hold(self, rank, is_failure=False):
        if is_failure:
            self.holds.note_failure(self[rank])
        self.holds.hold(self[rank], is_failure, self.reply_to(rank))

    def release(self, prepared, chosen=(0, 1, 2), stop_on_entry=False):
        prepared = None if prepared is None else set(prepared)
        return self.holds.release(set(chosen), prepared, stop_on_entry)


@pytest.mark.parametrize(
    ("job", "chosen", "prepared", "begun"),
    [
        pytest.param({}, [0], None, [], id="no client has sent its breakpoints"),
        pytest.param({"may_begin": True}, [], None, [0, 1, 2], id="nothing is debugged"),
        pytest.param({}, [0, 1], [0], [], id="a chosen rank lacks the breakpoints"),
        pytest.param({}, [0, 1], [0, 1], [0, 1, 2], id="every chosen rank has them"),
        pytest.param({"unavailable": [1]}, [0, 1], [0], [0, 1, 2], id="a debugger has failed"),
        pytest.param({"present": [0, 2]}, [0, 1], [0], [], id="a chosen rank is absent"),
        pytest.param({"present": [0, 2]}, [0], [0], [0, 2], id="another rank is absent"),
        pytest.param({"may_begin": True}, [0, 1], [0], [0, 2], id="a late rank waits alone"),
    ],
)
def test_which_scripts_begin(job, chosen, prepared, begun):
    ranks = Ranks(**job).ready()
    assert ranks.release(prepared, chosen) == bool(begun)
    assert not ranks.release(prepared, chosen)
    assert ranks.answers == dict.fromkeys(begun, RUN)
    assert ranks.table.ranks(lambda process: process.has_begun) == set(begun)
    assert ranks.holds.waiting == (set() if begun else ranks.table.ranks())


def test_scripts_begin_without_absent_ranks_once_those_are_given_up():
    ranks = Ranks(present=[0]).ready()
    ranks.holds.waits_for_absent = False
    assert not ranks.release([])
    assert ranks.release([0], stop_on_entry=True)
    assert ranks.answers == {0: STOP}


@pytest.mark.parametrize(
    ("prepared", "unavailable", "answer"),
    [
        (None, [], None),
        ([0], [], None),
        ([1], [], STOP),
        (None, [1], RUN),
        ([1], [1], RUN),
    ],
)
def test_a_held_rank_stops_once_it_is_prepared_and_runs_on_if_it_never_can_be(
    prepared, unavailable, answer
):
    ranks = Ranks(may_begin=True, unavailable=unavailable)
    ranks.hold(1)
    ranks.release(prepared)
    assert ranks.answers.get(1) == answer
    assert ranks.holds.held == ranks.holds.waiting == (set() if answer else {1})


def test_the_first_failure_stops_before_later_ones_and_holds_up_no_breakpoint():
    ranks = Ranks(may_begin=True)
    ranks.hold(2, is_failure=True)
    ranks.hold(0, is_failure=True)
    ranks.hold(1)
    ranks.release([0, 1])
    assert ranks.answers == {1: STOP}
    ranks.holds.note_stops({1})
    ranks.release([0, 1, 2])
    assert ranks.answers == {1: STOP, 2: STOP}
    ranks.holds.note_stops({1, 2})
    ranks.release([0, 1, 2])
    assert ranks.answers == {0: STOP, 1: STOP, 2: STOP}


def test_a_first_failure_that_cannot_be_shown_holds_up_no_other():
    ranks = Ranks(may_begin=True, unavailable=[2])
    ranks.hold(2, is_failure=True)
    ranks.hold(0, is_failure=True)
    ranks.release([0])
    assert ranks.answers == {0: STOP, 2: RUN}


def test_skipping_lets_every_held_rank_run_on():
    ranks = Ranks(may_begin=True)
    ranks.hold(0, is_failure=True)
    ranks.hold(1)
    ranks.holds.skip()
    assert ranks.answers == {0: RUN, 1: RUN} and not ranks.holds.held


def test_a_process_that_is_forgotten_gets_no_answer():
    ranks = Ranks().ready()
    ranks.hold(1)
    ranks.holds.forget(ranks[1])
    assert ranks.holds.waiting == {0, 2}
    ranks.release([0, 1, 2])
    assert ranks.answers == {0: RUN, 2: RUN}


def test_how_the_order_to_start_a_debugger_travels():
    ranks, order = Ranks(), Mock(return_value=ORDER)
    ranks[0].at_entry, ranks[1].has_begun = ranks.reply_to(0), True
    for process in ranks.table:
        ranks.holds.start_debugger(process, order)
    assert ranks.answers == {0: Proceed(start_debugger=ORDER)} and ranks[0].at_entry is None
    sent = [[call.args[0] for call in process.peer.send.mock_calls] for process in ranks.table]
    assert sent == [[], [ORDER], []]
    assert order.call_count == 2  # rank 2 gets its order when it sends Ready
