"""Compares the ranks' digests of a value, and tells real differences from intended sharding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distdebug.model.leaves import BUFFER, GATHERED, GRADIENT, PARAMETER, UNPLACED, Leaf
from distdebug.model.module_paths import folded
from distdebug.model.ranks import group_ranks, sides_by

SAME, DIFFERS, SHARDED, PARTIAL = "same", "differs", "sharded", "partial"
UNREAD, ELSEWHERE, ALONE = "not read", "on some ranks only", "with no peer"
_ABSENT = "no such value"
_BATCH_NORM_BUFFERS = (".running_mean", ".running_var", ".num_batches_tracked")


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
    is_compared: bool = False  # the contents of at least two ranks were compared
    is_by_group: bool = False  # it is the same within each group, but not across groups
    is_reordered: bool = False  # the ranks' dicts have the same keys, in different orders
    twins: Sequence[int] = ()  # ranks that hold different shards with the same bits

    @property
    def leaf(self) -> Leaf:
        return next(iter(self.leaves.values()))


def compare(
    values: Mapping[int, Sequence[Leaf]], groups: Mapping[int, Hashable] | None = None
) -> list[Finding]:
    """Return one finding for each path that occurs in any rank's value.

    With `groups`, a rank is compared only with those that have the same entry there.
    """
    groups = groups or dict.fromkeys(values)
    given_up = {r: found[0] for r, found in values.items() if len(found) == 1 and found[0].unread}
    # A rank that could not read the value lists no parts, so only the roots can be compared.
    if given_up:
        roots = {r: found[0] for r, found in values.items() if found and not found[0].path}
        return [_compare("", {**roots, **given_up}, {r: groups[r] for r in (*roots, *given_up)})]
    by_path: dict[str, dict[int, Leaf]] = {}
    for rank in sorted(values):
        for leaf in values[rank]:
            by_path.setdefault(leaf.path, {})[rank] = leaf
    groups = {rank: groups[rank] for rank in sorted(values)}
    findings = [_compare(path, leaves, groups) for path, leaves in by_path.items()]
    # A dict with other keys has another order too, which is then not worth a word.
    lacking = [f.path for f in findings if any(each.text == _ABSENT for each in f.leaves.values())]
    for finding in findings:
        if finding.is_reordered and any(path.startswith(f"{finding.path}[") for path in lacking):
            finding.is_reordered = False
    return findings


def _compare(path: str, leaves: dict[int, Leaf], groups: Mapping[int, Hashable]) -> Finding:
    role = next(iter(leaves.values())).role
    if not role:  # pipeline stages have different parameters on purpose
        leaves = {rank: leaves.get(rank) or Leaf(path, _ABSENT, _ABSENT) for rank in groups}
    # ZeRO-3 may have gathered a parameter on some ranks, and not yet on the others.
    scopes = group_ranks(
        {r: (groups[r], leaf.stage, leaf.form.endswith(GATHERED)) for r, leaf in leaves.items()}
    )
    peers = [{rank: leaves[rank] for rank in ranks} for ranks in scopes.values()]
    if disputes := _disputes(peers, lambda leaf: leaf.form):
        return Finding(path, DIFFERS, leaves, disputes)
    is_partial = any(leaf.is_partial for leaf in leaves.values())
    # Another mesh has a copy of the same weights, but its own activations and unreduced terms.
    spans_meshes = bool(role) and not is_partial
    replicas = [
        {rank: leaves[rank] for rank in ranks}
        for read in ({r: leaf for r, leaf in each.items() if not leaf.unread} for each in peers)
        for ranks in _split(
            read, lambda x: (x.part, () if spans_meshes or not x.part else tuple(x.mesh))
        )
    ]
    has_pair = any(len(each) > 1 for each in replicas)
    if disputes := _disputes(replicas, lambda leaf: leaf.digest):
        state = DIFFERS
    elif any(leaf.unread for leaf in leaves.values()):
        state = UNREAD
    elif len(leaves) < len(groups):
        state = ELSEWHERE
    elif any(leaf.part for leaf in leaves.values()):
        state = PARTIAL if is_partial else SHARDED
    else:
        state = SAME if has_pair else ALONE
    finding = Finding(path, state, leaves, disputes)
    finding.is_compared = has_pair and finding.leaf.has_content
    finding.is_by_group = len({leaf.digest for leaf in leaves.values()}) > 1 and state == SAME
    finding.is_reordered = state == SAME and bool(_disputes(replicas, lambda leaf: leaf.key_order))
    finding.twins = [] if is_partial else sorted(rank for each in peers for rank in _twins(each))
    return finding


def _disputes(
    sets: Sequence[Mapping[int, Leaf]], key: Callable[[Leaf], Hashable]
) -> list[list[list[int]]]:
    """Split each set of ranks by `key`, and return those that fall apart."""
    return [groups for leaves in sets if len(groups := _split(leaves, key)) > 1]


def _twins(leaves: Mapping[int, Leaf]) -> list[int]:
    """The ranks whose shard has the same bits as another shard of the same tensor."""
    shards = {
        rank: leaf
        for rank, leaf in leaves.items()
        if leaf.should_be_unique and leaf.part and not leaf.part.startswith(UNPLACED)
    }
    alike = _split(shards, lambda leaf: (leaf.digest, tuple(leaf.mesh)))
    return [r for ranks in alike if len({shards[rank].part for rank in ranks}) > 1 for r in ranks]


def _split(leaves: Mapping[int, Leaf], key: Callable[[Leaf], Hashable]) -> list[list[int]]:
    return sides_by(leaves, lambda rank: key(leaves[rank]))


def by_suspicion(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that differ, with the likeliest bugs first.

    Buffers come last, as do parameters that may be sharded by hand, and their gradients.
    """
    differing = [finding for finding in findings if finding.state == DIFFERS]
    doubtful = {f.path for f in differing if may_be_hand_sharded(f) or f.leaf.role == BUFFER}

    def is_doubtful(finding: Finding) -> bool:
        is_gradient = finding.leaf.role == GRADIENT
        return (finding.path.rpartition(".")[0] if is_gradient else finding.path) in doubtful

    return sorted(differing, key=is_doubtful)


def fold(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that repeated layers have in common, keeping their order."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        leaf = finding.leaf
        # The items of a plain list are no layers, and their values are worth seeing one by one.
        pattern = folded(finding.path) if leaf.role or leaf.shape else finding.path
        key = (pattern, str(finding.disputes), tuple(finding.leaves), leaf.unread)
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def may_be_hand_sharded(finding: Finding) -> bool:
    """Whether a plain parameter differs between groups of ranks that are all of one size."""
    leaf, groups = finding.leaf, finding.disputes[0]
    is_plain = leaf.role == PARAMETER and not (leaf.form or leaf.is_under_ddp)
    return is_plain and len(groups[0]) == len(groups[-1])


def is_running_statistic(finding: Finding) -> bool:
    return finding.leaf.role == BUFFER and finding.path.endswith(_BATCH_NORM_BUFFERS)
