"""--check-collectives: pairs up the ranks' calls, and holds those that do not fit.

A blocking call waits a moment for the group's others, so that every side can be held. After that
it goes ahead: some legal code relies on a rank finishing its part early. A later call that does not
fit is still held, so the collective cannot complete.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from distdebug.diagnosis.mismatch import mismatch, odd_ones
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.calls import Call
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.wire import Message
from distdebug.supervisor.blame import Failure

_PATIENCE_SECONDS = 1.0
_SIDES_NAMED = 8


@dataclass
class _Round:
    calls: dict[int, Call] = field(default_factory=dict)
    places: dict[int, str] = field(default_factory=dict)
    held: dict[int, Message] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None
    is_wrong: bool = False


class CollectiveCheck:
    def __init__(
        self,
        probes: Probes,
        can_stop: Callable[[], bool],
        say: Callable[[str], None],
        fail: Callable[[Failure], None],
        is_served: bool,
    ) -> None:
        self._is_served = is_served
        self._probes = probes
        self._can_stop = can_stop
        self._say = say
        self._fail = fail
        self._rounds: dict[tuple[object, ...], _Round] = {}
        self.verdict: Failure | None = None

    def hear(self, rank: int, message: Message) -> None:
        if message["kind"] == "mismatch_seen":
            assert self.verdict is not None
            self._fail(self.verdict)
        if message["kind"] != "collective":
            return
        call = Call.from_wire(message["call"])
        key = (call.group, call.members, *message["number"])
        pairing = self._rounds.setdefault(key, _Round())
        earlier = pairing.calls if call.sends else dict(list(pairing.calls.items())[:1])
        is_wrong = any(mismatch({r: c, rank: call}) for r, c in earlier.items())
        pairing.calls[rank], pairing.places[rank] = call, message["place"]
        pairing.held[rank] = message
        if is_wrong and not pairing.is_wrong:
            pairing.is_wrong = True
            self._after_a_moment(pairing, self._conclude)
        if all(member in pairing.calls or self._is_unheard(member) for member in call.members):
            del self._rounds[key]
            (self._conclude if pairing.is_wrong else self._release)(pairing)
        elif not pairing.is_wrong:
            if not message["blocks"]:
                self._probes.peers[rank].reply(pairing.held.pop(rank))
            elif pairing.timer is None:
                self._after_a_moment(pairing, self._release)

    def _is_unheard(self, rank: int) -> bool:
        """Under `serve` a rank may train on outside the session, and so cannot be checked."""
        peer = self._probes.peers.get(rank)
        return self._is_served and (peer is None or peer.closed.is_set())

    def _after_a_moment(self, pairing: _Round, action: Callable[[_Round], None]) -> None:
        if pairing.timer is not None:
            pairing.timer.cancel()
        pairing.timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, action, pairing)

    def _release(self, pairing: _Round, **fields: object) -> None:
        if pairing.timer is not None:
            pairing.timer.cancel()
            pairing.timer = None
        while pairing.held:
            rank, message = pairing.held.popitem()
            self._probes.peers[rank].reply(message, **fields)

    def _conclude(self, pairing: _Round) -> None:
        if self.verdict is not None:
            return  # the job is ending over an earlier one
        culprits = odd_ones(pairing.calls)
        ordered = sorted(pairing.calls, key=lambda rank: (rank not in culprits, rank))
        groups = group_ranks({r: f"{pairing.calls[r]} at {pairing.places[r]}" for r in ordered})
        sides = [f"{name_ranks(ranks)} called {text}" for text, ranks in groups.items()]
        problem = f"mismatched collectives: the ranks disagree on the {mismatch(pairing.calls)}"
        headline = f"{problem}: {'; '.join(sides[:_SIDES_NAMED])}"
        self.verdict = Failure(min(culprits), headline, 1)
        if not self._can_stop():
            self._fail(self.verdict)
            return
        sequel = "The call runs, without `serve`," if self._is_served else "The job ends"
        self._say(f"{headline}. {sequel} when you continue")
        for rank, message in pairing.held.items():
            is_culprit = rank in culprits or not culprits & pairing.held.keys()
            self._probes.peers[rank].reply(message, stop=True, is_culprit=is_culprit)
        pairing.held.clear()
