"""Decides whether a job hangs and which ranks are the cause, by following who waits for whom.

Blaming the wrong rank is worse than blaming none, so evidence that is only likely gives `unknown`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from distdebug.diagnosis import causes, graph
from distdebug.diagnosis.graph import SAME_SIZE
from distdebug.diagnosis.mismatch import minority
from distdebug.model.hang_evidence import (
    COLLECTIVE,
    LONG_WAIT_SECONDS,
    STORE,
    TRANSFER,
    HangEvidence,
    Record,
)
from distdebug.model.history import History
from distdebug.model.snapshot import users_frame

# The kinds of verdict. RUNNING and PAUSED are also states of a rank.
RUNNING, PAUSED, STRAGGLER, DEADLOCK, UNKNOWN = (
    "running",
    "paused",
    "straggler",
    "deadlock",
    "unknown",
)
# The other states of a rank.
WAITING, STARTING, EXITING, FINISHED = "waiting", "starting", "exiting", "finished"
SUSPENDED, UNRESPONSIVE, LOST = "stopped", "unresponsive", "lost"

STALL = "stall"  # a verdict: no rank waits for another, and none makes progress

HANGS = (STRAGGLER, DEADLOCK, UNKNOWN, STALL)


@dataclass(frozen=True)
class Rank:
    """What the launcher knows about one rank: its state, and its latest hang evidence."""

    state: str
    evidence: HangEvidence = field(default_factory=HangEvidence)
    seconds: float = 0.0  # how long the rank has been in this state
    detail: str = ""
    has_answered: bool = True


class Verdict(NamedTuple):
    """The diagnosis of a job: whether it hangs, which ranks wait, and which are the cause."""

    kind: str
    culprits: tuple[int, ...] = ()
    reason: str = ""
    waiters: tuple[int, ...] = ()
    seconds: float = 0.0  # the longest wait
    calls: Mapping[int, Record] = {}  # each rank's call, if the ranks disagree on a collective
    cause: str = ""  # what has led to the hang, if the ranks' histories show it
    evidence: tuple[str, ...] = ()  # further facts, a sentence each


def judge(ranks: Mapping[int, Rank], stall_after: float = math.inf) -> Verdict:
    """`stall_after` is how many seconds all ranks must have been idle for that to be a stall."""
    verdict = _Analysis(ranks).verdict()
    alive = {r: rank for r, rank in ranks.items() if rank.state not in (FINISHED, LOST)}
    seconds = min((rank.evidence.idle_for for rank in alive.values()), default=0.0)
    are_running = all(rank.state == RUNNING for rank in alive.values())
    if verdict.kind == RUNNING and are_running and seconds >= max(stall_after, LONG_WAIT_SECONDS):
        reason = "no rank waits for another, and none computes or moves data"
        return _blame(STALL, set(alive), reason)._replace(seconds=seconds)
    return verdict


def with_cause(
    verdict: Verdict, ranks: Mapping[int, Rank], histories: Mapping[int, History]
) -> Verdict:
    """Add what the histories show. They choose the culprits only where the waits cannot."""
    ended = {r for r, rank in ranks.items() if rank.state in (FINISHED, EXITING)}
    if verdict.kind == DEADLOCK or set(verdict.culprits) & ended:
        kinds = {rank: ranks[rank].evidence.waits[0].kind for rank in verdict.waiters}
        cause = causes.explain(histories, {r for r in kinds if kinds[r] == COLLECTIVE}, ended)
        cause = cause or causes.early_end(histories, ended & set(verdict.culprits))
    elif verdict.kind == UNKNOWN:
        cause = causes.explain(histories, set(), ended)
    else:  # a rank that is only late has made fewer calls too, which explains nothing
        cause = causes.disagreeing_groups(histories)
    has_transfer = any(w.kind == TRANSFER for r in verdict.waiters for w in ranks[r].evidence.waits)
    verdict = verdict._replace(
        evidence=tuple(causes.unequal_pairs(histories) if has_transfer else ())
    )
    if cause is None:
        return verdict
    is_tie = not verdict.culprits or set(verdict.culprits) == set(verdict.calls)
    return verdict._replace(
        cause=cause.text,
        culprits=cause.culprits if is_tie and cause.culprits else verdict.culprits,
        reason="" if cause.replaces_reason or verdict.kind == UNKNOWN else verdict.reason,
    )


def has_timed_out(rank: Rank) -> bool:
    """Whether the rank's DataLoader would have raised by now, had its timeout not been lifted."""
    return rank.evidence.loader_seconds >= (rank.evidence.loader_timeout or math.inf)


