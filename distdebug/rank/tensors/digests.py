"""Splits a value into parts and digests each, for `compare`. It runs none of its properties."""

from __future__ import annotations

import collections
import enum
import itertools
import math
import random
import time
import types
from collections.abc import Iterator
from typing import Any

from distdebug.model.leaves import BUFFER, GRADIENT, MODE, PARAMETER, STATE, UNPLACED, Leaf
from distdebug.rank.c10d import meshes
from distdebug.rank.core import identity
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.modules import paths
from distdebug.rank.tensors import examine, numerics, shard_formats, summary
from distdebug.rank.tensors.examine import Examined

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# Types from these modules have a repr that holds their whole content.
_EXACT_REPRS = ("datetime", "decimal", "fractions", "pathlib", "uuid")
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MAX_DEPTH = 12
_ITEMS_APART = 1000  # a longer list of scalars is digested whole, and not item by item
_TEXT_LENGTH = 60


class TooLarge(Exception):
    """The value has more parts than the limit allows."""


def is_definition(value: object) -> bool:
    """Whether the value is a class, function, method or module, which is compared by name."""
    return issubclass(type(value), _NAMED)


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


class Walk:
    """One traversal of a value: a Leaf for each of its parts, and its tensors by path.

    The constructor raises TooLarge past `max_leaves`, and numerics.TooSlow past `deadline`.
    """

    def __init__(self, value: object, max_leaves: int, deadline: float) -> None:
        self.leaves: list[Leaf] = []
        self.tensors: dict[str, Examined] = {}
        self._fsdp_shards: dict[int, str] = {}
        self._names: dict[int, str] | None = None
        self._under_ddp: set[int] = set()
        self._max_leaves = max_leaves
        self._deadline = deadline
        self._visit(value, "", ())

    def _visit(self, value: Any, path: str, parents: tuple[int, ...], owner: Any = None) -> None:
        """`owner` is the parameter whose optimizer state this is, if any."""
        name, role = type(value).__name__, "" if owner is None else STATE
        if examine.is_tensor(value) and owner is not None:
            with unobserved():
                is_alike = not value.is_nested and value.shape == owner.shape
            self._tensor(value, path, PARAMETER if value is owner else role, owner, is_alike)
        elif examine.is_tensor(value):
            self._tensor(value, path)
        elif paths.is_module(value):
            self._module(value, path)
        elif (content := _content(value)) is not None:
            text = content if isinstance(content, str) else name
            nan, inf = _non_finite(value)
            self._add(_whole(path, text, content)._replace(role=role, nan=nan, inf=inf))
        elif id(value) in parents:
            self._add(_whole(path, "a cycle", f"cycle {parents.index(id(value))}"))
        elif len(parents) >= _MAX_DEPTH:
            self._add(Leaf(path, name, unread="nested too deeply"))
        elif (parts := _parts(value)) is None:
            self._add(Leaf(path, name, unread=f"{name} objects show no content"))
        else:
            is_sized = issubclass(type(value), (list, tuple, dict, collections.deque))
            title = f"{name} of {len(value)}" if is_sized else name
            if is_sized:  # a subclass can have attributes too
                parts = itertools.chain(parts, _attributes(value))
            keys = (
                list(filter(_is_simple, dict.keys(value))) if issubclass(type(value), dict) else []
            )
            order = (
                list(filter(_is_simple, value)) if type(value) is collections.OrderedDict else ""
            )
            leaf = _whole(path, title, f"{title}{order}")
            self._add(leaf._replace(role=role, has_content=False, key_order=_key_order(keys)))
            for step, key, part in parts:
                # An optimizer has its parameters as the keys of its state, and in lists.
                is_listed = key is part and path.endswith("['params']")
                named = self._name_of(key) if key is not part or is_listed else ""
                step, holder = (f"[{named!r}]", key) if named else (step, owner)
                self._visit(part, path + step, (*parents, id(value)), holder)

    def _name_of(self, value: object) -> str:
        """A parameter's path in its model, or "" for any other value."""
        if not examine.is_tensor(value):
            return ""
        if self._names is None:
            self._names = paths.parameter_names()
        return self._names.get(id(value), "")

    def _module(self, module: Any, path: str) -> None:
        with unobserved():
            self._fsdp_shards.update(shard_formats.fsdp_shards(module))
        self._under_ddp |= shard_formats.replicated_by_ddp(module)
        for name, parameter in module.named_parameters():
            self._tensor(parameter, f"{path}.{name}", PARAMETER)
            own = self.leaves[-1]
            with unobserved():
                gradients = {"grad": examine.gradient(parameter)}
            if "main_grad" in vars(parameter):  # Megatron accumulates gradients there
                gradients["main_grad"] = parameter.main_grad
            for attribute, gradient in gradients.items():
                none = Leaf(f"{path}.{name}.{attribute}", "None", "None", role=GRADIENT)
                none = none._replace(has_content=False, stage=own.stage)
                if gradient is not None:
                    self._tensor(gradient, none.path, GRADIENT, parameter)
                elif own.part and not own.mesh:  # an empty FSDP1 shard never has a gradient
                    self._add(none._replace(form=own.form, part=own.part))
                else:
                    self._add(none)
        for name, buffer in module.named_buffers():
            self._tensor(buffer, f"{path}.{name}", BUFFER)
        modes = " and ".join(sorted({str(part.training) for part in module.modules()}))
        self._add(Leaf(f"{path}.training", modes, modes, role=MODE, has_content=False))

    def _tensor(
        self, tensor: Any, path: str, role: str = "", owner: Any = None, is_alike: bool = True
    ) -> None:
        """`is_alike` means that the tensor is cut as its `owner` is."""
        parameter = tensor if owner is None else owner
        with unobserved():
            found = self.tensors[path] = examine.examine(
                tensor, owner if is_alike and owner is not tensor else None
            )
            leaf = Leaf(path, found.type_and_shape, unread=found.unread, role=role)
            if role:
                stage = shard_formats.stage_of(parameter)
                leaf = leaf._replace(stage=stage, is_under_ddp=id(parameter) in self._under_ddp)
            try:
                if found.data is not None:
                    leaf = self._with_digests(leaf, found)
                elif found.device == "meta":  # a meta tensor has only a dtype and a shape
                    leaf = leaf._replace(
                        digest=leaf.text, unread="", has_content=False, shape=found.shape
                    )
            except (RuntimeError, NotImplementedError) as error:
                leaf = leaf._replace(unread=examine.cannot_read(error))
        part = self._fsdp_shards.get(id(parameter))
        if part is None or found.sharding:
            self._add(placed(leaf, found))
        else:
            self._add(leaf._replace(form="cut by FSDP" if part else "", part=part))

    def _with_digests(self, leaf: Leaf, found: Examined) -> Leaf:
        chunks, nan, inf, low, high = numerics.digests(found.data, self._deadline)
        indices = [numerics.digests(part, self._deadline).chunks for part in found.indices or ()]
        whole = (found.dtype, found.local_shape, chunks, indices)
        leaf = leaf._replace(digest=numerics.digest(repr(whole).encode()), nan=nan, inf=inf)
        is_weight = leaf.role == PARAMETER or not (leaf.role or leaf.path)
        leaf = leaf._replace(should_be_unique=low < high and is_weight, magnitude=max(-low, high))
        if leaf.role and not found.data.numel():  # such as a parameter that a framework has emptied
            leaf = leaf._replace(has_content=False)
        if indices:  # a position among a sparse tensor's stored values would mislead the user
            return leaf
        if found.data.numel() == 1:
            leaf = leaf._replace(text=f"{summary.values(found.data)} ({found.dtype})")
        return leaf._replace(shape=list(found.data.shape), chunks=chunks)

    def _add(self, leaf: Leaf) -> None:
        if len(self.leaves) >= self._max_leaves:
            raise TooLarge
        if time.monotonic() > self._deadline:
            raise numerics.TooSlow
        self.leaves.append(leaf)


