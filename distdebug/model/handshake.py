"""How a rank and `serve` prove to each other that they hold the secret, without sending it.

    rank:  hello      its nonce
    serve: challenge  its nonce, and its proof
    rank:  claim      its proof, and who it is
    serve: welcome, or refused with a reason

A rank opens one such connection for each purpose. These lines must stay the same in every version,
so that two versions can tell the user that they differ.
"""

from __future__ import annotations

import hashlib
import hmac
import socket
from typing import NamedTuple

PROTOCOL = 9
MAX_LINE_BYTES = 4096
SERVE, RANK = "serve", "rank"
PROBE, FAULTS, DEBUGGER = "probe", "faults", "debugger"
LOST_AFTER_SECONDS = 6


class RankInfo(NamedTuple):
    """How a rank that distdebug has not started identifies itself."""

    rank: int
    local_rank: int
    world_size: int  # 0 if the rank cannot tell
    host: str
    pid: int
    thread: str  # the name of the thread that does the rank's work
    restarts_left: int
    is_worker: bool  # the rank is a framework's worker process, which normally ends by being killed


def proof(secret: str, prover: str, ranks_nonce: object, serves_nonce: object) -> str:
    text = ascii((prover, ranks_nonce, serves_nonce))
    return hmac.new(secret.encode(), text.encode(), hashlib.sha256).hexdigest()


def is_same(given: object, expected: str) -> bool:
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, expected)


def notice_loss(connection: socket.socket) -> None:
    """Turn on TCP keepalive, so that a lost machine is noticed within LOST_AFTER_SECONDS.

    The kernel answers for a process that is busy or stopped, so such a process is not taken for
    lost.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 2,
        "TCP_KEEPALIVE": 2,  # macOS's name for it
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": LOST_AFTER_SECONDS - 2,
        "TCP_USER_TIMEOUT": LOST_AFTER_SECONDS * 1000,
    }
    for name, value in settings.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
