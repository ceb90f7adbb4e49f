"""--check-collectives: pairs up the ranks' calls, and holds the calls that do not match.

A blocking call waits a moment for the group's other ranks, so that every side of a mismatch can be
held. Then the call goes ahead, since some legal code relies on a rank finishing its part early. A
later call that does not match is still held, so the collective cannot complete.

Ranks make calls that repeat a pattern without asking (rank/checks/call_series.py). So when one rank
asks about a call for which the ranks had an expectation, the others are asked what they have done.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from distdebug.diagnosis.mismatch import mismatch, odd_ones
from distdebug.launcher.monitors.findings import Findings
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.calls import Call
from distdebug.model.messages.answers import Matched
from distdebug.model.messages.from_rank import Collective
from distdebug.model.messages.to_rank import RecallCollective
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.wire import Reply
from distdebug.supervisor.blame import Failure

_PEER_WAIT_SECONDS = 1.0
_SIDES_NAMED = 8


@dataclass
class _Pairing:
    """The calls that make up one collective, by rank."""

    calls: dict[int, Call] = field(default_factory=dict)
    places: dict[int, str] = field(default_factory=dict)
    held: dict[int, Reply] = field(default_factory=dict)
    blocking: set[int] = field(default_factory=set)  # the ranks whose calls are synchronous
    unanswered: set[int] = field(default_factory=set)  # those that may have called without asking
    timer: asyncio.TimerHandle | None = None
    is_wrong: bool = False


class CollectiveCheck:
    """Owns the collectives that some ranks have announced and others have not."""

    def __init__(self, table: ProcessTable, ownership: Ownership, findings: Findings) -> None:
        self._table = table
        self._can_end_ranks = ownership.can_end_ranks
        self._findings = findings
        self._pairings: dict[RecallCollective, _Pairing] = {}
        self._has_allowed_skips = False

    def handle_collective(self, process: Process, message: Collective, reply: Reply) -> None:
        call = message.call
        key = RecallCollective(call.group, call.members, message.on_gpu, message.number)
        is_first = key not in self._pairings
        pairing = self._pairings.setdefault(key, _Pairing())
        pairing.held[process.rank] = reply
        if message.blocks:
            pairing.blocking.add(process.rank)
        if is_first and message.has_expectation and self._has_allowed_skips:
            for other in map(self._table.of_rank, call.members):
                if other is not None and other is not process:
                    pairing.unanswered.add(other.rank)
                    recalled = functools.partial(self._recalled, key, pairing, other.rank)
                    other.peer.ask(key, Collective).add_done_callback(recalled)
        self._add(pairing, process.rank, message)
        self._advance(key, pairing)

    def _recalled(
        self,
        key: RecallCollective,
        pairing: _Pairing,
        rank: int,
        answer: asyncio.Future[Collective | None],
    ) -> None:
        pairing.unanswered.remove(rank)
        if self._pairings.get(key) is pairing and not answer.cancelled():
            if (message := answer.result()) is not None:
                self._add(pairing, rank, message)
            self._advance(key, pairing)

    def _add(self, pairing: _Pairing, rank: int, message: Collective) -> None:
        call = message.call
        earlier = pairing.calls if call.sends else dict(list(pairing.calls.items())[:1])
        is_wrong = any(mismatch({r: c, rank: call}) for r, c in earlier.items())
        pairing.calls[rank], pairing.places[rank] = call, message.place
        if is_wrong and not pairing.is_wrong:
            pairing.is_wrong = True
            self._schedule(pairing, self._conclude)

    def _advance(self, key: RecallCollective, pairing: _Pairing) -> None:
        if all(member in pairing.calls or self._is_unchecked(member) for member in key.members):
            del self._pairings[key]
            (self._conclude if pairing.is_wrong else self._release)(pairing)
        elif not pairing.is_wrong:
            if not pairing.unanswered:
                for rank in pairing.held.keys() - pairing.blocking:
                    self._let_go(pairing.held.pop(rank))
            if pairing.held and pairing.timer is None:
                self._schedule(pairing, self._release)

    def _let_go(self, reply: Reply) -> None:
        """Where a finding would stop the ranks, they must all ask, to stop before their calls."""
        # Until skips are first allowed, a pairing waits for every rank's question.
        is_safe = self._has_allowed_skips or not self._pairings
        may_skip = is_safe and not self._findings.can_stop()
        self._has_allowed_skips |= may_skip
        reply(Matched(may_skip))

    def _is_unchecked(self, rank: int) -> bool:
        """Whether a rank's calls cannot be checked: under `serve`, it may train unconnected."""
        if self._can_end_ranks:
            return False
        process = self._table.of_rank(rank)
        return process is None or not process.is_connected

    def _schedule(self, pairing: _Pairing, action: Callable[[_Pairing], None]) -> None:
        if pairing.timer is not None:
            pairing.timer.cancel()
        pairing.timer = asyncio.get_running_loop().call_later(_PEER_WAIT_SECONDS, action, pairing)

    def _release(self, pairing: _Pairing) -> None:
        if pairing.timer is not None:
            pairing.timer.cancel()
            pairing.timer = None
        while pairing.held:
            self._let_go(pairing.held.popitem()[1])

    def _conclude(self, pairing: _Pairing) -> None:
        if self._findings.failure is not None:
            return  # the job is ending over an earlier finding
        culprits = odd_ones(pairing.calls)
        ordered = sorted(pairing.calls, key=lambda rank: (rank not in culprits, rank))
        groups = group_ranks({r: f"{pairing.calls[r]} at {pairing.places[r]}" for r in ordered})
        sides = [f"{name_ranks(ranks)} called {text}" for text, ranks in groups.items()]
        problem = f"mismatched collectives: the ranks disagree on the {mismatch(pairing.calls)}"
        headline = f"{problem}: {'; '.join(sides[:_SIDES_NAMED])}"
        held, pairing.held = pairing.held, {}
        self._findings.report(Failure(min(culprits), headline, 1), held, culprits)
