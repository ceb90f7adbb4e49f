"""Makes the table of `layout MODULE`: each parameter's shape and placement."""

from __future__ import annotations

from typing import Any

from distdebug.model.module_paths import folded
from distdebug.model.ranks import group_ranks
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.modules import paths
from distdebug.rank.tensors import examine, shard_formats, summary

_MAX_UNFOLDED = 40
_MAX_ROWS = 400


def table(module: Any) -> str:
    with unobserved():
        parameters = {id(parameter) for parameter in module.parameters()}
        flat = shard_formats.fsdp_shards(module)
        described = [
            (held.path, *_describe(held.tensor, flat))
            for held in paths.tensors(module)
            if id(held.tensor) in parameters
        ]
    if not described:
        return f"{type(module).__name__} has no parameters on this rank"
    rows = [("parameter", "type and shape", "placement", "")]
    is_long = len(described) > _MAX_UNFOLDED
    keys = ((folded(path) if is_long else path, *facts) for path, *facts in described)
    for (name, *_), alike in group_ranks(dict(enumerate(keys))).items():
        path, shape, placement, held = described[alike[0]]
        name = f"{name} ({len(alike)} times)" if len(alike) > 1 else path
        rows.append((name, shape, placement, held))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows[: _MAX_ROWS + 1]]
    if (more := len(rows) - len(lines)) > 0:
        lines.append(f"and {more} more rows; ask for the layout of a submodule")
    return "\n".join(lines)


def _describe(parameter: Any, flat: dict[int, str]) -> tuple[str, str, str]:
    found = examine.examine(parameter, read=False)
    if found.sharding is not None:
        return found.type_and_shape, str(found.sharding), summary.held(found)
    if cutter := found.sharded_by or (flat.get(id(parameter)) and "FSDP"):
        return found.type_and_shape, f"cut by {cutter}", "the shape is that of this rank's shard"
    return found.type_and_shape, "plain", ""
