"""Finds init_process_group calls that can never succeed together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from distdebug.model.snapshot import RendezvousArgs


def conflict(rank: int, calls: Mapping[int, RendezvousArgs], world_size: int) -> str | None:
    """Return why `rank`'s init_process_group cannot succeed, or None if it may.

    `calls` has the arguments of every rank that is in init_process_group now.
    """
    own = calls[rank]
    if not own.host_is_local:
        return (
            f"the script set MASTER_ADDR to {own.host}, which is not this machine; "
            "leave it as distdebug sets it"
        )
    if own.world_size > world_size and not own.has_children:
        return (
            f"the script set WORLD_SIZE to {own.world_size}, but the job has {world_size}; "
            f"leave it as distdebug sets it, or run with -n {own.world_size}"
        )
    if not 0 <= own.rank < own.world_size:
        return (
            f"the script joins as RANK {own.rank} with WORLD_SIZE {own.world_size}; "
            "leave both as distdebug sets them"
        )
    peers = {r: c for r, c in calls.items() if r != rank and c.attempt == own.attempt}
    for other, peer in peers.items():
        if peer.port == own.port and peer.rank == own.rank:
            return (
                f"the script set RANK to {own.rank} on both rank {min(rank, other)} and rank "
                f"{max(rank, other)}; leave it as distdebug sets it"
            )
        if peer.port == own.port and peer.world_size != own.world_size:
            return (
                f"the script set WORLD_SIZE to {own.world_size} here and to {peer.world_size} "
                f"on rank {other}; leave it as distdebug sets it"
            )
    everyone = [own, *peers.values()]
    at_port = Counter(c.port for c in everyone)
    if len(everyone) == world_size and not any(
        at_port[c.port] >= c.world_size or c.has_children for c in everyone
    ):
        ports = ", ".join(map(str, sorted(at_port)[:4]))
        return (
            f"the script set a different MASTER_PORT on different ranks ({ports}); "
            "leave it as distdebug sets it"
        )
    return None
