"""The DAP link to one rank's debugpy. debugpy's private handshake is in this file alone."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
from collections.abc import Callable

from distdebug.dap.channel import Channel
from distdebug.dap.framing import FramingError, Json
from distdebug.model.handshake import RankInfo
from distdebug.model.process_id import ProcessId
from distdebug.model.wire import BACKWARD_THREAD_EVENT, MODULES_EVENT
from distdebug.mux.stepping.effects import MAIN, ThreadKey

DEADLINE_SECONDS = 30.0
_MAX_RANK_FRAME_BYTES = 256 * 1024 * 1024

Reply = asyncio.Future[Json]


class Refusal(Exception):
    """A request that cannot be met. The message is for the user."""


class NoAnswer(Refusal):
    """A rank has not answered by the deadline."""


def debugpy_file() -> str:
    spec = importlib.util.find_spec("debugpy")
    return spec.origin or "" if spec else ""


class RankLink:
    """Owns the connection to one process's debugpy, which serves one session after another."""

    def __init__(self, channel: Channel) -> None:
        self.process, self.local_rank = ProcessId.of_rank(0), 0  # both are set by `open`
        self._is_open = False
        self._channel = channel
        self._main_thread = 1
        self._replies: dict[int, Reply] = {}
        self._on_event: Callable[[RankLink, str, Json], None] | None = None
        self._callers: dict[int, int] = {}  # by autograd thread: the caller of backward()
        # Each stopped thread's `stopped` event, for a session that takes over.
        self.stops: dict[int, Json] = {}
        self._in_stop: set[int] = set()  # also those that an ended session has told to resume
        self.can_remove_breakpoints = False  # one by one, and not only all of a file's
        self._modules: dict[int, Json] = {}  # by thread: the MODULES_EVENT of its latest stop
        self.reading = asyncio.create_task(self._read())

    @property
    def rank(self) -> int:
        return ThreadKey(self.process).rank

    @property
    def main_key(self) -> ThreadKey:
        """Only a rank has a MAIN thread. A worker's main thread counts as another of its rank's."""
        return ThreadKey(self.process, self._main_thread if self.process.is_worker else MAIN)

    async def ask_for_token(self) -> object:
        """The token that the launcher gave this debugger's process, if it is one of the job's."""
        body = await self.call("pydevdAuthorize", {"debugServerAccessToken": None})
        return body.get("clientAccessToken")

    async def open(self, process: ProcessId, info: RankInfo | None) -> None:
        """Accept this connection as `process`'s debugger, and let debugpy.connect() return."""
        self.process, self._is_open = process, True
        self.local_rank = info.local_rank if info else self.rank
        self._channel.name = f"the debugger of {process.label}"
        self._channel.allow_frames_up_to(_MAX_RANK_FRAME_BYTES)
        self._initialize({})
        threads = (await self.call("threads", {}))["threads"]
        named = [thread for thread in threads if info and thread["name"] == info.thread]
        for main in (named or threads)[:1]:
            self._main_thread = main["id"]
        self.request("configurationDone", {})
        await self.result(self.end())

    def begin(self, settings: Json, on_event: Callable[[RankLink, str, Json], None]) -> Reply:
        """Open an editor's session. Breakpoints can follow at once: debugpy answers in order."""
        self._on_event = on_event
        # Report each thread's stop separately, or debugpy suspends the others with no event.
        self.request("setDebuggerProperty", {"multiThreadsSingleNotification": False})
        reply = self._initialize(settings)
        self.request("configurationDone", {})
        return reply

    def configure(self, settings: Json) -> Reply:
        return self.request("attach", {**settings, "steppingResumesAllThreads": False})

    def hand_over(self) -> None:
        """Leave stopped threads as they are, for the next session."""
        self._on_event = lambda *_: None

    def end(self) -> Reply:
        """Close an editor's session: remove its breakpoints and resume the rank."""
        self._on_event = None
        self.stops.clear()
        self.request("setFunctionBreakpoints", {"breakpoints": []})  # `disconnect` keeps these
        return self.request("disconnect", {"terminateDebuggee": False})

    def request(self, command: str, arguments: Json) -> Reply:
        reply: Reply = asyncio.get_running_loop().create_future()
        if self.reading.done():
            reply.set_result(self._ended())
        else:
            self._replies[self._channel.request(command, arguments)] = reply
        return reply

    async def result(self, reply: Reply, deadline: float = DEADLINE_SECONDS) -> Json:
        if not (await asyncio.wait([reply], timeout=deadline))[0]:
            raise NoAnswer(f"{self.process.label} did not answer in {deadline:g} s")
        response = reply.result()
        if not response.get("success"):
            raise Refusal(str(response.get("message") or "the request failed"))
        return dict(response.get("body") or {})

    async def call(self, command: str, arguments: Json, deadline: float = DEADLINE_SECONDS) -> Json:
        return await self.result(self.request(command, arguments), deadline)

    def key_of(self, thread_id: int) -> ThreadKey:
        """One of autograd's threads counts as the thread that has called backward()."""
        thread_id = self._callers.get(thread_id, thread_id)
        return (
            self.main_key if thread_id == self._main_thread else ThreadKey(self.process, thread_id)
        )

    def id_of(self, thread: ThreadKey) -> int:
        """debugpy's id for a key. If an autograd thread is stopped under that key, its id."""
        stopped = (number for number in self.stops if self.key_of(number) == thread)
        return next(stopped, self._main_thread if thread.id == MAIN else thread.id)

    def is_in_stop(self, thread: ThreadKey) -> bool:
        """A thread that has been told to resume is in its stop until debugpy says `continued`."""
        return thread in map(self.key_of, self._in_stop)

    def modules_of(self, thread: ThreadKey) -> Json:
        """What the rank has said of a stopped thread's modules. Empty if it could not tell."""
        return self._modules.get(self.id_of(thread), {})

    def works_for_another(self, thread_id: int) -> bool:
        return thread_id in self._callers

    def close(self) -> None:
        self._channel.close()
        self.reading.cancel()  # a forked child may hold the socket open

    def _initialize(self, settings: Json) -> Reply:
        self.request("initialize", {"adapterID": "debugpy"})
        return self.configure(settings)

    def _ended(self) -> Json:
        return {"success": False, "message": f"{self.process.label} has ended"}

    async def _read(self) -> None:
        try:
            with contextlib.suppress(FramingError):
                while (message := await self._channel.receive()) is not None:
                    self._dispatch(message)
        finally:
            self._channel.close()
            while self._replies:
                self._replies.popitem()[1].set_result(self._ended())

    def _dispatch(self, message: Json) -> None:
        number, body = message.get("request_seq"), message.get("body")
        if isinstance(number, int) and number in self._replies:
            self._replies.pop(number).set_result(message)
        elif message.get("type") == "event" and isinstance(body, dict) and self._is_open:
            if message["event"] == BACKWARD_THREAD_EVENT:
                self._callers[body["threadId"]] = body["callerId"]
            elif message["event"] == MODULES_EVENT:
                self._modules[body["threadId"]] = body
            elif message["event"] == "stopped":
                self._in_stop.add(body["threadId"])
            elif message["event"] == "continued":
                self._in_stop.discard(body["threadId"])
                self.stops.pop(body["threadId"], None)
            if self._on_event is not None:
                if message["event"] == "stopped":
                    self.stops[body["threadId"]] = body
                self._on_event(self, message["event"], body)
            elif message["event"] == "stopped":  # the thread stopped just as the editor left
                self.request("continue", {"threadId": body["threadId"]})