def _whole(path: str, text: str, content: str | bytes) -> Leaf:
    """A part that is compared by the digest of `content`, and shown as `text`."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return Leaf(path, _shortened(text), numerics.digest(data))


def _shortened(text: str) -> str:
    return text if len(text) <= _TEXT_LENGTH else text[:_TEXT_LENGTH] + "..."


def _key_order(keys: list[Any]) -> str:
    text = ", ".join(map(repr, keys))
    return f"{numerics.digest(text.encode())} {_shortened(text)}" if len(keys) > 1 else ""


def _non_finite(value: Any) -> tuple[int, int]:
    """How many NaN and Inf are in a value that is digested whole."""
    if str(type(value).__module__).partition(".")[0] == "numpy" and hasattr(value, "tobytes"):
        is_float = value.dtype.kind in "fc"
        return (
            (int((value != value).sum()), int((abs(value) == math.inf).sum()))
            if is_float
            else (0, 0)
        )
    floats = [n for n in (value if type(value) in (list, tuple) else [value]) if type(n) is float]
    return sum(map(math.isnan, floats)), sum(map(math.isinf, floats))


def placed(leaf: Leaf, found: Examined) -> Leaf:
    """Add the tensor's sharding to `leaf`, so that only replicas are compared with each other."""
    sharding = found.sharding
    if sharding is None:
        if found.sharded_by:
            return leaf._replace(
                form=f"cut by {found.sharded_by}", part=f"{UNPLACED} {identity.rank()}"
            )
        return leaf
    leaf = leaf._replace(form=f"{found.type_and_shape} {sharding}", mesh=sharding.ranks)
    if sharding.rank not in sharding.ranks:
        return leaf._replace(part="outside the mesh", digest="nothing", unread="")
    if not (sharding.is_sharded or sharding.is_partial):
        return leaf
    part = (sharding.region(sharding.rank), sharding.term(sharding.rank))
    if summary.is_irregular(found):
        part = (part[0], sharding.coordinates[sharding.rank])
    return leaf._replace(part=numerics.digest(repr(part).encode()), is_partial=sharding.is_partial)


