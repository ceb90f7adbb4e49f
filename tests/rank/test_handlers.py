"""A rank has a handler for every message that the launcher can send it."""

from distdebug.model import wire
from distdebug.model.messages import to_rank
from distdebug.rank.agent.handlers import HANDLERS


def test_every_kind_has_a_handler_and_every_handler_a_kind():
    assert set(HANDLERS) == set(wire.kinds_in(to_rank))
