"""The stepping rules, as a state machine: events and the time in, effects out. No I/O, no clock.

Invariants: each request gets one Answer; a stopped thread is shown to the editor within
HOLD_BACK_SECONDS unless it is moved first; of the stops shown together, at most one takes the
focus, and it goes first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from distdebug.model.process_id import ProcessId
from distdebug.model.snapshot import Snapshot
from distdebug.mux.stepping.effects import (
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
from distdebug.mux.stepping.step import SETTLE_SECONDS, Held, Step

# A stop waits this long for the other ranks' stops, so that they are shown together.
GATHER_SECONDS = 1.0
# A stop waits at most this long for the focused rank's step to end.
HOLD_BACK_SECONDS = 2.0
_MAX_TRAIL = 100


@dataclass
class _Thread:
    stop: Stop | None = None
    stopped_at: float = 0.0
    unreported: bool = False  # this stop has not been sent to the editor
    shown: bool = False  # the editor shows the thread as stopped
    moving: bool = False  # a step or a pause is under way
    pause_at: float | None = None
    # While the thread lags behind in lock-step: the steps that the others have taken since.
    trail: list[tuple[Place, str]] | None = None


class SteppingRules:
    """Owns each thread's stop, the focus, and the step in progress."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._threads: defaultdict[ThreadKey, _Thread] = defaultdict(_Thread)
        self._debugged: set[int] = set()
        self._chosen: ThreadKey | None = None
        self._last_chosen_rank: int | None = None  # the user's choice, kept after that rank ends
        self._focus_is_due = True
        self._step: Step | None = None
        self._expected: set[ThreadKey] = set()  # likely to stop along with the next stop
        self._stepped_from: set[Place | None] = set()
        self._paused_at: float | None = None
        self._reported_slow_pauses: set[int] = set()
        self._failure_has_focus = False
        self._lockstep = True

    @property
    def focus(self) -> ThreadKey:
        return self._chosen or ThreadKey.main(min(self._debugged, default=0))

    @property
    def stops(self) -> dict[ThreadKey, Stop]:
        return {key: t.stop for key, t in sorted(self._threads.items()) if t.stop is not None}

    @property
    def is_in_use(self) -> bool:
        """Whether any thread is stopped, or is on its way to a stop. If not, the job just runs."""
        threads = self._threads.values()
        return any(thread.stop or thread.moving or thread.shown for thread in threads)

    def is_using(self, process: ProcessId) -> bool:
        """Whether a thread of this process is stopped, or is on its way to a stop."""
        return any(t.stop or t.moving for key, t in self._threads.items() if key.process == process)

    @property
    def is_stepping(self) -> bool:
        return self._step is not None

    # The editor's requests

    def step(self, key: ThreadKey, command: str, alone: bool, now: float) -> list[Effect]:
        leader = self._threads[key]
        if not self._is_debugged(key):
            return [Answer(f"rank {key.rank} is not debugged; type `debug {key.rank}` to add it")]
        if leader.stop is None and not leader.shown:
            return [Answer(f"{key.process.label} is running; pause it first")]
        effects: list[Effect] = [Answer()]
        self._end_step(now)
        self._choose(key)
        self._step = Step(key, alone, now, self._world_size, self._stepped_from)
        self._expected = set()
        leader.shown = False
        if leader.stop is None:  # in a collective: the pending pause will end the step
            return effects
        place = leader.stop.place
        self._stepped_from.add(place)
        effects += self._move(key, command)
        if alone or not self._lockstep or place is None or key.process.is_worker:
            return effects
        moved = {key.rank}  # one thread per rank, preferably the one with the leader's id
        for other, thread in sorted(
            self._threads.items(), key=lambda t: (t[0].rank, t[0].id != key.id, t[0].id)
        ):
            if other.rank in moved or other.process.is_worker:
                continue
            if thread.stop is not None and thread.stop.place == place:
                moved.add(other.rank)
                effects += self._move(other, command)
                thread.trail = []
                self._expected.add(other)
            elif thread.trail is not None and len(thread.trail) < _MAX_TRAIL:
                thread.trail.append((place, command))
        return effects

    def resume(self, key: ThreadKey, alone: bool, now: float) -> list[Effect]:
        effects: list[Effect] = [Answer()]
        self._end_step(now)
        self._choose(key)
        self._threads[key].shown = False
        for other in [key] if alone else sorted(self._threads):
            thread = self._threads[other]
            if thread.stop is not None or thread.moving:
                effects += self._move(other, "continue")
            effects += self._show_running(other)
        self._expected = set() if alone else {ThreadKey.main(rank) for rank in self._debugged}
        self._stepped_from.clear()
        self._failure_has_focus = False
        return effects + self._announce(now)

    def pause(self, key: ThreadKey, now: float) -> list[Effect]:
        self._step = None
        self._choose(key)
        self._paused_at = now
        self._reported_slow_pauses.clear()
        effects: list[Effect] = [Answer()]
        wanted = {ThreadKey.main(rank) for rank in self._debugged}
        if self._is_debugged(key):
            wanted.add(key)
        self._expected = {other for other in wanted if self._threads[other].stop is None}
        for other in sorted(self._expected):
            self._threads[other].moving, self._threads[other].trail = True, None
            effects.append(Move(other, "pause"))
        self._focus_is_due = not self._threads[key].shown
        return effects + self._announce(now)

    def show_stops_again(self, now: float) -> None:
        """Treat every stop as new, for an editor that believes that all threads are running."""
        for thread in self._threads.values():
            thread.shown, thread.unreported, thread.stopped_at = False, thread.stop is not None, now

    def prefer(self, key: ThreadKey) -> None:
        self._choose(key)

    def keep_choices_of(self, earlier: SteppingRules) -> None:
        self._lockstep = earlier._lockstep
        if earlier._last_chosen_rank in range(self._world_size):
            self._choose(ThreadKey.main(earlier._last_chosen_rank or 0))

    def set_lockstep(self, on: bool) -> None:
        self._lockstep = on

    # What the ranks do

    def rank_added(self, rank: int) -> list[Effect]:
        self._debugged.add(rank)
        self._expected.add(ThreadKey.main(rank))
        return self._show_running(ThreadKey.main(rank))

    def stopped(self, key: ThreadKey, stop: Stop, now: float) -> list[Effect]:
        thread = self._threads[key]
        thread.stop, thread.stopped_at, thread.unreported, thread.moving = stop, now, True, False
        trail, thread.trail, thread.pause_at = thread.trail or [], None, None
        places = [place for place, _ in trail]
        if stop.place in places and stop.reason != "exception":
            index = places.index(stop.place)
            effects = self._move(key, trail[index][1])
            thread.trail = trail[index + 1 :]
            return effects
        self._expected.discard(key)
        if key.process.is_worker:  # its rank will wait for data, and not stop
            self._expected.discard(ThreadKey.main(key.rank))
        if stop.reason == "exception" and not self._failure_has_focus:
            self._failure_has_focus = True
            self._expected.clear()
            self._hand_focus_to(key, now)
        elif self._step is not None and key == self._step.leader:
            self._end_step(now)
        return self._announce(now)

    def ran_on(self, key: ThreadKey) -> list[Effect]:
        """A thread has left its stop without a Move: by a jump, or by an earlier request."""
        thread = self._threads[key]
        if thread.stop is None:
            return []
        thread.stop, thread.unreported = None, False
        return self._show_running(key)

    def stepped_past_batch(self, key: ThreadKey, now: float) -> list[Effect]:
        """A worker has ended its step without a stop, since it may now wait long for more work."""
        self._threads[key].moving = False
        if self._step is None or self._step.leader != key:
            return []
        self._end_step(now)
        if held := list(self.stops):
            self._hand_focus_to(min(held, key=lambda other: other.rank != key.rank), now)
        said = Say(f"{key.process.label} has finished its batch, and runs on")
        return [said, *self._announce(now)]

    def ended(
        self, process: ProcessId, thread_id: int | None, now: float, passes_focus: bool = True
    ) -> list[Effect]:
        """One thread has ended, or with no id, the whole process."""
        effects: list[Effect] = []
        gone = {k for k in self._threads if k.process == process and thread_id in (None, k.id)}
        for key in gone:
            effects += self._show_running(key)
            del self._threads[key]
        self._expected -= gone
        if thread_id is None and not process.is_worker:
            self._debugged.discard(ThreadKey(process).rank)
            self._expected.discard(ThreadKey(process))
        if self._chosen in gone:
            self._end_step(now)
            self._chosen = None
            # The focused thread has ended, so give the focus to a thread that is still held.
            if passes_focus and (held := list(self.stops)):
                self._hand_focus_to(held[0], now)
        return effects + self._announce(now)

    def tick(self, now: float) -> list[Effect]:
        return self._pause_advanced(now) + self._announce(now)

    def observe(self, snapshots: Mapping[int, Snapshot], now: float) -> list[Effect]:
        """Apply the rules to new snapshots, which must have been taken after the last event."""
        blocked = {rank for rank, snapshot in snapshots.items() if snapshot.blocked_in}
        effects = self._pause_advanced(now)
        for key, thread in sorted(self._threads.items()):
            if not self._is_debugged(key) and key.rank not in blocked and thread.shown:
                effects += self._show_running(key)
        if self._step is not None:
            effects += self._help_leader(self._step, snapshots, now)
        effects += self._announce(now, blocked)
        if self._paused_at is not None and now - self._paused_at >= SETTLE_SECONDS:
            effects += self._show_collectives(snapshots, now - self._paused_at)
        return effects

    # The rules

    def _is_debugged(self, key: ThreadKey) -> bool:
        """A worker can stop at breakpoint() although its rank is not debugged."""
        return key.rank in self._debugged or key.process.is_worker

    def _help_leader(
        self, step: Step, snapshots: Mapping[int, Snapshot], now: float
    ) -> list[Effect]:
        held = {key: Held(stop, self._threads[key].stopped_at) for key, stop in self.stops.items()}
        wanted = step.help(held, snapshots, self._lockstep, now)
        effects: list[Effect] = [*wanted.say]
        for move in wanted.moves:
            effects += self._move(move.thread, move.command)
        if wanted.new_focus is not None:
            self._hand_focus_to(wanted.new_focus, now)
        return effects

    def _announce(self, now: float, blocked: set[int] | None = None) -> list[Effect]:
        unreported = {key: t for key, t in sorted(self._threads.items()) if t.unreported}
        if self._step is not None:
            overdue = [
                key for key, t in unreported.items() if now - t.stopped_at >= HOLD_BACK_SECONDS
            ]
            return [self._show_stopped(key, False) for key in overdue]
        if not unreported:
            return []
        takes_focus = self._focus_is_due or not self._threads[self.focus].shown
        coming = [key for key in self._expected if self._threads[key].stop is None]
        coming = [key for key in coming if key.rank not in (blocked or ())]
        oldest = min(thread.stopped_at for thread in unreported.values())
        since = unreported[self.focus].stopped_at if self.focus in unreported else oldest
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
            of_same_rank = [key for key in unreported if key.rank == self.focus.rank]
            first = (
                self.focus if self.focus in unreported else (of_same_rank or list(unreported))[0]
            )
            self._chosen, self._focus_is_due = first, False
        return [
            self._show_stopped(key, key == first)
            for key in sorted(unreported, key=lambda k: k != first)
        ]

    def _show_collectives(self, snapshots: Mapping[int, Snapshot], waited: float) -> list[Effect]:
        """After Pause, show ranks in collectives as stopped: debugpy cannot stop them there."""
        if any(thread.unreported for thread in self._threads.values()):
            return []  # a real stop has variables to show, so it goes first
        effects: list[Effect] = []
        for rank in sorted(snapshots, key=lambda rank: (rank != self.focus.rank, rank)):
            key, snapshot = ThreadKey.main(rank), snapshots[rank]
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
                thread.moving
                and waited >= GATHER_SECONDS
                and rank not in self._reported_slow_pauses
            ):
                self._reported_slow_pauses.add(rank)
                effects.append(
                    Say(f"rank {rank} will pause when its call at {snapshot.where} returns")
                )
        return effects

    def _choose(self, key: ThreadKey) -> None:
        self._chosen, self._focus_is_due, self._paused_at = key, True, None
        self._last_chosen_rank = key.rank

    def _hand_focus_to(self, key: ThreadKey, now: float) -> None:
        self._end_step(now)
        self._chosen, self._focus_is_due = key, True
        self._threads[key].unreported = True

    def _end_step(self, now: float) -> None:
        step, self._step = self._step, None
        for key in step.advances if step else ():
            if key in self._threads and self._threads[key].stop is None:
                self._expected.add(key)
                self._threads[key].pause_at = now + SETTLE_SECONDS

    def _pause_advanced(self, now: float) -> list[Effect]:
        """Pause advanced threads that still run: they stop themselves only if they communicate."""
        due = [
            k
            for k, t in sorted(self._threads.items())
            if t.pause_at is not None and now >= t.pause_at
        ]
        for key in due:
            self._threads[key].pause_at = None
        return [Move(key, "pause") for key in due]

    def _move(self, key: ThreadKey, command: str) -> list[Effect]:
        thread = self._threads[key]
        thread.stop, thread.unreported, thread.trail = None, False, None
        thread.moving, thread.pause_at = command != "continue", None
        return [Move(key, command), *self._show_running(key)]

    def _show_running(self, key: ThreadKey) -> list[Effect]:
        was_shown, self._threads[key].shown = self._threads[key].shown, False
        return [ShowRunning(key)] if was_shown else []

    def _show_stopped(self, key: ThreadKey, focus: bool) -> Effect:
        thread = self._threads[key]
        assert thread.stop is not None
        thread.unreported, thread.shown = False, True
        return ShowStopped(key, thread.stop, focus)
