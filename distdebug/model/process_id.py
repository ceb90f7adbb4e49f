"""Names one of a job's processes: in the launcher's table, in the debug session and in output."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Role(str, enum.Enum):
    """The part that a process plays in the job."""

    RANK = "rank"
    PARENT = "parent"  # the script's first process, while the ranks are its children


class ProcessId(NamedTuple):
    """Identifies a process within one run."""

    role: Role
    rank: int | None = None

    @classmethod
    def of_rank(cls, rank: int) -> ProcessId:
        return cls(Role.RANK, rank)

    @property
    def label(self) -> str:
        """`rank 2` or `parent`."""
        return self.role.value if self.rank is None else f"{self.role.value} {self.rank}"
