"""The messages between the launcher and the guardian. None is a question."""

from typing import NamedTuple


class RankCommand(NamedTuple):
    """How to start one rank."""

    argv: list[str]
    env: dict[str, str]  # on top of the shared environment
    descriptors: list[int]  # stdout, stderr, and then the descriptors that the rank inherits
    reads_stdin: bool


class Start(NamedTuple):
    """Start the ranks."""

    run_id: str
    folder: str | None  # to be removed if the launcher is killed
    env: dict[str, str]
    open_files: int
    ranks: list[RankCommand]
    fork: list[str]  # if not empty, import these modules once and fork the ranks
    # The guardian starts in the launcher's process group, and leaves its one "rank" there.
    shares_terminal: bool = False


class Tell(NamedTuple):
    """Signal these processes. From then on, the only signal that they get is SIGKILL."""

    pids: list[int]
    signal: int | None  # None if someone else sends it


class TellGroup(NamedTuple):
    """As Tell, for the process group of the command of `exec`."""

    signal: int
    ranks: list[int]  # if there are any, tell only these and their ancestors, and so not a `tee`


class End(NamedTuple):
    """Send SIGTERM to all that have not been told, and kill all that is left after `seconds`."""

    seconds: float


class PassOn(NamedTuple):
    """Signal each rank's process group, and do no more."""

    signal: int


class RemoveIfKilled(NamedTuple):
    """Remove this file if the launcher is killed, unless it has been replaced by then."""

    file: str
    version: list[int]


class Release(NamedTuple):
    """Leave the ranks' children running."""


class Dismiss(NamedTuple):
    """Tells the guardian to exit."""


class Exited(NamedTuple):
    """From the guardian: a rank's process has exited."""

    rank: int
    code: int


class Failed(NamedTuple):
    """From the guardian: the ranks could not be started."""

    reason: str


class Empty(NamedTuple):
    """From the guardian: no process of the run is left."""
