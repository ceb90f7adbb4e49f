"""One step in progress: which held threads its leader needs, and what to tell the user. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from distdebug.diagnosis import waits
from distdebug.model.process_id import name_processes
from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Snapshot, short_place
from distdebug.mux.stepping.effects import (
    MAIN,
    RUN_TO_COMMUNICATION,
    Move,
    Place,
    Say,
    Stop,
    ThreadKey,
)

# Ranks leave a collective at slightly different times. A wait this short is not for a held rank.
SETTLE_SECONDS = 0.5
EXPLAIN_AFTER_SECONDS = 3.0
# A rank cannot tell when it has set a store's key, so it is advanced line by line, up to this many.
MAX_LINES_TO_ADVANCE = 30
_BREAKPOINTS = ("breakpoint", "function breakpoint")

_WAITS_FOR_WORKERS = ("_try_get_data", "_shutdown_workers")  # in torch's DataLoader


class Held(NamedTuple):
    """A held thread's stop, and when the stop began."""

    stop: Stop
    since: float


@dataclass
class Help:
    """What a waiting step needs: lines to print, threads to advance, or a new focus."""

    say: list[Say] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    new_focus: ThreadKey | None = None


@dataclass
class Step:
    """Owns one step's state: the leading thread, and the held threads advanced for it."""

    leader: ThreadKey
    alone: bool
    started: float
    world_size: int
    seen_places: Set[Place | None]  # the lines that the user has stepped from
    advances: dict[ThreadKey, int] = field(default_factory=dict)
    _progress: dict[int, int] = field(default_factory=dict)  # each rank's, at its last advance
    _said: set[str] = field(default_factory=set)

    def help(
        self,
        held: Mapping[ThreadKey, Held],
        snapshots: Mapping[int, Snapshot],
        lockstep: bool,
        now: float,
    ) -> Help:
        if self.leader.process.is_worker:  # a worker waits for no other process
            return Help()
        rank = self.leader.rank
        own = snapshots.get(rank, Snapshot())
        # What the rank's other threads wait for is not what this step waits for.
        own = (
            own._replace(other_waits=())
            if self.leader.id == MAIN
            else own._replace(blocked_in=None)
        )
        snapshots = {**snapshots, rank: own}
        movable = [key for key in held if not key.process.is_worker]
        needed = waits.needed_among(rank, {k.rank for k in movable}, snapshots, self.world_size)
        if not needed:
            if key := self._awaited_worker(held, snapshots):
                text = f"{key.process.label} has stopped on {_cause(held[key].stop)}"
                return Help(
                    [Say(f"rank {key.rank} waits for its DataLoader: {text}")], new_focus=key
                )
            is_time = now - self.started >= EXPLAIN_AFTER_SECONDS and not self._said
            return Help(self._once(self._explanation(held, snapshots)) if is_time else [])
        operation = waits.waits_of(own)[0]
        wait = f"rank {rank} waits in {operation.name}"
        ready = [
            k for k in movable if k.rank in needed and self._has_settled(k, held[k], snapshots, now)
        ]
        if not ready:
            return Help()
        if self.alone or not lockstep:
            way_out = "continue" if self.alone else "type `lockstep on`, continue"
            return Help(
                self._once(f"{wait} for held {name_ranks(needed)}; {way_out}, or step there")
            )
        for key in ready:
            if self._deserves_focus(key, held[key]):
                text = f"{wait} for rank {key.rank}, which has stopped on {_cause(held[key].stop)}"
                return Help([Say(text)], new_focus=key)

        result = Help()
        if newly := {key.rank for key in ready if key not in self.advances}:
            result.say += self._once(f"{wait}: advancing {name_ranks(newly)} until it gets through")
        for key in ready:
            count = self.advances.get(key, 0)
            if count and held[key].stop.reason in _BREAKPOINTS:
                result.say += self._once(
                    f"rank {key.rank} passed {_cause(held[key].stop)} on the way"
                )
            self.advances[key] = count + 1
            if key.rank in snapshots:
                self._progress[key.rank] = snapshots[key.rank].progress
            by_line = not operation.names_peers and count < MAX_LINES_TO_ADVANCE
            result.moves.append(Move(key, "next" if by_line else RUN_TO_COMMUNICATION))
        return result

    def _awaited_worker(
        self, held: Mapping[ThreadKey, Held], snapshots: Mapping[int, Snapshot]
    ) -> ThreadKey | None:
        """A held worker of the leader's rank, if that rank waits for its DataLoader."""
        stack = snapshots[self.leader.rank].stack
        if not any(frame.function in _WAITS_FOR_WORKERS for frame in stack):
            return None
        return next((k for k in held if k.process.is_worker and k.rank == self.leader.rank), None)

    def _explanation(
        self, held: Mapping[ThreadKey, Held], snapshots: Mapping[int, Snapshot]
    ) -> str:
        rank = self.leader.rank
        where = f" at {snapshots[rank].where}" if snapshots[rank].where else ""
        if missing := waits.awaited(rank, snapshots, self.world_size) - {rank}:
            name = waits.waits_of(snapshots[rank])[0].name
            wait = f"rank {rank} waits in {name}{where}"
            return f"{wait} for {name_ranks(missing)}, not for the debugger"
        processes = {key.process for key in held}
        holding = ["another of its threads"] if self.leader.process in processes else []
        if others := processes - {self.leader.process}:
            holding.append(name_processes(others))
        if not holding:
            return ""
        return f"rank {rank} is still running{where}; held until you continue: {', '.join(holding)}"

    def _has_settled(
        self, key: ThreadKey, held: Held, snapshots: Mapping[int, Snapshot], now: float
    ) -> bool:
        """Whether the leader would have woken by now, had this thread just done its part."""
        before = self._progress.get(key.rank)
        was_silent = key.rank in snapshots and snapshots[key.rank].progress == before
        return held.since < self.started or was_silent or now - held.since >= SETTLE_SECONDS

    def _deserves_focus(self, key: ThreadKey, held: Held) -> bool:
        """Whether a stop is a failure or a new breakpoint, which advancing would hide."""
        is_new = (
            key not in self.advances
            and held.since >= self.started
            and held.stop.place not in self.seen_places
        )
        return held.stop.reason == "exception" or (held.stop.reason in _BREAKPOINTS and is_new)

    def _once(self, text: str) -> list[Say]:
        if not text or text in self._said:
            return []
        self._said.add(text)
        return [Say(text)]


def _cause(stop: Stop) -> str:
    what = "an exception" if stop.reason == "exception" else "a breakpoint"
    return f"{what} at {short_place(*stop.place)}" if stop.place else what
