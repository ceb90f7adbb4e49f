"""How a rank describes a value, so that ranks can be compared without sending the value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MAX_LEAVES = 30_000
MAX_LOCALS = 1000  # how many locals of one frame are read
MAX_GATHER_BYTES = 64 * 1024 * 1024

# The session ends an expression with one of these comments and a number, to tell the rank which
# collective guard or frame call the expression belongs to.
GUARD_MARK = "\n#distdebug ballot "
FRAME_CALL_MARK = "\n#distdebug errand "

PENDING = "pending"  # starts `unread` if a value cannot be read until other ranks move
PARAMETER, GRADIENT, BUFFER, MODE = "parameter", "gradient", "buffer", "mode"
UNPLACED = "unplaced"  # starts the `part` of a shard whose replicas are not known


class Leaf(NamedTuple):
    """A part of a value that is compared whole: a tensor, a number, a list's type and length."""

    path: str  # from the value to here, such as `.norm.weight.grad`
    text: str  # for people; never compared
    digest: str = ""
    unread: str = ""  # why there is no digest
    role: str = ""  # in a module: PARAMETER, GRADIENT, BUFFER or MODE
    # Tensors only
    shape: Sequence[int] | None = None  # the shape of this rank's part
    chunks: Sequence[str] = ()  # one digest per chunk, so that equal chunks need not be sent
    # Distributed tensors only
    form: str = ""  # the global shape and placements
    mesh: Sequence[int] = ()
    part: str = ""  # equal on ranks that hold replicas; empty if each holds the whole
    is_partial: bool = False
