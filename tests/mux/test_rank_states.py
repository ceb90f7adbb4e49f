"""The state that the editor shows beside a rank's name, as snapshots come in."""

import pytest

from distdebug.model.snapshot import Frame, Operation, Snapshot
from distdebug.mux.target.threads import Threads


def waiting(number, progress=3, line=9):
    operation = Operation("all_reduce", "0", (0, 1), "0/gpu", number)
    return Snapshot((Frame("train.py", line, "main", False),), operation, progress=progress)


WAITS, FREE, SILENT = "waiting in all_reduce, train.py:9", "not debugged", "not answering"
FIRST, SECOND = waiting(1), waiting(2)
CASES = {
    "a wait is shown once it is seen twice": ([FIRST, FIRST], [FREE, WAITS]),
    "a healthy GPU works through its queue": ([FIRST, SECOND, waiting(3)], [FREE] * 3),
    "the GPU moves on, and the host still waits": (
        [FIRST, FIRST, SECOND, SECOND],
        [FREE, WAITS, WAITS, WAITS],
    ),
    "the host has started another collective": (
        [FIRST, FIRST, waiting(2, progress=4)],
        [FREE, WAITS, FREE],
    ),
    "the host has moved to another line": (
        [FIRST, FIRST, waiting(2, line=10)],
        [FREE, WAITS, FREE],
    ),
    "the wait has ended": ([FIRST, FIRST, FIRST._replace(blocked_in=None)], [FREE, WAITS, FREE]),
    "one answer is late": ([FIRST, FIRST, None, FIRST], [FREE, WAITS, WAITS, WAITS]),
    "the rank is frozen": (
        [FIRST, FIRST, None, None, None, FIRST, FIRST],
        [FREE, WAITS, WAITS, WAITS, SILENT, WAITS, WAITS],
    ),
}


@pytest.mark.parametrize(("snapshots", "expected"), CASES.values(), ids=CASES)
def test_a_wait_is_shown_for_as_long_as_it_lasts(snapshots, expected):
    threads, states = Threads({}, 1, lambda _: "", lambda _: False), []
    for snapshot in snapshots:
        threads.observe({0: snapshot} if snapshot else {}, stopped=set())
        states.append(threads.state(0))
    assert states == expected


@pytest.mark.parametrize("snapshots", [{0: FIRST}, {}])
def test_a_rank_that_has_stopped_is_not_shown_as_waiting(snapshots):
    threads = Threads({}, 1, lambda _: "", lambda _: False)
    for _ in range(2):
        threads.observe({0: FIRST}, stopped=set())
    assert threads.observe(snapshots, stopped={0}) == [0]
    assert threads.state(0) == FREE
