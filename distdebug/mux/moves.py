"""Turns the stepping rules' moves into requests to debugpy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from distdebug.model.process_id import ProcessId
from distdebug.mux.stepping.effects import RUN_TO_COMMUNICATION, STEP_INTO_TARGET, Move, ThreadKey
from distdebug.mux.target.link import RankLink, Reply

_ADVANCE = "__import__('importlib').import_module('distdebug.rank.debugger.advance')"
_numbers = itertools.count()  # shared by all sessions: ranks remember cancelled numbers


class Mover:
    """Owns the moves in progress: advances, and pauses that wait for a thread to resume."""

    def __init__(self, links: Mapping[ProcessId, RankLink]) -> None:
        self._links = links
        self._top_frames: dict[ThreadKey, int | None] = {}  # of threads that are still in a stop
        self._pause_when_running: set[ThreadKey] = set()
        self._advancing: dict[ThreadKey, int] = {}
        self._listing_targets: dict[ThreadKey, Reply] = {}
        self.step_target = ""  # the label of the call that a step into a target enters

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
        if command != "pause":
            self._listing_targets.pop(thread, None)
        if command == "pause" and link.is_in_stop(thread):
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
            self._step_into_target(thread, link)
        else:
            link.request(command, arguments)

    def _step_into_target(self, thread: ThreadKey, link: RankLink) -> None:
        """debugpy accepts only a target that it has just listed for that very thread."""

        def step(listed: Reply) -> None:
            if self._listing_targets.get(thread) is listed:  # else another move has come since
                targets = (listed.result().get("body") or {}).get("targets") or ()
                same = [{"targetId": each["id"]} for each in targets if each["label"] == wanted]
                link.request("stepIn", {"threadId": link.id_of(thread), **(same or [{}])[0]})

        wanted, frame = self.step_target, self._top_frames.get(thread) or 0
        reply = self._listing_targets[thread] = link.request("stepInTargets", {"frameId": frame})
        reply.add_done_callback(step)

    def close(self) -> None:
        """Cancel the advances, or the next editor would get a stop that it did not ask for."""
        for thread in list(self._advancing):
            self._cancel_advance(thread)

    def _cancel_advance(self, thread: ThreadKey) -> None:
        number, link = self._advancing.pop(thread, None), self._links.get(thread.process)
        if number is not None and link is not None:
            link.request("evaluate", {"expression": f"{_ADVANCE}.cancel({number})"})
