"""Finds the path of a module or a parameter, as `named_modules` gives it but without wrappers.

A module does not know its parent, so a search goes through all objects that the garbage collector
tracks. That takes tens of milliseconds, and is done only when a path is asked for.
"""

from __future__ import annotations

import gc
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from distdebug.rank.core.patching import loaded_torch

# The attributes in which FSDP, activation checkpointing, torch.compile and Fabric keep a module.
_WRAPPED_IN = (
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_orig_mod",
    "_forward_module",
)
# The wrappers of torch, DeepSpeed and Megatron that keep it in `module`, as any class might.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "DeepSpeedEngine", "Float16Module")


class Name(NamedTuple):
    """Names a module within the outermost module that holds it."""

    model: str  # that module's class
    path: str  # empty for the model itself

    def __str__(self) -> str:
        return self.path or self.model


class Held(NamedTuple):
    """A parameter or buffer, and the module whose attribute it is."""

    path: str
    module: Any
    attribute: str
    tensor: Any


def is_module(value: object) -> bool:
    return issubclass(type(value), getattr(getattr(loaded_torch(), "nn", None), "Module", ()))


def instances(kind: type) -> list[Any]:
    """Every live object of a class.

    The search is one native call, so no other thread runs while it refers to all objects. A thread
    that is building a tuple would fail if anything else referred to that tuple.
    """
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    is_wanted = set(map(id, kinds)).__contains__
    objects: list[Any] = []
    found: list[Any] = []
    lazily = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    wanted = itertools.compress(objects, map(is_wanted, map(id, map(type, objects))))
    # `objects` comes to hold itself, so until it is cleared it would keep every object alive.
    steps = (partial(objects.extend, lazily), partial(found.extend, wanted), objects.clear)
    list(map(operator.methodcaller("__call__"), steps))
    return found


def children(module: Any) -> dict[str, Any]:
    held = vars(module).get("_modules") or {}  # missing until Module.__init__ has run
    return {name: child for name, child in list(held.items()) if child is not None}


def unwrapped(module: Any) -> Any:
    while name := _wrapped_in(module):
        module = children(module)[name]
    return module


def walk(model: Any) -> Iterator[tuple[str, Any]]:
    """Each module with its path. A wrapper has the path of the module that it wraps."""
    seen, waiting = set(), [("", model)]
    while waiting:
        path, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            skipped = _wrapped_in(module)
            for name, child in reversed(children(module).items()):
                waiting.append((path if name == skipped else _joined(path, name), child))


def models(running: Sequence[Any] = ()) -> list[Any]:
    """The modules that no other holds: first those that hold `running[0]`, and the larger first."""
    kind = getattr(getattr(loaded_torch(), "nn", None), "Module", None)
    # The search misses objects that the script has passed to gc.freeze().
    constructed = (m for m in (instances(kind) if kind else ()) if "_modules" in vars(m))
    found = {id(module): module for module in (*running, *constructed)}
    held = {id(child) for module in found.values() for child in children(module).values()}

    def preference(model: Any) -> tuple[bool, int]:
        inside = {id(module) for _, module in walk(model)}
        return bool(running) and id(running[0]) in inside, len(inside)

    return sorted((m for m in found.values() if id(m) not in held), key=preference, reverse=True)


def class_name(model: Any) -> str:
    return type(unwrapped(model)).__name__.removeprefix("FSDP")  # fully_shard renames a class


def names(running: Sequence[Any]) -> Iterator[tuple[Any, Name]]:
    """Every module with its name. A module of several models comes once for each."""
    for model in models(running):
        kind = class_name(model)
        yield from ((module, Name(kind, path)) for path, module in walk(model))


def tensors(model: Any) -> Iterator[Held]:
    """A model's parameters and buffers."""
    for path, module in walk(model):
        for attribute, tensor in own_tensors(module).items():
            yield Held(_joined(path, attribute), module, attribute, tensor)


def parameter_names() -> dict[int, str]:
    """The path of every model's parameters and buffers, by id. A path that recurs is numbered."""
    found: dict[int, str] = {}
    uses: Counter[str] = Counter()
    for held in itertools.chain.from_iterable(map(tensors, models())):
        if id(held.tensor) not in found:
            uses[held.path] += 1
            found[id(held.tensor)] = held.path + (f" #{n}" if (n := uses[held.path]) > 1 else "")
    return found


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def own_tensors(module: Any) -> dict[str, Any]:
    tables = (vars(module).get(table) or {} for table in ("_parameters", "_buffers"))
    return {name: held for table in tables for name, held in table.items() if held is not None}


def without_wrappers(path: str) -> str:
    """Drop the parts of a path that can only be a wrapper's."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPED_IN)


def _wrapped_in(module: Any) -> str:
    is_wrapper = any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)
    held = children(module)
    return next((n for n in (("module",) if is_wrapper else _WRAPPED_IN) if n in held), "")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
