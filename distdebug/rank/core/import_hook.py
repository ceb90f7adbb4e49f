"""Runs code just after the script imports a module, so that distdebug never imports it first.

rank/sitecustomize.py loads this file in the middle of an import, so it imports next to nothing.
"""

from __future__ import annotations

import importlib.util
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def note_loaded(name: str) -> None:
    """Run the actions for a module that distdebug has loaded by its path."""
    for finder in list(sys.meta_path):
        if isinstance(finder, _Finder) and finder._name == name:
            finder._loaded(sys.modules[name])


class _Finder:
    """A sys.meta_path entry that wraps one module's loader, to run an action after the import."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._passing = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._passing:
            return None
        self._passing = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._passing = False
        # Libraries call find_spec only to see whether torch exists, so the hook has to stay.
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec, self._loaded)
            spec.loader = loader
        return spec

    def _loaded(self, module: ModuleType) -> None:
        if not self._passing:
            self._passing = True
            self._action(module)


class _Loader:
    def __init__(self, spec: ModuleSpec, loaded: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        self._loaded(module)


# What rank/core/patching.py hides from torch.compile, each with whether its callees are hidden too.
CALLED_BY_IMPORTS = [
    *((each.__code__, True) for each in (_Finder.find_spec, _Finder._loaded, _Loader.__getattr__)),
    (_Loader.exec_module.__code__, False),
]
