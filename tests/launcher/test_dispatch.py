"""Where each message from a rank goes, and what happens to it when no handler should get it."""

from unittest.mock import Mock

import pytest

from distdebug.launcher.jobs.dispatch import ROUTES, Receivers, dispatch
from distdebug.launcher.ranks.table import Process
from distdebug.model import wire
from distdebug.model.messages import from_rank as m
from distdebug.model.process_id import ProcessId, Role

from harness.messages import example

RANK, PARENT = Process(ProcessId.of_rank(0), None), Process(ProcessId(Role.PARENT), None)
WORKER = Process(ProcessId(Role.WORKER, 0, 1), None)
EMPTY_ANSWER, NO_ANSWER = "an empty answer", "no answer"


def outcome(kind, process=RANK, is_ending=False, is_served=False, finding=None):
    """The name of the handler that gets the message, or else how it is answered."""
    owners, reply, message = Mock(), Mock(), example(kind)
    owners.run.is_ending, owners.run.findings.failure = is_ending, finding
    parts = [owners.run] if is_served else [owners.run, owners.reruns, owners.children]
    dispatch(Receivers(*parts), process, message, reply)
    if not owners.mock_calls:
        assert [call.args for call in reply.mock_calls] in ([], [()])
        return EMPTY_ANSWER if reply.called else NO_ANSWER
    ((name, arguments, _),) = owners.mock_calls
    assert arguments == (process, message, reply) and not reply.called
    return name


def test_every_kind_has_a_route_and_every_route_a_kind():
    assert set(ROUTES) == set(wire.kinds_in(m))


def test_only_these_kinds_reach_no_handler():
    outcomes = {kind: outcome(kind) for kind in ROUTES}
    assert {kind: how for kind, how in outcomes.items() if ".handle_" not in how} == {
        m.Leaving: EMPTY_ANSWER,
        m.SpareIdle: EMPTY_ANSWER,
        m.WorkerStarted: EMPTY_ANSWER,
        m.ParkedAtFinding: NO_ANSWER,
        m.RecordingIsOver: NO_ANSWER,
    }


@pytest.mark.parametrize(
    ("kind", "situation", "expected"),
    [
        (m.Collective, {}, "run.collectives.handle_collective"),
        (m.Collective, {"process": PARENT}, EMPTY_ANSWER),
        (m.Collective, {"is_ending": True}, EMPTY_ANSWER),
        (m.Collective, {"is_ending": True, "finding": "a mismatch"}, NO_ANSWER),
        (m.MayStep, {"is_ending": True, "finding": "parted replicas"}, NO_ANSWER),
        (m.FindingSeen, {"is_ending": True}, NO_ANSWER),
        (m.RendezvousBegun, {"is_ending": True}, NO_ANSWER),
        (m.Hold, {"process": PARENT}, "run.handle_hold"),
        (m.Hold, {"process": WORKER}, "run.handle_hold"),
        (m.Ended, {"process": WORKER}, EMPTY_ANSWER),
        (m.Collective, {"process": WORKER}, EMPTY_ANSWER),
        (m.Hold, {"is_ending": True}, EMPTY_ANSWER),
        (m.Ended, {"process": PARENT, "is_ending": True}, "run.handle_ended"),
        (m.Notice, {"is_ending": True}, "run.handle_notice"),
        (m.ChildReaped, {"process": PARENT}, "children.handle_reaped"),
        (m.ChildReaped, {"is_served": True}, EMPTY_ANSWER),
        (m.SourceLoaded, {"is_served": True}, EMPTY_ANSWER),
    ],
)
def test_what_becomes_of_a_message(kind, situation, expected):
    assert outcome(kind, **situation) == expected
