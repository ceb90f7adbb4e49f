"""The editor's list of threads: every rank in order, with its state, then all other threads."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping, Set

from distdebug.dap.framing import Json
from distdebug.model.process_id import ProcessId
from distdebug.model.snapshot import Snapshot
from distdebug.mux.stepping.effects import MAIN, ThreadKey
from distdebug.mux.target.link import RankLink, Refusal, Reply

NOT_DEBUGGED = "not debugged"
_DEADLINE_SECONDS = 1.0
_MISSES_BEFORE_SILENT = 3


class Threads:
    """Owns the editor's thread ids, and the state that is shown beside each rank's name."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        world_size: int,
        host_of: Callable[[int], str | None],
        will_debug: Callable[[int], bool],
    ) -> None:
        """`host_of` gives "" for this machine, and None for a rank that has not joined."""
        self._host_of = host_of
        self._will_debug = will_debug
        self._links = links
        self._world_size = world_size
        self._numbers = itertools.count(world_size + 1)
        self._ids = {ThreadKey.main(rank): rank + 1 for rank in range(world_size)}
        self._keys = {number: key for key, number in self._ids.items()}
        self._names: dict[ProcessId, dict[ThreadKey, str]] = {}
        self._asked: dict[ProcessId, Reply] = {}
        self._ended: dict[int, str] = {}
        self._observed: dict[int, str] = {}
        self._misses: dict[int, int] = {}
        self._last_answers: dict[int, Snapshot] = {}
        self._coordinates: dict[int, str] = {}
        self.snapshots: Mapping[int, Snapshot] = {}

    def id_of(self, key: ThreadKey) -> int:
        if key not in self._ids:
            self._ids[key] = next(self._numbers)
            self._keys[self._ids[key]] = key
        return self._ids[key]

    def key_of(self, number: int) -> ThreadKey:
        if number not in self._keys:
            raise Refusal(f"there is no thread {number}")
        return self._keys[number]

    def forget(self, key: ThreadKey) -> int | None:
        """Returns the id that a thread had, if the editor knew it. Main threads stay listed."""
        if key.id == MAIN or key not in self._ids:
            return None
        self._names.get(key.process, {}).pop(key, None)
        del self._keys[self._ids[key]]
        return self._ids.pop(key)

    def of_process(self, process: ProcessId) -> list[ThreadKey]:
        return [key for key in self._ids if key.process == process]

    def rank_ended(self, rank: int, how: str) -> None:
        self._ended[rank] = how

    def state(self, rank: int) -> str:
        if self._host_of(rank) is None:
            return "not joined"
        outside = "its debugger is starting" if self._will_debug(rank) else NOT_DEBUGGED
        default = "" if ProcessId.of_rank(rank) in self._links else outside
        return self._ended.get(rank) or self._observed.get(rank) or default

    def rank_moved(self, rank: int) -> None:
        self._observed.pop(rank, None)

    def note_coordinates(self, rank: int, coordinates: str) -> bool:
        """Returns whether the rank's name has changed."""
        before, self._coordinates[rank] = self._coordinates.get(rank, ""), coordinates
        return before != coordinates

    def observe(self, snapshots: Mapping[int, Snapshot], stopped: Set[int]) -> list[int]:
        """Update the ranks' states from snapshots. Return the ranks whose names have changed."""
        before = [self.state(rank) for rank in range(self._world_size)]
        shown, self._observed = self._observed, {}
        for rank in range(self._world_size):
            now, earlier = snapshots.get(rank), self._last_answers.get(rank)
            is_silent = not now and self._host_of(rank) is not None
            self._misses[rank] = self._misses.get(rank, 0) + 1 if is_silent else 0
            if self._misses[rank] >= _MISSES_BEFORE_SILENT:
                self._observed[rank] = "not answering"
            elif earlier and rank not in stopped:
                self._observed[rank] = _wait_to_show(earlier, now, shown.get(rank, ""))
        self.snapshots = snapshots
        self._last_answers.update(snapshots)
        moved = [r for r, now in snapshots.items() if self.note_coordinates(r, now.coordinates)]
        return [r for r, state in enumerate(before) if state != self.state(r) or r in moved]

    async def listing(self) -> Json:
        # A rank that has not answered the last request is not waited for again.
        fresh = [
            self._ask(link) for link in self._links.values() if link.process not in self._asked
        ]
        if fresh:
            await asyncio.wait(fresh, timeout=_DEADLINE_SECONDS)
        threads = []
        for rank in range(self._world_size):
            host = self._host_of(rank)
            facts = [self._coordinates.get(rank), host and f"on {host}", self.state(rank)]
            state = ", ".join(filter(None, facts))
            threads.append(
                {"id": rank + 1, "name": f"rank {rank}" + (f" ({state})" if state else "")}
            )
        for process, link in sorted(self._links.items()):
            if process.is_worker:
                threads.append({"id": self.id_of(link.main_key), "name": process.label})
            for key, name in self._names.get(process, {}).items():
                threads.append({"id": self.id_of(key), "name": f"{process.label}: {name}"})
        # JetBrains' client finds a thread by binary search.
        return {"threads": sorted(threads, key=lambda thread: thread["id"])}

    def _ask(self, link: RankLink) -> Reply:
        def record(reply: Reply) -> None:
            del self._asked[process]
            listed = (reply.result().get("body") or {}).get("threads") or []
            listed = [thread for thread in listed if not link.works_for_another(thread["id"])]
            names = {link.key_of(thread["id"]): thread["name"] for thread in listed}
            self._names[process] = {k: name for k, name in names.items() if k != link.main_key}

        process = link.process
        reply = self._asked[process] = link.request("threads", {})
        reply.add_done_callback(record)
        return reply


def _wait_to_show(earlier: Snapshot, now: Snapshot | None, shown: str) -> str:
    """A wait is shown once it is seen twice, or a healthy job's names would flicker.

    It then stays through a late answer, and while the GPU's queue moves on under a blocked host.
    """
    if now is None:
        return shown
    if not (now.blocked_in and earlier.blocked_in and now.progress == earlier.progress):
        return ""
    is_lasting = now.blocked_in == earlier.blocked_in or (shown and now.where == earlier.where)
    return f"waiting in {now.blocked_in.name}, {now.where}" if is_lasting else ""
