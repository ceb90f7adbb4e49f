"""What a rank sends the launcher. launcher/jobs/dispatch.py gives each kind its handler.

A rank waits for the answer to a message that is marked as a question. An answer can always be
empty.
"""

from typing import Any, NamedTuple

from distdebug.model.calls import Call
from distdebug.model.failure import Crash
from distdebug.model.history import History
from distdebug.model.non_finite import Finding, Trace, Transfer
from distdebug.model.preloads import Preload
from distdebug.model.replicas import Checksums
from distdebug.model.snapshot import RendezvousArgs

LAST_CALLS, HISTORY = "last GPU calls", "history"


class Notice(NamedTuple):
    """A line for the user. Lines with the same topic, or else the same text, are shown once."""

    text: str
    topic: str = ""
    traceback: str = ""  # of a bug in distdebug, for the debug log


class Ready(NamedTuple):
    """A question, before the script runs: may it begin? The answer is Proceed."""

    pid: int


class Hold(NamedTuple):
    """A question: the rank wants to stop, and waits for a debugger. The answer is Proceed."""

    reason: str
    is_failure: bool


class DebuggerStarted(NamedTuple):
    """The rank's debugger has connected, and is ready for a session."""


class DebuggerFailed(NamedTuple):
    """The rank's debugger could not start. The rank runs on."""

    reason: str


class LostTracing(NamedTuple):
    """A warning that breakpoints may not hit. It is dropped once the job is being stopped."""

    text: str


class OwnDebugger(NamedTuple):
    """A question: the script calls debugpy or pydevd. Proceed means that it is to skip the call."""


class Replaced(NamedTuple):
    """The first message after os.exec: the rank is a new program, without a debugger."""


class ReadInput(NamedTuple):
    """A question: the script reads its standard input. The answer is Input."""


class Ended(NamedTuple):
    """The script has ended. Its process may still run exit handlers."""

    code: int
    crash: Crash | None = None
    raised: bool = False  # False if the script caught the crash, and exited by itself
    held: bool = False  # the rank may stop in the debugger, and sends Released afterwards
    exit_place: str = ""  # where the script has called sys.exit


class Released(NamedTuple):
    """A failed rank is no longer held for the debugger."""


class Parked(NamedTuple):
    """A question that is answered when the job ends: this rank failed only by losing a peer."""


class Leaving(NamedTuple):
    """A question whose answer shows that the launcher has read all earlier messages."""


class KeepingStore(NamedTuple):
    """A question from the store's host, at its exit. Answered once no rank needs the store."""


class RendezvousBegun(NamedTuple):
    """A question, from init_process_group. It is answered if the arguments can work."""

    arguments: RendezvousArgs


class RendezvousEnded(NamedTuple):
    """init_process_group has made its group, or has failed."""


class Destroying(NamedTuple):
    """The rank enters destroy_process_group on NCCL while an exception is in flight."""

    code: int
    crash: Crash | None
    is_fatal: bool  # nothing in the script will catch that exception


class Destroyed(NamedTuple):
    """The call that Destroying announced has returned."""


class UsesTorch(NamedTuple):
    """The script has imported torch."""


class FormedGroup(NamedTuple):
    """The rank has a process group as large as the job."""


class SharedFile(NamedTuple):
    """The rank keeps this file up to date, so that the launcher can read it without asking."""

    kind: str  # LAST_CALLS or HISTORY
    path: str


class FinalHistory(NamedTuple):
    """The history of a rank that can share no file, sent as its script ends."""

    history: History


class Collective(NamedTuple):
    """A question under --check-collectives, just before a call. The answer is Stop or Matched."""

    call: Call
    place: str
    number: int  # among the rank's calls in that group, on that kind of device
    on_gpu: bool
    blocks: bool
    has_expectation: bool  # other ranks may have made the expected call without asking


class FoundNonFinite(NamedTuple):
    """A question under --check-nan, at the end of a step. The answer can be Stop."""

    finding: Finding


class SentNonFinite(NamedTuple):
    """Under --check-nan: the rank has passed a NaN or an Inf to a collective, or to send."""

    transfer: Transfer
    trace: Trace


class TransfersChecked(NamedTuple):
    """How far SentNonFinite is complete. It is sent at the script's end, and also is an answer."""

    numbers: dict[str, int]  # the last call of each series


class WhereToStop(NamedTuple):
    """A question under --check-nan, before the script runs. The answer can be a StopPoint."""


class Stepped(NamedTuple):
    """A question under --check-replicas. The answer can be Stop or Unconfirmed."""

    checksums: Checksums


class MayStep(NamedTuple):
    """A question before the step that follows an Unconfirmed one. The answer can be Stop."""

    optimizer: int


class LeftJoin(NamedTuple):
    """The rank has run out of inputs under torch's Join, and takes no more steps in it."""

    joins: int


class ParkedAtFinding(NamedTuple):
    """A question that is never answered: the rank waits for the job to end over a finding."""


class FindingSeen(NamedTuple):
    """A question that is never answered: the user has continued from a check's finding."""


class Recorded(NamedTuple):
    """The rank has finished its recording, or has given it up."""

    steps: int


class RecordingIsOver(NamedTuple):
    """A question under `diff` that is never answered: the rank waits until the job is ended."""


class FrameCallTurn(NamedTuple):
    """A question from a stopped thread, with its last result. The answer is FrameOrder."""

    number: int
    result: dict[str, Any]


class GuardedCollective(NamedTuple):
    """A question: may the user's expression start this collective? The answer is Permission."""

    guard: int
    call: Call
    is_quiet: bool  # none of the script's own collectives is under way in the group
    issued: int | None  # how many collectives the rank has started in the group, if known


class SourceLoaded(NamedTuple):
    """The script has loaded one of the user's files, which --watch then watches."""

    file: str
    version: list[int]


class LibraryImported(NamedTuple):
    """The script has imported a library that a spare could import beforehand."""

    step: Preload


class SpareIdle(NamedTuple):
    """A question from a spare. The answer is Preloads, or empty when it is to run the script."""


class NeedsColdStart(NamedTuple):
    """A question that is never answered: a preloaded library could change the script's result."""

    reason: str
    package: str | None = None


class ChildReaped(NamedTuple):
    """A question: the script has waited for one of its children. The answer can be NewRank."""

    pid: int
    code: int


class EndingChild(NamedTuple):
    """A question, just before the script signals one of its children, as a pool does."""

    pid: int


class ParentBecomesRank(NamedTuple):
    """A question: the parent is to be a rank beside its children. The answer can be NewRank."""

    rank: int
    world_size: int


class WorkerStarted(NamedTuple):
    """A question from a DataLoader worker, answered once it has been sent the breakpoints."""


class WorkerIdle(NamedTuple):
    """A worker's step has run past the end of its batch, and so will not stop."""


class EndingWorker(NamedTuple):
    """A question, before a rank ends one of its workers. Answered once the user has left it."""

    pid: int


class RayStarted(NamedTuple):
    """ray.init() has started a cluster of this rank's own."""


class RayWanted(NamedTuple):
    """A question under --share-ray, from ray.init(). The answer is SharedRay."""


class RayReady(NamedTuple):
    """The rank has started the shared Ray cluster. The address is empty if that failed."""

    address: str
    pid: int | None
