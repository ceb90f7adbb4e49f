"""Which ranks of an ending job are waited for."""

from signal import SIGINT, SIGTERM

import pytest

from distdebug.diagnosis.clean_up import Sighting, cleaning_up
from distdebug.model.snapshot import Frame, Operation, Snapshot

TRAINING = Snapshot(stack=(Frame("train.py", 5, "train", False),))
SAVING = Snapshot(stack=(Frame("train.py", 9, "save", False),))
UNWINDING = SAVING._replace(is_unwinding=True)
JOINING = Snapshot(stack=(Frame("/lib/multiprocessing/util.py", 1, "_exit_function", True),))
HANDLES = TRAINING._replace(handled_signals=(SIGINT, SIGTERM))
IGNORES = TRAINING._replace(ignored_signals=(SIGINT, SIGTERM))


@pytest.mark.parametrize(
    ("seen", "is_cleaning"),
    [
        pytest.param(Sighting(SIGINT, TRAINING, UNWINDING), True, id="in except or finally"),
        pytest.param(Sighting(SIGINT, TRAINING, SAVING), True, id="past its except clause"),
        pytest.param(Sighting(SIGINT, TRAINING, TRAINING), False, id="deaf in a native call"),
        pytest.param(Sighting(SIGINT, HANDLES, HANDLES), True, id="a handler has set a flag"),
        pytest.param(Sighting(SIGTERM, TRAINING, TRAINING), True, id="has outlived SIGTERM"),
        pytest.param(Sighting(SIGTERM, HANDLES, IGNORES), True, id="ignores further signals"),
        pytest.param(Sighting(SIGTERM, IGNORES, IGNORES), False, id="ignores SIGTERM"),
        pytest.param(Sighting(SIGINT, IGNORES, UNWINDING), False, id="ignores SIGINT"),
        pytest.param(Sighting(SIGINT, TRAINING, SAVING, True), True, id="in an exit handler"),
        pytest.param(Sighting(SIGINT, TRAINING, JOINING, True), False, id="only joins children"),
        pytest.param(Sighting(SIGINT, TRAINING, None), True, id="holds the GIL since"),
        pytest.param(Sighting(SIGTERM, None, None), False, id="held the GIL already"),
        pytest.param(
            Sighting(SIGTERM, HANDLES, UNWINDING._replace(is_held=True)),
            False,
            id="in the debugger",
        ),
        pytest.param(Sighting(None, TRAINING, SAVING), False, id="no signal, and trains on"),
        pytest.param(Sighting(None, TRAINING, UNWINDING), True, id="no signal, but an error"),
    ],
)
def test_one_rank(seen, is_cleaning):
    assert cleaning_up({0: seen}, 1) == ({0} if is_cleaning else set())


def waits_in(name, *peers, is_in_finally=True):
    group = "" if name.endswith(("send", "recv")) or not peers else str(peers)
    now = (UNWINDING if is_in_finally else TRAINING)._replace(
        blocked_in=Operation(name, group, peers)
    )
    return Sighting(SIGINT, TRAINING, now)


SAVES = Sighting(SIGINT, TRAINING, UNWINDING)
PAUSED = Sighting(SIGINT, TRAINING, TRAINING._replace(is_held=True))
BARRIER = waits_in("barrier", 0, 1)
OLD_REDUCE = waits_in("all_reduce", 0, 1, is_in_finally=False)
FLAGGED_REDUCE = OLD_REDUCE._replace(before=HANDLES)
GONE = None


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([SAVES, BARRIER], {0, 1}, id="waits for a peer that saves"),
        pytest.param([BARRIER, BARRIER], {0, 1}, id="a collective under way"),
        pytest.param([waits_in("send", 1), waits_in("recv", 0)], {0, 1}, id="a transfer under way"),
        pytest.param([waits_in("irecv", 1), waits_in("isend", 0)], {0, 1}, id="the same, awaited"),
        pytest.param(
            [BARRIER._replace(has_progressed=True), GONE], {0}, id="one call after another"
        ),
        pytest.param([SAVES, FLAGGED_REDUCE], {0, 1}, id="its handler runs after the step"),
        pytest.param([SAVES, OLD_REDUCE], {0}, id="never got out of its collective"),
        pytest.param([BARRIER, OLD_REDUCE], set(), id="waits for such a rank"),
        pytest.param([BARRIER, FLAGGED_REDUCE], set(), id="different collectives"),
        pytest.param([waits_in("recv", 1), waits_in("recv", 0)], set(), id="a deadlock"),
        pytest.param([BARRIER, PAUSED], set(), id="waits for the debugger"),
        pytest.param([BARRIER, GONE], set(), id="waits for a rank that has exited"),
        pytest.param([waits_in("barrier", 0, 1, 2), SAVES, GONE], {1}, id="one of two has exited"),
        pytest.param([waits_in("recv", 1), waits_in("recv", 2), SAVES], {0, 1, 2}, id="a chain"),
        pytest.param([waits_in("a store wait"), SAVES], {0, 1}, id="a key that a peer may set"),
        pytest.param([waits_in("a store wait"), PAUSED], set(), id="a key that nobody will set"),
    ],
)
def test_ranks_that_wait(ranks, expected):
    living = {rank: seen for rank, seen in enumerate(ranks) if seen is not GONE}
    assert cleaning_up(living, len(ranks)) == expected
