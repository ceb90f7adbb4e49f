"""Sets of ranks, as users write and read them: `2`, `0,3-5`, `all`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from distdebug.model.errors import UsageError

MAX_RANKS = 256
EVERY_RANK = frozenset(range(MAX_RANKS))

Shared = TypeVar("Shared", bound=Hashable)


def as_count(text: str) -> int | None:
    """Stricter than int(), which takes signs, spaces, other scripts' digits and any length."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def parse_ranks(text: str, world_size: int) -> frozenset[int]:
    if text.strip().lower() == "all":
        return frozenset(range(world_size))
    ranks: set[int] = set()
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(as_count(end) is not None for end in ends):
            raise UsageError(f"{text[:40]!r} is not a set of ranks; write 2, 0,3-5 or all")
        first, last = int(ends[0]), int(ends[-1])
        if first > last:
            raise UsageError(f"the range {first}-{last} runs backwards; write {last}-{first}")
        if last >= world_size:
            raise UsageError(
                f"rank {last} is outside this job; choose from {name_ranks(range(world_size))}"
            )
        ranks.update(range(first, last + 1))
    return frozenset(ranks)


def format_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


def group_ranks(values: Mapping[int, Shared]) -> dict[Shared, list[int]]:
    """The ranks that share each value, in the order given."""
    groups: dict[Shared, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups


def name_ranks(ranks: Iterable[int], singular: str = "", plural: str = "") -> str:
    """`rank 2` or `ranks 0-1`, followed by the verb form that agrees with it."""
    unique = set(ranks)
    noun, verb = ("rank", singular) if len(unique) == 1 else ("ranks", plural or singular)
    return f"{noun} {format_ranks(unique)} {verb}".rstrip()


def sides_by(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Group the ranks by `key`, with the largest group first."""
    groups = group_ranks({rank: key(rank) for rank in sorted(ranks)})
    return sorted(groups.values(), key=len, reverse=True)
