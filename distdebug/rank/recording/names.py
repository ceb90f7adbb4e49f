"""Gives modules and parameters the names by which two recordings are paired."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.modules import paths
from distdebug.rank.tensors import shard_formats


class Names:
    """A module's name is its path. A later model has its class in front, if a path is taken."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}  # by the module's id
        self._loose: dict[int, str] = {}  # by the parameter's id
        self._taken: set[str] = set()
        self._models: list[weakref.ref[Any]] = []

    def of(self, module: Any) -> str | None:
        known = self._names.get(id(module))
        return known[1] if known and known[0]() is module else None

    def add_model(self, module: Any) -> Any:
        """Name every module of the model that holds this one. Returns that model."""
        model = paths.models([module])[0]
        walked = [(path, each) for path, each in paths.walk(model) if self.of(each) is None]
        own = {path for path, each in walked if path and not paths.children(each)}
        kind = paths.class_name(model)
        label = next(each for each in _numbered(kind) if each not in self._taken)
        has_prefix = not own.isdisjoint(self._taken)
        for path, each in walked:
            name = f"{label}.{path}" if has_prefix and path else path
            name = label if not path and self._models else name
            self._names[id(each)] = (weakref.ref(each), name)
        self._taken |= {label, *(self._names[id(each)][1] for _, each in walked)}
        self._models.append(weakref.ref(model))
        return model

    def add_loose(self, optimizer: Any) -> list[tuple[str, Any]]:
        """Name the optimizer's parameters that no model holds. Returns those that are new."""
        named = {id(parameter) for _, parameter in self.parameters()}
        held = paths.parameters_of(optimizer)
        is_beside_named, new = not named.isdisjoint(map(id, held)), []
        for each in held:
            is_known = id(each) in named or id(each) in self._loose
            if not (is_known or shard_formats.is_master(each, is_beside_named)):
                self._loose[id(each)] = f"parameter {len(self._loose)} outside the model"
                new.append((self._loose[id(each)], each))
        return new

    def loose(self, optimizer: Any) -> list[tuple[str, Any]]:
        held = paths.parameters_of(optimizer)
        return [(self._loose[id(each)], each) for each in held if id(each) in self._loose]

    def parameters(self, model: Any = None) -> Iterator[tuple[str, Any]]:
        """Those of one model, or of all. A tied parameter comes under each of its names."""
        is_lazy = loaded_torch().nn.parameter.is_lazy
        models = [model] if model is not None else [each() for each in self._models]
        for each in (each for each in models if each is not None):
            for _, module in paths.walk(each):
                if (name := self.of(module)) is not None:
                    for attribute, parameter in list(vars(module).get("_parameters", {}).items()):
                        if parameter is not None and not is_lazy(parameter):
                            yield f"{name}.{attribute}".lstrip("."), parameter


def _numbered(name: str) -> Iterator[str]:
    yield name
    number = 2
    while True:
        yield f"{name}#{number}"
        number += 1
