"""Prepares a script or module as `python` would: same argv, sys.path[0] and `__main__`.

runpy's public functions would differ: they restore `__main__` when the script's last line has
run, which breaks pickling in exit handlers and threads, and their frames show in the debugger.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import sys
import types
import zipimport
from typing import Any

from distdebug.rank.core import shadowing
from distdebug.rank.loading import imports

_private_runpy: Any = runpy
_replaced_main: list[types.ModuleType] = []  # keeps boot.py's module alive while it runs


class _NotFound(Exception):
    pass


def load(argv: list[str]) -> tuple[types.CodeType, dict[str, Any]]:
    """Set up `__main__`, and return the code and the globals to pass to exec()."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    sys.orig_argv[:] = [*sys.orig_argv[: -len(argv) - 1], *argv]
    try:
        code = {"-m": _load_module, "-c": _load_text}.get(argv[0], _load_path)(main, argv)
    except SyntaxError as error:
        imports.note_source(error.filename or "")  # so that --watch reruns once the file is fixed
        raise
    except _NotFound as error:
        raise SystemExit(f"{sys.executable}: {error}") from None
    return code, vars(main)


def _load_module(main: types.ModuleType, argv: list[str]) -> types.CodeType:
    sys.argv[:] = ["-m", *argv[2:]]
    _put_first_on_path(os.getcwd())
    code = _adopt(main, *_private_runpy._get_module_details(argv[1], _NotFound)[1:])
    sys.argv[0] = str(main.__file__)
    return code


def _load_text(main: types.ModuleType, argv: list[str]) -> types.CodeType:
    sys.argv[:] = ["-c", *argv[2:]]
    _put_first_on_path("")
    main.__loader__ = importlib.machinery.BuiltinImporter
    return compile(argv[1], "<string>", "exec", dont_inherit=True)


def _load_path(main: types.ModuleType, argv: list[str]) -> types.CodeType:
    sys.argv[:] = argv
    path = os.path.join(os.getcwd(), argv[0])
    if os.path.isdir(path) or _is_zip(path):
        sys.path.insert(0, path)
        shadowing.give_way()
        return _adopt(main, *_private_runpy._get_main_module_details(_NotFound)[1:])
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None)
    imports.note_source(path)
    if path.endswith(".pyc"):
        main.__loader__ = compiled = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = compiled.get_code("__main__")
        assert code is not None
        return code
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    with open(path, "rb") as source:
        text = source.read()
    return compile(text, path, "exec", dont_inherit=True)


def _adopt(
    main: types.ModuleType, spec: importlib.machinery.ModuleSpec, code: types.CodeType
) -> types.CodeType:
    imports.note_source(str(spec.origin))
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return code


def _is_zip(path: str) -> bool:
    try:
        zipimport.zipimporter(path)
    except zipimport.ZipImportError:
        return False
    return True


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
    shadowing.give_way()
