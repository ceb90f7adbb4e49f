"""Decides where a process belongs that claims a rank under `exec`. No I/O, no clock."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """What a process says of itself."""

    rank: int
    world_size: int
    store: str  # names where the job's ranks meet; empty if unknown
    is_in_init: bool = False  # inside init_process_group. If not, it only has a rank's variables


class Kin(enum.Enum):
    """What the holder of a rank is to the process that makes a claim."""

    UNRELATED = enum.auto()
    SAME = enum.auto()  # the process has called os.exec
    ANCESTOR = enum.auto()
    DESCENDANT = enum.auto()


class Holder(NamedTuple):
    """A process that has, or had, a rank in the current job."""

    claim: Claim
    is_alive: bool = True
    has_group: bool = False  # it has been through init_process_group
    has_failed: bool = False
    kin: Kin = Kin.UNRELATED
    uses_torch: bool = True


class Place(enum.Enum):
    """What becomes of a claim."""

    JOIN = enum.auto()  # the process enters the current job, in place of any holder of its rank
    NEW_JOB = enum.auto()  # the current job is over, and its living holders give up their ranks
    HELPER = enum.auto()  # the process is a rank's child, such as a checkpoint writer, and no rank
    UNPROVEN = enum.auto()  # the process may claim its rank again, in init_process_group
    BUSY = enum.auto()  # the process belongs to another job, and the current one still runs


def place(claim: Claim, holders: Sequence[Holder], is_open: bool) -> Place:
    """`is_open` is False once the current job has ended, or is being ended."""
    alive = [holder for holder in holders if holder.is_alive]
    if any(h.kin is Kin.ANCESTOR and h.has_group and h.claim.world_size > 1 for h in alive):
        return Place.HELPER
    own = next((holder for holder in holders if holder.claim.rank == claim.rank), None)
    are_peers = all(_are_peers(claim, holder) for holder in holders)
    if is_open and holders and are_peers:
        can_go_on = bool(alive) or len(holders) < claim.world_size
        # Without a store's name, only a living peer shows that the claim is for this job.
        if _gives_way(own, claim, can_go_on) if own else alive or claim.store:
            return Place.JOIN
    rivals = [h for h in alive if h.kin is Kin.UNRELATED and not _is_bystander(h, claim)]
    if not rivals:
        return Place.NEW_JOB
    is_unproven = not claim.is_in_init and are_peers and own in rivals
    return Place.UNPROVEN if is_unproven else Place.BUSY


def _are_peers(claim: Claim, holder: Holder) -> bool:
    stores = {claim.store, holder.claim.store} - {""}
    # A wrapper has its launcher's variables, but may give its child another store.
    is_same_store = len(stores) < 2 or (holder.kin is not Kin.UNRELATED and not holder.has_group)
    return claim.world_size == holder.claim.world_size and is_same_store


def _gives_way(holder: Holder, claim: Claim, can_go_on: bool) -> bool:
    """Whether a holder was only a wrapper or a preparing step, which had the rank's variables."""
    if holder.kin is Kin.SAME:
        return True
    if holder.is_alive:
        is_aside = holder.kin is not Kin.UNRELATED or _is_bystander(holder, claim)
    else:  # a script may tolerate a step's failure, or try the step again
        is_aside = can_go_on or not holder.has_failed
    return is_aside and not holder.has_group


def _is_bystander(holder: Holder, claim: Claim) -> bool:
    """Whether a holder, such as a log filter, has a weaker claim than the newcomer."""
    return claim.is_in_init and not holder.uses_torch
