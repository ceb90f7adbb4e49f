"""One rank's call of a collective, with all that the other ranks' calls must agree on."""

from __future__ import annotations

from typing import NamedTuple

NEW_GROUP = "new_group"  # is checked as a collective of all ranks, with its members as `shapes`


class Call(NamedTuple):
    """The arguments of one rank's collective, send or recv, as they are compared across ranks."""

    name: str
    group: str  # empty for send and recv
    members: tuple[int, ...]  # global ranks, in the group's order
    shapes: str = ""  # empty where the ranks' shapes may differ
    dtype: str = ""
    reduce_op: str = ""
    root: int | None = None
    sends: tuple[int, ...] = ()  # all_to_all: how many elements go to each member
    receives: tuple[int, ...] = ()

    def __str__(self) -> str:
        details = [self.dtype + self.shapes]
        if self.reduce_op:
            details.append(f"op={self.reduce_op}")
        if self.root is not None:
            details.append(f"root={self.root}")
        if self.sends:
            details.append(f"sends {list(self.sends)}, receives {list(self.receives)}")
        return f"{self.name}({', '.join(filter(None, details))})"
