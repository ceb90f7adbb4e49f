"""Merges the ranks' stacks into one tree, which shows shared frames once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Frame, place_in_package

_MAX_LINES = 120


def merged(stacks: Mapping[int, Sequence[Frame]]) -> list[str]:
    """Return the tree's lines, outermost frame first, from stacks that are innermost first."""
    lines: list[str] = []
    paths = {rank: _shortened(stack[::-1]) for rank, stack in stacks.items() if stack}
    _branch(paths, 0, "", lines)
    return [*lines[:_MAX_LINES], "..."] if len(lines) > _MAX_LINES else lines


def _shortened(path: Sequence[Frame]) -> list[Frame]:
    """Drop library frames, except the innermost and those that user code called by their names."""
    return [
        frame
        for depth, frame in enumerate(path)
        if not frame.library
        or depth == len(path) - 1
        or (depth and not path[depth - 1].library and frame.function != "_wrapped_call_impl")
    ]


def _branch(paths: Mapping[int, list[Frame]], depth: int, indent: str, lines: list[str]) -> None:
    forks: dict[Frame, dict[int, list[Frame]]] = {}
    for rank, path in paths.items():
        if depth < len(path):
            forks.setdefault(path[depth], {})[rank] = path
    for shared in sorted(forks.values(), key=len, reverse=True):
        lines.append(indent + name_ranks(shared))
        end = depth
        while len(here := {tuple(path[end : end + 1]) for path in shared.values()}) == 1:
            if not (found := here.pop()):
                break
            lines.append(
                f"{indent}  {place_in_package(found[0].file, found[0].line)} in {found[0].function}"
            )
            end += 1
        _branch(shared, end, indent + "  ", lines)
