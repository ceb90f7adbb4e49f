"""Lets a module of the user's have the name of a standard one, such as `code` or `queue`.

Under python, the script's folder comes before the standard library. In a rank, distdebug and the
debugger have already put many standard modules into sys.modules, where they would win.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Set
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder
from types import ModuleType

_STANDARD_FOLDER = os.path.dirname(os.__file__)
# Python finds these before it looks at sys.path, or has imported them before distdebug.
_FIXED = {*sys.builtin_module_names, *sys.modules["distdebug"]._modules_before}
# Modules that debugpy imports and torch does not. They have no state, so can be imported twice.
_ONLY_FOR_DEBUGGER = {"code", "html", "xml"}
_set_aside: dict[str, ModuleType] = {}  # the standard modules whose names the user's have taken


def give_way() -> None:
    """Take the standard modules that the script's sys.path would not find out of sys.modules."""
    _set_aside.update(_take_out({name for name in _taken_names() if _is_standard(name)}))


def give_way_for(name: str) -> None:
    """Before the import of a submodule: give way if only the user's package can have it.

    The script may have changed sys.path since it began. It may also have imported the standard
    module by then, so nothing changes for an import that can succeed as it is.
    """
    package, _, inside = name.partition(".")
    if inside and package in sys.stdlib_module_names and _is_standard(package):
        child = f"{package}.{inside.partition('.')[0]}"
        folders = getattr(sys.modules[package], "__path__", [])
        is_missing = child not in sys.modules and PathFinder.find_spec(child, folders) is None
        if is_missing and package in _taken_names():
            _set_aside.update(_take_out({package}))


@contextlib.contextmanager
def standard_first() -> Iterator[None]:
    """Give the standard library its names back while distdebug or the debugger imports."""
    names = {name for name in _taken_names() if not _is_standard(name)}
    if not names or any(isinstance(finder, _StandardFinder) for finder in sys.meta_path):
        yield
        return
    users = _take_out(names)
    sys.modules.update({n: m for n, m in _set_aside.items() if n.partition(".")[0] in names})
    sys.meta_path.insert(0, finder := _StandardFinder(names))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _set_aside.update(_take_out(names))
        sys.modules.update(users)


@contextlib.contextmanager
def loading_debugger() -> Iterator[None]:
    """As `standard_first`. Then free the names that only the debugger uses, for any later path."""
    unused = _ONLY_FOR_DEBUGGER - sys.modules.keys()
    with standard_first():
        yield
    _set_aside.update(_take_out(set(filter(_is_standard, unused))))


class _StandardFinder:
    """A sys.meta_path entry that looks for some names in the standard library alone."""

    def __init__(self, names: Set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, _split_path()[1]) if name in self._names else None


def _split_path() -> tuple[list[str], list[str]]:
    """sys.path before the standard library, and from there on."""
    at = sys.path.index(_STANDARD_FOLDER) if _STANDARD_FOLDER in sys.path else 0
    return sys.path[:at], sys.path[at:]


def _taken_names() -> set[str]:
    """The names of standard modules under which an import would now find a file of the user's."""
    folders = _split_path()[0]
    listed: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError, TypeError):
            listed |= _names_in(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns)
    names = listed - _FIXED
    specs = [PathFinder.find_spec(n, folders) for n in names if not FrozenImporter.find_spec(n)]
    return {spec.name for spec in specs if spec and spec.origin}  # a bare folder has no origin


@functools.lru_cache(maxsize=64)
def _names_in(folder: str, modified: int) -> frozenset[str]:
    return sys.stdlib_module_names & {entry.partition(".")[0] for entry in os.listdir(folder)}


def _is_standard(name: str) -> bool:
    """Whether sys.modules holds the standard module of this name."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and file.startswith(_STANDARD_FOLDER + os.sep)


def _take_out(names: Set[str]) -> dict[str, ModuleType]:
    """Remove packages from sys.modules, with their submodules."""
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in names}
