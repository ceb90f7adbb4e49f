"""What a rank reports when the job may be hanging: more than a snapshot, and asked for less."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distdebug.model import counters
from distdebug.model.position import Position
from distdebug.model.snapshot import Frame, Operation

LONG_WAIT_SECONDS = 2.0

COLLECTIVE, TRANSFER, MAKER, STORE = "collective", "transfer", "maker", "store"
UNNAMED = "a collective"  # the name of a wait of which torch keeps no record


class Record(NamedTuple):
    """One communication that a rank has started. A field is empty where it is unknown."""

    name: str
    kind: str = COLLECTIVE
    group: str = ""
    members: Sequence[int] | None = None  # for a transfer: the ranks that could be its peer
    # A collective's number in its group, if the ranks count alike, or a transfer's number in its
    # lane. model/counters.py defines lanes.
    number: int | None = None
    lane: str = ""  # the counter of a transfer, or of destroy_process_group
    # The operation that the backend runs, if that is known. `name` is what the script called.
    operation: str = ""
    root: int | None = None
    shapes: Sequence[Sequence[int]] = ()
    dtype: str = ""
    on_gpu: bool = False
    is_done: bool = False
    is_connecting: bool = False  # the host is still in the call, while NCCL connects to the peers
    is_queued: bool = False  # cannot begin on the GPU until the rank's present wait has ended
    started_ns: int = 0  # by the rank's wall clock
    started_at: Frame | None = None  # the user's line

    @property
    def counter(self) -> str:
        """The count that `number` belongs to."""
        return self.lane or counters.of_group(self.group, self.on_gpu)

    def as_operation(self) -> Operation:
        group = {COLLECTIVE: self.group, MAKER: self.name}.get(self.kind, "")
        peers = None if self.members is None else tuple(self.members)
        numbering = (self.counter, self.number) if self.on_gpu else ()
        return Operation(self.name, group, peers, *numbering)


class Thread(NamedTuple):
    """A thread besides a rank's main one, or a DataLoader worker."""

    name: str
    stack: Sequence[Frame]
    wait: Record | None = None


class HangEvidence(NamedTuple):
    """One rank's waits, recent communication and activity, for the diagnosis of a hang."""

    stack: Sequence[Frame] = ()  # the main thread's, innermost first
    still_for: float = 0.0  # seconds on the same line of user code, with nothing started
    progress: int = 0
    waits: Sequence[Record] = ()  # what the rank waits for
    is_sure: bool = True  # False if the rank may be waiting for something other than `waits`
    records: Sequence[Record] = ()  # what is under way on any thread, and each group's last few
    issued: Mapping[str, int] = {}  # how many operations the rank has started, by counter
    groups_made: int = 0
    is_quiet: bool = False  # no thread that could be moving data has used the CPU lately
    has_helper: bool = False  # another of the script's threads may yet communicate
    is_paused: bool = False
    # Whether all of `waits` must end before the rank, or at least its CUDA stream, can go on.
    # Otherwise the rank waits for at least one of them, and torch does not say which.
    needs_all: bool = False
    # The latest GPU operations of a rank that seems to wait and cannot tell for what. The launcher
    # treats one as the rank's wait if a peer has not started that operation.
    last_calls: Sequence[Record] = ()
    is_partial: bool = False  # the rank does not answer, so `issued` holds only lower bounds
    idle_for: float = 0.0  # seconds in which the rank and its children have done nothing
    threads: Sequence[Thread] = ()  # the other threads that wait in communication
    loader_timeout: float | None = (
        None  # the lifted timeout of a DataLoader that the rank waits for
    )
    loader_seconds: float = 0.0  # how long it has waited for that batch
    workers: Sequence[Thread] = ()  # the launcher adds these, for a report
    position: Position = Position()  # the launcher adds this, for a report
    mesh: Mapping[str, Sequence[int]] = {}  # as in model/meshes.py
