"""Reads and writes files in the user's project, atomically and never over the user's edits."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Mapping

from distdebug.model.errors import UsageError

MAX_BYTES = 1024 * 1024
_STAMP = re.compile(r"^.*Written by distdebug init; format \d+, checksum (\w+).*\n?", re.MULTILINE)


def read(path: str) -> str | None:
    """Return a file's text, or None if it is missing. Invalid UTF-8 survives being written back."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(
            f"cannot read {path} ({error.strerror}); correct that and try again"
        ) from None
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of 1 MiB, and was left as it is; make it smaller"
        )
    return data.decode(errors="surrogateescape")


def stamped(text: str, comment: str) -> str:
    """Append a checksum line, by which a later `init` can tell whether the file was edited."""
    return (
        text
        + comment.format(f"Written by distdebug init; format 1, checksum {_checksum(text)}")
        + "\n"
    )


def refuse_if_edited(files: Mapping[str, str]) -> None:
    for path in files:
        if (text := read(path)) is None:
            continue
        text = text.replace("\r\n", "\n")  # git may have converted the line ends
        stamp = _STAMP.search(text)
        if stamp is None or stamp[1] != _checksum(_STAMP.sub("", text)):
            raise UsageError(
                f"{path} has been changed, so nothing was written; --force overwrites it"
            )


def write_all(files: Mapping[str, str]) -> list[str]:
    """Write the files that have changed, and return a message for the user about each file."""
    lines = []
    for path, text in files.items():
        old = read(path)
        if old is not None and text in (old, old.replace("\r\n", "\n")):
            lines.append(f"{path} is up to date")
        else:
            _replace(path, text.encode(errors="surrogateescape"))
            lines.append(f"{'wrote' if old is None else 'updated'} {path}")
    return lines


def _replace(path: str, data: bytes) -> None:
    target = os.path.realpath(path)  # replace a symlink's target, and not the symlink
    temporary = f"{target}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise UsageError(
            f"cannot write {path} ({error.strerror}); correct that and try again"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
