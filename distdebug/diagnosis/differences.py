"""Compares the ranks' digests of a value, and tells real differences from intended sharding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distdebug.model.leaves import BUFFER, GRADIENT, MODE, PARAMETER, PENDING, UNPLACED, Leaf
from distdebug.model.ranks import group_ranks, name_ranks

SAME, DIFFERS, SHARDED, PARTIAL = "same", "differs", "sharded", "partial"
UNREAD, ELSEWHERE = "not read", "on some ranks only"
_ABSENT = "no such value"
_GROUPS_NAMED = 4
MAX_LISTED = 40


class Gap(NamedTuple):
    """The largest difference between two ranks' versions of a tensor, and where it is."""

    size: float
    position: Sequence[int]
    values: Mapping[int, str]  # by rank: the two elements at `position`


@dataclass
class Finding:
    """The result of comparing one part of a value, such as `.norm.weight`, across ranks."""

    path: str
    state: str
    leaves: Mapping[int, Leaf]
    # Ranks that should agree and do not, split by what they hold; the largest group first.
    disputes: list[list[list[int]]] = field(default_factory=list)
    gap: Gap | None = None
    is_measured: bool = True  # False if time ran out, so that a larger gap may exist

    @property
    def leaf(self) -> Leaf:
        return next(iter(self.leaves.values()))


def compare(values: Mapping[int, Sequence[Leaf]]) -> list[Finding]:
    """Return one finding for each path that occurs in any rank's value."""
    given_up = {r: found[0] for r, found in values.items() if len(found) == 1 and found[0].unread}
    # A rank that could not read the value lists no parts, so only the roots can be compared.
    if given_up:
        roots = {r: found[0] for r, found in values.items() if found and not found[0].path}
        return [_compare("", {**roots, **given_up}, list({**roots, **given_up}))]
    by_path: dict[str, dict[int, Leaf]] = {}
    for rank in sorted(values):
        for leaf in values[rank]:
            by_path.setdefault(leaf.path, {})[rank] = leaf
    return [_compare(path, leaves, sorted(values)) for path, leaves in by_path.items()]


def _compare(path: str, leaves: dict[int, Leaf], ranks: list[int]) -> Finding:
    role = next(iter(leaves.values())).role
    if not role:  # pipeline stages have different parameters on purpose
        leaves = {rank: leaves.get(rank) or Leaf(path, _ABSENT, _ABSENT) for rank in ranks}
    forms = _split(leaves, lambda leaf: leaf.form)
    if len(forms) > 1:
        return Finding(path, DIFFERS, leaves, [forms])
    read = {rank: leaf for rank, leaf in leaves.items() if not leaf.unread}
    is_partial = any(leaf.is_partial for leaf in leaves.values())
    # Another mesh has a copy of the same weights, but its own activations and unreduced terms.
    spans_meshes = bool(role) and not is_partial
    replicas = _split(
        read, lambda leaf: (leaf.part, () if spans_meshes or not leaf.part else tuple(leaf.mesh))
    )
    contents = (
        _split({rank: read[rank] for rank in group}, lambda leaf: leaf.digest) for group in replicas
    )
    if disputes := [groups for groups in contents if len(groups) > 1]:
        return Finding(path, DIFFERS, leaves, disputes)
    if len(read) < len(leaves):
        return Finding(path, UNREAD, leaves)
    if len(leaves) < len(ranks):
        return Finding(path, ELSEWHERE, leaves)
    if is_partial:
        return Finding(path, PARTIAL, leaves)
    if any(leaf.part for leaf in leaves.values()):
        return Finding(path, SHARDED, leaves)
    return Finding(path, SAME, leaves)


def _split(leaves: Mapping[int, Leaf], key: Callable[[Leaf], Hashable]) -> list[list[int]]:
    """Group the ranks by `key`, with the largest group first."""
    groups = group_ranks({rank: key(leaves[rank]) for rank in sorted(leaves)})
    return sorted(groups.values(), key=len, reverse=True)


