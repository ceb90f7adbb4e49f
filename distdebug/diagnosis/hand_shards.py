"""Picks out differences that may be shards cut by hand, and writes `shard` commands for them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from distdebug.diagnosis.differences import (
    DIFFERS,
    Finding,
    is_running_statistic,
    may_be_hand_sharded,
)
from distdebug.model.leaves import BUFFER, DECLARED, GRADIENT, PARAMETER
from distdebug.model.meshes import Dimensions
from distdebug.model.module_paths import folded, matches

# Two shards differ by about as much as their values are large. Replicas that drift stay closer.
_CLOSE = 0.25
# The usual names of row-wise parallel layers, whose weights are cut along dim 1.
_ROW_WISE = re.compile(r"(^|[._])(wo|w2|o|out|output|down|fc2|row|proj|c_proj)(_proj)?\.weight$")
_COLUMN_WISE = re.compile(r"(^|[._])(q|k|v|qkv|up|gate)_proj\.weight$")


def suspects(findings: Sequence[Finding]) -> list[Finding]:
    """The parameters that may be cut by hand, their gradients, and buffers that differ likewise."""
    # A framework that marks some of a model's shards marks them all.
    if any(f.leaf.form and not f.leaf.form.endswith(DECLARED) for f in findings):
        return []
    differing = [finding for finding in findings if finding.state == DIFFERS]
    # Only the first of repeated layers has been measured.
    drifted = {
        folded(f.path) for f in differing if f.gap and f.gap.size < _CLOSE * f.leaf.magnitude
    }
    possible = {
        f.path: f for f in differing if may_be_hand_sharded(f) and folded(f.path) not in drifted
    }
    weights = {f.path.removesuffix("weight"): f for f in findings if f.path.endswith(".weight")}
    width = _width(findings)

    def can_be_cut(finding: Finding) -> bool:
        """A norm's vectors are never cut, and a bias only along with a weight's rows."""
        weight = weights.get(finding.path.rpartition(".")[0] + ".")
        if weight is None or len(finding.leaf.shape or ()) != 1:
            return True
        is_matrix = weight.path in possible and len(weight.leaf.shape or ()) > 1
        return is_matrix and _likely_dim(weight, width) == 0

    parameters = {path: f.disputes for path, f in possible.items() if can_be_cut(f)}

    def is_suspect(finding: Finding) -> bool:
        if finding.leaf.role == BUFFER:  # such as a KV cache
            is_plain = not (finding.leaf.form or is_running_statistic(finding))
            return is_plain and finding.disputes in parameters.values()
        is_gradient = finding.leaf.role == GRADIENT
        return (finding.path.rpartition(".")[0] if is_gradient else finding.path) in parameters

    return list(filter(is_suspect, differing))


def commands(
    cut: Sequence[Finding], findings: Sequence[Finding], meshes: Mapping[int, Dimensions]
) -> list[str]:
    """The `shard` commands that declare the suspects `cut`, and no other of `findings`."""
    paths = {finding.path for finding in cut}
    whole = [f for f in findings if f.path not in paths and f.leaf.role in (PARAMETER, BUFFER)]
    others = {folded(finding.path) for finding in whole}
    width = _width(findings)
    found: dict[str, dict[str, None]] = {}
    for finding in cut:
        if finding.leaf.role != GRADIENT and finding.leaf.shape:
            how = f"dim={_likely_dim(finding, width)}{_over(finding, meshes)}"
            found.setdefault(how, {})[_pattern(finding.path, others)] = None
    return [f"shard {','.join(patterns)} {how}" for how, patterns in sorted(found.items())]


def _width(findings: Sequence[Finding]) -> int | None:
    """The model's width: the usual length of its norms' weights."""
    shapes = (f.leaf.shape or () for f in findings if f.path.endswith(".weight"))
    lengths = Counter(shape[0] for shape in shapes if len(shape) == 1)
    return max(lengths, key=lengths.__getitem__, default=None)


def _likely_dim(finding: Finding, width: int | None) -> int:
    shapes = [leaf.shape or () for leaf in finding.leaves.values()]
    if uneven := [
        dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1
    ]:
        return uneven[0]
    shape = shapes[0]
    if len(shape) != 2:
        return int(len(shape) > 2 and finding.leaf.role == BUFFER)  # a cache is cut by heads
    if (shape[0] == width) != (shape[1] == width):
        return int(shape[0] == width)
    return int(bool(_ROW_WISE.search(finding.path)) and not _COLUMN_WISE.search(finding.path))


def _over(finding: Finding, meshes: Mapping[int, Dimensions]) -> str:
    """Name the mesh dimension along which the ranks' values differ, unless all of them differ."""
    groups = finding.disputes[0]
    if len(groups[0]) == 1 and len(groups) == len(meshes):
        return ""
    for name, members in meshes[groups[0][0]].items():
        if len(members) == len(groups) and all(len({*g} & {*members}) == 1 for g in groups):
            return f" over {name}"
    return " over GROUP"


def _pattern(path: str, others: set[str]) -> str:
    """The shortest end of the path that fits none of `others`, with at least two of its parts."""
    parts = folded(path).lstrip(".").split(".")
    for count in range(2, len(parts) + 1):
        pattern = ".".join(parts[-count:])
        if not any(matches(other, pattern) for other in others):
            return pattern
    return path.lstrip(".")
