"""Words the findings of `compare` and `Across ranks`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from distdebug.diagnosis import hand_shards
from distdebug.diagnosis.differences import (
    ALONE,
    DIFFERS,
    ELSEWHERE,
    PARTIAL,
    SAME,
    SHARDED,
    UNREAD,
    Finding,
    by_suspicion,
    fold,
    is_running_statistic,
)
from distdebug.model.leaves import BUFFER, MODE, PARAMETER, PENDING, UNPLACED
from distdebug.model.meshes import Dimensions
from distdebug.model.module_paths import folded, name_some
from distdebug.model.ranks import format_ranks, group_ranks, name_ranks

MAX_LISTED = 40
_GROUPS_NAMED = 4
_REMARKS_LISTED = 6
_SUSPECTS_LISTED = 2

Alike = Sequence[Finding]  # one finding, or the same finding in repeated layers


def describe(finding: Finding) -> str:
    """Describe one part of a value in a line that starts with its state, such as `same`."""
    return "; ".join([_state(finding), *remarks(finding)])


def remarks(finding: Finding) -> list[str]:
    """What is worth saying of a part, whether or not the ranks agree on it."""
    return list(filter(None, (_non_finite(finding), _twins(finding), _key_order(finding))))


def summarize(findings: Sequence[Finding]) -> str:
    """Describe a whole value in one line, which starts with its state."""
    if len(findings) == 1 and not findings[0].path:
        return describe(findings[0])
    noted = [f for f in findings if remarks(f)]
    more = f" (and {len(noted) - 1} more)" if len(noted) > 1 else ""
    first = [f"{f.path or 'it'} {'; '.join(remarks(f))}{more}" for f in noted[:1]]
    return "; ".join([_overall(findings), *first])


def report_on_value(name: str, findings: Sequence[Finding]) -> list[str]:
    """The summary, followed by a list of the parts if there is more to say than fits in it."""
    differing = fold(by_suspicion(findings))
    parts = [*_differences(name, differing), *_remarks(name, findings)]
    count = len(by_suspicion(findings)) + sum(bool(remarks(finding)) for finding in findings)
    return [_overall(findings), *parts] if count > 1 and findings[1:] else [summarize(findings)]


def report_on_module(
    name: str, findings: Sequence[Finding], meshes: Mapping[int, Dimensions]
) -> list[str]:
    """Describe a module's parameters, gradients and buffers. `meshes` has each compared rank's."""
    differing, suspects = by_suspicion(findings), hand_shards.suspects(findings)
    tally, repeated = _tally(findings), fold(suspects)
    lines = [_headline(findings, name_ranks(meshes), tally)]
    if len(repeated) > _SUSPECTS_LISTED and any(len(alike) > 1 for alike in repeated):
        paths = {finding.path for finding in suspects}
        lines += _differences(name, fold([f for f in differing if f.path not in paths]))
        lines.append(_in_one_line(name, repeated))
    else:
        lines += _differences(name, fold(differing))
    if differing and tally:
        lines.append(f"the others: {tally}")
    lines += _remarks(name, findings)
    for state in (UNREAD, ELSEWHERE):
        examples = fold([finding for finding in findings if finding.state == state])[:3]
        lines += [f"  {_name(name, alike)}: {_state(alike[0])}" for alike in examples]
    if commands := hand_shards.commands(suspects, findings, meshes):
        typed = " and ".join(f"`{command}`" for command in commands)
        lines.append(f"note: if the script shards these by hand, check each dim and type {typed}")
    if any(map(is_running_statistic, differing)):
        lines.append("note: under DDP, BatchNorm's statistics differ until the next forward")
    if any(finding.leaf.part.startswith(UNPLACED) for finding in findings):
        lines.append("note: some shards do not say who has their replicas, so none were compared")
    return lines


def _headline(findings: Sequence[Finding], ranks: str, tally: str) -> str:
    states = {finding.state for finding in findings}
    if DIFFERS in states:
        count = len(by_suspicion(findings))
        return f"{count} difference{'s' if count > 1 else ''} on {ranks}:"
    if not any(finding.is_compared for finding in findings):
        why = "; no two ranks hold the same part" if SHARDED in states else ""
        return f"nothing compared on {ranks}: {tally or 'it has no tensors'}{why}"
    # A mask holds Inf on purpose.
    leaves = (leaf for finding in findings for leaf in finding.leaves.values())
    is_sound = not any(leaf.nan or (leaf.inf and leaf.role != BUFFER) for leaf in leaves)
    is_sound &= not any(finding.twins for finding in findings)
    outcome = "same" if is_sound and not states & {UNREAD, ELSEWHERE} else "no difference found"
    return f"{outcome} on {ranks}: {tally}" + ("" if is_sound else ", but:")


def _tally(findings: Sequence[Finding]) -> str:
    counts = Counter(
        ("equal" if finding.is_compared else "without data")
        if finding.state == SAME
        else finding.state
        for finding in findings
        if finding.state != DIFFERS and finding.leaf.role != MODE and finding.leaf.digest != "None"
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))


def _overall(findings: Sequence[Finding]) -> str:
    by_state: dict[str, list[Finding]] = {}
    for finding in findings:
        by_state.setdefault(finding.state, []).append(finding)
    if differing := by_state.get(DIFFERS):
        first = differing[0]
        more = f" (and {len(differing) - 1} more)" if len(differing) > 1 else ""
        return _state(first).replace("differs", f"differs in {first.path}{more}", bool(first.path))
    states = (SHARDED, PARTIAL, ELSEWHERE, ALONE)
    notes = [f"{len(by_state[state])} {state}" for state in states if state in by_state]
    if unread := by_state.get(UNREAD):
        notes.append(f"{len(unread)} unknown ({unread[0].path}: {_state(unread[0])})")
    is_module = findings[0].leaf.role and findings[-1].leaf.role == MODE
    has_tensors = is_module or any(map(_is_tensor_without_data, findings))
    if (notes or has_tensors) and not any(finding.is_compared for finding in findings):
        return f"nothing compared: {', '.join(notes) or 'it holds no data'}"
    same = "same parameters, gradients and buffers" if is_module else "same"
    if any(finding.is_by_group for finding in findings):
        same += " within each group"
    return f"{same}, apart from these parts: {', '.join(notes)}" if notes else same


def _differences(name: str, differing: Sequence[Alike]) -> list[str]:
    lines = []
    for alike in differing[:MAX_LISTED]:
        text, details = _who_differs(alike[0]), _details(alike[0])
        if details:
            text += f": {details}" if len(alike) == 1 else f"; in the first, {details}"
        lines.append(f"  {_name(name, alike)} {text}")
    if more := sum(map(len, differing[MAX_LISTED:])):
        lines.append(f"  and {more} more")
    return lines


def _in_one_line(name: str, suspects: Sequence[Alike]) -> str:
    """List tensors that all differ as hand-made shards would. Their gradients are only counted."""
    own = [alike for alike in suspects if alike[0].leaf.role in (PARAMETER, BUFFER)]
    count = sum(map(len, suspects)) - sum(map(len, own))
    names = name_some(_name(name, alike) for alike in own) + (
        f", and {count} gradients" if count else ""
    )
    first = own[0][0]
    is_one_way = len({str(alike[0].disputes) for alike in own}) == 1
    who = _who_differs(first).replace("differs", "differ", 1) if is_one_way else "differ"
    return f"  {names} {who}" + (
        f"; in the first, {details}" if (details := _details(first)) else ""
    )


def _remarks(name: str, findings: Sequence[Finding]) -> list[str]:
    noted = {n: (folded(f.path), *r) for n, f in enumerate(findings) if (r := remarks(f))}
    groups = list(group_ranks(noted).items())
    lines = [
        f"  {_name(name, [findings[n] for n in numbers])} {'; '.join(said)}"
        for (_, *said), numbers in groups[:_REMARKS_LISTED]
    ]
    if rest := [findings[n] for _, numbers in groups[_REMARKS_LISTED:] for n in numbers]:
        kinds = {"hold NaN or Inf": _non_finite, "have bit-identical shards": _twins}
        kinds["have their keys in another order"] = _key_order
        counts = (
            (sum(bool(says(finding)) for finding in rest), kind) for kind, says in kinds.items()
        )
        lines.append(
            "  and " + ", ".join(f"{count} more {kind}" for count, kind in counts if count)
        )
    return lines


def _name(name: str, alike: Alike) -> str:
    """`model.layers.*.wo.weight (32 times: 0-31)`."""
    if len(alike) == 1:
        return name + alike[0].path
    pattern, which = folded(alike[0].path), ""
    if pattern.count("*") == 1:
        start = pattern.index("*")
        numbers = [int(re.findall(r"\d+", finding.path[start:])[0]) for finding in alike]
        which = f": {format_ranks(numbers)}"
    return f"{name}{pattern} ({len(alike)} times{which})"


def _state(finding: Finding) -> str:
    if finding.state == DIFFERS:
        return _who_differs(finding) + (f": {details}" if (details := _details(finding)) else "")
    if finding.state == UNREAD:
        unread = {rank: leaf.unread for rank, leaf in finding.leaves.items() if leaf.unread}
        where = "" if len(unread) == len(finding.leaves) else f", on {name_ranks(unread)}"
        reason = next(iter(unread.values())) + where
        return reason if reason.startswith(PENDING) else f"not compared: {reason}"
    if finding.state == ELSEWHERE:
        return f"only on {name_ranks(finding.leaves)}"
    if finding.state == ALONE:
        return "not compared: no two of the stopped ranks are in one group"
    if finding.state != SAME:
        return f"{finding.state}: {finding.leaf.form}"
    if _is_tensor_without_data(finding):
        return f"not compared: it is {finding.leaf.text} on each rank, but has no data"
    if finding.is_by_group:
        texts = group_ranks({rank: leaf.text for rank, leaf in finding.leaves.items()})
        return f"same within each group: {_who_has(texts) if len(texts) > 1 else finding.leaf.text}"
    return f"same: {finding.leaf.text}"


def _is_tensor_without_data(finding: Finding) -> bool:
    return not finding.leaf.has_content and finding.leaf.shape is not None


def _who_differs(finding: Finding) -> str:
    disputes, leaves = finding.disputes, finding.leaves
    has_majority = all(len(groups[0]) > len(groups[1]) for groups in disputes)
    everyone = [rank for groups in disputes for group in groups for rank in group]
    if has_majority:
        odd = [rank for groups in disputes for group in groups[1:] for rank in group]
        text = f"differs on {name_ranks(odd)}"
    elif len(everyone) == len(leaves) == len(disputes[0]) > 2:
        text = "differs on every rank"
    else:
        text = "differs between " + ", and between ".join(
            " and ".join(map(name_ranks, groups[:_GROUPS_NAMED]))
            + (" and others" if len(groups) > _GROUPS_NAMED else "")
            for groups in disputes[:2]
        )
    return text + (" (replicas, which must be equal)" if _are_replicas(finding) else "")


def _are_replicas(finding: Finding) -> bool:
    """Whether ranks of one mesh disagree. Ranks of different meshes may hold different data."""
    if len({leaf.form for leaf in finding.leaves.values()}) > 1 or not finding.leaf.mesh:
        return False
    meshes = [
        [{tuple(finding.leaves[rank].mesh) for rank in group} for group in groups]
        for groups in finding.disputes
    ]
    return any(sum(map(len, sets)) > len(set().union(*sets)) for sets in meshes)


def _details(finding: Finding) -> str:
    details = []
    groups = finding.disputes[0]
    sides = [finding.leaves[group[0]] for group in groups]
    has_forms = len({leaf.form for leaf in sides}) > 1
    texts = [(leaf.form or leaf.text) if has_forms else leaf.text for leaf in sides]
    if len(set(texts)) > 1:
        named = sorted(zip(groups, texts, strict=True), key=lambda pair: len(pair[0]))
        details += [f"{name_ranks(g, 'has', 'have')} {text}" for g, text in named[:_GROUPS_NAMED]]
        if len(named) > _GROUPS_NAMED:
            details.append("...")
    if gap := finding.gap:
        size = f"{'' if finding.is_measured else 'at least '}{gap.size:.6g}"
        there = ", ".join(f"{value} on rank {rank}" for rank, value in gap.values.items())
        at = f" at {list(gap.position)}" if gap.position else ""
        details.append(f"largest difference {size}{at}" + ("" if details else f" ({there})"))
    return "; ".join(details)


def _who_has(texts: Mapping[str, list[int]]) -> str:
    named = [f"{name_ranks(ranks, 'has', 'have')} {text}" for text, ranks in texts.items()]
    return "; ".join(named[:_GROUPS_NAMED] + ["..."] * (len(named) > _GROUPS_NAMED))


def _non_finite(finding: Finding) -> str:
    if not finding.path and finding.leaf.text in ("nan", "inf", "-inf"):
        return ""  # the value itself is shown
    counts = {
        rank: " and ".join(f"{n} {kind}" for n, kind in ((leaf.nan, "NaN"), (leaf.inf, "Inf")) if n)
        for rank, leaf in finding.leaves.items()
        if leaf.nan or leaf.inf
    }
    named = [f"{text} on {name_ranks(ranks)}" for text, ranks in group_ranks(counts).items()]
    more = ", ..." if len(named) > _GROUPS_NAMED else ""
    return f"holds {', '.join(named[:_GROUPS_NAMED])}{more}" if named else ""


def _twins(finding: Finding) -> str:
    cause = ", as if they had one seed" if finding.leaf.role == PARAMETER else ""
    return (
        f"has bit-identical shards on {name_ranks(finding.twins)}{cause}" if finding.twins else ""
    )


def _key_order(finding: Finding) -> str:
    if not finding.is_reordered:
        return ""
    orders = group_ranks({rank: leaf.key_order for rank, leaf in finding.leaves.items()})
    shown = {order.partition(" ")[2]: ranks for order, ranks in orders.items()}
    which = (
        _who_has(shown)
        if len(shown) == len(orders)
        else " and ".join(map(name_ranks, orders.values()))
    )
    return f"has its keys in another order ({which})"
