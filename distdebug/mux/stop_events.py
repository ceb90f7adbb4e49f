"""Turns the stops of many threads into the events that one kind of client can handle. No I/O.

VS Code and the prompt track each thread separately. Other clients have one state for the whole
session: JetBrains' queues a second stop and shows it in place of the next Resume, and nvim-dap
resumes it. These get one stop at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distdebug.dap.framing import Json
from distdebug.mux.stepping.effects import Stop

_TRACK_EACH_THREAD = ("vscode", "distdebug")  # code-server and VS Code's forks also say "vscode"

Event = tuple[str, Json]


class Shown(NamedTuple):
    """A stop that the stepping rules want shown, under the client's id for its thread."""

    thread: int
    stop: Stop
    focus: bool


class EachStop:
    """Reports every thread's stop and resumption as it comes."""

    is_all_or_nothing = False

    @property
    def is_suspended(self) -> bool:
        """Whether the client regards the whole session as stopped."""
        return False

    def stopped(self, stops: Sequence[Shown], is_stepping: bool) -> list[Event]:
        """`stops` are shown together, the focused one first."""
        return [_stopped(shown, all_threads=False) for shown in stops]

    def running(self, thread: int) -> list[Event]:
        return [("continued", {"threadId": thread, "allThreadsContinued": False})]

    def resumed(self) -> list[Event]:
        """A step or Continue has been accepted, or the run has ended."""
        return []

    def refused(self, reason: str) -> list[Event]:
        """A step, Continue or Pause has been refused."""
        return []

    def thread_changed(self, thread: int, reason: str) -> list[Event]:
        return [("thread", {"reason": reason, "threadId": thread})]


class OneStop(EachStop):
    """Reports the focused thread's stop as a stop of all threads.

    Between a `stopped` and the next `continued`, it sends no other `stopped` and no `thread`.
    """

    is_all_or_nothing = True

    def __init__(self, can_invalidate: bool) -> None:
        self._can_invalidate = can_invalidate
        self._current: Shown | None = None
        self._thread_changes: dict[int, str] = {}  # each thread's latest, while suspended

    @property
    def is_suspended(self) -> bool:
        return self._current is not None

    def stopped(self, stops: Sequence[Shown], is_stepping: bool) -> list[Event]:
        for shown in stops:
            if self._current is None:
                is_due = not is_stepping
            else:
                # The current thread stops again when it leaves a collective in which it was paused.
                is_due = shown.thread == self._current.thread or shown.stop.reason == "goto"
            if shown.focus or is_due:
                return self._suspend(shown)
        if self._current is None or not self._can_invalidate:
            return []
        return [("invalidated", {"areas": ["stacks"], "threadId": late.thread}) for late in stops]

    def running(self, thread: int) -> list[Event]:
        return self.resumed() if self._current and self._current.thread == thread else []

    def resumed(self) -> list[Event]:
        events = self._leave_stop()
        changes, self._thread_changes = self._thread_changes, {}
        for thread, reason in changes.items():
            events += self.thread_changed(thread, reason)
        return events

    def refused(self, reason: str) -> list[Event]:
        """Such a client may hide the refusal, and assume that the job runs. So stop it again."""
        said: Event = ("output", {"category": "console", "output": f"distdebug: {reason}\n"})
        return [said, *(self._suspend(self._current) if self._current else ())]

    def thread_changed(self, thread: int, reason: str) -> list[Event]:
        if self._current is None:
            return super().thread_changed(thread, reason)
        self._thread_changes[thread] = reason
        return []

    def _suspend(self, shown: Shown) -> list[Event]:
        events = self._leave_stop()
        self._current = shown._replace(focus=True)
        return [*events, _stopped(self._current, all_threads=True)]

    def _leave_stop(self) -> list[Event]:
        left, self._current = self._current, None
        if left is None:
            return []
        return [("continued", {"threadId": left.thread, "allThreadsContinued": True})]


def tracks_each_thread(abilities: Json) -> bool:
    """`abilities` are the arguments of the client's `initialize` request."""
    return not abilities.get("clientID") or abilities["clientID"] in _TRACK_EACH_THREAD


def for_client(abilities: Json) -> EachStop:
    if tracks_each_thread(abilities):
        return EachStop()
    return OneStop(can_invalidate=bool(abilities.get("supportsInvalidatedEvent")))


def _stopped(shown: Shown, all_threads: bool) -> Event:
    return "stopped", {
        "reason": shown.stop.reason,
        "threadId": shown.thread,
        "allThreadsStopped": all_threads,
        "preserveFocusHint": not shown.focus,
        **shown.stop.details,
    }
