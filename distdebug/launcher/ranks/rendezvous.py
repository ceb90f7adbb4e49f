"""The ranks' rendezvous: claims that cannot work, and the life of the store.

torchrun's store outlives every rank. Ours is in a rank, so that rank keeps it past
destroy_process_group, and waits at exit until the others have no more need of it.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from distdebug.diagnosis import rendezvous, waits
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.snapshot import RendezvousArgs, Snapshot
from distdebug.model.wire import Message

_MISSED_SECONDS = 0.5


class Rendezvous:
    def __init__(self, world_size: int, probes: Probes) -> None:
        self._world_size = world_size
        self._probes = probes
        self._claims: dict[int, RendezvousArgs] = {}
        self._hosts: dict[int, list[int]] = {}  # by port: who hosted each store there
        self._visits: Counter[tuple[int, int]] = Counter()  # by rank and port
        self._guests: list[tuple[int, int, Message]] = []
        self._lingering: dict[int, Message] = {}
        self._missed_since: dict[tuple[int, int], float] = {}

    def join(self, rank: int, message: Message) -> str | None:
        """Returns why the rank cannot join, if so; it then gets no answer."""
        claim = self._claims[rank] = RendezvousArgs(*message["claim"])
        if problem := rendezvous.conflict(rank, self._claims, self._world_size):
            return problem
        self._visits[rank, claim.port] += 1
        hosts = self._hosts.setdefault(claim.port, [])

        def host(_: object = None) -> None:
            hosts.append(rank)
            self._probes.peers[rank].reply(message)
            self._admit_guests()

        if claim.rank != 0:
            self._guests.append((rank, claim.port, message))
            self._admit_guests()
        elif hosts:  # the last store on this port has old keys, and must go first
            self._probes.peers[hosts[-1]].ask("drop_store").add_done_callback(host)
        else:
            host()
        return None

    def joined(self, rank: int) -> None:
        self._claims.pop(rank, None)

    def linger(self, rank: int, message: Message) -> None:
        self._lingering[rank] = message

    def release_hosts(self) -> None:
        while self._lingering:
            rank, message = self._lingering.popitem()
            self._probes.peers[rank].reply(message)

    def release_if_missed(self, snapshots: Mapping[int, Snapshot]) -> None:
        """A host that others wait for has to exit, so that they fail as they would without us."""
        now = time.monotonic()
        all_wait = all(snapshot.blocked_in for snapshot in snapshots.values())
        missing = [
            (rank, snapshot.progress)
            for rank, snapshot in snapshots.items()
            if self._lingering.keys() & waits.awaited(rank, snapshots, self._world_size)
            and (all_wait or any(wait.names_peers for wait in waits.waits_of(snapshot)))
        ]
        self._missed_since = {key: self._missed_since.get(key, now) for key in missing}
        if any(now - since >= _MISSED_SECONDS for since in self._missed_since.values()):
            self.release_hosts()

    def _admit_guests(self) -> None:
        """A rank that comes back to a port waits until the store there is a new one."""
        guests, self._guests = self._guests, []
        for rank, port, message in guests:
            if 0 < len(self._hosts[port]) < self._visits[rank, port]:
                self._guests.append((rank, port, message))
            else:
                self._probes.peers[rank].reply(message)
