"""Completes the ranks' answers with their last GPU calls, also for ranks that cannot answer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Set
from typing import BinaryIO

from distdebug.diagnosis.last_calls import Counts, is_unfinished
from distdebug.model import last_calls
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.last_calls import LastCalls
from distdebug.model.snapshot import Snapshot


class LastCallFiles:
    """Owns the file in which each rank that uses NCCL keeps its last calls."""

    def __init__(self) -> None:
        self._files: dict[int, BinaryIO] = {}

    def open(self, rank: int, path: str) -> None:
        with contextlib.suppress(OSError):  # the job's folder has gone
            self._files[rank] = open(path, "rb", buffering=0)  # noqa: SIM115
            os.unlink(path)

    def read(self, rank: int) -> LastCalls:
        if rank not in self._files:
            return LastCalls([], {})
        size = last_calls.SLOTS * last_calls.SLOT_BYTES
        return last_calls.decode(os.pread(self._files[rank].fileno(), size, 0))

    def complete_snapshots(
        self, answers: Mapping[int, Snapshot], silent: Set[int], ended: Set[int]
    ) -> dict[int, Snapshot]:
        """A silent rank gets a snapshot only if it is shown to wait."""
        found = dict(answers)
        for rank in silent & self._files.keys():
            awaited, issued = self.read(rank)
            found[rank] = Snapshot(
                stack=tuple(filter(None, (record.started_at for record in awaited[-1:]))),
                progress=sum(issued.values()),
                issued=issued,
                last_calls=tuple(record.as_operation() for record in awaited),
            )
        if any(snapshot.last_calls for snapshot in found.values()):
            counts = self._counts(answers, ended)
            for rank, snapshot in found.items():
                if waits := tuple(c for c in snapshot.last_calls if is_unfinished(c, rank, counts)):
                    found[rank] = snapshot._replace(blocked_in=waits[0], gpu_queue=waits)
        return {r: snapshot for r, snapshot in found.items() if r in answers or snapshot.blocked_in}

    def complete_surveys(
        self, answers: Mapping[int, HangEvidence], silent: Set[int], ended: Set[int]
    ) -> dict[int, HangEvidence]:
        """Each silent rank gets a partial survey."""
        found = dict(answers)
        for rank in silent:
            awaited, issued = self.read(rank)
            found[rank] = HangEvidence(
                progress=sum(issued.values()), issued=issued, last_calls=awaited, is_partial=True
            )
        if any(survey.last_calls for survey in found.values()):
            counts = self._counts(answers, ended)
            for rank, survey in found.items():
                calls = [
                    c for c in survey.last_calls if is_unfinished(c.as_operation(), rank, counts)
                ]
                if calls:
                    found[rank] = survey._replace(waits=calls[:1], is_sure=False)
        return found

    def _counts(
        self, answers: Mapping[int, Snapshot | HangEvidence], ended: Set[int]
    ) -> dict[int, Counts]:
        counts = {r: Counts(answer.issued) for r, answer in answers.items()}
        return counts | {rank: Counts(self.read(rank).issued, is_final=True) for rank in ended}
