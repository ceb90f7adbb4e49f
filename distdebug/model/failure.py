"""How a rank's script failed, and whether that was only the result of a peer's failure."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

# What gloo, the store and NCCL say when the other side has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer"
    r"|Connection was likely closed"
    r"|failed to recv, got 0 bytes"
    r"|remote process exited"
    r"|Socket (unexpectedly )?closed"
    r"|gloo.*(Broken pipe|Connection refused)"
    r"|^Broken pipe",
    re.IGNORECASE,
)
# An OSError with the same words comes from the script's own sockets, and is a cause.
_TORCH_ERROR = re.compile(r"(RuntimeError|Dist\w*Error)\b")


class Crash(NamedTuple):
    """An exception or an abort in a rank, as the rank describes it to the launcher."""

    summary: str
    traceback: str
    lost_peer: bool = False
    operation: str | None = None  # the operation in which the peer was lost
    peers: tuple[int, ...] | None = None  # the ranks in that operation
    # An older exception that was being handled at the time: the true cause, or a StopIteration.
    handling: str | None = None
    at: str = ""  # " (raised at train.py:41)", for the oldest error
    lost_at: str = ""  # the user's line on which the peer was lost
    is_mismatch: bool = False  # gloo has aborted the rank, on receiving more data than it expected
    is_workers_death: bool = False


def is_lost_peer(type_name: str, text: str) -> bool:
    return bool(_TORCH_ERROR.match(type_name) and _LOST_PEER.search(text[:4096]))


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
