"""Preloads the job's libraries in a spare, and checks that the script cannot notice.

If a warm rerun could differ from a cold start, the spare gives up and the launcher starts cold.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any

from distdebug.model.messages.answers import Preloads
from distdebug.model.messages.from_rank import NeedsColdStart, SpareIdle
from distdebug.model.preloads import Preload, file_version
from distdebug.model.user_code import is_installed
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Function
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import imports

_versions: dict[str, list[int]] = {}
_unchecked: dict[str, Preload] = {}  # preloaded packages that the script has yet to import
_forked_with: Preload | None = None


def wait_as_spare() -> None:
    """Preload what the launcher orders. Returns when this process is to become a rank."""
    # Note each version before loading, or an edit during the load would be missed.
    imports.before_loading = _note_version
    while (order := channel.ask(SpareIdle(), Preloads)) is not None:
        for step in order.steps:
            if problem := _preload(step):
                _give_up(problem, step.package)
        if order.debugpy:
            debugger.preload(order.debugpy)
        for file in (*filter(is_installed, sys.path), *imports.files_of_modules()):
            _note_version(file)
    imports.before_loading = None
    if not channel.is_open():
        raise SystemExit(1)  # the launcher has gone
    for file, version in _versions.items():
        if file_version(file) != version:
            _give_up(f"{file} has changed")


def _note_version(file: str) -> None:
    if file not in _versions:
        _versions[file] = file_version(file)


def note_forked() -> None:
    global _forked_with
    if torch := sys.modules.get("torch"):
        _forked_with = _unchecked["torch"] = Preload("torch", str(torch.__file__), {}, [], [])


def check_as_script_imports() -> None:
    """Check each preloaded package as the script imports it.

    A module that is already loaded reaches no import hook, so this wraps both the import statement
    and importlib.import_module.
    """
    if not _unchecked:
        return
    statement, function = builtins.__import__, imports.machinery._gcd_import

    def by_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        check(name, level)
        return statement(name, globals, locals, fromlist, level)

    def by_function(name: str, package: str | None = None, level: int = 0) -> Any:
        check(name, level)
        return function(name, package, level)

    def check(name: str, level: int) -> None:
        package = str(name).partition(".")[0]
        if level or package not in _unchecked or not _is_for_script(sys._getframe(2)):
            return
        _compare(_unchecked.pop(package))
        if not _unchecked and builtins.__import__ is by_statement:
            builtins.__import__, imports.machinery._gcd_import = statement, function

    wrapper: Function = imports.as_machinery(by_statement)
    builtins.__import__, imports.machinery._gcd_import = wrapper, imports.as_machinery(by_function)
    imports.after_new_library = _check_order


def _is_for_script(caller: Any) -> bool:
    file = caller.f_code.co_filename
    return not (frames.is_ours(file) or frames.is_debugger(file)) and imports.is_script_running()


def _compare(step: Preload) -> None:
    names = ", ".join(sorted(imports.changes(step.env, imports.scripts_variables()))[:5])
    if names and step is _forked_with:
        channel.notice(
            f"warning: the script sets {names} before it imports torch, but --fork has imported "
            "torch already. If torch must see that as it loads, set it in your shell"
        )
    elif names:
        _give_up(
            f"the script sets {names} differently before it imports {step.package}", step.package
        )
    found = PathFinder.find_spec(step.package)
    loaded = getattr(sys.modules.get(step.package), "__spec__", None)
    if found and found.origin and loaded and loaded.origin != found.origin:
        if step is _forked_with:
            channel.notice(f"warning: --fork has imported {loaded.origin}, and not {found.origin}")
        else:
            _give_up(f"{step.package} is now found at {found.origin}", step.package)


def _check_order(step: Preload) -> None:
    """Give up if a new library precedes a preloaded one: some affect what is imported later."""
    if later := [other for other in _unchecked.values() if other is not _forked_with]:
        _give_up(
            f"the script now imports {step.package} before {later[0].package}", later[0].package
        )


def _preload(step: Preload) -> str | None:
    """Import one library. Returns why this spare cannot be used, or None on success."""
    try:
        with _as_the_script_had_it(step):
            module = importlib.import_module(step.module)
    except (Exception, SystemExit) as error:
        return f"importing {step.module} beforehand raised {type(error).__name__}"
    if getattr(module, "__file__", step.file) != step.file:
        return f"{step.module} is no longer at {step.file}"
    if not imports.is_recording():
        return f"importing {step.module} starts CUDA, or imports your own code"
    _unchecked.setdefault(step.package, step)
    return None


@contextlib.contextmanager
def _as_the_script_had_it(step: Preload) -> Iterator[None]:
    """Apply the script's environment, path and argv for one import. The library's changes stay."""
    undo = {name: os.environ.get(name) for name in step.env}
    path, argv = sys.path[:], sys.argv[:]
    imports.apply(step.env, os.environ)
    sys.path[:], sys.argv[:] = step.path, step.argv
    try:
        yield
    finally:
        imports.apply(
            {n: v for n, v in undo.items() if os.environ.get(n) == step.env[n]}, os.environ
        )
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in [*step.path, *path])]
        sys.argv[:] = argv


def _give_up(reason: str, package: str | None = None) -> None:
    channel.ask(NeedsColdStart(reason, package))  # the launcher ends this process
    os._exit(1)
