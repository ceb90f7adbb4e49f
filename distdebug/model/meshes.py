"""A rank's coordinates along the named dimensions of its meshes, such as `dp=1 tp=0`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distdebug.model.errors import UsageError
from distdebug.model.ranks import as_count, parse_ranks

# By a mesh dimension's name: the ranks along it that include this rank, in the mesh's order.
Dimensions = Mapping[str, Sequence[int]]


def coordinates(rank: int, dimensions: Dimensions, world_size: int) -> dict[str, int]:
    """Return the coordinates that tell the ranks apart. Earlier dimensions are preferred.

    A dimension is left out if it has one rank, or overlaps another, as a flattened one does.
    """
    found: dict[str, int] = {}
    covered: set[int] = set()
    count = 1
    for name, members in dimensions.items():
        others = set(members) - {rank}
        if others and not others & covered and count * len(members) <= world_size:
            found[name] = members.index(rank)
            covered |= others
            count *= len(members)
    return found


def name_coordinates(found: Mapping[str, int]) -> str:
    return " ".join(f"{name}={index}" for name, index in found.items())


def select(text: str, dimensions: Mapping[int, Dimensions]) -> frozenset[int]:
    """Read a set of ranks, such as `0,3-5` or `dp=1,tp=0-1`. `dimensions` has every rank's."""
    if "=" not in text:
        return parse_ranks(text, len(dimensions))
    sizes = {name: len(members) for own in dimensions.values() for name, members in own.items()}
    wanted: dict[str, set[int]] = {}
    name = ""
    for part in "=".join(map(str.strip, text.split("="))).replace(",", " ").split():
        given, _, indices = part.rpartition("=")
        name = given or name  # `tp=0,2` goes on with tp
        if name not in sizes:
            raise UsageError(no_such_dimension(name or part, list(sizes)))
        first, last = (as_count(indices.split("-", 1)[end]) for end in (0, -1))
        if first is None or last is None or not first <= last < sizes[name]:
            raise UsageError(f"there is no {name}={indices[:40]}; {name} is 0 to {sizes[name] - 1}")
        wanted.setdefault(name, set()).update(range(first, last + 1))
    chosen = frozenset(
        rank
        for rank, own in dimensions.items()
        if all(name in own and own[name].index(rank) in wanted[name] for name in wanted)
    )
    if not chosen:
        raise UsageError(f"no rank is at {text[:80]}; `status` shows each rank's coordinates")
    return chosen


def no_such_dimension(name: str, names: Sequence[str]) -> str:
    known = f"the job has {', '.join(names)}" if names else "the job has made no named mesh so far"
    return f"there is no mesh dimension {name[:40]}; {known}"
