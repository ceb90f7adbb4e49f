"""Follows NaN and Inf into and out of collectives, sends and receives.

A rank tells the launcher of each call in which it has sent such a value. Its peers find the value
when they first read the result, and name the same call, so that the launcher can join the two.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from distdebug.model.calls import Call
from distdebug.model.messages.from_rank import SentNonFinite, TransfersChecked
from distdebug.model.non_finite import Transfer
from distdebug.rank.checks import nan_flow, nan_sites
from distdebug.rank.checks.nan_flow import Region
from distdebug.rank.core import backward, channel, frames, identity

_OWNERS = {
    "/torch/distributed/fsdp/": "FSDP",
    "/torch/distributed/_composable/fsdp/": "FSDP",
    "/torch/distributed/tensor/": "DTensor",
    "/torch/distributed/_tensor/": "DTensor",
    "/torch/distributed/algorithms/ddp_comm_hooks/": "DDP",
    "/torch/nn/parallel/distributed.py": "DDP",
}
_SAME_OPERATION = ("_into_tensor", "_tensor", "_coalesced", "_out", "_single")

_started: Counter[str] = Counter()
_checked: dict[str, int] = {}  # by series: the last call whose inputs are known


def forget() -> None:
    _started.clear()
    _checked.clear()


def begin(call: Call, is_c10d: bool, tag: object) -> Transfer:
    """Number a call as its other ranks do."""
    rank, name = identity.rank(), call.name
    series, senders = f"{call.group} {hash(call.members)}", call.members
    if not call.group:
        is_send = "send" in name
        senders = (rank,) if is_send else call.members if len(call.members) == 1 else ()
        series = f"{senders} to {call.members[0] if is_send else rank}, tag {tag or 0}"
        name = "send" if is_send else "recv"
    elif name in ("broadcast", "scatter") and call.root is not None:
        senders = (call.root,)
    for suffix in _SAME_OPERATION:
        name = name.replace(suffix, "")
    _started[series] += 1
    return Transfer(series, _started[series], _owner(is_c10d) + name, senders)


def _owner(is_c10d: bool) -> str:
    """`DDP's ` and the like. Only DDP calls a c10d operator from C++ in backward."""
    is_native = is_c10d and backward.is_in_engine()
    for frame in frames.outward(sys._getframe(1)):
        file = frame.f_code.co_filename
        if frames.is_users_file(file):
            return ""
        if frame.f_code.co_name == backward.ENGINE:
            break
        if owner := next((name for folder, name in _OWNERS.items() if folder in file), ""):
            return f"{owner}'s "
        is_native &= frames.is_ours(file)
    return "DDP's " if is_native else ""


def note_sent(transfer: Transfer, inputs: Sequence[Region]) -> None:
    if (span := nan_flow.worst(inputs)) is not None:
        channel.send(SentNonFinite(transfer, nan_sites.trace_of(span)))
    _checked[transfer.series] = transfer.number


def progress() -> TransfersChecked:
    return TransfersChecked(dict(_checked))


def sides(given: dict[str, Any], returned: Any, transfer: Transfer) -> tuple[list[Any], list[Any]]:
    """The arguments that a call sends, and those that it fills. `given` has them by name."""
    both = [given["tensors"]] if "tensors" in given else []
    sent = [value for name, value in given.items() if name.startswith("input") or name == "tensor"]
    filled = [value for name, value in given.items() if name.startswith("out")]
    if transfer.name.endswith("send"):
        return [*both, *sent], []
    is_sender = identity.rank() in transfer.senders and not transfer.name.endswith("recv")
    return [*both, *sent] if is_sender else [], [*both, *filled] or [returned]
