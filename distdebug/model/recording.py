"""The format of a recording, which docs/diff.md describes, and how its index is read.

Each rank writes an index of JSON lines, and safetensors files. Nothing in them is ever unpickled.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from distdebug.model.decoding import Malformed, decode
from distdebug.model.errors import UsageError

T = TypeVar("T", bound=tuple[Any, ...])

FORMAT, VERSION = "distdebug recording", 1
DEFAULT_STEPS = 2
DEFAULT_BUDGET = 4 << 30  # bytes for each rank
NOISE_FOLDER = "perturbed"  # inside a reference's recording
# The phases of a step, in their order.
WEIGHTS, INPUT, FORWARD, LOSS = "weights", "input", "forward", "loss"
BACKWARD, GRADIENT, UPDATE = "backward", "gradient", "update"
# By the names that safetensors has for them.
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
}
EPSILONS = {"F64": 2.0**-52, "F32": 2.0**-23, "F16": 2.0**-10, "BF16": 2.0**-7}
_MAX_LINE_BYTES = 1 << 20


class Unusable(Exception):
    """A recording is cut short or damaged. The message is one line for the user."""


class StopAt(NamedTuple):
    """Where a rerun stops, and which of the reference's tensors it then has at hand."""

    step: int
    phase: str
    names: tuple[str, ...]  # the module's path on each rank
    nth: int
    reference: str  # the folder
    key: str  # of the tensor there


class Order(NamedTuple):
    """What the ranks are to record."""

    folder: str | None  # None if they only follow the steps, for `stop`
    job: str  # a rerun of the same job replaces its files
    first_step: int = 0
    last_step: int = DEFAULT_STEPS - 1
    budget: int = DEFAULT_BUDGET
    # The rest is for `diff`.
    ends_job: bool = False
    without_dropout: bool = False
    noise: float = 0.0  # the relative size of the noise that is added to each leaf module's output
    has_whole_weights: bool = False  # the first weights are never sketches
    weights_from: str | None = None  # a recording whose first weights replace the script's
    stop: StopAt | None = None


class Header(NamedTuple):
    """The first line of an index."""

    format: str
    version: int
    job: str
    rank: int
    world_size: int


class Entry(NamedTuple):
    """One tensor."""

    step: int
    phase: str
    name: str  # the path of the module or the parameter
    slot: str  # which argument or result of the module, such as `input 0` or `output logits`
    call: int  # which call of the outermost module in this step, as for a microbatch
    nth: int  # which call of this module within that call
    time: int  # in nanoseconds, which orders the entries of several ranks
    # Its values
    part: int  # the number of the safetensors file
    key: str
    dtype: str
    shape: tuple[int, ...]
    checksum: int
    is_sketch: bool = False
    # Where it was seen
    parent: str | None = None  # the module that made the call; None for an outermost one
    file: str = ""
    line: int = 0
    source: str = ""
    requires_grad: bool = False
    is_random: bool = False  # the code that has computed it drew random numbers
    # For a part of a DTensor, or of a parameter with a framework's marks
    sharded_by: str = ""  # `DTensor` or `marks`
    mesh: tuple[int, ...] = ()
    whole_shape: tuple[int, ...] = ()
    region: tuple[tuple[tuple[int, ...], ...], ...] = ()  # for each dimension: [start, stop] runs
    replica: tuple[int, ...] = ()  # equal on the ranks whose parts make one copy of the whole
    weight: float = 1.0  # its share in a mean over ranks


class End(NamedTuple):
    """The last line of an index that is complete."""

    steps: int
    uses_tf32: bool = False
    dropout_was_off: bool = False  # the script has asked for dropout, and has not got it
    plain_updates: bool = True  # no optimizer divides by the gradient's size, as Adam does
    guessed: tuple[str, ...] = ()  # weights that were copied in without a known layout
    skipped_steps: int = 0  # by GradScaler; their iterations are left out


class Index(NamedTuple):
    """One rank's recording, without the tensors."""

    header: Header
    entries: list[Entry]
    end: End


def index_file(folder: str, rank: int) -> str:
    return os.path.join(folder, f"rank{rank}.jsonl")


