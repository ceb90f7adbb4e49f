"""--check-collectives: pairs up the ranks' calls, and holds the calls that do not match.

A blocking call waits a moment for the group's other ranks, so that every side of a mismatch can be
held. Then the call goes ahead, since some legal code relies on a rank finishing its part early. A
later call that does not match is still held, so the collective cannot complete.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from distdebug.diagnosis.mismatch import mismatch, odd_ones
from distdebug.launcher.monitors.findings import Findings
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.calls import Call
from distdebug.model.messages.from_rank import Collective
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
    timer: asyncio.TimerHandle | None = None
    is_wrong: bool = False


class CollectiveCheck:
    """Owns the collectives that some ranks have announced and others have not."""

    def __init__(self, table: ProcessTable, ownership: Ownership, findings: Findings) -> None:
        self._table = table
        self._can_end_ranks = ownership.can_end_ranks
        self._findings = findings
        self._pairings: dict[tuple[object, ...], _Pairing] = {}

    def handle_collective(self, process: Process, message: Collective, reply: Reply) -> None:
        rank, call = process.rank, message.call
        key = (call.group, call.members, message.number, message.on_gpu)
        pairing = self._pairings.setdefault(key, _Pairing())
        earlier = pairing.calls if call.sends else dict(list(pairing.calls.items())[:1])
        is_wrong = any(mismatch({r: c, rank: call}) for r, c in earlier.items())
        pairing.calls[rank], pairing.places[rank], pairing.held[rank] = call, message.place, reply
        if is_wrong and not pairing.is_wrong:
            pairing.is_wrong = True
            self._schedule(pairing, self._conclude)
        if all(member in pairing.calls or self._is_unchecked(member) for member in call.members):
            del self._pairings[key]
            (self._conclude if pairing.is_wrong else self._release)(pairing)
        elif not pairing.is_wrong:
            if not message.blocks:
                pairing.held.pop(rank)()
            elif pairing.timer is None:
                self._schedule(pairing, self._release)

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
            pairing.held.popitem()[1]()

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
