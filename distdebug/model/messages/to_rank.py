"""What the launcher sends a rank. rank/agent/handlers.py gives each kind its handler."""

from typing import NamedTuple

from distdebug.model.snapshot import Frame
from distdebug.model.viewing import Viewing


class StartDebugger(NamedTuple):
    """Start a debugger that connects to this address, or with none, to the port of `serve`."""

    token: str | None = None
    host: str | None = None
    port: int | None = None
    debugpy: str | None = None  # the file to load debugpy from, if not the rank's own
    # The remaining fields are for an external debugger that is running the launcher.
    pydevd: str | None = None  # the folder of PyCharm's debugger, to use in place of debugpy
    parent_pid: int | None = None
    thread_name: str = ""


class GetSnapshot(NamedTuple):
    """A question, whose answer is a Snapshot."""

    is_urgent: bool  # False costs a running job less, but sees a wait a second later


class GetSnapshotIfUnwinding(NamedTuple):
    """A question, whose answer is a Snapshot if the rank is handling an exception."""


class GetPulse(NamedTuple):
    """A question, whose answer is a Pulse."""


class GetHangEvidence(NamedTuple):
    """A question, whose answer is HangEvidence."""


class GetHistory(NamedTuple):
    """A question, whose answer is a History."""


class GetPosition(NamedTuple):
    """A question, whose answer is a Position."""


class GetTransfersChecked(NamedTuple):
    """A question under --check-nan, whose answer is TransfersChecked."""


class RecallCollective(NamedTuple):
    """A question under --check-collectives, whose answer is a Collective that was made unasked.

    If the rank has yet to make that call, the answer is empty, and the rank will ask before it.
    """

    group: str
    members: tuple[int, ...]
    on_gpu: bool
    number: int


class GetUsage(NamedTuple):
    """A question, whose answer is Usage."""


class ReadFrame(NamedTuple):
    """A question to a rank that waits in a collective, whose answer is FrameContents."""

    depth: int
    frame: Frame  # what the launcher saw at that depth
    expression: str | None = None  # None asks for the locals
    is_raw: bool = False  # a string is wanted without its quotes
    viewing: Viewing | None = None  # the value is wanted for PyCharm's data viewer


class DropStore(NamedTuple):
    """A question to the store's host, which closes the store before it answers."""


class Heartbeat(NamedTuple):
    """A question from `serve`, which shows the rank that `serve` is still there."""


class Farewell(NamedTuple):
    """`serve` is disconnecting the rank, which then trains on alone."""

    reason: str
