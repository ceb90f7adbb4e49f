"""Says, from the ranks' histories, what has led to a hang, a mismatch or an early exit. No I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from distdebug.diagnosis import partings
from distdebug.diagnosis.graph import family_of
from distdebug.diagnosis.mismatch import minority
from distdebug.diagnosis.partings import Made, Parting
from distdebug.model.history import BACKWARD, RECV, SEND, History, Site
from distdebug.model.ranks import group_ranks, name_ranks

_ORDINALS = ("first", "second", "third")
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SIDES_NAMED = 4
_PAIRS_LISTED = 4

Histories = Mapping[int, History]


class Cause(NamedTuple):
    """A sentence that the user can act on."""

    text: str
    culprits: tuple[int, ...] = ()  # empty if the evidence does not show which side is at fault
    # Whether the verdict's own reason, such as a cycle, would now only mislead.
    replaces_reason: bool = False


class _Lane(NamedTuple):
    sender: int
    receiver: int
    group: str


def explain(histories: Histories, passed: Set[int], ended: Set[int]) -> Cause | None:
    """`passed` and `ended` are as for `partings.find`."""
    parting = partings.find(histories, passed, ended)
    return (
        disagreeing_groups(histories, passed | ended)
        or _crossed_groups(histories)
        or _fewer_backwards(histories, parting, ended)
        or (_of_parting(parting, histories) if parting else None)
        or _unequal_transfer(histories)
    )


def is_in_backward(history: History) -> bool:
    """Whether the rank's last call is backward(), in which C++ may have started collectives."""
    return bool(history.calls) and history.sites[history.calls[-1].site].operation == BACKWARD


def disagreeing_groups(histories: Histories, moved_on: Set[int] = frozenset()) -> Cause | None:
    """Find the first call of new_group for which the ranks gave different members."""
    advice = "; every rank must call new_group for every group, in the same order"
    for index in range(max((len(h.new_groups) for h in histories.values()), default=0)):
        calls = {r: h.new_groups[index] for r, h in histories.items() if index < len(h.new_groups)}
        sides = group_ranks({rank: call.ranks for rank, call in calls.items()})
        (first, ranks), *others = list(sides.items())[:_SIDES_NAMED]
        which = f"{_ordinal(index + 1)} `new_group`{_at(calls[ranks[0]].place)}"
        if others:
            rest = "".join(f", and {name_ranks(r)} passed {given}" for given, r in others)
            text = f"{name_ranks(ranks)} passed {first} to {_their(ranks)} {which}{rest}{advice}"
            odd = minority({rank: call.ranks for rank, call in calls.items()})
            return Cause(text, tuple(sorted(odd)) if len(odd) < len(calls) else (), True)
        if absent := sorted((histories.keys() - calls.keys()) & moved_on):
            text = f"{name_ranks(absent)} did not make the {which}, which was for {first}{advice}"
            return Cause(text, tuple(absent))
    return None


def unequal_pairs(histories: Histories) -> list[str]:
    """A line for each pair of ranks whose sends and receives do not add up."""
    sent, received = _transfers(histories)
    lanes = sorted(lane for lane in sent | received if sent[lane] != received[lane])
    known = [lane for lane in lanes if lane.sender in histories and lane.receiver in histories]
    has_groups = len({lane.group for lane in sent | received}) > 1
    lines = [
        f"rank {lane.sender} has started {_count(sent[lane], 'send')} to rank {lane.receiver}, "
        f"which has started {_count(received[lane], 'receive')} from it"
        + (f", in {_group(lane.group)}" if has_groups else "")
        for lane in known[:_PAIRS_LISTED]
    ]
    return lines + [f"and so on for {len(known) - len(lines)} more pairs"] * (
        len(known) > len(lines)
    )


def last_call(history: History) -> str:
    """Such as `send to rank 0 at train.py:17`; empty if the rank has not communicated."""
    return describe(history.sites[history.calls[-1].site]) if history.calls else ""


def early_end(histories: Histories, awaited: Set[int]) -> Cause | None:
    """Say where the first of these ranks, which have ended, last communicated."""
    for rank in sorted(awaited & histories.keys()):
        if last := last_call(histories[rank]):
            return Cause(f"rank {rank} has ended; its last call was {last}")
    return None


