"""Writes the job file of `serve`, readable only by its user, and never over an unrelated file."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator

from distdebug.host import jobs
from distdebug.model import job_file
from distdebug.model.errors import UsageError
from distdebug.model.job_file import JobFile


@contextlib.contextmanager
def published(path: str, job: JobFile, is_still_needed: Callable[[], bool]) -> Iterator[None]:
    """Write the job file, and remove it on exit unless it was replaced or is still needed."""
    _check_is_free(path)
    path = os.path.realpath(path)
    try:
        # Write atomically, since ranks may be polling for the file. mkstemp gives it mode 0600.
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".distdebug-")
        try:
            with open(descriptor, "w") as file:
                file.write(job.as_text())
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise
    except OSError as error:
        raise UsageError(
            f"cannot write the job file {path} ({error.strerror}); choose another --job-file"
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(UsageError, OSError):
            if job_file.read(path) == job and not is_still_needed():
                os.unlink(path)


def _check_is_free(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) == 0:  # an empty file, as from mktemp
            return
    try:
        old = job_file.read(path)
    except job_file.NoJobFile:
        return
    except UsageError:
        raise UsageError(
            f"{path} cannot be written, or holds something else; choose another --job-file"
        ) from None
    if old.host == socket.gethostname() and old.pid in {job.pid for job in jobs.running()}:
        raise UsageError(f"job {old.pid} is using {path}; end it, or choose another --job-file")
