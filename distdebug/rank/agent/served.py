"""Makes this process a rank of `distdebug serve`.

Once the script has begun, no failure in this module may end the process.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import socket
import struct
import sys
import threading
import time
from types import FrameType, TracebackType

from distdebug.model import handshake, job_file
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo
from distdebug.rank.agent import detached, shutdown, slurm, startup
from distdebug.rank.agent.handshake import ServeConnector, Unreachable
from distdebug.rank.core import channel, frames, identity
from distdebug.rank.debugger import lifecycle as debugger

_RETRY_SECONDS = 10.0  # `serve` may be starting too, and a shared folder may lag
_SILENCE_SECONDS = 60.0  # how long to wait for a `serve` that is alive but suspended
_F_SETOWN_EX, _F_OWNER_TID = 15, 0

_has_joined = False  # a forked child inherits this, and so does not join again
_faults: socket.socket | None = None


def join_as_command(path: str) -> bool:
    """Join for the `distdebug join` command. Returns whether to stop on entry."""
    os.environ.update(slurm.torch_variables(os.environ))
    try:
        return _join(path, None, is_worker=False)
    except Unreachable as error:
        detached.say(_own_rank(), f"{error}; the script runs without it")
    except UsageError as error:
        # `serve` may have ended since torchrun's first attempt, which must not fail a restart.
        can_be_restart = bool(identity.number("TORCHELASTIC_MAX_RESTARTS"))
        if not can_be_restart:
            detached.say(_own_rank(), str(error))
            raise SystemExit(2) from None
        detached.say(_own_rank(), f"{error}. The script runs without it")
    return False


def join_as_worker(path: str, rank: int | None, caller: FrameType) -> Reporting:
    if not _has_joined and channel.setup is None:
        try:
            frames.choose_main_thread()
            stops_on_entry = _join(path, rank, is_worker=True)
        except (UsageError, Unreachable) as error:
            detached.say(_own_rank() if rank is None else rank, f"{error}; going on without it")
        else:
            shutdown.report_uncaught_errors()
            debugger.begin_in(caller, stops_on_entry)
    return Reporting()


class Reporting:
    """The context manager that `distdebug.join` returns. Reports an exception that leaves it.

    A framework catches what its workers raise, so no excepthook would see that exception.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            shutdown.report_error(error)


def _join(path: str, rank: int | None, is_worker: bool) -> bool:
    """Connect to `serve` and wait for the start. Returns whether to stop on entry."""
    global _has_joined, _faults
    info = _describe_self(rank, is_worker)
    connector, probe = _connect_with_retries(path, info)
    probe.settimeout(_SILENCE_SECONDS)
    _faults = connector.connect(handshake.FAULTS)
    debugger.connect_through(lambda: connector.connect(handshake.DEBUGGER))
    on_loss = functools.partial(_on_serve_lost, info.rank)
    if startup.become_rank(probe, _faults.fileno(), on_loss, is_worker) is None:
        raise Unreachable("`distdebug serve` has hung up")
    _has_joined = True
    with channel.degrading("report crashes and stacks"):
        _route_sigurg_here(_faults)
    return startup.wait_to_begin()


def _own_rank() -> int | None:
    return identity.rank() if identity.is_known() else None


def _describe_self(rank: int | None, is_worker: bool) -> RankInfo:
    if rank is None and not identity.is_known():
        raise UsageError(
            "this process has no rank; join after init_process_group, or give join a rank="
            if is_worker
            else "this process has no rank; start `join` with torchrun or srun, or set RANK"
        )
    if type(rank) not in (int, type(None)):
        raise UsageError(f"rank= must be a whole number, not {rank!r}")
    allowed, used = (
        identity.number(f"TORCHELASTIC_{n}") for n in ("MAX_RESTARTS", "RESTART_COUNT")
    )
    knows_size = identity.world_size() > 1 or "WORLD_SIZE" in os.environ
    return RankInfo(
        rank=identity.rank() if rank is None else rank,
        local_rank=identity.local_rank(),
        world_size=identity.world_size() if rank is None and knows_size else 0,
        host=socket.gethostname(),
        pid=os.getpid(),
        thread=threading.current_thread().name[:200],
        restarts_left=(allowed or 0) - (used or 0),
        is_worker=is_worker,
    )


def _connect_with_retries(path: str, info: RankInfo) -> tuple[ServeConnector, socket.socket]:
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            job = job_file.read(path)
            connector = ServeConnector(job, info)
            return connector, connector.connect(handshake.PROBE)
        except job_file.NoJobFile:
            if time.monotonic() > deadline:
                raise
        except Unreachable:
            if time.monotonic() > deadline:
                if job.addresses[0].startswith(("127.", "::1")) and job.host != info.host:
                    raise UsageError(
                        f"`distdebug serve` listens only on the loopback of {job.host}, "
                        f"and this is {info.host}; start it with --address 0.0.0.0"
                    ) from None
                raise
        time.sleep(0.2)


def _route_sigurg_here(connection: socket.socket) -> None:
    """Direct the SIGURG of TCP urgent data to this thread.

    `serve` sends urgent data to get a stack dump even while native code holds the GIL.
    """
    if sys.platform == "linux":
        owner = struct.pack("ii", _F_OWNER_TID, threading.get_native_id())
        fcntl.fcntl(connection, _F_SETOWN_EX, owner)
    else:
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())


def _on_serve_lost(rank: int) -> None:
    with contextlib.suppress(Exception):
        startup.report_faults_to_stderr()
    detached.run_detached(rank)
