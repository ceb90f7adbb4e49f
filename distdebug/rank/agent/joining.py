"""Makes a followed process a rank, through the socket in the job's folder.

A process joins before its first line if its launcher has given it a rank, and otherwise inside
init_process_group.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from distdebug.model import rank_variables
from distdebug.model.following import Arrival
from distdebug.model.messages.answers import NewRank
from distdebug.model.messages.from_rank import ParentBecomesRank
from distdebug.model.paths import CHILDREN_SOCKET, socket_address
from distdebug.model.rank_setup import FOUND, LAUNCHED, SPAWNED, RankSetup
from distdebug.model.wire import Message
from distdebug.rank.agent import shutdown, startup
from distdebug.rank.c10d import rendezvous
from distdebug.rank.core import channel, frames, identity, patching, unobtrusive
from distdebug.rank.core.patching import Around, PatchedCall, observe
from distdebug.rank.debugger import lifecycle as debugger

options: RankSetup | None = None  # the job's, if this process may become one of its ranks
has_children = False  # whether this process has started a child that may become a rank
_asked_in: int | None = None  # the pid that has asked from inside torch, since a fork inherits this


def join_from_environment() -> bool:
    """Join as the rank that the environment names. Returns whether to stop on entry."""
    store = _store_in("env://")
    return (
        _join(identity.rank(), identity.world_size(), store, is_in_init=False)
        and startup.wait_to_begin()
    )


def join_in_init(torch: Any) -> None:
    """Detect init_process_group by the functions that it calls, since scripts import it by name."""

    def on_rendezvous(call: PatchedCall) -> None:
        if place := rendezvous.place_in(call.arguments):
            _request_rank(call, *place, _store_in(call["url"]))

    def new_group(call: PatchedCall) -> Around:
        if not torch.distributed.is_initialized():  # given a store, torch makes no rendezvous
            _request_rank(call, call["group_rank"], call["group_size"], "")
        with _without_parents_local_rank():
            yield

    with channel.degrading("follow ranks that the script starts"):
        observe(torch.distributed.distributed_c10d, "rendezvous", on_rendezvous)
        observe(torch.distributed.distributed_c10d, "_new_process_group_helper", new_group)


def is_parent_of_ranks() -> bool:
    """Whether this is the one process of `run -n 1`, and has started children."""
    is_launched = channel.setup is not None and channel.setup.origin == LAUNCHED
    return has_children and is_launched and options is not None and options.world_size == 1


def ask_as_parent(question: Message) -> None:
    """Send an event that may change this parent's rank, and adopt the rank in the answer."""
    if (setup := channel.setup) is not None and (new := channel.ask(question, NewRank)):
        channel.setup = setup._replace(rank=new.rank, world_size=new.world_size)
        startup.wait_to_begin()
        debugger.script_begins(False)


def connect(setup: RankSetup, arrival: Arrival, pipes: Sequence[int] = ()) -> socket.socket:
    """Raises OSError if the job has ended."""
    connection = socket.socket(
        fileno=unobtrusive.renumbered(socket.socket(socket.AF_UNIX).detach())
    )
    try:
        connection.settimeout(None)  # the script may have set a default timeout
        with socket_address(str(setup.job_folder), CHILDREN_SOCKET) as address:
            connection.connect(address)
        socket.send_fds(connection, [json.dumps(arrival).encode() + b"\n"], pipes)
    except OSError:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def _without_parents_local_rank() -> Iterator[None]:
    """Hide the LOCAL_RANK of 0 that every child inherits from its parent.

    From torch 2.15, NCCL takes its GPU from that variable. Under plain python it would be unset,
    and torch would choose by rank.
    """
    is_spawned = channel.setup is not None and channel.setup.origin == SPAWNED
    is_inherited = is_spawned and os.environ.get("LOCAL_RANK") == "0"
    if is_inherited:
        del os.environ["LOCAL_RANK"]
    try:
        yield
    finally:
        if is_inherited:
            os.environ["LOCAL_RANK"] = "0"


def _store_in(url: str) -> str:
    """Name the store in an init_method by its port or its file, which a job's ranks share."""
    address = url.partition("?")[0]
    if address.startswith("env:"):
        return os.environ.get("MASTER_PORT", "")[:200]
    return (address.rpartition(":")[2] if address.startswith("tcp:") else address)[-200:]


def _request_rank(call: PatchedCall, rank: int, world_size: int, store: str) -> None:
    global _asked_in
    if options is None or not 0 <= rank < world_size:
        return
    if channel.setup is not None:
        if is_parent_of_ranks() and channel.setup.world_size == 1 < world_size:
            ask_as_parent(ParentBecomesRank(rank, world_size))
        return
    # Under `exec`, the launcher decides whether the forked child of a rank is a rank too.
    has_asked = _asked_in == os.getpid() if options.origin == FOUND else _asked_in is not None
    earlier = call.patch.observers
    _asked_in = os.getpid()
    if has_asked or not _join(rank, world_size, store, is_in_init=True):
        return
    patching.run_new_observers(call, earlier)
    if options.origin == FOUND:
        shutdown.report_uncaught_errors()
        shutdown.report_exit_calls()
    stops_on_entry = startup.wait_to_begin()
    caller = next(filter(frames.is_users, frames.outward(sys._getframe())), None)
    debugger.begin_in(caller, stops_on_entry)


def _join(rank: int, world_size: int, store: str, is_in_init: bool) -> bool:
    """Returns False, and changes nothing, if the launcher refuses the process or has gone."""
    assert options is not None
    is_found = options.origin == FOUND
    thread, local_rank = threading.current_thread(), identity.number("LOCAL_RANK")
    arrival = Arrival(
        rank,
        world_size,
        os.getpid(),
        parent=options.rank,
        local_rank=local_rank if is_found and local_rank is not None else rank,
        local_size=_local_size(world_size),
        store=store,
        thread="" if thread is threading.main_thread() else thread.name[:200],
        is_in_init=is_in_init,
    )
    # Under `run` the launcher shows each rank's output. Under `exec` the command keeps it.
    readers, (faults, *outputs) = zip(
        *(os.pipe() for _ in range(1 if is_found else 3)), strict=True
    )
    faults, setup = unobtrusive.renumbered(faults), None
    try:
        with contextlib.suppress(OSError):  # the job has ended
            connection = connect(options, arrival, readers)
            setup = startup.become_rank(connection, faults, on_loss=lambda: None)
        if setup is not None and outputs:
            _redirect_output(*outputs)
    finally:
        for descriptor in (*readers, *outputs, *([faults] if setup is None else [])):
            os.close(descriptor)
    if setup is not None and is_found:
        os.environ[rank_variables.INHERITED_VARIABLE] = rank_variables.as_inherited(os.environ)
    return setup is not None


def _local_size(world_size: int) -> int:
    """How many of the job's ranks its launcher has put on this machine, or 0 if it does not say."""
    if identity.number("WORLD_SIZE") != world_size:
        return 0
    return identity.number("LOCAL_WORLD_SIZE") or identity.number("LOCAL_SIZE") or 0


def _redirect_output(stdout: int, stderr: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
