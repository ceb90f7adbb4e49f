"""Aligns the ranks' histories, and finds the first collective at which the ranks parted. No I/O.

Ranks are in step at a collective if all call it from the same site, for the same time. Healthy code
often pairs calls from different lines, so only what follows the last call in step can be a parting,
and a parting is evidence about a failure, never a reason to report one.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

from distdebug.diagnosis.graph import SAME_SIZE, can_end_early, family_of
from distdebug.model.history import BACKWARD, RECV, SEND, Call, History, Site
from distdebug.model.ranks import MAX_RANKS, group_ranks, parse_ranks

SIZES, THREADS, EXTRA, LEFT_OUT, OTHER = "sizes", "threads", "extra", "left out", "other"


class Made(NamedTuple):
    """A call with its site."""

    site: Site
    call: Call

    @property
    def size(self) -> object:
        """What all ranks' tensors must agree on, or None if they need not or it is unknown."""
        has_size = self.call.dtype and (
            family_of(self.site.operation) in SAME_SIZE or self.site.is_fsdp
        )
        return (math.prod(self.call.shape), self.call.dtype) if has_size else None


class Parting(NamedTuple):
    """The first difference in one group: `odd` ranks did not do as `others` did."""

    kind: str
    odd: tuple[int, ...]
    others: tuple[int, ...]
    theirs: Made | None  # the odd ranks' call; None if they have made none in this group
    usual: Made
    is_sure: bool  # whether the odd ranks are the ones at fault, and not just one of two sides


def find(
    histories: Mapping[int, History], passed: Set[int] = frozenset(), ended: Set[int] = frozenset()
) -> Parting | None:
    """The earliest parting in any group.

    A rank may lack a call only because it is late. That is not so for those that have `ended`, or
    for those that have `passed` on to other communication, in which they are stuck.
    """
    by_group: dict[object, dict[int, dict[int, Made]]] = {}
    for rank, history in histories.items():
        for call in history.calls:
            site = history.sites[call.site]
            if call.number and (group := _group_of(site)):
                numbered = by_group.setdefault(group, {})
                numbered.setdefault(call.number, {}).setdefault(rank, Made(site, call))
    aligner = _Aligner(histories, passed, ended)
    found = filter(None, (aligner.parting_in(numbered) for numbered in by_group.values()))
    return min(found, key=lambda parting: parting.usual.call.time_ns, default=None)


def totals(history: History) -> Counter[Site]:
    return Counter(dict(zip(history.sites, history.counts, strict=True)))


