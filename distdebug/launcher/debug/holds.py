"""One run's ranks that wait for the launcher's word: before their first line, or at a stop."""

from __future__ import annotations

from collections.abc import Set

from distdebug.launcher.debug.links import Links
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.wire import Message


class Holds:
    def __init__(self, probes: Probes, links: Links, is_open: bool) -> None:
        self.is_open = is_open
        self.waits_for_absent = True  # for ranks that have not joined
        self.running: set[int] = set()
        self._probes = probes
        self._links = links
        self._arrived: dict[int, Message] = {}
        self._holds: list[tuple[int, Message]] = []
        self._first_failure: int | None = None
        self._first_failure_is_shown = False

    @property
    def held(self) -> set[int]:
        """Those that have asked to stop, and have no debugger to stop in yet."""
        return {rank for rank, _ in self._holds}

    @property
    def waiting(self) -> set[int]:
        return self.held | (set() if self.is_open else set(self._arrived))

    def arrive(self, rank: int, message: Message) -> None:
        self._arrived[rank] = message

    def hold(self, rank: int, message: Message) -> None:
        self._holds.append((rank, message))

    def forget(self, rank: int) -> None:
        self._holds = [hold for hold in self._holds if hold[0] != rank]
        self._arrived.pop(rank, None)

    def note_failure(self, rank: int) -> None:
        if self._first_failure is None:
            self._first_failure = rank

    def note_stops(self, stopped: Set[int]) -> None:
        self._first_failure_is_shown |= self._first_failure in stopped

    def start_debugger(self, rank: int) -> None:
        """A rank that is yet to come here is told when it does."""
        if rank in self._arrived:
            self._probes.peers[rank].reply(self._arrived.pop(rank), debug=self._links.order(rank))
        elif rank in self.running:
            self._probes.peers[rank].send("debug", debug=self._links.order(rank))

    def let_in(self, stop_on_entry: bool, unprepared: Set[int]) -> bool:
        """Returns whether any rank has gone through."""
        admitted = self._arrived.keys() - unprepared if self.is_open else set()
        for rank in admitted:
            self.running.add(rank)
            self._probes.peers[rank].reply(self._arrived.pop(rank), stop_on_entry=stop_on_entry)
        return bool(admitted)

    def end_holds(self, prepared: Set[int] | None, nobody_will_come: bool) -> None:
        """`prepared` are the ranks of a session that is ready, if there is one."""
        holds, self._holds, lost = self._holds, [], self._links.lost
        # The first failure is shown first, so that it gets the focus.
        first_is_done = self._first_failure_is_shown or self._first_failure in lost
        for rank, message in holds:
            has_turn = first_is_done or rank == self._first_failure or not message["failure"]
            if nobody_will_come and prepared is None:
                self._probes.peers[rank].reply(message)
            elif rank in lost or (prepared is not None and rank in prepared and has_turn):
                self._probes.peers[rank].reply(message, stop=rank not in lost)
            else:
                self._holds.append((rank, message))
