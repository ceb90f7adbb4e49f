"""The table of a run's processes, and the states that each goes through."""

import pytest

from distdebug.launcher.ranks.table import Process, ProcessTable, State
from distdebug.model.process_id import ProcessId, Role

# For each state, what news of each state does: `>` moves there, and `.` is dropped.
# The columns are in the order of the rows.
TRANSITIONS = {
    State.STARTING: ".>>>>>",
    State.RUNNING: "..>>>>",
    State.EXITING: "...>>>",
    State.KEEPING_STORE: ".....>",
    State.LOST: ".....>",
    State.EXITED: "......",
}


def rank(number, **facts):
    return Process(ProcessId.of_rank(number), None, **facts)


@pytest.mark.parametrize("state", State, ids=lambda state: state.name)
def test_a_process_moves_only_forward(state):
    for news, mark in zip(State, TRANSITIONS[state], strict=True):
        process = rank(0, state=state, state_since=-1.0)
        process.enter(news)
        assert process.state is (news if mark == ">" else state), news
        assert (process.state_since != -1.0) == (mark == ">"), news


@pytest.mark.parametrize(
    ("news", "pid"),
    [
        ([State.RUNNING, State.EXITING, State.KEEPING_STORE], 7),
        ([State.KEEPING_STORE, State.LOST], 7),
        ([State.LOST], None),
        ([State.EXITED], None),
        ([State.EXITED, State.RUNNING], None),
    ],
)
def test_a_pid_is_kept_only_while_it_is_known_to_be_that_processes(news, pid):
    process = rank(0)
    for state in news:
        process.pid = 7  # as a Ready that is read late does
        process.enter(state)
    assert process.pid == pid


def test_the_parent_is_in_the_table_and_is_no_rank():
    table, parent, one = ProcessTable(2), Process(ProcessId(Role.PARENT), None), rank(1)
    table.add(parent)
    table.add(one)
    assert list(table) == [one] and table.of_rank(0) is None
    assert (table.ranks(), table.absent()) == ({1}, {0})
    table.remove(parent)
    parent.id = ProcessId.of_rank(0)
    table.add(parent)
    assert table.of_rank(0) is parent and not table.absent()


def test_a_process_that_takes_over_a_rank_replaces_its_record():
    table, successor = ProcessTable(1), rank(0)
    table.add(rank(0, has_begun=True))
    assert table.have_all_begun
    table.add(successor)
    assert list(table) == [successor] and not table.have_all_begun


def test_all_have_not_begun_while_a_rank_is_absent():
    table = ProcessTable(2)
    table.add(rank(0, has_begun=True))
    assert not table.have_all_begun


def test_the_table_can_change_while_it_is_iterated():
    table = ProcessTable(2)
    table.add(rank(0))
    table.add(rank(1))
    for process in table:
        table.remove(process)
    assert table.absent() == {0, 1}
