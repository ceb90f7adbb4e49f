"""--check-replicas: collects each step's checksums, and keeps the ranks from going further.

After a step, a rank waits a moment for the others, so that all can stop there. Then it goes on,
since a peer may need it before that peer can step. It takes no further step until the comparison.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from distdebug.aio import Tasks
from distdebug.diagnosis import replicas_text, waits
from distdebug.diagnosis.replicas import Replicas
from distdebug.diagnosis.replicas_text import Evidence, Parting
from distdebug.launcher.monitors.findings import Findings
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import Unconfirmed
from distdebug.model.messages.from_rank import LeftJoin, MayStep, Stepped
from distdebug.model.ranks import name_ranks
from distdebug.model.replicas import Checksums, Start
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.supervisor.blame import Failure

_PEER_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.25
_BLOCKED_SECONDS = 3.0  # a rank that waits this long for a held rank cannot reach its own step
_SHORTEST_DEADLINE_SECONDS = 30.0
_MAX_OPTIMIZERS = 64


@dataclass
class _Step:
    """The reports of one step that have come so far."""

    reports: dict[int, Checksums] = field(default_factory=dict)
    held: dict[int, Reply] = field(default_factory=dict)  # the ranks that wait just after it


@dataclass
class _Optimizer:
    """One optimizer on all ranks."""

    replicas: Replicas | None = None  # None until the start has been compared
    starts: dict[int, Start] = field(default_factory=dict)
    steps: dict[tuple[int, int, int], _Step] = field(default_factory=dict)  # the oldest first
    before_next: dict[int, Reply] = field(default_factory=dict)  # ranks that want to step again
    given_up: set[int] = field(default_factory=set)  # ranks that are no longer waited for
    backwards: dict[int, int] = field(default_factory=dict)  # in the last step, by rank
    watcher: asyncio.Task[None] | None = None


class ReplicaCheck:
    """Owns the steps that some ranks have reported and others have not."""

    def __init__(
        self,
        spec: JobSpec,
        table: ProcessTable,
        findings: Findings,
        stopped: Callable[[], Set[int]],
        say: Callable[[str, str], None],
    ) -> None:
        self._spec = spec
        self._table = table
        self._findings = findings
        self._stopped = stopped
        self._say_once = say
        self._optimizers: dict[int, _Optimizer] = {}
        self._joins: dict[int, int] = {}
        self._tasks = Tasks()

    def close(self) -> None:
        self._tasks.cancel()

    def handle_stepped(self, process: Process, message: Stepped, reply: Reply) -> None:
        rank, report = process.rank, message.checksums
        if self._findings.failure is not None:
            self._findings.hold(reply)
            return
        if report.start is not None:
            self._optimizers.setdefault(report.optimizer, _Optimizer()).starts[rank] = report.start
            self._optimizers.pop(report.optimizer - _MAX_OPTIMIZERS, None)
        optimizer = self._optimizers.get(report.optimizer)
        if optimizer is None or rank not in self._expected(optimizer, report):
            reply()
            return
        step = optimizer.steps.setdefault(report.key, _Step())
        step.reports[rank], step.held[rank] = report, reply
        self._advance(optimizer)
        if optimizer.steps and optimizer.watcher is None:
            optimizer.watcher = self._tasks.start(self._watch(optimizer))

    def handle_may_step(self, process: Process, message: MayStep, reply: Reply) -> None:
        optimizer = self._optimizers.get(message.optimizer)
        if self._findings.failure is not None:
            self._findings.hold(reply)
        elif optimizer is None:
            reply()
        else:
            optimizer.before_next[process.rank] = reply
            self._advance(optimizer)

    def handle_left_join(self, process: Process, message: LeftJoin, reply: Reply) -> None:
        self._joins[process.rank] = message.joins
        for optimizer in self._optimizers.values():
            self._advance(optimizer)

    def _expected(self, optimizer: _Optimizer, report: Checksums) -> set[int]:
        """The ranks whose reports of this step are awaited."""
        ranks = optimizer.replicas.ranks if optimizer.replicas else range(self._spec.world_size)
        return {r for r in ranks if self._joins.get(r, 0) <= report.joins} - optimizer.given_up

    def _absent(self, optimizer: _Optimizer, step: _Step) -> set[int]:
        return self._expected(optimizer, next(iter(step.reports.values()))) - step.reports.keys()

    def _advance(self, optimizer: _Optimizer) -> None:
        """Compare the steps that all ranks have reported, and let go the ranks that may go on."""
        for key, step in list(optimizer.steps.items()):
            if self._absent(optimizer, step) or self._findings.failure is not None:
                break
            if (parting := self._compare(optimizer, step)) is not None:
                self._report(optimizer, parting)
                return
            del optimizer.steps[key]
            for reply in step.held.values():
                reply()
            if optimizer.watcher is not None:
                optimizer.watcher.cancel()
            is_pending = bool(optimizer.steps)
            optimizer.watcher = self._tasks.start(self._watch(optimizer)) if is_pending else None
        for rank in list(optimizer.before_next):
            if not any(rank in step.reports for step in optimizer.steps.values()):
                optimizer.before_next.pop(rank)()

    def _compare(self, optimizer: _Optimizer, step: _Step) -> Parting | None:
        evidence = Evidence(step.reports, optimizer.starts, optimizer.backwards)
        if optimizer.replicas is None:
            optimizer.replicas = Replicas()
            differences = optimizer.replicas.begin(step.reports)
            if shards := optimizer.replicas.shards:
                text = replicas_text.name_paths(shards)
                self._say_once(
                    f"--check-replicas takes these for shards, since they differ from the start: "
                    f"{text}",
                    "",
                )
        else:
            differences = optimizer.replicas.compare(step.reports)
            if shards := list(dict.fromkeys(optimizer.replicas.constant_shards)):
                self._say_once(
                    "--check-replicas takes these for shards too, since they start as a constant "
                    f"and differ from their first change: {replicas_text.name_paths(shards)}",
                    "",
                )
            optimizer.backwards = {rank: each.backwards for rank, each in step.reports.items()}
        return replicas_text.of_differences(differences, evidence) if differences else None

    def _report(self, optimizer: _Optimizer, parting: Parting) -> None:
        held = {rank: reply for s in optimizer.steps.values() for rank, reply in s.held.items()}
        held |= optimizer.before_next
        optimizer.steps, optimizer.before_next = {}, {}
        rank = min(parting.culprits or held or [0])
        failure = Failure(
            rank, parting.headline.partition(":")[0], 1, is_ranks_fault=bool(parting.culprits)
        )
        text = "\n".join([parting.headline, *parting.details])
        self._findings.report(failure, held, set(parting.culprits or held), text)

    async def _watch(self, optimizer: _Optimizer) -> None:
        """Deal with the ranks that do not report the oldest step. Its comparison cancels this."""
        await asyncio.sleep(_PEER_WAIT_SECONDS)
        deadline = max(self._spec.hang_after, _SHORTEST_DEADLINE_SECONDS)
        held_since, blocked_since = time.monotonic(), time.monotonic()
        while optimizer.steps and self._findings.failure is None:
            step = next(iter(optimizer.steps.values()))
            for each in optimizer.steps.values():
                while each.held:
                    each.held.popitem()[1](Unconfirmed())
            reasons = await self._why_absent(optimizer, absent := self._absent(optimizer, step))
            now, is_paused = time.monotonic(), bool(self._stopped())
            held_since = now if is_paused or not optimizer.before_next else held_since
            blocked_since = now if is_paused or reasons.keys() != absent else blocked_since
            if now - blocked_since >= _BLOCKED_SECONDS:
                self._go_without(optimizer, step, reasons)
            elif now - held_since >= deadline:
                self._say_once(
                    f"warning: --check-replicas no longer compares {name_ranks(absent)}, which did "
                    f"not take a step within {deadline:g} s of the others",
                    "",
                )
                self._go_without(optimizer, step, dict.fromkeys(absent, ""))
            await asyncio.sleep(_POLL_SECONDS)

    async def _why_absent(self, optimizer: _Optimizer, absent: set[int]) -> dict[int, str]:
        """What each absent rank is doing, if it cannot reach the step. Empty text is no proof."""
        held = {rank for each in self._optimizers.values() for rank in each.before_next}
        snapshots = await probes.snapshots(self._table) if optimizer.before_next else {}
        reasons = {}
        for rank in absent:
            process = self._table.of_rank(rank)
            if process is not None and process.ending is not None:
                reasons[rank] = "has ended" if process.ending.code == 0 else ""
            elif process is None or not process.is_connected or rank in held:
                reasons[rank] = ""
            elif waits.needed_among(rank, held, snapshots, self._spec.world_size):
                wait = waits.waits_of(snapshots[rank])[0]
                reasons[rank] = f"waits in {wait.name} at {snapshots[rank].where}"
        return reasons

    def _go_without(self, optimizer: _Optimizer, step: _Step, reasons: dict[int, str]) -> None:
        """Report the absent ranks if they hold replicas, or else stop waiting for them."""
        replicas = optimizer.replicas or Replicas()
        if optimizer.replicas is None:
            replicas.begin(step.reports)
        sharing = {
            rank: reason
            for rank, reason in sorted(reasons.items())
            if reason and any(replicas.are_known_to_share(rank, other) for other in step.reports)
        }
        if sharing:
            report = next(iter(step.reports.values()))
            self._report(optimizer, replicas_text.of_missing_step(report, step.reports, sharing))
        else:
            optimizer.given_up |= reasons.keys()
            self._advance(optimizer)
