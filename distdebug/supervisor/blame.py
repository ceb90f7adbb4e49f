"""Decides which rank failed first: by cause, not by the order of exits. No I/O, no clock."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from distdebug.diagnosis import waits
from distdebug.model.failure import Crash, signal_name
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.snapshot import Operation, Snapshot

_MAX_NOTES = 4
SILENT_DEATH = "died without a word, as after SIGKILL"
LOST = "was lost"


@dataclass
class Ending:
    """How a rank's script ended. Its process may still be cleaning up."""

    rank: int
    code: int  # negative for a signal
    crash: Crash | None = None
    raised: bool = False  # False if the script caught the crash and exited by itself
    exited: bool = False
    held: bool = False  # the rank may stay stopped in the debugger
    how: str = ""  # the headline, if the exit code is unknown
    by_its_launcher: bool = False  # ended by SIGTERM, as another launcher does after a failure
    # The last GPU operations of a rank that NCCL's watchdog has aborted.
    last_calls: tuple[Operation, ...] = ()
    exit_place: str = ""

    @property
    def lost_peer(self) -> bool:
        return self.crash is not None and self.crash.lost_peer

    @property
    def headline(self) -> str:
        if self.how:
            return self.how
        if self.crash and (self.raised or self.code < 0 or self.crash.is_workers_death):
            return self.crash.summary
        if self.code < 0:
            return signal_name(-self.code)
        return f"exited with code {self.code}"


@dataclass(frozen=True)
class Failure:
    """The first cause of a failed run, as the last lines report it."""

    rank: int | None  # None for the parent of ranks that the script has started
    headline: str
    exit_code: int
    traceback: str = ""
    signal: int | None = None
    notes: tuple[str, ...] = ()
    is_ranks_fault: bool = True  # False if the ranks disagree, and none is more likely to be wrong
    is_late: bool = False  # the rank is still running, and the others have timed out without it
    # If the rank has left early: the line on which each of its peers was waiting.
    waiters: Mapping[int, str] = field(default_factory=dict, compare=False)
    evidence_from: int | None = None  # the rank whose stack is shown, if that is another


def judge(endings: Sequence[Ending], snapshots: Mapping[int, Snapshot]) -> Failure | None:
    """Find the first failure. `endings` are in order of arrival; `snapshots` are of other ranks."""
    failures = [ending for ending in endings if ending.code != 0]
    has_cause = any(not (e.lost_peer or e.by_its_launcher) for e in failures)
    if failures and (has_cause or not failures[0].by_its_launcher):
        endings = [ending for ending in endings if not ending.by_its_launcher]
        failures = [ending for ending in failures if not ending.by_its_launcher]
    if not failures:
        return None
    causes = [ending for ending in failures if not ending.lost_peer]
    secondary = [ending for ending in failures if ending.lost_peer]
    if causes:
        return _blame(causes[0], causes[1:], secondary)

    left = {rank: snapshot for rank, snapshot in sorted(snapshots.items()) if snapshot.left_group}
    for rank, snapshot in left.items():
        if snapshot.handling and not snapshot.handling.lost_peer:
            return _blame(Ending(rank, 1, snapshot.handling, raised=True), [], secondary)

    if late := _late_rank(secondary, {e.rank for e in endings}, snapshots):
        return late

    lost = {e.rank: _with_operation(e.crash, e) for e in secondary if e.crash}
    handling = {rank: crash for rank, crash in lost.items() if crash.handling}
    notes = tuple(f"rank {r} was then handling {c.handling}{c.at}" for r, c in handling.items())
    # If the operation's ranks are unknown, the last rank to exit is a likelier cause than the
    # first.
    split = endings.index(secondary[0])
    finished = [e.rank for e in (*endings[:split][::-1], *endings[split:]) if e.code == 0]
    leavers = [rank for rank, snapshot in left.items() if not snapshot.handling]
    for suspects, action in ((finished, "exited"), (leavers, "destroyed its process group")):
        for crash in lost.values():
            if involved := [r for r in suspects if crash.peers is None or r in crash.peers]:
                victims = {
                    r: c.lost_at for r, c in lost.items() if c.operation in (crash.operation, None)
                }
                victims |= {
                    r: s.where
                    for r, s in snapshots.items()
                    if s.blocked_in and s.blocked_in.name == crash.operation
                }
                verdict = abandoned(
                    involved[0], victims, crash.operation or "communication", action
                )
                return replace(verdict, notes=notes[:_MAX_NOTES])
    first = next((victim for victim in secondary if victim.rank in handling), secondary[0])
    verdict = _blame(first, [], [victim for victim in secondary if victim is not first])
    return replace(verdict, headline=lost[first.rank].handling or verdict.headline)


def _with_operation(crash: Crash, ending: Ending) -> Crash:
    """Add an aborted rank's last call to its crash, since an abort has no traceback."""
    for call in ending.last_calls[-1:]:
        return crash._replace(operation=call.name, peers=call.peers)
    return crash


def _late_rank(
    secondary: Sequence[Ending], ended: Set[int], snapshots: Mapping[int, Snapshot]
) -> Failure | None:
    """Blame a rank that was not communicating when NCCL's watchdog aborted its waiting peers."""
    outside = {
        r for r, snapshot in snapshots.items() if not (snapshot.blocked_in or snapshot.left_group)
    }
    size = max((*ended, *snapshots)) + 1
    for victim in secondary:
        for call in victim.last_calls:
            if ended - {other.rank for other in secondary} & set(call.peers or ()):
                continue  # a peer that has exited is the likelier cause
            known = {**snapshots, victim.rank: Snapshot(blocked_in=call)}
            for rank in sorted(waits.needed_among(victim.rank, outside, known, size)):
                victims = name_ranks([other.rank for other in secondary])
                at = f" at {snapshots[rank].where}" if snapshots[rank].where else ""
                headline = f"was still{at} when NCCL's watchdog aborted {victims} in {call.name}"
                return Failure(rank, headline, 128 + signal.SIGABRT, is_late=True)
    return None


def abandoned(
    rank: int, victims: Mapping[int, str], operation: str, action: str = "exited"
) -> Failure:
    """`victims` has the line of each rank that waits."""
    headline = f"{action} while {name_ranks(victims, 'was', 'were')} in {operation}"
    return Failure(rank, headline, 1, waiters=victims)


def _blame(first: Ending, others: Sequence[Ending], secondary: Sequence[Ending]) -> Failure:
    by_headline = group_ranks({other.rank: other.headline for other in others})
    notes = []
    if same := by_headline.pop(first.headline, None):
        how = "raised the same error" if first.raised else "ended the same way"
        notes.append(f"{name_ranks([first.rank, *same])} {how}")
    notes += [f"{name_ranks(ranks)} also failed: {text}" for text, ranks in by_headline.items()]
    if secondary:
        ranks = [victim.rank for victim in secondary]
        notes.append(f"{name_ranks(ranks)} then lost a connection, as a consequence")
    return Failure(
        first.rank,
        first.headline,
        128 - first.code if first.code < 0 else first.code,
        first.crash.traceback if first.crash and first.raised else "",
        -first.code if first.code < 0 else None,
        tuple(notes),
    )
