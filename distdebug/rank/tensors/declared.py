"""Remembers the shards that the script cuts by hand, as the user has declared them.

No tensor is changed or referred to, not even weakly: torch.utils.swap_tensors would then refuse it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from distdebug.model import module_paths
from distdebug.model.errors import UsageError
from distdebug.model.leaves import DECLARED
from distdebug.model.sharding import Placement, Sharding
from distdebug.rank.core import identity
from distdebug.rank.modules import paths

# By a tensor's id: the module and the attribute that held the tensor, and its sharding.
_marks: dict[int, tuple[weakref.ref[Any], str, Sharding]] = {}
_for_now: dict[int, Sharding] = {}


def sharding_of(tensor: Any) -> Sharding | None:
    if id(tensor) in _for_now or id(tensor) not in _marks:
        return _for_now.get(id(tensor))
    owner, attribute, sharding = _marks[id(tensor)]
    module = owner()
    is_there = module is not None and paths.own_tensors(module).get(attribute) is tensor
    return sharding if is_there else None


def mark(held: paths.Held, sharding: Sharding) -> None:
    _marks[id(held.tensor)] = (weakref.ref(held.module), held.attribute, sharding)


def forget() -> None:
    _marks.clear()


@contextlib.contextmanager
def marked(tensor: Any, sharding: Sharding | None) -> Iterator[None]:
    """Mark any tensor while the block runs."""
    _for_now.update({id(tensor): sharding} if sharding else {})
    try:
        yield
    finally:
        _for_now.pop(id(tensor), None)


def matching(patterns: str, every: Sequence[paths.Held]) -> list[paths.Held]:
    """A pattern may also begin as `compare` prints a name: with the variable, and any wrappers."""
    found = []
    for pattern in patterns.split(","):
        plain = paths.without_wrappers(pattern.strip())
        after_variable = plain.partition(".")[2] if plain.count(".") > 1 else plain
        for attempt in (plain, f".{plain}".rpartition(".module.")[2], after_variable):
            if fitting := [held for held in every if module_paths.matches(held.path, attempt)]:
                found += fitting
                break
    return found


def cut(
    shape: Sequence[int], dim: int | None, members: Sequence[int], over: str, sizes: Sequence[int]
) -> Sharding:
    """The sharding of a part with this shape. With no `dim`, the parts are the terms of a sum.

    `sizes` are the members' sizes along `dim`. With none, they are taken to be equal.
    """
    whole, placement = list(shape), Placement(reduction="sum")
    if dim is not None:
        if not has_dim(shape, dim):
            raise UsageError(no_such_dim(shape, dim))
        whole[dim] = sum(sizes) if sizes else whole[dim] * len(members)
        placement = Placement(dim % len(shape))
    names = (over,) if over.isidentifier() else ()
    mesh = ((len(members),), tuple(members), identity.rank(), names)
    return Sharding(tuple(whole), (placement,), *mesh, sizes=tuple(sizes), source=DECLARED)


def has_dim(shape: Sequence[int], dim: int) -> bool:
    return -len(shape) <= dim < len(shape)


def no_such_dim(shape: Sequence[int], dim: int) -> str:
    dims = f"dims {', '.join(map(str, range(len(shape))))}" if shape else "no dims"
    return f"there is no dim={dim}: the shape is {list(shape)}, which has {dims}"
