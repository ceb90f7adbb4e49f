"""What a rank tells the launcher about an optimizer's parameters, for --check-replicas."""

from __future__ import annotations

from typing import NamedTuple

NOT_COMPARED = -1  # in place of a gradient's checksum, as for one term of a partial sum
# Why DDP has not reduced a step's gradients.
BYPASSED, NO_SYNC, NEEDS_ALL = "bypassed", "no_sync", "needs all"


class Parameter(NamedTuple):
    """One of an optimizer's parameters, before its first step."""

    path: str
    part: str  # equal on the ranks that may hold the same values under this path
    # The ranks that DDP, DTensor or a framework's marks spread it over. Empty if it is unmarked.
    holders: tuple[int, ...] = ()
    is_constant: bool = False  # all of its values are equal, as a bias's zeros are
    is_trained: bool = True  # it requires a gradient
    is_master: bool = False  # a master weight or a flat buffer, which has no real path


class Start(NamedTuple):
    """What holds for all of an optimizer's steps."""

    optimizer: str
    parameters: tuple[Parameter, ...]
    has_transfers: bool = False  # the rank has used send or recv, so it may be a pipeline stage
    # The optimizer is not one of torch.optim's, so it may reduce the gradients by itself.
    may_reduce: bool = False


class Checksums(NamedTuple):
    """An optimizer's parameters after one step, or before the first if `start` is set."""

    optimizer: int  # the rank's optimizers are numbered in the order of their first steps
    joins: int  # how many of torch's Join contexts the rank has left
    number: int  # among this optimizer's reports since then
    step: int | None
    place: str
    weights: tuple[int, ...]
    gradients: tuple[int | None, ...]  # None for a parameter that has no gradient
    settings: dict[str, str]
    backwards: int  # the calls of backward() since this optimizer's last step
    ddp: str = ""  # BYPASSED, NO_SYNC or NEEDS_ALL, if one applies
    start: Start | None = None

    @property
    def key(self) -> tuple[int, int, int]:
        """Equal in the ranks' reports of the same step."""
        return self.optimizer, self.joins, self.number
