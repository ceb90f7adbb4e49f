"""Reads the GROUP of a command, and applies the declarations of `shard` to this rank's models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from distdebug.model.errors import UsageError
from distdebug.model.leaves import Declaration
from distdebug.model.meshes import no_such_dimension
from distdebug.model.module_paths import folded, name_some
from distdebug.model.wire import Json
from distdebug.rank.c10d import meshes
from distdebug.rank.core import identity
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.evaluate import context
from distdebug.rank.evaluate.guard import evaluate_in
from distdebug.rank.modules import paths
from distdebug.rank.tensors import declared, shard_formats

_NOT_A_MEMBER = -100  # what new_group returns on the other ranks


class _Match(NamedTuple):
    held: paths.Held
    declaration: Declaration
    members: Sequence[int]


def members_of(over: str, frame: FrameType) -> list[int]:
    """The global ranks of this rank's group, in order. With no text, all ranks."""
    rank, dimensions = identity.rank(), meshes.dimensions()
    if not over or over in dimensions:
        return list(dimensions.get(over) or range(identity.world_size()))
    try:
        value = evaluate_in(frame, context.Evaluation(context.EXPRESSION, over))
    except (NameError, SyntaxError):
        raise UsageError(no_such_dimension(over, list(dimensions)) + _groups_in(frame)) from None
    is_list = type(value) in (list, tuple, range) and all(type(each) is int for each in value)
    if type(value) is int and value == _NOT_A_MEMBER:
        raise UsageError(f"it is not a member of {over}")
    if not (is_list or meshes.is_group_or_mesh(type(value))):
        known = name_some(dimensions) or "the job has none"
        raise UsageError(
            f"{over} is of type {type(value).__name__}; after `over`, write a process group, "
            f"a mesh, a list of ranks or a mesh dimension ({known})"
        )
    members = list(value if is_list else meshes.members(value) or ())
    if rank not in members:
        raise UsageError(f"it is not a member of {over}")
    if len(set(members)) < len(members) or not set(members) <= set(range(identity.world_size())):
        raise UsageError(f"{over} must name ranks from 0 to {identity.world_size() - 1}, once each")
    return members


class Declaring:
    """Marks this rank's parameters and buffers, first as even shards, then as they really are."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._matches: dict[int, _Match] = {}  # by the tensor's id

    def match(self, declarations: Sequence[Declaration]) -> Json:
        """Returns each declaration's group and number of tensors, and each tensor's size."""
        every = [
            held
            for model in paths.models()
            for held in paths.tensors(model)
            if not shard_formats.is_dtensor(held.tensor)
        ]
        self._matches = {}
        outcomes = [self._match_one(declaration, every) for declaration in declarations]
        declared.forget()
        self.mark({})
        with unobserved():
            sizes = [(m.held.path, m.members, _size(m)) for m in self._matches.values()]
        return {"outcomes": outcomes, "sizes": sizes}

    def mark(self, uneven: Mapping[str, Sequence[int]]) -> None:
        """`uneven` has the members' sizes, by the path of each tensor whose parts are not equal."""
        for match in self._matches.values():
            held, (_, dim, over, _), members = match
            sizes = uneven.get(held.path, ())
            with unobserved():
                # Another model may have a tensor of the same name, and of another size.
                is_this = len(sizes) == len(members) and sizes[
                    members.index(identity.rank())
                ] == _size(match)
                sharding = declared.cut(
                    held.tensor.shape, dim, members, over, sizes if is_this else ()
                )
            declared.mark(held, sharding)

    def _match_one(self, declaration: Declaration, every: Sequence[paths.Held]) -> Json:
        try:
            known = [group for group in declaration.groups if identity.rank() in group]
            members = known[0] if known else members_of(declaration.over, self._frame)
        except Exception as error:
            is_ours = isinstance(error, UsageError)
            return {"problem": str(error) if is_ours else f"{type(error).__name__}: {error}"}
        found = declared.matching(declaration.patterns, every)
        with unobserved():
            shapes = [tuple(held.tensor.shape) for held in found]
        fits = [
            h for h, s in zip(found, shapes, strict=True) if declared.has_dim(s, declaration.dim)
        ]
        self._matches.update({id(h.tensor): _Match(h, declaration, members) for h in fits})
        unused = [p for p in declaration.patterns.split(",") if not declared.matching(p, every)]
        names = name_some(folded(held.path) for held in every)
        problem = declared.no_such_dim(max(shapes, key=len), declaration.dim) if found else ""
        return {
            "members": members,
            "count": len({id(held.tensor) for held in fits}),
            "unused": unused,
            "names": names,
            "problem": "" if fits else problem,
        }


def _size(match: _Match) -> int:
    return int(match.held.tensor.shape[match.declaration.dim])


def _groups_in(frame: FrameType) -> str:
    variables = {**frame.f_globals, **frame.f_locals}
    names = [name for name, value in variables.items() if meshes.is_group_or_mesh(type(value))]
    return f", and this frame has the groups {name_some(names)}" if names else ""