class _Analysis:
    """The wait-for graph at one moment, and the rules that turn it into a verdict."""

    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self._ranks = ranks
        self._evidence = {
            r: rank.evidence
            for r, rank in ranks.items()
            if rank.has_answered or rank.state in (WAITING, UNRESPONSIVE)
        }
        self._needs = {
            r: graph.needs_of(r, self._evidence, len(ranks)) for r in self._in_state(WAITING)
        }
        self._long_waiters = {r for r in self._needs if ranks[r].seconds >= LONG_WAIT_SECONDS}

    def verdict(self) -> Verdict:
        if not self._long_waiters:
            return self._without_waits()
        found = self._disagreement() or self._cycle() or self._end_of_chain()
        seconds = max(self._ranks[rank].seconds for rank in self._long_waiters)
        return found._replace(waiters=tuple(sorted(self._long_waiters)), seconds=seconds)

    def _in_state(self, *states: str) -> set[int]:
        return {r for r, rank in self._ranks.items() if rank.state in states}

    def _without_waits(self) -> Verdict:
        if paused := self._in_state(PAUSED):
            return _blame(PAUSED, paused)
        alive = self._ranks.keys() - self._in_state(FINISHED, LOST)
        seconds = min((self._ranks[rank].seconds for rank in alive), default=0)
        if seconds >= LONG_WAIT_SECONDS:
            if alive == self._in_state(EXITING):
                return _blame(STRAGGLER, alive)._replace(seconds=seconds)
            if alive == self._in_state(SUSPENDED, UNRESPONSIVE):
                return Verdict(UNKNOWN, reason="no rank answers", seconds=seconds)
        return Verdict(RUNNING)

    def _disagreement(self) -> Verdict | None:
        """Find a collective whose members call it with different operations, roots or sizes."""
        seen = set()
        for rank in sorted(self._long_waiters):
            for wait in self._evidence[rank].waits:
                if wait.kind != COLLECTIVE or not wait.members or _pairing_key(wait) in seen:
                    continue
                seen.add(_pairing_key(wait))
                calls = self._calls_like(wait)
                for aspect, key in _ASPECTS.items():
                    if aspect == "size" and len(calls) < len(wait.members):
                        continue  # unequal sizes need not block, so a late rank may be the cause
                    keys = {r: key(call) for r, call in calls.items() if key(call) is not None}
                    if len(set(keys.values())) > 1:
                        found = _blame(
                            DEADLOCK, minority(keys), f"the ranks disagree on the {aspect}"
                        )
                        return found._replace(calls=calls)
        return None

    def _calls_like(self, wait: Record) -> dict[int, Record]:
        """Return, by rank, each member's call that pairs with `wait`, finished or not."""
        members = [rank for rank in wait.members or () if rank in self._evidence]
        calls = {}
        for rank in members if wait.number is not None else ():
            evidence = self._evidence[rank]
            # A finished call beyond the rank's count is from a destroyed group of the same name.
            is_issued = evidence.issued.get(wait.counter, 0) >= (wait.number or 0)
            for record in (
                *(r for r in evidence.records if is_issued or not r.is_done),
                *evidence.waits,
            ):
                if record.kind == COLLECTIVE and _pairing_key(record) == _pairing_key(wait):
                    calls[rank] = record
        if len(calls) == len(wait.members or ()):
            return calls
        # Calls without sequence numbers pair up only if every member is stuck in this group,
        # since then none is still busy with an earlier call.
        stuck = {rank: self._evidence[rank].waits for rank in members if self._is_stuck(rank)}
        inside = {
            r: w[0] for r, w in stuck.items() if (w[0].kind, w[0].group) == (COLLECTIVE, wait.group)
        }
        is_unnumbered = any(record.number is None for record in inside.values())
        return inside if is_unnumbered and len(inside) == len(wait.members or ()) else calls

    def _is_stuck(self, rank: int) -> bool:
        """Whether the rank is certainly inside torch, waiting for peers, with no data moving."""
        evidence = self._ranks[rank].evidence
        return (
            rank in self._long_waiters
            and evidence.is_sure
            and evidence.is_quiet
            and not any(wait.kind == STORE or wait.on_gpu for wait in evidence.waits)
        )

    def _cycle(self) -> Verdict | None:
        """Find ranks that wait for each other in a cycle."""
        blocked = {rank for rank in self._long_waiters if self._evidence[rank].needs_all}
        certain = graph.reach({rank: self._held_up_by(rank, blocked) for rank in blocked})
        members = {rank for rank, reached in certain.items() if rank in reached}
        if not members:
            # A doubtful wait is part of a deadlock too, if all who could end it are stuck.
            possible = graph.reach({r: n.missing | n.doubtful for r, n in self._needs.items()})
            members = {
                rank
                for rank, reached in possible.items()
                if reached and all(self._is_stuck(r) and rank in possible[r] for r in reached)
            }
        if not members:
            return None
        if any(self._evidence[r].has_helper for r in members):
            return Verdict(
                UNKNOWN, reason="they wait in a cycle, but another thread may yet end it"
            )
        return _blame(DEADLOCK, members, "they wait for each other in a cycle")

    def _held_up_by(self, rank: int, blocked: Set[int]) -> set[int]:
        """Return the blocked peers that cannot do their part for `rank` until their own waits end.

        Either the peer's thread is certainly blocked, or its part is queued on its GPU behind its
        wait.
        """
        waits = self._evidence[rank].waits
        return {
            peer
            for peer in self._needs[rank].missing & blocked
            if self._evidence[peer].is_sure
            or any(graph.is_queued(wait, self._evidence[peer]) for wait in waits)
        }

    def _end_of_chain(self) -> Verdict:
        """Blame the ranks at the end of the chains of waits, if they can be identified."""
        certain = self._ends(lambda needs: needs.missing)
        possible = self._ends(lambda needs: needs.missing | needs.doubtful)
        if paused := possible & self._in_state(PAUSED):
            return _blame(PAUSED, paused)
        has_store_wait = any(
            w.kind == STORE for r in self._long_waiters for w in self._evidence[r].waits
        )
        ends = certain or (possible if len(possible) == 1 and not has_store_wait else set())
        # A rank that has only just failed to answer may be in the collective, and short of CPU.
        culprits = {
            r for r in ends if self._ranks[r].state != UNRESPONSIVE or self._ranks[r].seconds >= 1
        }
        if culprits:
            return _blame(STRAGGLER, culprits)
        if paused := self._in_state(PAUSED):  # a rank may be paused halfway through its part
            return _blame(PAUSED, paused)
        if possible:
            return Verdict(UNKNOWN, reason="it cannot be told which rank they need")
        if not self._are_in_one_call():
            return Verdict(UNKNOWN, reason="they are in different calls, and it cannot be told why")
        return Verdict(
            UNKNOWN,
            reason="every rank that is needed has arrived; the transfer may be slow or stuck",
        )

    def _are_in_one_call(self) -> bool:
        """Whether all waiters are in one collective from one line, or at both ends of transfers."""
        waits = {rank: self._evidence[rank].waits[0] for rank in self._long_waiters}
        if all(wait.kind == TRANSFER for wait in waits.values()):
            return True
        places = {w.started_at or users_frame(self._evidence[r].stack) for r, w in waits.items()}
        calls = {
            (w.counter, w.number, graph.family(w), tuple(w.members or ())) for w in waits.values()
        }
        return len(places) == len(calls) == 1

    def _ends(self, follow: Callable[[graph.Needs], Set[int]]) -> set[int]:
        """Return the ranks that long waits lead to, and that wait for no rank themselves."""
        reached = graph.reach({rank: follow(needs) for rank, needs in self._needs.items()})
        needed = {peer for rank in self._long_waiters for peer in reached[rank]}
        # A rank in a short wait that is about to end is busy elsewhere, like any other.
        return {r for r in needed - self._long_waiters if not reached.get(r)}


def _pairing_key(record: Record) -> tuple[str, int | None]:
    return record.counter, record.number


def _size(record: Record) -> Hashable:
    """Return the element count and dtype if all ranks must agree on them, and otherwise None."""
    if (
        graph.family(record) not in SAME_SIZE
        or not record.shapes
        or record.name != record.operation
    ):
        return None
    return sum(map(math.prod, record.shapes)), record.dtype


_ASPECTS: dict[str, Callable[[Record], Hashable]] = {
    "operation": lambda record: graph.family(record) or None,
    "root": lambda record: record.root,
    "size": _size,
}


def _blame(kind: str, culprits: Set[int], reason: str = "") -> Verdict:
    return Verdict(kind, tuple(sorted(culprits)), reason)