class _Aligner:
    """Holds what the search needs of each rank, whichever group it looks at."""

    def __init__(self, histories: Mapping[int, History], passed: Set[int], ended: Set[int]) -> None:
        self._histories = histories
        self._passed = passed
        self._ended = ended
        self._sites = {rank: set(history.sites) for rank, history in histories.items()}

    def parting_in(self, numbered: Mapping[int, Mapping[int, Made]]) -> Parting | None:
        numbers = sorted(numbered)
        some = next(iter(numbered[numbers[0]].values())).site
        members = sorted(parse_ranks(some.members, MAX_RANKS) & self._histories.keys())
        firsts = {r: next((n for n in numbers if r in numbered[n]), None) for r in members}
        last_in_step = max((n for n in numbers if _is_in_step(numbered[n], members)), default=0)
        earlier = [numbered[n] for n in numbers if n <= last_in_step]
        earlier = [calls for calls in earlier if len(calls) == len(members)]
        usual_pairs = {frozenset(made.site for made in calls.values()) for calls in earlier}
        for position, number in enumerate(numbers):
            calls = numbered[number]
            if number <= last_in_step:
                continue
            parting = self._difference(calls, usual_pairs, numbered, numbers[:position])
            absent = [
                r
                for r in members
                if r not in calls and self._has_passed(r, calls, firsts[r], number)
            ]
            if parting is None and absent:
                usual = next(iter(calls.values()))
                is_sure = len(absent) < len(calls)
                parting = Parting(LEFT_OUT, tuple(absent), tuple(calls), None, usual, is_sure)
            if parting is not None:
                return parting
        return None

    def _has_passed(
        self, rank: int, calls: Mapping[int, Made], first: int | None, number: int
    ) -> bool:
        """Whether a rank with no call of this number has really gone on without one."""
        history = self._histories[rank]
        group = _group_of(next(iter(calls.values())).site)
        made_in_all = sum(n for site, n in totals(history).items() if _group_of(site) == group)
        if max(first or 0, made_in_all) >= number:
            return False  # its history begins later
        if not history.has_native_calls and any(made.call.is_native for made in calls.values()):
            return False
        is_habit = any(made.site in self._sites[rank] for made in calls.values())
        return rank in self._ended or (rank in self._passed and is_habit)

    def _difference(
        self,
        calls: Mapping[int, Made],
        usual_pairs: Set[frozenset[Site]],
        numbered: Mapping[int, Mapping[int, Made]],
        before: list[int],
    ) -> Parting | None:
        sides = sorted(group_ranks({r: m.site for r, m in calls.items()}).values(), key=len)
        others = sides[-1]
        if frozenset(made.site for made in calls.values()) not in usual_pairs:
            for odd in sides[:-1]:
                if not self._is_healthy_pair(calls, odd, others, usual_pairs, numbered):
                    return self._blame(calls, odd, others, numbered, before)
        sized = {rank: made.size for rank, made in calls.items() if made.size}
        if len(by_size := sorted(group_ranks(sized).values(), key=len)) > 1:
            odd, others = by_size[0], by_size[-1]
            both = (calls[odd[0]], calls[others[0]])
            return Parting(SIZES, tuple(odd), tuple(others), *both, len(odd) < len(others))
        return None

    def _is_healthy_pair(
        self,
        calls: Mapping[int, Made],
        ones: list[int],
        others: list[int],
        usual_pairs: Set[frozenset[Site]],
        numbered: Mapping[int, Mapping[int, Made]],
    ) -> bool:
        """Whether two sites are made for each other, as in `if rank == 0: ... else: ...`."""
        one, other = calls[ones[0]].site, calls[others[0]].site
        if {one} in usual_pairs or {other} in usual_pairs:
            return False  # all ranks have called that site together
        if family_of(one.operation) != family_of(other.operation) or one.thread != other.thread:
            return False
        shared = (
            any(one in self._sites[rank] for rank in others),
            any(other in self._sites[rank] for rank in ones),
        )
        # Ranks may take turns at being the root, and so each use both sites.
        takes_turns = can_end_early(one.operation) and one.module == other.module
        return not any(shared) or (
            takes_turns and any(self._is_for_roots(site, numbered) for site in (one, other))
        )

    def _is_for_roots(self, site: Site, numbered: Mapping[int, Mapping[int, Made]]) -> bool:
        """Whether several ranks have called from this site, but each time only one of them."""
        at_once = (sum(made.site == site for made in calls.values()) for calls in numbered.values())
        return max(at_once) == 1 and sum(site in own for own in self._sites.values()) > 1

    def _blame(
        self,
        calls: Mapping[int, Made],
        odd: list[int],
        others: list[int],
        numbered: Mapping[int, Mapping[int, Made]],
        before: list[int],
    ) -> Parting:
        """Decide which side has strayed, and whether it has added a call or left one out."""
        is_sure = len(odd) < len(others)
        if not is_sure:
            sides = [(odd, others), (others, odd)]
            strayed = [(a, b) for a, b in sides if self._has_added(calls, a[0], b[0])] or [
                (a, b)
                for a, b in sides
                if _is_habit(numbered, before, b[0], calls[b[0]].site, a[0])
            ]
            is_sure = len(strayed) == 1
            odd, others = strayed[0] if is_sure else sides[0]
        theirs, usual = calls[odd[0]], calls[others[0]]
        if theirs.site.thread != usual.site.thread:
            kind, is_sure = THREADS, False
        elif self._has_added(calls, odd[0], others[0]):
            kind = EXTRA
        elif usual.site in self._sites[odd[0]] or theirs.site in self._sites[others[0]]:
            kind = LEFT_OUT
        else:
            kind = OTHER
        return Parting(kind, tuple(odd), tuple(others), theirs, usual, is_sure)

    def _has_added(self, calls: Mapping[int, Made], rank: int, other: int) -> bool:
        """Whether `rank` makes a call that `other` never does, and only then the one of `other`."""
        history, own, usual = self._histories[rank], calls[rank], calls[other]
        return own.site not in self._sites[other] and any(
            history.sites[call.site] == usual.site and call.total == usual.call.total
            for call in history.calls
            if call.time_ns > own.call.time_ns
        )


def _group_of(site: Site) -> tuple[str, str, int] | None:
    """The group in which a site's calls are numbered, if they are collectives."""
    is_collective = site.operation not in (SEND, RECV, BACKWARD)
    return (site.group, site.members, site.generation) if is_collective else None


def _is_in_step(calls: Mapping[int, Made], members: list[int]) -> bool:
    identities = {(made.site, made.call.total, made.size) for made in calls.values()}
    is_counted = all(made.call.total for made in calls.values())
    return len(identities) == 1 and is_counted and len(calls) == len(members)


def _is_habit(
    numbered: Mapping[int, Mapping[int, Made]], before: list[int], rank: int, site: Site, other: int
) -> bool:
    """Whether `site` has followed the previous call every time so far, on both ranks."""
    habits = set()
    for each in (rank, other):
        sites = [numbered[number][each].site for number in before if each in numbered[number]]
        habits |= {after for prior, after in itertools.pairwise(sites) if prior == sites[-1]}
    return habits == {site}
