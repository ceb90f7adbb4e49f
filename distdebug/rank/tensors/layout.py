"""Draws which rank holds which part of a tensor."""

from __future__ import annotations

import itertools

from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.sharding import Region, Runs, Sharding, length, name_region, name_runs

_MAX_COLUMNS = 8
_MAX_CELLS = 64


def draw(sharding: Sharding) -> str:
    holders = group_ranks({rank: sharding.region(rank) for rank in sharding.ranks})
    filled = {region: ranks for region, ranks in holders.items() if all(region)}
    lines = [*_grids(sharding, filled), *_parts(sharding, filled)]
    if empty := [rank for region, ranks in holders.items() if not all(region) for rank in ranks]:
        lines.append(f"{name_ranks(empty, 'holds', 'hold')} nothing")
    if sharding.is_partial:
        lines.append("Partial: no rank has the true values until the terms are reduced")
    if sharding.rank not in sharding.ranks:
        lines.append(f"this is rank {sharding.rank}, which is outside the mesh")
    return "\n".join(lines)


def _parts(sharding: Sharding, filled: dict[Region, list[int]]) -> list[str]:
    rows = []
    for region, ranks in filled.items():
        who = _holders(sharding, ranks)
        if len(ranks) > 1 and not sharding.is_partial:
            who += ", a copy each"
        here = f"  <- this is rank {sharding.rank}" if sharding.rank in ranks else ""
        rows.append((name_region(region), f"shape {list(map(length, region))}", who + here))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return [f"{where:{widths[0]}}  {shape:{widths[1]}}  {who}" for where, shape, who in rows]


def _holders(sharding: Sharding, ranks: list[int]) -> str:
    if not sharding.is_partial:
        return name_ranks(ranks)
    # Ranks that differ only along the partial dimensions make up one whole value.
    wholes: dict[tuple[int, ...], list[int]] = {}
    for rank in ranks:
        place = zip(sharding.coordinates[rank], sharding.placements, strict=True)
        wholes.setdefault(tuple(n for n, p in place if not p.reduction), []).append(rank)
    reduction = "/".join(dict.fromkeys(p.reduction for p in sharding.placements if p.reduction))
    return " = ".join(f"{reduction} over {name_ranks(terms)}" for terms in wholes.values())


def _grids(sharding: Sharding, filled: dict[Region, list[int]]) -> list[str]:
    """Draw a grid of the last two sharded dimensions, once for each slice of any others."""
    dims = range(len(sharding.shape))
    cuts = [sorted({run for region in filled for run in region[dim]}) for dim in dims]
    cut = [dim for dim in dims if len(cuts[dim]) > 1]
    if not cut:
        return []
    drawn = list(dims) if len(dims) == 2 else cut[-2:]
    down, across = (drawn[0] if len(drawn) == 2 else None), drawn[-1]
    outer = [dim for dim in cut if dim not in drawn]
    cells: dict[Runs, str] = {}
    for region, ranks in filled.items():
        for runs in itertools.product(*region):
            cells[runs] = _holders(sharding, ranks)
        if len(cells) > _MAX_CELLS or len(cuts[across]) > _MAX_COLUMNS:
            return []
    lines = []
    for outer_runs in itertools.product(*(cuts[dim] for dim in outer)):
        at = {dim: cuts[dim][0] for dim in dims} | dict(zip(outer, outer_runs, strict=True))
        if outer:
            lines.append(", ".join(f"dim {dim} at {name_runs((at[dim],))}" for dim in outer))
        table = [[f"dim {across}", *(name_runs((run,)) for run in cuts[across])]]
        for row in cuts[down] if down is not None else [None]:
            if down is not None and row is not None:
                at[down] = row
            keys = (tuple((at | {across: run}).values()) for run in cuts[across])
            label = f"dim {down}  {name_runs((row,))}" if row else ""
            table.append([label, *(cells.get(key, "") for key in keys)])
        lines += _boxed(table)
    return lines


def _boxed(table: list[list[str]]) -> list[str]:
    margin, *widths = (max(map(len, column)) for column in zip(*table, strict=True))

    def line(row: list[str], wall: str) -> str:
        cells = "".join(f" {text:^{w}} {wall}" for text, w in zip(row[1:], widths, strict=True))
        return f"{row[0]:{margin}} {wall}{cells}".rstrip()

    rule = " " * margin + " +" + "".join("-" * (width + 2) + "+" for width in widths)
    lines = [line(table[0], " "), rule]
    for row in table[1:]:
        lines += [line(row, "|"), rule]
    return lines