def describe(finding: Finding) -> str:
    if finding.state == DIFFERS:
        return _difference(finding)
    if finding.state == UNREAD:
        unread = {rank: leaf.unread for rank, leaf in finding.leaves.items() if leaf.unread}
        where = "" if len(unread) == len(finding.leaves) else f", on {name_ranks(unread)}"
        reason = next(iter(unread.values())) + where
        return reason if reason.startswith(PENDING) else f"not compared: {reason}"
    if finding.state == ELSEWHERE:
        return f"only on {name_ranks(finding.leaves)}"
    if finding.state == SAME:
        return f"same: {finding.leaf.text}"
    return f"{finding.state}: {finding.leaf.form}"


def _difference(finding: Finding) -> str:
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
    if _are_replicas(finding):
        text += " (replicas, which must be equal)"
    return text + (f": {details}" if (details := _details(finding)) else "")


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


def summarize(findings: Sequence[Finding]) -> str:
    """Describe a whole value in one line, which starts with its state, such as `same`."""
    if len(findings) == 1 and not findings[0].path:
        return describe(findings[0])
    by_state: dict[str, list[Finding]] = {}
    for finding in findings:
        by_state.setdefault(finding.state, []).append(finding)
    if differing := by_state.get(DIFFERS):
        first = differing[0]
        more = f" (and {len(differing) - 1} more)" if len(differing) > 1 else ""
        return describe(first).replace(
            "differs", f"differs in {first.path}{more}", bool(first.path)
        )
    notes = [f"{len(by_state[s])} {s}" for s in (SHARDED, PARTIAL, ELSEWHERE) if s in by_state]
    if unread := by_state.get(UNREAD):
        notes.append(f"{len(unread)} unknown ({unread[0].path}: {describe(unread[0])})")
    same = "same parameters, gradients and buffers" if findings[0].leaf.role else "same"
    return f"{same}, apart from these parts: {', '.join(notes)}" if notes else same


def report_on_module(name: str, findings: Sequence[Finding], ranks: Sequence[int]) -> str:
    """Describe how an nn.Module's parameters, gradients and buffers compare across ranks."""
    differing = by_suspicion(findings)
    counts = Counter(
        "equal" if finding.state == SAME else finding.state
        for finding in findings
        if finding.state != DIFFERS and finding.leaf.role != MODE and finding.leaf.digest != "None"
    )
    tally = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    if differing:
        count = len(differing)
        lines = [f"{count} difference{'s' if count > 1 else ''} on {name_ranks(ranks)}:"]
        lines += [f"  {name}{f.path} {describe(f)}" for f in differing[:MAX_LISTED]]
        if count > MAX_LISTED:
            lines.append(f"  and {count - MAX_LISTED} more")
        if tally:
            lines.append(f"the others: {tally}")
    else:
        outcome = "no difference found" if counts[UNREAD] or counts[ELSEWHERE] else "same"
        lines = [f"{outcome} on {name_ranks(ranks)}: {tally or 'it has no tensors'}"]
    for state in (UNREAD, ELSEWHERE):
        examples = [finding for finding in findings if finding.state == state][:3]
        lines += [f"  {name}{finding.path}: {describe(finding)}" for finding in examples]
    if any(map(_may_be_hand_sharded, differing)):
        lines.append("note: any parameter that the script shards by hand is meant to differ")
    if any(finding.leaf.role == BUFFER for finding in differing):
        lines.append("note: under DDP, BatchNorm's statistics differ until the next forward")
    if any(finding.leaf.part.startswith(UNPLACED) for finding in findings):
        lines.append("note: some shards do not say who has their replicas, so none were compared")
    return "\n".join(lines)


def by_suspicion(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that differ, with the likeliest bugs first.

    Buffers come last, as do parameters that may be sharded by hand, and their gradients.
    """
    differing = [finding for finding in findings if finding.state == DIFFERS]
    doubtful = {f.path for f in differing if _may_be_hand_sharded(f) or f.leaf.role == BUFFER}

    def is_doubtful(finding: Finding) -> bool:
        is_gradient = finding.leaf.role == GRADIENT
        return (finding.path.rpartition(".")[0] if is_gradient else finding.path) in doubtful

    return sorted(differing, key=is_doubtful)


def _may_be_hand_sharded(finding: Finding) -> bool:
    groups = finding.disputes[0]
    is_even = len(groups[0]) == len(groups[-1])
    return finding.leaf.role == PARAMETER and not finding.leaf.form and is_even
