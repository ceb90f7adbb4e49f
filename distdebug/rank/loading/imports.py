"""Watches imports, to report the script's own files and the libraries that a spare can preload."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from distdebug.model.messages.from_rank import LibraryImported, SourceLoaded
from distdebug.model.preloads import Preload, file_version
from distdebug.model.user_code import is_installed
from distdebug.rank.core import channel, frames, identity, shadowing
from distdebug.rank.core.patching import Around, Bracket, Function, assign, hidden_from_compiler
from distdebug.rank.debugger import lifecycle as debugger

machinery: Any = vars(importlib)["_bootstrap"]
# The environment variables that torch's lazy imports may read. TORCH_NCCL_* are read only by a
# process group, and distdebug sets some of them itself in the middle of the script.
_TORCH_VARIABLES = re.compile("TORCH(?!_NCCL_)|TRITON")


class _ImportLog:
    """Tracks which libraries a spare could import ahead of the script, with the same result."""

    def __init__(self) -> None:
        self.baseline = dict(os.environ)  # the environment without the script's own changes
        self.is_open = True
        self.is_inside = False
        self.packages: set[str] = set()
        self.last_env: dict[str, str | None] = {}

    def admits(self, step: Preload) -> bool:
        if step.package != "torch" and _has_begun_work():
            return False  # the library may read the rank or the device as it is imported
        if step.package not in self.packages:
            return True
        # A warm rerun checks the environment only at a package's first import.
        changed = changes(self.last_env, step.env)
        if step.package == "torch":
            return not any(map(_TORCH_VARIABLES.search, changed))
        return not changed


_record: _ImportLog | None = None
_sources: set[str] = set()
_modules_scanned = 0
after_new_library: Function | None = None
before_loading: Function | None = None  # called with each module's file


def follow(records: bool) -> None:
    global _record
    _record = _ImportLog() if records else None
    original, find_and_load = machinery._load_unlocked, machinery._find_and_load

    give_way_for = hidden_from_compiler(shadowing.give_way_for)

    @hidden_from_compiler
    def find_ours(name: str, import_: Any) -> Any:
        with shadowing.standard_first():
            return find_and_load(name, import_)

    def find(name: str, import_: Any) -> Any:
        if name.startswith("distdebug.") and name not in sys.modules:
            return find_ours(name, import_)
        give_way_for(name)
        return find_and_load(name, import_)

    def load(spec: ModuleSpec) -> Any:
        if not spec.has_location:
            return original(spec)
        if before_loading is not None:
            before_loading(str(spec.origin))
        with debugger.importing(spec), _noting(spec):
            return original(spec)

    assign(machinery, _load_unlocked=as_machinery(load), _find_and_load=as_machinery(find))


def as_machinery(function: Function) -> Function:
    """Give a function importlib's file name, so that tracebacks and warnings skip its frame."""
    function.__code__ = function.__code__.replace(co_filename=machinery._load.__code__.co_filename)
    return function


def changes(before: Any, after: Any) -> dict[str, str | None]:
    after = dict(after)
    return {
        name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)
    }


def scripts_variables() -> dict[str, str | None]:
    """The changes to the environment, except those that libraries made as they were imported."""
    return changes(_record.baseline, os.environ) if _record else {}


def apply(changed: dict[str, str | None], environment: Any) -> None:
    for name, value in changed.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value


def note_source(file: str) -> None:
    if _record is not None and file not in _sources:
        _sources.add(file)
        channel.send(SourceLoaded(os.path.abspath(file), file_version(file)))


def note_other_sources() -> None:
    """Report the user's files that were loaded by path, which no import hook sees."""
    global _modules_scanned
    if channel.setup and channel.setup.watches_sources and len(sys.modules) != _modules_scanned:
        _modules_scanned = len(sys.modules)
        for file in files_of_modules():
            if frames.is_users_file(file) and file not in _sources and os.path.isfile(file):
                note_source(file)


def files_of_modules() -> Iterator[str]:
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError):  # getattr would load a lazy module
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield file


def is_script_running() -> bool:
    """Whether this is the main thread, and is not evaluating an expression for the debugger."""
    return threading.get_ident() == frames.main_thread().ident and not debugger.is_busy_here()


def has_touched_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def _has_begun_work() -> bool:
    return has_touched_cuda() or identity.distributed_if_joined() is not None


@hidden_from_compiler
def _noting(spec: ModuleSpec) -> Bracket:
    if _record is not None and channel.setup is not None:
        if frames.is_users_file(str(spec.origin)):
            note_source(str(spec.origin))
            # A spare whose library imports this user file would miss later edits to the file.
            _record.is_open &= not _record.is_inside
        elif not _record.is_inside and is_script_running():
            return Bracket(_recording(_record, spec))
    return Bracket()


def _recording(record: _ImportLog, spec: ModuleSpec) -> Around:
    file = str(spec.origin)
    step = None
    if is_installed(file) and not frames.is_ours(file) and not frames.is_debugger(file):
        step = Preload(spec.name, file, scripts_variables(), list(sys.path), list(sys.argv))
        step = step if record.admits(step) else None
    before, had_touched_cuda = dict(os.environ), has_touched_cuda()
    record.is_inside = True
    try:
        yield
    finally:
        record.is_inside = False
        apply(changes(before, os.environ), record.baseline)
    record.is_open &= had_touched_cuda == has_touched_cuda()
    if step is not None and after_new_library is not None:
        after_new_library(step)
    if step is not None and record.is_open:
        record.packages.add(step.package)
        record.last_env = step.env
        channel.send(LibraryImported(step))


def is_recording() -> bool:
    return _record is not None and _record.is_open