def describe(site: Site, other: Site | None = None) -> str:
    """A call's name and place. If `other` has the same place, the caller that differs is added."""
    peer = (
        ""
        if site.peer is None
        else f" {'to' if site.operation == SEND else 'from'} rank {site.peer}"
    )
    text = f"{site.name}{peer}{_at(site.place)}"
    if other is not None and other.place == site.place:
        callers = (a for a, b in zip(site.stack, other.stack, strict=False) if a != b)
        text += "".join(f" (called from {Site('', stack=(f,)).place})" for f in list(callers)[:1])
    return text + (f" in `{site.module}`" if site.module else "")


def _of_parting(parting: Parting, histories: Histories) -> Cause:
    kind, odd, others, theirs, usual, is_sure = parting
    culprits, who = odd if is_sure else (), name_ranks(odd)
    if theirs is None or kind == partings.LEFT_OUT:
        return Cause(_left_out(parting, histories), culprits)
    if kind == partings.SIZES:
        sides = (
            f"{name_ranks(r)} gave {_tensor(made)} to {describe(made.site)}"
            for r, made in ((odd, theirs), (others, usual))
        )
        return Cause(", but ".join(sides), culprits)
    own, their = describe(theirs.site, usual.site), describe(usual.site, theirs.site)
    if kind == partings.THREADS:
        own, their = own + _on_thread(theirs.site), their + _on_thread(usual.site)
        return Cause(
            f"two threads share {_group(usual.site.group)}, so the {own} of {who} paired with the "
            f"{their} of {name_ranks(others)}; give the second thread a group of its own",
            replaces_reason=True,
        )
    text = f"{_whose(odd)} {own} paired with {_whose(others, True)} {their}"
    return Cause(
        text + (f"; only {who} made that call" if kind == partings.EXTRA else ""), culprits
    )


def _left_out(parting: Parting, histories: Histories) -> str:
    """Word a call that the odd ranks did not make."""
    site, who = parting.usual.site, name_ranks(parting.odd)
    instead = parting.theirs and parting.theirs.site
    sequel = _sequel(parting)
    if site.module:
        is_gather = site.is_fsdp and family_of(site.operation) == "allgather"
        verb = "did not gather" if is_gather else "left out"
        call = f"the {site.name} that {name_ranks(parting.others)} made there{_at(site.place)}"
        return f"{who} {verb} `{site.module}`, and so missed {call}{sequel}"
    counts = [partings.totals(histories[ranks[0]])[site] for ranks in (parting.odd, parting.others)]
    if 0 < counts[0] < counts[1]:
        return (
            _ran(parting.odd, describe(site, instead), counts[0], parting.others, counts[1])
            + sequel
        )
    others = name_ranks(parting.others)
    return f"{who} left out the {describe(site, instead)} that {others} made{sequel}"


def _fewer_backwards(
    histories: Histories, parting: Parting | None, ended: Set[int]
) -> Cause | None:
    """Explain by the calls of backward() a parting in DDP's collectives, or an early end."""
    if parting is None:  # an ended rank's own log has none of DDP's collectives
        odd, others = sorted(ended & histories.keys()), sorted(histories.keys() - ended)
        theirs = usual = None
    else:
        odd, others = list(parting.odd), list(parting.others)
        theirs, usual = parting.theirs, parting.usual
        if (theirs and not (theirs.call.is_native or usual.call.is_native)) or usual.site.module:
            return None
    if not (odd and others):
        return None
    own, their = (
        _last_backward(histories[odd[0]], theirs),
        _last_backward(histories[others[0]], usual),
    )
    if own is None or their is None or own.site != their.site or own.call.total == their.call.total:
        return None
    text = _ran(odd, describe(own.site), own.call.total or 0, others, their.call.total or 0)
    is_sure = parting.is_sure if parting else len(odd) < len(others)
    return Cause(text + (_sequel(parting) if parting else ""), tuple(odd) if is_sure else ())


def _last_backward(history: History, before: Made | None) -> Made | None:
    made = (Made(history.sites[call.site], call) for call in reversed(history.calls))
    earlier = (each for each in made if before is None or each.call.time_ns <= before.call.time_ns)
    return next((each for each in earlier if each.site.operation == BACKWARD), None)


def _sequel(parting: Parting) -> str:
    if parting.theirs is None:
        return ""
    instead, missed = describe(parting.theirs.site, parting.usual.site), parting.usual.site.name
    return f"; {_their(parting.odd)} {instead} paired with {_whose(parting.others, True)} {missed}"


