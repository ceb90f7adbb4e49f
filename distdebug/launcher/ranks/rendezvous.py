"""The launcher's part in init_process_group: checks the arguments, and keeps the store alive.

torchrun's store outlives every rank. Under distdebug a rank hosts the store, so that rank keeps it
past destroy_process_group, and waits at its exit until no other rank needs it.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from distdebug.diagnosis import rendezvous, waits
from distdebug.launcher.ranks.table import Process
from distdebug.model.messages.to_rank import DropStore
from distdebug.model.snapshot import RendezvousArgs, Snapshot
from distdebug.model.wire import Reply

_MISSED_SECONDS = 0.5


class Rendezvous:
    """Owns the ranks that wait to reach a store, and those that wait only to keep one open."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._under_way: dict[int, RendezvousArgs] = {}  # by rank
        self._hosts: dict[int, list[Process]] = {}  # by port: the host of each store so far
        self._visits: Counter[tuple[int, int]] = Counter()  # by rank and port
        self._clients: list[tuple[int, int, Reply]] = []  # the waiting ranks, each with its port
        self._keeping_store: dict[int, Reply] = {}
        self._missed_since: dict[tuple[int, int], float] = {}  # by rank and its progress

    def begin(self, process: Process, arguments: RendezvousArgs, reply: Reply) -> str | None:
        """Return why the arguments cannot work, or None. Bad arguments get no reply."""
        rank, port = process.rank, arguments.port
        self._under_way[rank] = arguments
        if problem := rendezvous.conflict(rank, self._under_way, self._world_size):
            return problem
        self._visits[rank, port] += 1
        hosts = self._hosts.setdefault(port, [])

        def host(_: object = None) -> None:
            hosts.append(process)
            reply()
            self._admit_clients()

        if arguments.rank != 0:
            self._clients.append((rank, port, reply))
            self._admit_clients()
        elif hosts:  # the last store on this port has old keys, and must go first
            hosts[-1].peer.ask(DropStore(), DropStore).add_done_callback(host)
        else:
            host()
        return None

    def end(self, rank: int) -> None:
        self._under_way.pop(rank, None)

    def keep_store(self, rank: int, reply: Reply) -> None:
        self._keeping_store[rank] = reply

    def release_hosts(self) -> None:
        while self._keeping_store:
            self._keeping_store.popitem()[1]()

    def release_if_missed(self, snapshots: Mapping[int, Snapshot]) -> None:
        """Let the store's host exit if ranks wait for it, so they fail as without distdebug."""
        now = time.monotonic()
        all_wait = all(snapshot.blocked_in for snapshot in snapshots.values())
        missing = [
            (rank, snapshot.progress)
            for rank, snapshot in snapshots.items()
            if self._keeping_store.keys() & waits.awaited(rank, snapshots, self._world_size)
            and (all_wait or any(wait.names_peers for wait in waits.waits_of(snapshot)))
        ]
        self._missed_since = {key: self._missed_since.get(key, now) for key in missing}
        if any(now - since >= _MISSED_SECONDS for since in self._missed_since.values()):
            self.release_hosts()

    def _admit_clients(self) -> None:
        """Answer the waiting ranks. A rank that reuses a port waits for a new store there."""
        clients, self._clients = self._clients, []
        for rank, port, reply in clients:
            if 0 < len(self._hosts[port]) < self._visits[rank, port]:
                self._clients.append((rank, port, reply))
            else:
                reply()
