"""How a rank tells the launcher where a NaN or an Inf has come from, for --check-nan."""

from __future__ import annotations

from typing import NamedTuple

NAN, INF = "NaN", "Inf"
# How a value came to be in a tensor.
COMPUTED = "computed"  # by an operator whose inputs had no such value
CONSTANT = "constant"  # the script has asked for it, as for a mask of -inf
DATA = "data"  # it came from outside torch: from numpy, a file or a DataLoader worker
UNINITIALIZED = "uninitialized"  # it was in memory from torch.empty
RECEIVED = "received"  # it was in the result of a collective or of recv
UNSEEN = "unseen"  # it was already there when the tensor was first read
# What such a value has reached, in the order that a step computes them.
OUTPUT, LOSS, GRADIENTS, WEIGHTS = "model output", "loss", "gradients", "weights"
LAST_SCALAR = "last scalar"  # of a script that has failed by itself, as at `assert loss.isfinite()`


class StopPoint(NamedTuple):
    """One call of an operator, named so that a rerun can find it again."""

    period: int  # how many times the rank had read its flags, which it does about once a step
    file: str
    line: int
    operator: str
    occurrence: int  # among that line's calls of that operator in the period


class Transfer(NamedTuple):
    """One collective, or one send and its recv. All of its ranks give it the same key."""

    series: str  # the group, or the pair of ranks
    number: int
    name: str  # such as "DDP's all_reduce"
    senders: tuple[int, ...]  # empty if they are unknown

    @property
    def key(self) -> tuple[str, int]:
        return self.series, self.number


class Origin(NamedTuple):
    """The operator at which a NaN or an Inf appeared on a rank."""

    kind: str  # NAN or INF
    how: str
    operator: str  # such as "softmax", or "the backward of sqrt"
    place: str  # the user's line
    module: str
    step: int | None
    order: int  # of the operator, among all that the rank has run
    stop: StopPoint | None = None
    transfer: Transfer | None = None  # if the value was RECEIVED
    library_place: str = ""  # the line that called the operator, if that is in a library


# A value's history on one rank: where it appeared, and then where it turned from Inf into NaN.
Trace = tuple[Origin, ...]


class Finding(NamedTuple):
    """A NaN or an Inf that has reached the loss, a weight, or what stands for them."""

    reached: str
    kind: str
    step: int | None
    trace: Trace
    skipped_steps: int = 0  # for GRADIENTS: how many steps in a row GradScaler has skipped
    scale: float = 0.0
