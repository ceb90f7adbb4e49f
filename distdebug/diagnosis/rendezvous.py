"""Finds init_process_group calls that can never succeed together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from distdebug.model.snapshot import RendezvousArgs


def conflict(rank: int, claims: Mapping[int, RendezvousArgs], world_size: int) -> str | None:
    """Why the claim of `rank` cannot work, given those of the ranks that are joining now."""
    claim = claims[rank]
    if not claim.host_is_local:
        return (
            f"the script set MASTER_ADDR to {claim.host}, which is not this machine; "
            "leave it as distdebug sets it"
        )
    if claim.world_size > world_size and not claim.has_children:
        return (
            f"the script set WORLD_SIZE to {claim.world_size}, but the job has {world_size}; "
            f"leave it as distdebug sets it, or run with -n {claim.world_size}"
        )
    if not 0 <= claim.rank < claim.world_size:
        return (
            f"the script joins as RANK {claim.rank} with WORLD_SIZE {claim.world_size}; "
            "leave both as distdebug sets them"
        )
    rivals = {r: c for r, c in claims.items() if r != rank and c.attempt == claim.attempt}
    for other, rival in rivals.items():
        if rival.port == claim.port and rival.rank == claim.rank:
            return (
                f"the script set RANK to {claim.rank} on both rank {min(rank, other)} and rank "
                f"{max(rank, other)}; leave it as distdebug sets it"
            )
        if rival.port == claim.port and rival.world_size != claim.world_size:
            return (
                f"the script set WORLD_SIZE to {claim.world_size} here and to {rival.world_size} "
                f"on rank {other}; leave it as distdebug sets it"
            )
    everyone = [claim, *rivals.values()]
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