def _content(value: Any) -> str | bytes | None:
    """Return text or bytes that stand for the whole value, or None if it must be split up."""
    kind, home = type(value), str(type(value).__module__).partition(".")[0]
    if kind is int and value.bit_length() > 4096:
        return hex(value)  # repr has a limit on the digits of an int
    if kind is float:
        return repr(value + 0.0)  # the addition turns -0.0 into 0.0
    if kind in (*_SCALARS, range, slice, bytearray) or home in _EXACT_REPRS:
        return repr(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if is_definition(value):
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", ""))
    if kind in (set, frozenset) and all(map(_is_simple, value)):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if kind in (list, tuple) and len(value) > _ITEMS_APART and all(map(is_scalar, value)):
        return repr(value)
    if kind is random.Random:
        return repr(value.getstate()).encode()
    if home == "numpy" and hasattr(value, "tobytes"):
        return _numpy_content(value)
    if any(_is_torch(value, name) for name in ("dtype", "device", "Size", "layout")):
        return str(value)
    if _is_torch(value, "Generator"):
        with unobserved():
            return numerics.to_bytes(value.get_state())
    if meshes.is_group(value):
        return f"a group of ranks {list(meshes.members(value) or ())}"
    if meshes.is_group_or_mesh(kind):
        with unobserved():
            return f"mesh {value.mesh.tolist()}"
    return None


def _numpy_content(array: Any) -> str | bytes | None:
    if array.dtype.hasobject:
        return None
    if not array.shape:
        return repr(array.item())
    found = [f"{array.dtype}{array.shape}"]
    for start in range(0, array.size, numerics.CHUNK_ELEMENTS):
        chunk = array.flat[start : start + numerics.CHUNK_ELEMENTS]  # `flat` makes a copy
        if array.dtype.kind in "fc":
            chunk += 0.0
            chunk[chunk != chunk] = float("nan")
        found.append(numerics.digest(chunk.tobytes()))
    return " ".join(found).encode()


def _parts(value: Any) -> Iterator[tuple[str, Any, Any]] | None:
    """Return each part's path suffix, key and value, or None if the value hides its state.

    An item of a sequence is its own key.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return (
            (f"[{key!r}]" if _is_simple(key) else f"[<key {number}>]", key, item)
            for number, (key, item) in enumerate(list(dict.items(value)))
        )
    for sequence in (list, tuple, collections.deque):
        if issubclass(kind, sequence):
            items = list(sequence.__iter__(value))
            return ((f"[{number}]", item, item) for number, item in enumerate(items))
    if kind is object or not all(map(_shows_all_state, kind.__mro__[:-1])):
        return None
    return iter(_attributes(value))


def _attributes(value: Any) -> list[tuple[str, Any, Any]]:
    found: dict[str, Any] = {}
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) or name == "__dict__":
                try:
                    held = member.__get__(value)
                except AttributeError:  # a slot that is not set
                    continue
                found.update(held if name == "__dict__" else {name: held})
    return [(f".{name}", name, item) for name, item in found.items()]


def _shows_all_state(kind: type) -> bool:
    """Whether the class keeps all of its state in attributes. One written in C can hide some."""
    if kind is types.SimpleNamespace or kind.__module__ == "typing":
        return True
    is_python = kind.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == _IS_HEAP_TYPE
    has_native_code = any(isinstance(m, types.MethodDescriptorType) for m in vars(kind).values())
    return is_python and not has_native_code and "pybind" not in type(kind).__name__


def _is_simple(key: object) -> bool:
    return is_scalar(key) or (type(key) is tuple and all(map(_is_simple, key)))


def _is_torch(value: object, *names: str) -> bool:
    kind = loaded_torch()
    for name in names:
        kind = getattr(kind, name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)
