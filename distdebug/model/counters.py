"""Names for the counts that pair up one rank's operations with its peers'.

A rank's Nth operation under a counter pairs with the Nth under the matching counter of each peer.

    0                   collectives of group 0 on the CPU
    0/gpu               collectives of group 0 on the GPU, which NCCL counts apart
    send 1>2 0/gpu 0    a lane: sends from rank 1 to rank 2, in that group and with tag 0
    lanes 0/gpu         present if the rank counts all of that group's lanes
    destroy:0           calls of destroy_process_group that cover group 0
"""

from __future__ import annotations

from collections.abc import Mapping

_GPU, _DESTROY = "/gpu", "destroy:"
_DIRECTIONS = ("send ", "recv ")


def of_group(group: str, on_gpu: bool) -> str:
    return group + _GPU if on_gpu else group


def of_destroying(group: str) -> str:
    return _DESTROY + group


def of_lanes(group_counter: str) -> str:
    return f"lanes {group_counter}"


def lane(direction: str, rank: int, peer: int, group_counter: str, tag: int) -> str:
    """One end of the transfers that pair up in order. `direction` is send or recv."""
    sender, receiver = (rank, peer) if direction == "send" else (peer, rank)
    return f"{direction} {sender}>{receiver} {group_counter} {tag}"


def at_peer(counter: str) -> str:
    """The peer's counter that matches this one."""
    if not counter.startswith(_DIRECTIONS):
        return counter
    return ("recv" if counter.startswith("send") else "send") + counter[4:]


def has_matched(
    counter: str, number: int | None, issued: Mapping[str, int], is_final: bool = False
) -> bool | None:
    """Whether a peer with these counts has started its side of an operation; None if unknown.

    The final counts of a rank that has ended leave out the counters that it never used.
    """
    if counter.startswith(_DIRECTIONS):
        is_counted = of_lanes(counter.split(" ", 2)[2].rpartition(" ")[0]) in issued
    else:
        is_counted = counter in issued or counter.startswith(_DESTROY)
    if number is None or not (is_counted or is_final):
        return None
    return issued.get(at_peer(counter), 0) >= number
