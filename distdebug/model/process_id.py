"""Names one of a job's processes: in the launcher's table, in the debug session and in output."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from distdebug.model.ranks import name_ranks


class Role(str, enum.Enum):
    """The part that a process plays in the job."""

    RANK = "rank"
    PARENT = "parent"  # the script's first process, while the ranks are its children
    COMMAND = "command"  # what `distdebug exec` runs
    WORKER = "worker"  # one of a rank's DataLoader workers


class ProcessId(NamedTuple):
    """Identifies a process within one run."""

    role: Role
    rank: int | None = None
    worker: int = 0  # a worker's number in its DataLoader
    pid: int = 0  # tells apart the workers that have one number, in other loaders or epochs

    @classmethod
    def of_rank(cls, rank: int) -> ProcessId:
        return cls(Role.RANK, rank)

    @property
    def is_worker(self) -> bool:
        return self.role is Role.WORKER

    @property
    def label(self) -> str:
        """`rank 2`, `rank 2 worker 0` or `parent`."""
        if self.rank is None:
            return self.role.value
        return f"rank {self.rank}" + (f" worker {self.worker}" if self.is_worker else "")


def name_processes(processes: Iterable[ProcessId]) -> str:
    """`ranks 0-1`, `rank 0 worker 1`, or several such names in a list."""
    ordered = sorted(processes)
    ranks = [p.rank for p in ordered if p.rank is not None and not p.is_worker]
    workers = [process.label for process in ordered if process.is_worker]
    return ", ".join([name_ranks(ranks), *workers] if ranks else workers)
