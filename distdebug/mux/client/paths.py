"""Translates between the editor's paths and the job's, through `pathMappings` and symlinks.

debugpy finds a breakpoint's file through symlinks, but maps a frame's path only as it is spelled.
The editor would then open the same file a second time, without its breakpoints.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from distdebug.dap.framing import Json

_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]|\\\\")


class EditorPaths:
    """Owns what the session has learned about the editor's names for the job's files."""

    def __init__(self, settings: Callable[[], Json]) -> None:
        self._settings = settings
        self._names: dict[str, str] = {}  # by the real path of a file or folder
        self._real_paths: dict[str, str] = {}

    @property
    def mappings(self) -> list[tuple[str, str]]:
        """Pairs of the editor's folder and the job's."""
        return [
            (mapping["localRoot"], os.path.abspath(mapping["remoteRoot"]))
            for mapping in self._settings().get("pathMappings") or []
            if mapping.get("localRoot") and mapping.get("remoteRoot")
        ]

    def begin_run(self) -> None:
        self._real_paths.clear()  # a symlink may have been changed

    def learn(self, path: str) -> None:
        """Note the editor's name for a file, its folder, and the folders up to a symlink."""
        in_job = self._to_job(path)
        if not os.path.isabs(in_job) or not os.path.isfile(in_job):
            return
        self._names[self._real(in_job)] = path
        if in_job == path:  # a mapping already gives the names of its folders
            for height, folder in enumerate(map(str, PurePath(path).parents)):
                if height == 0 or self._real(folder) != folder:
                    self._names[self._real(folder)] = folder

    def mapped(self, path: str) -> str:
        """The path that debugpy gives a frame of this file."""
        return _moved(path, [(remote, local) for local, remote in self.mappings]) or path

    def shown(self, path: str) -> str:
        """The editor's own name for one of the job's files."""
        if (mapped := self.mapped(path)) != path or not os.path.isabs(path):
            return mapped
        roots = {self._real(remote): local for local, remote in self.mappings} | self._names
        deepest_first = sorted(roots.items(), key=lambda root: -len(root[0]))
        return _moved(self._real(path), deepest_first) or path

    def explain_missing(self, path: str, folders: Sequence[str]) -> str:
        """Say why the job lacks one of the editor's files. `folders` are where it has its code."""
        missing = f"the job has no file {self._to_job(path)}"
        parts = _with_slashes(path).split("/")
        for start in range(1, len(parts)):  # the longest match is the likeliest
            for folder in folders:
                if os.path.isfile(found := os.path.join(folder, *parts[start:])):
                    local = path[: len("/".join(parts[:start]))] or "/"
                    mapping = json.dumps({"localRoot": local, "remoteRoot": folder})
                    return f'{missing}, but has {found}; set "pathMappings" to [{mapping}]'
        where = f"; it runs in {folders[0]}" if folders else ""
        return f'{missing}{where}. If the file is the job\'s, correct "pathMappings"'

    def _to_job(self, path: str) -> str:
        return _moved(path, self.mappings) or path

    def _real(self, path: str) -> str:
        if path not in self._real_paths:
            self._real_paths[path] = os.path.realpath(path)
        return self._real_paths[path]


def _moved(path: str, roots: Sequence[tuple[str, str]]) -> str | None:
    """Move a path from the first old root that holds it to the new root of that pair."""
    for old, new in roots:
        fold = str.lower if _WINDOWS_PATH.match(old) else str
        prefix = _with_slashes(old).rstrip("/")
        if fold(_with_slashes(path) + "/").startswith(fold(prefix + "/")):
            rest = _with_slashes(path)[len(prefix) :]
            is_windows = _WINDOWS_PATH.match(new) and "\\" in new
            return new.rstrip("/\\") + (rest.replace("/", "\\") if is_windows else rest)
    return None


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/") if _WINDOWS_PATH.match(path) else path
