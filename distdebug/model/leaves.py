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
STATE = "state"  # what an optimizer keeps for a parameter
DECLARED = "as declared"  # ends the `form` of a shard that the user has declared
GATHERED = "gathered now by ZeRO-3"  # ends the `form` of such a parameter
UNPLACED = "unplaced"  # starts the `part` of a shard whose replicas are not known


class Leaf(NamedTuple):
    """A part of a value that is compared whole: a tensor, a number, a list's type and length."""

    path: str  # from the value to here, such as `.norm.weight.grad`
    text: str  # for people; never compared
    digest: str = ""
    unread: str = ""  # why there is no digest
    role: str = ""  # in a module: PARAMETER, GRADIENT, BUFFER or MODE; in an optimizer: STATE
    has_content: bool = True  # False if the digest covers only a type and a length, or a shape
    key_order: str = ""  # of a dict: a digest of its keys in their order, and then the first keys
    nan: int = 0
    inf: int = 0
    stage: str = ""  # pipeline stages and experts may give different parameters the same name
    is_under_ddp: bool = False  # DDP keeps it equal on all ranks
    # Tensors only
    shape: Sequence[int] | None = None  # the shape of this rank's part
    magnitude: float = 0.0  # about its largest absolute value
    chunks: Sequence[str] = ()  # one digest per chunk, so that equal chunks need not be sent
    # Distributed tensors only
    form: str = ""  # the global shape and placements
    mesh: Sequence[int] = ()
    part: str = ""  # equal on ranks that hold replicas; empty if each holds the whole
    is_partial: bool = False
    should_be_unique: bool = False  # other shards of this tensor would hardly have the same values


class Declaration(NamedTuple):
    """One `shard` command: the parameters and buffers with such names are cut along `dim`."""

    patterns: str
    dim: int
    over: str  # as it was typed; empty for all ranks
    groups: Sequence[Sequence[int]] = ()  # what `over` has meant on the ranks
