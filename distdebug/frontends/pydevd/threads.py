"""Follows what PyCharm believes about the threads, and words each change so that it acts on it.

PyCharm ignores a stop of a thread that it believes stopped. While it shows one stop, it queues a
breakpoint's stop for the next Resume, lists a pause without showing it, and shows any other stop at
once. No I/O.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from distdebug.dap.framing import Json
from distdebug.frontends.pydevd import replies
from distdebug.frontends.pydevd.replies import Event

_REASONS = {
    "breakpoint": replies.BREAKPOINT,
    "exception": replies.EXCEPTION,
    "goto": replies.JUMP,
    "pause": replies.PAUSE,
}


class _Burst:
    """One key press, for which PyCharm sends a command per thread, in any order and at any pace."""

    def __init__(self) -> None:
        self.awaited: set[str] = set()

    def begins_with(self, thread: str, threads: Iterable[str]) -> bool:
        is_first = thread not in self.awaited
        self.awaited = set(threads if is_first else self.awaited) - {thread}
        return is_first


class Threads:
    """Owns the threads that PyCharm has been told of: their names, and which are stopped."""

    def __init__(self) -> None:
        self._announced: dict[str, str] = {}
        self._names: Mapping[str, str] = {}
        self._stopped: set[str] = set()
        # Stops without the focus, by thread. One would take the view if it came before the focus.
        self._held_back: dict[str, list[Json]] = {}
        self._is_suspended = False  # PyCharm shows a stop, and offers Resume
        self._resumes, self._pauses = _Burst(), _Burst()
        self._has_cursor_breakpoint = False
        self._is_running_to_cursor = False

    def is_stopped(self, thread: str) -> bool:
        return thread in self._stopped

    def name_of(self, thread: str) -> str:
        return self._names.get(thread, "a thread")

    def needs_listing(self, thread: str) -> bool:
        """Whether a thread is new, or has a state in its name that a stop would outdate."""
        return thread not in self._names or self._names[thread].endswith(")")

    # What the session reports

    def listed(self, names: Mapping[str, str]) -> list[Event]:
        self._names = names
        ended = [thread for thread in self._announced if thread not in names]
        events = [event for thread in ended for event in self.running(thread)]
        for thread in ended:
            del self._announced[thread]
            events.append(Event(replies.THREAD_ENDED, thread))
        return events + [event for thread in names for event in self._announce(thread)]

    def running(self, thread: str) -> list[Event]:
        self._held_back.pop(thread, None)
        if thread not in self._stopped:
            return []
        self._stopped.remove(thread)
        return [Event(replies.RUNNING, f"{thread}\t{replies.RUNNING}"), *self._announce(thread)]

    def all_running(self) -> list[Event]:
        self._held_back.clear()
        return [event for thread in sorted(self._stopped) for event in self.running(thread)]

    def stopped(
        self,
        thread: str,
        why: str,
        has_focus: bool,
        frames: list[Json],
        message: str | None,
        may_resume: bool = False,
    ) -> list[Event]:
        """`why` is DAP's reason. `message` is a logged value, or an exception breakpoint's id.

        `may_resume` is for a breakpoint that does not suspend, at which PyCharm resumes at once.
        """
        reason = _REASONS.get(why, replies.STEP)
        if not (has_focus or reason == replies.JUMP):
            self._held_back[thread] = frames
            return self.show_held_back() if self._is_suspended else []
        if self._is_suspended and reason in (replies.BREAKPOINT, replies.PAUSE):
            reason = replies.STEP
        will_resume = may_resume and reason == replies.BREAKPOINT and not self._is_running_to_cursor
        if self._is_running_to_cursor:  # that was a single command, and no burst
            self._resumes.awaited, self._is_running_to_cursor = set(), False
        events = self._stop(thread, reason, frames, message)
        self._is_suspended = not will_resume
        return events if will_resume else events + self.show_held_back()

    def show_held_back(self) -> list[Event]:
        """List the stops without the focus. If PyCharm shows no stop yet, it shows the first."""
        self._is_suspended |= bool(self._held_back)
        held = list(self._held_back.items())
        return [e for thread, frames in held for e in self._stop(thread, replies.PAUSE, frames)]

    def _stop(
        self, thread: str, reason: int, frames: list[Json], message: str | None = None
    ) -> list[Event]:
        events = self.running(thread)
        if thread not in self._announced:
            return events
        self._stopped.add(thread)
        return [*events, replies.stopped(thread, reason, frames, message)]

    def _announce(self, thread: str) -> list[Event]:
        """PyCharm renames a thread that is announced again, but forgets that it is stopped."""
        name = self._names.get(thread)
        if name is None or name == self._announced.get(thread) or thread in self._stopped:
            return []
        self._announced[thread] = name
        return [replies.thread_started(thread, name)]

    # What PyCharm sends

    def note_cursor_breakpoint(self) -> None:
        """A breakpoint that neither suspends nor logs has come: Run to Cursor begins so."""
        self._has_cursor_breakpoint = self._is_suspended

    def resume(self, thread: str) -> bool:
        """Return whether the job is to continue. It does so once for each press of Resume."""
        if thread not in self._announced:
            return False
        if self._has_cursor_breakpoint:
            self._resumes.awaited, self._is_running_to_cursor = set(), True
        is_first = self._resumes.begins_with(thread, self._announced)
        if is_first:
            self.note_move()
        return is_first

    def pause(self, thread: str) -> bool:
        """Return whether the job is to pause. It does so once for each press of Pause."""
        is_stopped = self._is_suspended and thread in self._stopped
        return (
            thread in self._announced
            and not is_stopped
            and self._pauses.begins_with(thread, self._announced)
        )

    def note_move(self) -> None:
        self._is_suspended = self._has_cursor_breakpoint = False
        self._pauses.awaited = set()
