"""The private channels' format: one JSON object a line, each with a `kind`.

A message with an `id` is a question, and gets a `reply` with that id.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
CHANNEL_VARIABLE = "_DISTDEBUG_CHANNEL"
FORK_VARIABLE = "_DISTDEBUG_FORK"
JOIN_VARIABLE = "_DISTDEBUG_JOIN"
# Makes a rank dump its stack. Its default action is none, so it cannot end one that is exiting.
STACK_SIGNAL = "SIGURG"
BREAKPOINT_HOOK = "distdebug.rank.debugger.stops.breakpoint_hook"
# From a rank's debugpy: this thread of autograd's is stopping, and works for that caller.
BACKWARD_THREAD_EVENT = "distdebugBackwardThread"
# Who has started a rank: distdebug, the script, or another launcher.
LAUNCHED, SPAWNED, JOINED = "launched", "spawned", "joined"


class RankSetup(NamedTuple):
    """The first message to a rank."""

    rank: int
    world_size: int
    fault_fd: int
    job_folder: str | None
    lift_timeouts: bool
    loopback_only: bool
    eager: bool
    post_mortem: bool
    relays_input: bool
    check_collectives: bool
    emulates_gpus: bool
    shared_gpus: int  # how many the device numbers wrap round; 0 if they do not
    shares_ray: bool
    is_spare: bool
    watches_sources: bool
    origin: str = LAUNCHED


# What a rank's messages must hold, where the launcher keeps it for later.
_FIELDS: dict[str, dict[str, type]] = {
    "ballot": {"id": int, "number": int, "call": list},
    "collective": {"id": int, "call": list, "place": str, "number": list, "blocks": bool},
    "destroying": {"code": int, "is_fatal": bool},
    "dismissing": {"id": int, "pid": int},
    "ended": {"code": int},
    "enlist": {"id": int, "rank": int, "world_size": int},
    "errand": {"id": int, "number": int},
    "hold": {"id": int, "reason": str, "failure": bool},
    "input": {"id": int},
    "joining": {"id": int, "claim": list},
    "last_calls": {"path": str},
    "library": {"step": list},
    "linger": {"id": int},
    "notice": {"text": str},
    "ready": {"id": int, "pid": int},
    "reaped": {"id": int, "pid": int, "code": int},
    "reply": {"id": int},
    "source": {"file": str, "version": list},
    "spare": {"id": int},
}


def check_fields(message: Message) -> None:
    for name, kind in _FIELDS.get(message["kind"], {}).items():
        if type(message.get(name)) is not kind:
            raise ValueError(f"its {name} is no {kind.__name__}")


class WireError(Exception):
    pass


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[Message]:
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
