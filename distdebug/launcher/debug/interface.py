"""What a job needs from whoever debugs it, and what that debugger needs from the job."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.launcher.debug.prompt_host import PromptHost
from distdebug.launcher.debug.workers import Workers
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.from_rank import (
    DebuggerFailed,
    DebuggerStarted,
    Hold,
    Ready,
)
from distdebug.model.wire import Reply

if TYPE_CHECKING:
    from distdebug.mux.session import Session

EDITOR_GRACE_SECONDS = 0.5  # under PyCharm's debugger, Stop kills the whole process tree after 1 s

# Connects the editor whose debugger runs the launcher to the session, until either has gone. It
# gets its end of a DAP connection, and a way to print a line.
FrontEnd = Callable[[Channel, Callable[[str], None]], Awaitable[None]]


class ControlledJob(Protocol):
    """The job, as its debugger controls it."""

    def terminate(self) -> None: ...

    def restart(self, at_origin: bool) -> None:
        """Raises UsageError if the job cannot be rerun."""

    async def status(self, history: int = 0) -> Json: ...

    def is_ending(self) -> bool:
        """Whether the current run is ending, because the job is over or is to be rerun."""


class Debugging(Protocol):
    """A job's debugger: distdebug's own session, or one that the launcher is running under.

    The default methods do nothing, which suits an external debugger.
    """

    grace_seconds: float  # how long the ranks may take to end after SIGTERM

    @property
    def session(self) -> Session | None:
        return None

    @property
    def prompt_host(self) -> PromptHost | None:
        return None

    @property
    def workers(self) -> Workers | None:
        """What debugs the run's DataLoader workers, if they are debugged."""
        return None

    @property
    def has_client(self) -> bool:
        """Whether an editor or a prompt is attached, so that a rank could stop."""

    @property
    def stopped_ranks(self) -> set[int]:
        return set()

    @property
    def held_ranks(self) -> dict[int, str]:
        """The ranks that wait for the user, each with a reason unless it is at a stop."""
        return {}

    def will_debug(self, rank: int) -> bool:
        """Whether a rank will run the launcher's own debugpy, which its spare can then import."""
        return False

    # The job's life

    def reserve_port(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Take the editor port before any rank starts. Raises UsageError if it is in use."""
        return

    def announce(self) -> None:
        """Tell the user how to attach, or open the prompt."""

    def begin_run(self, table: ProcessTable) -> None: ...

    def end_run(self) -> None:
        """Close the connections to the run's debuggers."""
        return

    async def close(self, exit_code: int) -> None:
        """Tell the client that the job is over."""
        return

    # Processes

    def process_added(self, process: Process) -> None:
        """A rank has entered the table, possibly with a debugger from an earlier run."""
        return

    def process_set_aside(self, process: Process) -> None:
        """The script's first process stops being a rank, and may become one again."""
        return

    def process_ended(self, process: Process, how: str) -> None:
        """A rank can no longer be debugged. `how` is shown beside its thread."""
        return

    def handle_ready(self, process: Process, message: Ready, reply: Reply) -> None: ...

    def handle_hold(self, process: Process, message: Hold, reply: Reply) -> None: ...

    def handle_started(self, process: Process, message: DebuggerStarted, reply: Reply) -> None: ...

    def handle_failed(self, process: Process, message: DebuggerFailed, reply: Reply) -> None: ...

    # Clients

    def listen_for_all(self, port: int | None) -> str:
        """Open the editor port for `attach --listen`. Returns its address."""

    def check_is_free(self) -> None:
        """Raise UsageError if the prompt of `distdebug attach` cannot attach now."""

    async def serve_prompt(self, channel: Channel) -> None:
        """Serve the prompt of `attach`, once `check_is_free` has passed."""
        return

    def report_hang(self, headline: str) -> None:
        """A hang has just been reported on the screen."""
        return

    def notify_of_hang(self, kind: str) -> None:
        """Tell a prompt that a reported hang goes on, so that it does not wait for a stop."""
        return

    def notify_of_idleness(self) -> None:
        """Tell a prompt that --watch waits for a save, so that it does not wait for a stop."""
        return
