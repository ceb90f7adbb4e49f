"""The stepping rules, as a state machine: events and the time in, effects out. No I/O, no clock.

Invariants: each request gets one Answer; a stopped thread is shown to the editor within
HOLD_BACK_SECONDS unless it is moved first; of the stops shown together, at most one takes the
focus, and it goes first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from distdebug.diagnosis import waits
from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Snapshot, short_place
from distdebug.mux.effects import (
    RUN_TO_COMMUNICATION,
    STEP_INTO_TARGET,
    Answer,
    Effect,
    Move,
    Place,
    Say,
    ShowRunning,
    ShowStopped,
    Stop,
    ThreadKey,
)

# A stop waits this long for the other ranks' stops, so that they are shown as one.
GATHER_SECONDS = 1.0
# ... and this long for the focused rank's step to end.
HOLD_BACK_SECONDS = 2.0
# One rank leaves a collective a moment before another. That is not a wait for a held rank.
SETTLE_SECONDS = 0.5
EXPLAIN_AFTER_SECONDS = 3.0
# A rank that needs more lines than this is in a long loop, and runs until it communicates.
MAX_LINES_TO_ADVANCE = 30
_MAX_TRAIL = 100
_BREAKPOINTS = ("breakpoint", "function breakpoint")


@dataclass
class _Thread:
    stop: Stop | None = None
    stopped_at: float = 0.0
    untold: bool = False  # the editor has not heard of this stop
    shown: bool = False  # the editor takes it for stopped
    moving: bool = False  # a step or a pause is under way
    # While it is late from a joint step: the steps that the others have taken since.
    trail: list[tuple[Place, str]] | None = None


@dataclass
class _Step:
    leader: ThreadKey
    alone: bool
    started: float
    lines_advanced: dict[ThreadKey, int] = field(default_factory=dict)
    progress: dict[int, int] = field(default_factory=dict)  # of each rank when last advanced
    said: set[str] = field(default_factory=set)


class Stepping:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._threads: defaultdict[ThreadKey, _Thread] = defaultdict(_Thread)
        self._debugged: set[int] = set()
        self._chosen: ThreadKey | None = None
        self._focus_is_due = True
        self._step: _Step | None = None
        self._expected: set[ThreadKey] = set()  # likely to stop along with the next stop
        self._stepped_from: set[Place | None] = set()
        self._paused_at: float | None = None
        self._told_of_slow_pause: set[int] = set()
        self._failure_has_focus = False
        self._lockstep = True

    @property
    def focus(self) -> ThreadKey:
        return self._chosen or ThreadKey(min(self._debugged, default=0))

    @property
    def stops(self) -> dict[ThreadKey, Stop]:
        return {key: t.stop for key, t in sorted(self._threads.items()) if t.stop is not None}

    # The editor's requests

    def step(self, key: ThreadKey, command: str, alone: bool, now: float) -> list[Effect]:
        leader = self._threads[key]
        if key.rank not in self._debugged:
            return [Answer(f"rank {key.rank} is not debugged; type `debug {key.rank}` to add it")]
        if leader.stop is None and not leader.shown:
            return [Answer(f"rank {key.rank} is running; pause it first")]
        effects: list[Effect] = [Answer(), *self._end_step()]
        self._choose(key)
        self._step = _Step(key, alone, now)
        self._expected = set()
        leader.shown = False
        if leader.stop is None:  # inside a collective: its pause will end the step
            return effects
        place = leader.stop.place
        self._stepped_from.add(place)
        effects += self._move(key, command)
        if alone or not self._lockstep or place is None or command == STEP_INTO_TARGET:
            return effects
        for other, thread in sorted(self._threads.items()):
            if other.rank == key.rank:
                continue
            if thread.stop is not None and thread.stop.place == place:
                effects += self._move(other, command)
                thread.trail = []
                self._expected.add(other)
            elif thread.trail is not None and len(thread.trail) < _MAX_TRAIL:
                thread.trail.append((place, command))
        return effects

    def resume(self, key: ThreadKey, alone: bool, now: float) -> list[Effect]:
        effects: list[Effect] = [Answer(), *(self._end_step() if alone else [])]
        self._step = None
        self._choose(key)
        self._threads[key].shown = False
        for other in [key] if alone else sorted(self._threads):
            thread = self._threads[other]
            if thread.stop is not None or thread.moving:
                effects += self._move(other, "continue")
            effects += self._show_running(other)
        self._expected = set() if alone else {ThreadKey(rank) for rank in self._debugged}
        self._stepped_from.clear()
        self._failure_has_focus = False
        return effects + self._announce(now)

    def pause(self, key: ThreadKey, now: float) -> list[Effect]:
        self._step = None
        self._choose(key)
        self._paused_at = now
        self._told_of_slow_pause.clear()
        effects: list[Effect] = [Answer()]
        wanted = {ThreadKey(rank) for rank in self._debugged}
        if key.rank in self._debugged:
            wanted.add(key)
        self._expected = {other for other in wanted if self._threads[other].stop is None}
        for other in sorted(self._expected):
            self._threads[other].moving, self._threads[other].trail = True, None
            effects.append(Move(other, "pause"))
        self._focus_is_due = not self._threads[key].shown
        return effects + self._announce(now)

    def set_lockstep(self, on: bool) -> None:
        self._lockstep = on

    # What the ranks do

    def joined(self, rank: int) -> list[Effect]:
        self._debugged.add(rank)
        self._expected.add(ThreadKey(rank))
        return self._show_running(ThreadKey(rank))

    def stopped(self, key: ThreadKey, stop: Stop, now: float) -> list[Effect]:
        thread = self._threads[key]
        thread.stop, thread.stopped_at, thread.untold, thread.moving = stop, now, True, False
        trail, thread.trail = thread.trail or [], None
        places = [place for place, _ in trail]
        if stop.place in places and stop.reason != "exception":
            index = places.index(stop.place)
            effects = self._move(key, trail[index][1])
            thread.trail = trail[index + 1 :]
            return effects
        self._expected.discard(key)
        effects = []
        if stop.reason == "exception" and not self._failure_has_focus:
            self._failure_has_focus = True
            self._expected.clear()
            effects = self._hand_focus_to(key)
        elif self._step is not None and key == self._step.leader:
            effects = self._end_step()
        return effects + self._announce(now)

    def ran_on(self, key: ThreadKey) -> list[Effect]:
        """A stopped thread has left its stop unasked: a jump, or a request from before."""
        thread = self._threads[key]
        if thread.stop is None:
            return []
        thread.stop, thread.untold = None, False
        return self._show_running(key)

    def ended(self, rank: int, thread_id: int | None, now: float) -> list[Effect]:
        """One thread has ended, or with no id, the whole rank."""
        effects: list[Effect] = []
        gone = {key for key in self._threads if key.rank == rank and thread_id in (None, key.id)}
        for key in gone:
            effects += self._show_running(key)
            del self._threads[key]
        self._expected -= gone
        if thread_id is None:
            self._debugged.discard(rank)
            self._expected.discard(ThreadKey(rank))
        if self._step is not None:
            for key in gone:
                self._step.lines_advanced.pop(key, None)
        if self._chosen in gone:
            effects += self._end_step()
            self._chosen = None
            # The user was looking at a thread that is no more: show one that is still held.
            if held := list(self.stops):
                effects += self._hand_focus_to(held[0])
        return effects + self._announce(now)

    def tick(self, now: float) -> list[Effect]:
        return self._announce(now)

    def observe(self, snapshots: Mapping[int, Snapshot], now: float) -> list[Effect]:
        """The snapshots must have been taken after the last event."""
        blocked = {rank for rank, snapshot in snapshots.items() if snapshot.blocked_in}
        effects: list[Effect] = []
        for key, thread in sorted(self._threads.items()):
            if key.rank not in self._debugged and key.rank not in blocked and thread.shown:
                effects += self._show_running(key)
        if self._step is not None:
            effects += self._help_leader(self._step, snapshots, now)
        effects += self._announce(now, blocked)
        if self._paused_at is not None and now - self._paused_at >= SETTLE_SECONDS:
            effects += self._show_collectives(snapshots, now - self._paused_at)
        return effects

    # The rules

    def _help_leader(
        self, step: _Step, snapshots: Mapping[int, Snapshot], now: float
    ) -> list[Effect]:
        rank = step.leader.rank
        held = {key: stop for key, stop in self.stops.items() if key != step.leader}
        held_ranks = {key.rank for key in held} - {rank}
        needed = waits.needed_among(rank, held_ranks, snapshots, self._world_size)
        if not needed:
            if now - step.started < EXPLAIN_AFTER_SECONDS or not held_ranks or step.said:
                return []
            if rank in snapshots and waits.waits_of(snapshots[rank]):
                return []
            where = f" at {snapshots[rank].where}" if rank in snapshots else ""
            return _once(
                step,
                f"rank {rank} is still running{where}; "
                f"{name_ranks(held_ranks, 'is', 'are')} held until you continue",
            )
        wait = f"rank {rank} waits in {waits.waits_of(snapshots[rank])[0].name}"
        ready = [
            key for key in held if key.rank in needed and self._has_settled(key, snapshots, now)
        ]
        if not ready:
            return []
        if step.alone or not self._lockstep:
            way_out = "continue" if step.alone else "type `lockstep on`, continue"
            return _once(step, f"{wait} for held {name_ranks(needed)}; {way_out}, or step there")
        for key in ready:
            if self._deserves_focus(key, held[key], step):
                text = f"{wait} for rank {key.rank}, which has stopped on {_cause(held[key])}"
                return [Say(text), *self._hand_focus_to(key)]
        effects: list[Effect] = []
        if newly := {key.rank for key in ready if key not in step.lines_advanced}:
            effects += _once(step, f"{wait}: advancing {name_ranks(newly)} until it gets through")
        for key in ready:
            lines = step.lines_advanced.get(key, 0)
            if lines and held[key].reason in _BREAKPOINTS:
                effects += _once(step, f"rank {key.rank} passed {_cause(held[key])} on the way")
            step.lines_advanced[key] = lines + 1
            if key.rank in snapshots:
                step.progress[key.rank] = snapshots[key.rank].progress
            effects += self._move(
                key, "next" if lines < MAX_LINES_TO_ADVANCE else RUN_TO_COMMUNICATION
            )
        return effects

    def _has_settled(self, key: ThreadKey, snapshots: Mapping[int, Snapshot], now: float) -> bool:
        """Whether the leader would have woken by now, had this thread just done its part."""
        assert self._step is not None
        stopped_at = self._threads[key].stopped_at
        before = self._step.progress.get(key.rank)
        was_silent = key.rank in snapshots and snapshots[key.rank].progress == before
        return stopped_at < self._step.started or was_silent or now - stopped_at >= SETTLE_SECONDS

    def _deserves_focus(self, key: ThreadKey, stop: Stop, step: _Step) -> bool:
        """A failure, or a breakpoint that is news: advancing would hide it from the user."""
        is_news = (
            key not in step.lines_advanced
            and self._threads[key].stopped_at >= step.started
            and stop.place not in self._stepped_from
        )
        return stop.reason == "exception" or (stop.reason in _BREAKPOINTS and is_news)

    def _announce(self, now: float, blocked: set[int] | None = None) -> list[Effect]:
        untold = {key: t for key, t in sorted(self._threads.items()) if t.untold}
        if self._step is not None:
            overdue = [key for key, t in untold.items() if now - t.stopped_at >= HOLD_BACK_SECONDS]
            return [self._show_stopped(key, False) for key in overdue]
        if not untold:
            return []
        takes_focus = self._focus_is_due or not self._threads[self.focus].shown
        coming = [key for key in self._expected if self._threads[key].stop is None]
        coming = [key for key in coming if key.rank not in (blocked or ())]
        oldest = min(thread.stopped_at for thread in untold.values())
        since = untold[self.focus].stopped_at if self.focus in untold else oldest
        if (
            takes_focus
            and coming
            and now - since < GATHER_SECONDS
            and now - oldest < HOLD_BACK_SECONDS
        ):
            return []
        self._expected.clear()
        first = None
        if takes_focus:
            of_same_rank = [key for key in untold if key.rank == self.focus.rank]
            first = self.focus if self.focus in untold else (of_same_rank or list(untold))[0]
            self._chosen, self._focus_is_due = first, False
        return [
            self._show_stopped(key, key == first)
            for key in sorted(untold, key=lambda k: k != first)
        ]

    def _show_collectives(self, snapshots: Mapping[int, Snapshot], waited: float) -> list[Effect]:
        """After Pause. debugpy cannot stop a thread until its call returns."""
        if any(thread.untold for thread in self._threads.values()):
            return []  # a real stop has variables to show, so it goes first
        effects: list[Effect] = []
        for rank in sorted(snapshots, key=lambda rank: (rank != self.focus.rank, rank)):
            key, snapshot = ThreadKey(rank), snapshots[rank]
            thread = self._threads[key]
            if thread.shown:
                continue
            if snapshot.blocked_in is not None:
                details = {"description": f"Waiting in {snapshot.blocked_in.name}"}
                stop = Stop("pause", details=details, in_collective=True)
                effects.append(ShowStopped(key, stop, self._focus_is_due))
                thread.shown = True
                if self._focus_is_due:
                    self._chosen, self._focus_is_due = key, False
            elif (
                thread.moving and waited >= GATHER_SECONDS and rank not in self._told_of_slow_pause
            ):
                self._told_of_slow_pause.add(rank)
                effects.append(
                    Say(f"rank {rank} will pause when its call at {snapshot.where} returns")
                )
        return effects

    def _choose(self, key: ThreadKey) -> None:
        self._chosen, self._focus_is_due, self._paused_at = key, True, None

    def _hand_focus_to(self, key: ThreadKey) -> list[Effect]:
        effects = self._end_step()
        self._chosen, self._focus_is_due = key, True
        self._threads[key].untold = True
        return effects

    def _end_step(self) -> list[Effect]:
        step, self._step = self._step, None
        effects: list[Effect] = []
        for key, lines in step.lines_advanced.items() if step else ():
            thread = self._threads[key]
            if thread.stop is None:
                self._expected.add(key)
                if lines > MAX_LINES_TO_ADVANCE:  # it may not be the one that let the leader go
                    effects.append(Move(key, "pause"))
        return effects

    def _move(self, key: ThreadKey, command: str) -> list[Effect]:
        thread = self._threads[key]
        thread.stop, thread.untold, thread.trail = None, False, None
        thread.moving = command != "continue"
        return [Move(key, command), *self._show_running(key)]

    def _show_running(self, key: ThreadKey) -> list[Effect]:
        was_shown, self._threads[key].shown = self._threads[key].shown, False
        return [ShowRunning(key)] if was_shown else []

    def _show_stopped(self, key: ThreadKey, focus: bool) -> Effect:
        thread = self._threads[key]
        assert thread.stop is not None
        thread.untold, thread.shown = False, True
        return ShowStopped(key, thread.stop, focus)


def _once(step: _Step, text: str) -> list[Effect]:
    is_new = text not in step.said
    step.said.add(text)
    return [Say(text)] if is_new else []


def _cause(stop: Stop) -> str:
    what = "an exception" if stop.reason == "exception" else "a breakpoint"
    return f"{what} at {short_place(*stop.place)}" if stop.place else what
