"""The file through which ranks find `serve`: where it listens, and the job's secret."""

from __future__ import annotations

import json
import os
import stat
from typing import NamedTuple

from distdebug.model.decoding import decode
from distdebug.model.errors import UsageError
from distdebug.model.printable import shell_word

SCHEMA = 1
_MAX_BYTES = 64 * 1024


class NoJobFile(UsageError):
    """The job file does not exist, or does not exist yet."""


class JobFile(NamedTuple):
    """The contents of a job file."""

    addresses: list[str]  # to be tried in this order
    port: int
    secret: str
    host: str
    pid: int

    def as_text(self) -> str:
        return json.dumps({"schema": SCHEMA, **self._asdict()}, indent=2) + "\n"


def read(path: str) -> JobFile:
    """Read a job file, unless another user can write it: its writer can run code in the ranks."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            text = file.read(_MAX_BYTES) if stat.S_ISREG(info.st_mode) else b""
    except FileNotFoundError:
        command = f"distdebug serve --job-file {shell_word(path)}"
        raise NoJobFile(
            f"there is no job file {path}; start `{command}` first, "
            "in a folder that this machine shares"
        ) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a path")
        raise UsageError(f"cannot read the job file {path} ({reason}); check --job-file") from None
    if (job := _parse(text)) is None:
        raise UsageError(f"{path} is not a job file of this distdebug; give --job-file another")
    if info.st_mode & 0o022 or (os.geteuid() != 0 and info.st_uid not in (0, os.geteuid())):
        raise UsageError(f"another user can write the job file {path}; make it yours, mode 600")
    return job


def _parse(text: bytes) -> JobFile | None:
    try:
        fields = json.loads(text)
        job = decode(JobFile, [fields[name] for name in JobFile._fields])
        is_known = fields["schema"] == SCHEMA
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    is_sound = 0 < job.port < 65536 and job.secret.isascii() and job.addresses
    return job if is_known and is_sound else None
