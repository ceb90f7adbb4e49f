"""--check-nan: collects the ranks' findings and what each has sent, and has them explained."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from distdebug.aio import Tasks
from distdebug.diagnosis import non_finite
from distdebug.launcher.monitors.findings import Findings
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.from_rank import FoundNonFinite, SentNonFinite, TransfersChecked
from distdebug.model.non_finite import LAST_SCALAR, Finding, StopPoint, Trace, Transfer
from distdebug.model.wire import Reply
from distdebug.supervisor.blame import Failure

_PEER_WAIT_SECONDS = 2.0  # for the other ranks' findings
_SENDER_WAIT_SECONDS = 10.0  # for a rank that has sent the value, and has not yet ended its step
_POLL_SECONDS = 0.05
_MAX_CALLS = 10_000


class NanCheck:
    """Owns one run's findings of NaN and Inf, and the calls that have carried such values."""

    def __init__(
        self, table: ProcessTable, findings: Findings, say: Callable[[str], None], can_rerun: bool
    ) -> None:
        self.origins: dict[int, StopPoint] = {}  # by rank, for `restart origin`
        self._table = table
        self._findings = findings
        self._say = say
        self._can_rerun = can_rerun
        self._found: dict[int, Finding] = {}
        self._held: dict[int, Reply] = {}
        self._sent: dict[tuple[str, int], dict[int, Trace]] = {}
        self._forgotten: dict[str, int] = {}  # by series: the last call that `_sent` has dropped
        self._checked: dict[int, TransfersChecked] = {}
        self._tasks = Tasks()
        self._has_explained = False

    def close(self) -> None:
        self._tasks.cancel()

    def handle_sent(self, process: Process, message: SentNonFinite, reply: Reply) -> None:
        self._sent.setdefault(message.transfer.key, {})[process.rank] = message.trace
        if len(self._sent) > _MAX_CALLS:
            series, self._forgotten[series] = oldest = next(iter(self._sent))
            del self._sent[oldest]

    def handle_checked(self, process: Process, message: TransfersChecked, reply: Reply) -> None:
        self._checked[process.rank] = message

    def handle_found(self, process: Process, message: FoundNonFinite, reply: Reply) -> None:
        if self._findings.failure is not None:
            self._findings.hold(reply)
        elif self._has_explained and message.finding.reached == LAST_SCALAR:
            reply()
        else:
            if not self._held:
                self._tasks.start(self._conclude())
            self._found[process.rank], self._held[process.rank] = message.finding, reply

    async def _conclude(self) -> None:
        began = time.monotonic()
        while True:
            self._checked |= await probes.transfers_checked(self._table)
            report = non_finite.explain(self._found, self._sent, self._has_checked)
            waited = time.monotonic() - began
            has_all = self._table.ranks(lambda p: p.ending is None) <= self._found.keys()
            is_due = report.is_complete and (has_all or waited >= _PEER_WAIT_SECONDS)
            if is_due or waited >= _SENDER_WAIT_SECONDS:
                break
            await asyncio.sleep(_POLL_SECONDS)
        self.origins, self._has_explained = report.stops, True
        if report.stops and self._can_rerun and self._findings.can_stop():
            report.lines.append(
                "  `restart origin` reruns the job, and stops at the first of these"
            )
        found, held, self._found, self._held = self._found, self._held, {}, {}
        if any(finding.reached != LAST_SCALAR for finding in found.values()):
            failure = Failure(report.culprits[0], report.headline, 1)
            self._findings.report(failure, held, set(report.culprits), "\n".join(report.lines))
            return
        self._say("\n".join(report.lines))  # the script's own error is the failure
        for reply in held.values():
            reply()

    def _has_checked(self, rank: int, transfer: Transfer) -> bool:
        checked = self._checked.get(rank, TransfersChecked({})).numbers
        oldest = self._forgotten.get(transfer.series, 0) + 1
        return oldest <= transfer.number <= checked.get(transfer.series, 0)
