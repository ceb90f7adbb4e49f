"""Conversations with stopped threads, and the ballots of expressions that ranks run together.

debugpy only starts an errand. Orders and answers go over the probe channel, since debugpy keeps
every expression and result until the thread moves on.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Set
from typing import Any

from distdebug.dap.framing import Json
from distdebug.model.calls import Call
from distdebug.model.leaves import FRAME_CALL_MARK
from distdebug.model.wire import Message
from distdebug.mux.console.collective_guard import Answer, CollectiveGuard
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.link import DEADLINE_SECONDS, NoAnswer, RankLink, Refusal

_numbers = itertools.count()  # ranks outlive sessions


class FrameCall:
    def __init__(
        self, number: int, thread: ThreadKey, frame: int, link: RankLink, stepping: SteppingRules
    ) -> None:
        self.thread = thread
        self.frame = frame
        self._stepping = stepping
        self._stop = stepping.stops.get(thread)
        self._turn: asyncio.Future[tuple[Message, Answer]] = asyncio.Future()
        arguments = {"expression": f"None{FRAME_CALL_MARK}{number}", "context": "watch"}
        self.ending = link.request("evaluate", {**arguments, "frameId": frame})

    def hear(self, answer: Message, reply: Answer) -> None:
        self._turn.set_result((answer, reply))

    async def ask(self, do: str, deadline: float = DEADLINE_SECONDS, **fields: Any) -> Message:
        _, reply = await self._next_turn(DEADLINE_SECONDS)
        if self._stepping.stops.get(self.thread) is not self._stop:
            raise StaleId  # the user has stepped, and the thread cannot until we let it go
        self._turn = asyncio.Future()
        reply(order={"do": do, **fields})
        answer, _ = await self._next_turn(deadline)
        if "error" in answer:
            raise Refusal(answer["error"])
        return answer

    def close(self) -> None:
        if self._turn.done():
            self._turn.result()[1]()

    async def _next_turn(self, deadline: float) -> tuple[Message, Answer]:
        either: list[asyncio.Future[Any]] = [self._turn, self.ending]
        await asyncio.wait(either, timeout=deadline, return_when=asyncio.FIRST_COMPLETED)
        if self._turn.done():
            return self._turn.result()
        if self.ending.done():
            raise Refusal(str(self.ending.result().get("message") or "it is no longer stopped"))
        raise NoAnswer(f"no answer in {deadline:g} s")


class FrameCalls:
    def __init__(self, links: Mapping[int, RankLink], stepping: SteppingRules) -> None:
        self._links = links
        self._stepping = stepping
        self._errands: dict[int, FrameCall] = {}
        self._ballots: dict[int, CollectiveGuard] = {}
        # A thread serves one request at a time, so two that each need all ranks would deadlock.
        self.together = asyncio.Lock()

    @contextlib.contextmanager
    def running(self, frames: Mapping[ThreadKey, int]) -> Iterator[dict[int, FrameCall]]:
        """One errand in each of these frames, by rank."""
        started = {}
        try:
            for thread, frame in frames.items():
                if (link := self._links.get(thread.rank)) and thread in self._stepping.stops:
                    number = next(_numbers)
                    started[number] = FrameCall(number, thread, frame, link, self._stepping)
            self._errands.update(started)
            yield {errand.thread.rank: errand for errand in started.values()}
        finally:
            for number, errand in started.items():
                self._errands.pop(number, None)
                errand.close()

    def open_ballot(self, ranks: Set[int]) -> int:
        """Each of the ranks must then `leave_ballot`."""
        number = next(_numbers)
        if ranks:
            self._ballots[number] = CollectiveGuard(
                ranks, {key.rank for key in self._stepping.stops}
            )
        return number

    def leave_ballot(self, number: int, rank: int) -> None:
        if ballot := self._ballots.get(number):
            ballot.leave(rank)
            if ballot.is_over:
                del self._ballots[number]

    def answer_rank(self, rank: int, message: Json, reply: Answer) -> None:
        number = message["number"]
        if message["kind"] == "errand" and number in self._errands:
            self._errands[number].hear(message["answer"], reply)
        elif message["kind"] == "ballot" and number in self._ballots:
            call = Call.from_wire(message["call"])
            self._ballots[number].propose(rank, call, message["is_quiet"], message["count"], reply)
        else:
            reply()

    def close(self) -> None:
        while self._ballots:
            self._ballots.popitem()[1].cancel()
