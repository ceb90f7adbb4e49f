"""Turns the stepping rules' moves into requests to debugpy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from distdebug.model.process_id import ProcessId
from distdebug.mux.stepping.effects import RUN_TO_COMMUNICATION, STEP_INTO_TARGET, Move, ThreadKey
from distdebug.mux.target.link import RankLink

_ADVANCE = "__import__('importlib').import_module('distdebug.rank.debugger.advance')"
_numbers = itertools.count()  # shared by all sessions: ranks remember cancelled numbers


class Mover:
    """Owns the moves in progress: advances, and pauses that wait for a thread to resume."""

    def __init__(self, links: Mapping[ProcessId, RankLink]) -> None:
        self._links = links
        self._top_frames: dict[ThreadKey, int | None] = {}  # of threads that are still in a stop
        self._pause_when_running: set[ThreadKey] = set()
        self._advancing: dict[ThreadKey, int] = {}
        self.step_target: int | None = None

    def stopped(self, thread: ThreadKey, top_frame: int | None) -> None:
        self._top_frames[thread] = top_frame
        self._pause_when_running.discard(thread)

    def running(self, thread: ThreadKey) -> None:
        self._top_frames.pop(thread, None)
        if thread in self._pause_when_running:
            self.move(Move(thread, "pause"))

    def move(self, move: Move) -> None:
        thread, command = move.thread, move.command
        link = self._links[thread.process]
        arguments = {"threadId": link.id_of(thread)}
        self._pause_when_running.discard(thread)
        self._cancel_advance(thread)
        if command == "pause" and thread in self._top_frames:
            # The thread was told to resume and has not yet. A pause now would keep it stopped, with
            # no `stopped` event.
            self._pause_when_running.add(thread)
        elif command == RUN_TO_COMMUNICATION and (frame := self._top_frames.get(thread)):
            number = self._advancing[thread] = next(_numbers)
            link.request(
                "evaluate", {"expression": f"{_ADVANCE}.start({number})", "frameId": frame}
            )
        elif command in ("continue", RUN_TO_COMMUNICATION):
            link.request("continue", {**arguments, "singleThread": True})
        elif command == STEP_INTO_TARGET:
            link.request("stepIn", {**arguments, "targetId": self.step_target})
        else:
            link.request(command, arguments)

    def close(self) -> None:
        """Cancel the advances, or the next editor would get a stop that it did not ask for."""
        for thread in list(self._advancing):
            self._cancel_advance(thread)

    def _cancel_advance(self, thread: ThreadKey) -> None:
        number, link = self._advancing.pop(thread, None), self._links.get(thread.process)
        if number is not None and link is not None:
            link.request("evaluate", {"expression": f"{_ADVANCE}.cancel({number})"})