def part_file(folder: str, rank: int, part: int) -> str:
    return os.path.join(folder, f"rank{rank}.{part}.safetensors")


def encode(record: Header | Entry | End) -> bytes:
    """A line of the index. Fields that have their default values are left out."""
    defaults = record._field_defaults
    fields = {k: v for k, v in record._asdict().items() if k not in defaults or v != defaults[k]}
    return json.dumps({"kind": type(record).__name__.lower(), **fields}).encode() + b"\n"


def check_is_free(folder: str, flag: str) -> None:
    """Raise UsageError unless a recording can be made there without replacing anything."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"{flag} {folder}: {error.strerror}; name a new or empty folder") from None
    if names:
        has_recording = any(re.fullmatch(r"rank\d+\.jsonl", name) for name in names)
        holds = "a recording already" if has_recording else "other files"
        raise UsageError(f"{flag} {folder} holds {holds}; name a new or empty folder")


def header_of(folder: str, rank: int) -> Header:
    """Raises UsageError if this is no recording that can be read, and Unusable if it is broken."""
    return _header(folder, rank, _lines(folder, rank))


def read(folder: str) -> list[Index]:
    """Every rank's index. Raises as `header_of` does."""
    first = header_of(folder, 0)
    return [_read_rank(folder, rank, first) for rank in range(first.world_size)]


def damaged(folder: str, what: str) -> Unusable:
    return Unusable(f"the recording in {folder} is damaged ({what}); record it again")


def cut_short(folder: str, what: str) -> Unusable:
    return Unusable(
        f"the recording in {folder} is cut short ({what}): its job was killed or has failed, "
        "or the disk was full; record it again"
    )


def _read_rank(folder: str, rank: int, first: Header) -> Index:
    lines = _lines(folder, rank)
    entries: list[Entry] = []
    if (header := _header(folder, rank, lines)) != first._replace(rank=rank):
        raise damaged(folder, f"rank {rank} is from another job")
    for line in lines:
        if line.get("kind") == "end":
            return Index(header, entries, _record(End, line, folder, rank))
        entries.append(entry := _record(Entry, line, folder, rank))
        if entry.dtype not in DTYPES or any(size < 0 for size in entry.shape):
            raise damaged(folder, f"rank {rank} has a tensor of an impossible type")
    raise cut_short(folder, f"rank {rank} has no end")


def _header(folder: str, rank: int, lines: Iterator[dict[str, Any]]) -> Header:
    if (line := next(lines, None)) is None:
        raise cut_short(folder, f"rank {rank} is empty")
    if line.get("format") != FORMAT:
        raise _no_recording(folder)
    if type(line.get("version")) is int and line["version"] > VERSION:
        raise UsageError(
            f"the recording in {folder} has format {line['version']}, and this distdebug reads "
            f"up to format {VERSION}; upgrade distdebug"
        )
    header = _record(Header, line, folder, rank)
    if header.world_size < 1:
        raise damaged(folder, "it has no ranks")
    return header


def _no_recording(folder: str) -> UsageError:
    return UsageError(f"{folder} holds no recording; make one with `distdebug run --record DIR`")


def _lines(folder: str, rank: int) -> Iterator[dict[str, Any]]:
    try:
        with open(index_file(folder, rank), "rb") as file:
            while (text := file.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                if not isinstance(line := json.loads(text), dict):
                    raise ValueError
                yield line
    except (FileNotFoundError, NotADirectoryError):
        missing = cut_short(folder, f"rank {rank} is missing") if rank else _no_recording(folder)
        raise missing from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise damaged(folder, f"rank {rank}'s index is not JSON") from None


def _record(kind: type[T], line: dict[str, Any], folder: str, rank: int) -> T:
    record: Any = kind
    defaults = {k: list(v) if type(v) is tuple else v for k, v in record._field_defaults.items()}
    try:
        return decode(kind, list(map((defaults | line).__getitem__, record._fields)))
    except (KeyError, Malformed):
        raise damaged(folder, f"rank {rank}'s index has a line of the wrong form") from None
