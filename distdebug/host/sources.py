"""Watches the source files that a job has imported, for saves and for edits to their imports."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import re
from collections.abc import AsyncIterator

from distdebug.model.preloads import file_version

_MAX_BYTES = 4 << 20
_IMPORT = re.compile(
    rb"^[ \t]*(from[ \t]+\S+(?=[ \t]+import\b)|import[ \t]+[^#\r\n]*)", re.MULTILINE
)
_SETS_VARIABLE = re.compile(
    rb"^[^#\n]*(?:environ(?:\[.*\]\s*=[^=]|\.(?:setdefault|update|pop))|putenv|del .*environ).*",
    re.MULTILINE,
)
_QUIET_MILLISECONDS = 20  # an editor saves in several system calls
_POLL_MILLISECONDS = 1000  # a network file system sends no events for another machine's writes


class Sources:
    """The job's source files, each with its version, its imports and the variables that it sets."""

    def __init__(self) -> None:
        self._versions: dict[str, list[int]] = {}  # by file: the version that was imported
        self._outlines: dict[str, tuple[set[bytes], list[bytes]] | None] = {}
        self._has_new_folder = asyncio.Event()
        self._folders: set[str] = set()

    def add(self, file: str, version: list[int] | None = None) -> None:
        if file not in self._versions and os.path.isfile(file):
            self._versions[file] = version or file_version(file)
            if (folder := os.path.dirname(os.path.realpath(file))) not in self._folders:
                self._folders.add(folder)
                self._has_new_folder.set()

    def read_new(self) -> None:
        """Record the outline of each new file, unless it has changed since it was imported."""
        for file in self._versions.keys() - self._outlines.keys():
            is_as_imported = file_version(file) == self._versions[file]
            self._outlines[file] = _outline(file) if is_as_imported else None

    def take_changes(self) -> str | None:
        """Accept the files as they are now, and return one whose edit makes preloading stale.

        That is a file that has dropped an import, sets other environment variables, or cannot be
        compared with its earlier version.
        """
        found = None
        for file in self._changed(with_deleted=True):
            self._versions[file] = file_version(file)
            old, new = self._outlines.get(file), _outline(file)
            self._outlines[file] = new
            if not (old and new and old[0] <= new[0] and old[1] == new[1]):
                found = file
            _forget_bytecode(file)
        return found

    async def saves(self) -> AsyncIterator[str]:
        """Yield a changed file, and keep yielding it until `take_changes` accepts the change."""
        import watchfiles

        must_poll = None
        while True:
            self._has_new_folder.clear()
            for file in self._changed()[:1]:
                yield file
            folders = [folder for folder in self._folders if os.path.isdir(folder)]
            if not folders:
                await asyncio.sleep(_POLL_MILLISECONDS / 1000)
                continue
            try:
                async for _ in watchfiles.awatch(
                    *folders,
                    watch_filter=None,
                    recursive=False,
                    step=_QUIET_MILLISECONDS,
                    debounce=10 * _QUIET_MILLISECONDS,
                    stop_event=self._has_new_folder,
                    rust_timeout=_POLL_MILLISECONDS,
                    yield_on_timeout=True,
                    force_polling=must_poll,
                ):
                    for file in self._changed()[:1]:
                        yield file
            except (OSError, RuntimeError):  # out of inotify watches, or a folder has just gone
                must_poll = True
                await asyncio.sleep(_POLL_MILLISECONDS / 1000)

    def _changed(self, with_deleted: bool = False) -> list[str]:
        now = {file: file_version(file) for file in self._versions}
        return [
            f
            for f, version in now.items()
            if version != self._versions[f] and (version or with_deleted)
        ]


def _outline(file: str) -> tuple[set[bytes], list[bytes]] | None:
    """Return a file's import statements, and its lines that change environment variables."""
    with contextlib.suppress(OSError), open(file, "rb") as source:
        text = source.read(_MAX_BYTES)
        return {line.strip() for line in _IMPORT.findall(text)}, _SETS_VARIABLE.findall(text)
    return None


def _forget_bytecode(file: str) -> None:
    """Delete a file's .pyc, which Python trusts if the size and the mtime in seconds are equal."""
    folder, name = os.path.split(file)
    prefix = os.environ.get("PYTHONPYCACHEPREFIX")
    cache = prefix + folder if prefix else os.path.join(folder, "__pycache__")
    stem = os.path.join(cache, os.path.splitext(name)[0])
    for compiled in glob.glob(f"{glob.escape(stem)}.*.pyc"):
        with contextlib.suppress(OSError):
            os.remove(compiled)
