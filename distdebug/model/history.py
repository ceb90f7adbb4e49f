"""A rank's history of communication, and the format of the shared file in which it is kept.

The launcher can read that file after the rank has crashed. It has three parts: JSON lines that
describe call sites and new groups, a count for each site, and a ring of the latest calls.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

from distdebug.model import decoding
from distdebug.model.snapshot import Frame, place_in_package

BACKWARD, SEND, RECV = "backward", "send", "recv"

MAX_SITES, MAX_CALLS, MAX_DIMS = 2048, 1024, 4
TEXT_BYTES = 512 * 1024
COUNT = struct.Struct("<q")
# The time, the site, its count, the number, the dtype, and how many dimensions of which sizes.
CALL = struct.Struct(f"<4q16s{1 + MAX_DIMS}q")
COUNTS_OFFSET = TEXT_BYTES
CALLS_OFFSET = COUNTS_OFFSET + MAX_SITES * COUNT.size
FILE_BYTES = CALLS_OFFSET + MAX_CALLS * CALL.size


class Site(NamedTuple):
    """What all calls from one place share. Ranks that run the same code have equal sites."""

    operation: str  # what the backend runs, or BACKWARD
    called: str = ""  # the function of torch.distributed that the script has called, if another
    part: int = 0  # tells apart the operations of one such function
    group: str = ""  # its counter, as in model/counters.py
    members: str = ""  # the group's ranks, as a rank set
    generation: int = 0  # how many times the groups have been destroyed, which frees their names
    peer: int | None = None  # of a send or a recv
    stack: tuple[Frame, ...] = ()  # the innermost frames of the user's code
    module: str = ""
    is_fsdp: bool = False
    thread: str = ""  # empty for the main thread, and for autograd's

    @property
    def name(self) -> str:
        return self.called or self.operation

    @property
    def place(self) -> str:
        return place_in_package(self.stack[0].file, self.stack[0].line) if self.stack else ""


class Call(NamedTuple):
    """One call in a rank's history."""

    time_ns: int
    site: int  # an index into `History.sites`
    total: int | None  # how many calls that site had made, with this one
    # A collective pairs with those that have its number in its group. A transfer's counts its lane.
    number: int | None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    is_native: bool = False  # C++ has started it, so it is known only from a flight recorder


class NewGroup(NamedTuple):
    """One call of new_group."""

    ranks: str  # as the user would read them: `[0, 3]`
    place: str


class History(NamedTuple):
    """A rank's latest calls, oldest first, with totals for its whole run."""

    sites: Sequence[Site] = ()
    counts: Sequence[int] = ()  # by site; 0 if the total is unknown
    calls: Sequence[Call] = ()
    new_groups: Sequence[NewGroup] = ()
    has_native_calls: bool = False  # whether a flight recorder has supplied what C++ has started


def encode_line(record: Site | NewGroup) -> bytes:
    return json.dumps([type(record).__name__, record]).encode() + b"\n"


def decode(content: bytes) -> History:
    if len(content) < FILE_BYTES:
        return History()
    # The rank may be in the middle of its last line.
    lines = [
        json.loads(line) for line in content[:TEXT_BYTES].partition(b"\0")[0].split(b"\n")[:-1]
    ]
    sites = [decoding.decode(Site, fields) for kind, fields in lines if kind == "Site"]
    groups = [decoding.decode(NewGroup, fields) for kind, fields in lines if kind == "NewGroup"]
    counts = [count for (count,) in COUNT.iter_unpack(content[COUNTS_OFFSET:CALLS_OFFSET])]
    calls = [
        Call(time_ns, site, count, number or None, _text(dtype), tuple(shape[:dims]))
        for time_ns, site, count, number, dtype, dims, *shape in CALL.iter_unpack(
            content[CALLS_OFFSET:]
        )
        if time_ns and site < len(sites)
    ]
    return History(sites, counts[: len(sites)], sorted(calls, key=lambda c: c.time_ns), groups)


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="replace")
