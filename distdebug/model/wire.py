"""The private channels' format: one JSON object a line, each with a `kind`.

A record from model/messages is sent as its class's name and its `fields`. A line with an `id` is a
question, and its answer has that number as `reply_to`. The handshake of `serve` and the control
socket must work across versions, so they use the same lines with plain keys instead.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from types import ModuleType
from typing import Any, Protocol

from distdebug.model.decoding import Malformed, decode

Json = dict[str, Any]
Message = tuple[Any, ...]

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
# A DAP event from a rank's debugpy: an autograd thread (`threadId`) is about to stop, and runs
# backward() for the thread `callerId`.
BACKWARD_THREAD_EVENT = "distdebugBackwardThread"
# Another such event: the thread `threadId` is about to stop at `position`. `labels` has text for
# frames by their ids, `folded` lists the frames to hide, and `coordinates` are the rank's.
MODULES_EVENT = "distdebugModules"
ACROSS_RANKS = "Across ranks"  # the DAP scope that the session adds to a rank's own scopes


class Reply(Protocol):
    """Answers one question. Does nothing if the received message was not a question."""

    def __call__(self, answer: Message | None = None, /) -> None: ...


class WireError(Exception):
    """The stream is not in this format, so nothing more can be read from it."""


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


def pack(message: Message | None, **numbers: Any) -> bytes:
    """`numbers` is `id` for a question, or `reply_to` for an answer, which can be None."""
    return encode(type(message).__name__, fields=message, **numbers)


def unpack(line: Json, expected: Collection[type[Any]]) -> Any:
    """The record in a line. Raises Malformed unless it is well formed and of an expected kind."""
    for kind in expected:
        if kind.__name__ == line["kind"]:
            return decode(kind, line.get("fields"))
    raise Malformed("no such message is expected here")


def kinds_in(module: ModuleType) -> list[type[Any]]:
    """The records that a module of model/messages defines."""
    return [k for k in vars(module).values() if getattr(k, "__module__", "") == module.__name__]


class Decoder:
    """Splits a stream of bytes into lines of JSON."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[Json]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > MAX_MESSAGE_BYTES:
            raise WireError(f"a message is over {MAX_MESSAGE_BYTES} bytes")
        try:
            messages = [json.loads(line) for line in lines]
        except (ValueError, RecursionError) as error:
            raise WireError("a message is not JSON") from error
        if not all(isinstance(m, dict) and isinstance(m.get("kind"), str) for m in messages):
            raise WireError("a message has no kind")
        return messages