def _ran(odd: Sequence[int], what: str, own: int, others: Sequence[int], usual: int) -> str:
    """The counts are words or follow one, so that none is taken for part of the line's number."""
    times = {1: "once", 2: "twice"}.get(own) or f"{_in_words(own)} times"
    times = times if own <= len(_NUMBERS) else f"{'only' if own < usual else 'all of'} {times}"
    rest = f"and {name_ranks(others)} ran it" if len(others) == 1 else "the others"
    return f"{name_ranks(odd)} ran the {what} {times}, {rest} {_in_words(usual)}"


def _crossed_groups(histories: Histories) -> Cause | None:
    """Find a send whose receive is on another group."""
    sent, received = _transfers(histories)
    for lane in sorted(sent - received):
        for other in sorted(received - sent):
            if other[:2] == lane[:2]:
                send, recv = _latest(histories, lane, SEND), _latest(histories, other, RECV)
                return Cause(
                    f"rank {lane.sender}'s {describe(send)} is on {_group(lane.group)}, but rank "
                    f"{lane.receiver}'s {describe(recv)} is on {_group(other.group)}; "
                    "a send and its recv must use the same group",
                    replaces_reason=True,
                )
    return None


def _unequal_transfer(histories: Histories) -> Cause | None:
    """Find a send that is larger than the receive that it pairs with, which makes gloo abort."""
    ends: dict[object, dict[str, tuple[int, Made]]] = {}
    for rank, history in histories.items():
        for made in (Made(history.sites[call.site], call) for call in history.calls):
            if made.site.peer is not None and made.call.total:
                key = (_lane(rank, made.site), made.call.number)
                ends.setdefault(key, {})[made.site.operation] = (rank, made)
    for pair in (pair for pair in ends.values() if len(pair) == 2):
        (sender, send), (receiver, recv) = pair[SEND], pair[RECV]
        if math.prod(send.call.shape) > math.prod(recv.call.shape):
            return Cause(
                f"rank {sender} gave {_tensor(send)} to {describe(send.site)}, but rank {receiver} "
                f"gave {_tensor(recv)} to {describe(recv.site)}"
            )
    return None


def _transfers(histories: Histories) -> tuple[Counter[_Lane], Counter[_Lane]]:
    """How many sends and how many receives each lane has had, apart from receives from anyone."""
    counts: dict[str, Counter[_Lane]] = {SEND: Counter(), RECV: Counter()}
    takes_any = set()
    for rank, history in histories.items():
        for site, count in partings.totals(history).items():
            if site.operation == RECV and site.peer is None:
                takes_any.add(rank)
            elif site.operation in counts:
                counts[site.operation][_lane(rank, site)] += count
    sent, received = (
        Counter({k: n for k, n in c.items() if k.receiver not in takes_any})
        for c in counts.values()
    )
    return sent, received


def _lane(rank: int, site: Site) -> _Lane:
    assert site.peer is not None
    ends = (rank, site.peer) if site.operation == SEND else (site.peer, rank)
    return _Lane(*ends, site.group)


def _latest(histories: Histories, lane: _Lane, operation: str) -> Site:
    rank = lane.sender if operation == SEND else lane.receiver
    history = histories[rank]
    sites = [*history.sites, *(history.sites[call.site] for call in history.calls)]
    fitting = (s for s in reversed(sites) if s.operation == operation and s.peer is not None)
    return next(site for site in fitting if _lane(rank, site) == lane)


def _tensor(made: Made) -> str:
    return f"{made.call.dtype}{list(made.call.shape)}"


def _group(counter: str) -> str:
    return f"group {counter.removesuffix('/gpu')}"


def _on_thread(site: Site) -> str:
    return f" on the thread {site.thread}" if site.thread else " on the main thread"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _whose(ranks: Sequence[int], is_the_rest: bool = False) -> str:
    if is_the_rest and len(ranks) > 1:
        return "the others'"
    return f"{name_ranks(ranks)}'" + "s" * (len(ranks) == 1)


def _their(ranks: Sequence[int]) -> str:
    return "its" if len(ranks) == 1 else "their"


def _in_words(count: int) -> str:
    return _NUMBERS[count - 1] if count <= len(_NUMBERS) else str(count)


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return _ORDINALS[number - 1] if number <= len(_ORDINALS) else f"{number}{suffix}"
