"""Keeps the private folder of this user's running jobs. Each has a subfolder, `PID-RUNID`."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import socket
import stat
import time
from typing import NamedTuple

from distdebug.model.errors import UsageError
from distdebug.model.paths import CONTROL_SOCKET, socket_address

_YOUNG_SECONDS = 60.0


class RunningJob(NamedTuple):
    """A live job of this user: its launcher's pid, its run id and its folder."""

    pid: int
    run_id: str
    folder: str


def folder_for(run_id: str) -> str:
    return os.path.join(_root(), f"{os.getpid()}-{run_id}")


def create_folder(run_id: str) -> str:
    with contextlib.suppress(FileExistsError):
        os.mkdir(_root(), 0o700)
    _check_private()
    running()  # clears away the folders of jobs that a power cut ended
    os.mkdir(folder_for(run_id), 0o700)
    return folder_for(run_id)


def running() -> list[RunningJob]:
    """Return this user's live jobs, and delete the folders of dead ones."""
    try:
        _check_private()
        names = sorted(os.listdir(_root()))
    except OSError:
        return []
    jobs = []
    for name in names:
        pid, _, run_id = name.partition("-")
        if pid.isascii() and pid.isdigit():
            job = RunningJob(int(pid), run_id, os.path.join(_root(), name))
            if _is_alive(job.pid) and not _is_abandoned(job.folder):
                jobs.append(job)
            else:
                shutil.rmtree(job.folder, ignore_errors=True)
    return jobs


def find(name: str | None) -> RunningJob:
    """Return the job whose launcher's pid or run id is `name`, or with no name the only job."""
    jobs = running()
    wanted = name and name.partition(".")[0]  # a rerun's DISTDEBUG_RUN_ID ends in its number
    matches = [job for job in jobs if wanted in (None, str(job.pid), job.run_id)]
    if len(matches) == 1:
        return matches[0]
    if not jobs:
        raise UsageError("you have no running job; start one with `distdebug run`")
    problem = "several jobs are running" if name is None else f"no running job is called {name!r}"
    raise UsageError(f"{problem}; name one by its pid: {', '.join(str(job.pid) for job in jobs)}")


def _root() -> str:
    # TMPDIR is ignored: batch systems set it for each job, and `attach` runs in another shell.
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    base = runtime if runtime and os.access(runtime, os.W_OK) else "/tmp"
    return os.path.join(os.path.abspath(base), f"distdebug-{os.geteuid()}")


def _check_private() -> None:
    info = os.lstat(_root())
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise PermissionError(f"{_root()} is not a folder that only you can use")


def _is_abandoned(folder: str) -> bool:
    """Whether no launcher listens in the folder. A live pid proves nothing, as pids are reused.

    A new folder is never taken as abandoned, because its socket takes a moment to listen.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        if time.time() - os.stat(folder).st_mtime > _YOUNG_SECONDS:
            probe.setblocking(False)
            with socket_address(folder, CONTROL_SOCKET) as address:
                return probe.connect_ex(address) in (errno.ECONNREFUSED, errno.ENOENT)
    return False


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return False
    return True
