"""The launcher's end of a channel tells the sender's faults from bugs in its own handlers."""

import asyncio
import json
import socket

import pytest

from distdebug.model import wire
from distdebug.model.decoding import Malformed
from distdebug.model.messages import from_rank
from distdebug.model.messages.answers import Pulse
from distdebug.model.messages.to_rank import GetPulse
from distdebug.supervisor.peer import Peer

from harness.messages import example, malformed

KINDS = wire.kinds_in(from_rank)
EMPTY_ANSWER = {"kind": "NoneType", "fields": None, "reply_to": 5}


def deliver(line, error=None, question=None):
    """Returns what the handler got, the bugs that were reported, and the answer to either side."""
    handled, bugs = [], []

    def handle(message, reply):
        handled.append(message)
        if error is not None:
            raise error

    async def exchange():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: bugs.append(context))
        ours, theirs = socket.socketpair()
        with theirs, theirs.makefile("rb") as received:
            peer = Peer(ours, "rank 0", KINDS)
            peer.handle = handle
            asked = peer.ask(*question) if question else None
            theirs.sendall(line)
            peer.read_available()
            assert not peer.closed.is_set() and (asked is None or asked.done())
            peer.close()
            return asked.result() if asked else [json.loads(each) for each in received]

    answer = asyncio.run(exchange())
    return handled, bugs, answer


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_malformed_question_costs_a_warning_and_gets_an_empty_answer(kind):
    assert deliver(wire.pack(example(kind), id=5)) == ([example(kind)], [], [])
    for fields in malformed(kind):
        (warning,), bugs, answers = deliver(wire.encode(kind.__name__, fields=fields, id=5))
        assert warning.text.startswith(f"warning: a rank's {kind.__name__} message is ignored: ")
        assert (bugs, answers) == ([], [EMPTY_ANSWER])


@pytest.mark.parametrize("error", [KeyError("x"), TypeError("x"), ValueError("x"), Malformed("x")])
def test_a_bug_in_a_handler_is_reported_as_one_and_the_rank_does_not_wait(error):
    handled, bugs, answers = deliver(wire.pack(from_rank.Ready(1), id=5), error)
    assert handled == [from_rank.Ready(1)]  # and no warning of a malformed message
    assert bugs == [{"message": "handling Ready from rank 0", "exception": error}]
    assert answers == [EMPTY_ANSWER]


@pytest.mark.parametrize(
    ("line", "answer", "warnings"),
    [
        (wire.pack(example(Pulse), reply_to=0), example(Pulse), 0),
        (wire.pack(None, reply_to=0), None, 0),
        (wire.encode("Pulse", fields=[1], reply_to=0), None, 1),
        (wire.pack(from_rank.Ready(1), reply_to=0), None, 1),
    ],
)
def test_an_answer_of_the_wrong_form_counts_as_empty(line, answer, warnings):
    handled, bugs, found = deliver(line, question=(GetPulse(), Pulse))
    assert [message.topic for message in handled] == ["malformed"] * warnings
    assert (bugs, found) == ([], answer)
