"""Scripts that start their own ranks: a child that calls init_process_group becomes that rank.

A forked child inherits all that it needs. A spawned one gets it with what multiprocessing sends.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

from distdebug.model.messages.answers import NewRank
from distdebug.model.messages.from_rank import ChildReaped, EndingChild, ParentBecomesRank
from distdebug.model.paths import CHILDREN_SOCKET, socket_address
from distdebug.model.rank_setup import SPAWNED, RankSetup
from distdebug.model.wire import Message
from distdebug.rank.agent import shutdown, startup
from distdebug.rank.c10d import rendezvous
from distdebug.rank.core import channel, frames, import_hook
from distdebug.rank.core.patching import Around, Function, PatchedCall, observe
from distdebug.rank.debugger import lifecycle as debugger

# The child runs this before it has the parent's sys.path, and may lack distdebug.
_ARM_CHILD = """
import os, sys
try:
    sys.path.insert(0, os.path.join(folder, "path"))
    try:
        from distdebug.rank.agent import children
    finally:
        del sys.path[0]
    children.arm(fields)
except Exception as error:
    print(f"distdebug: warning: cannot follow a child process ({error!r})", file=sys.stderr)
"""

_parents_setup: RankSetup | None = None
_has_asked_in: int | None = None  # a pid
_has_children = False


def expect_children(setup: RankSetup) -> None:
    global _parents_setup
    if setup.job_folder is not None:
        _parents_setup = setup
        import_hook.after_import("torch", _follow_init)
        import_hook.after_import("multiprocessing.process", _follow_processes)
        import_hook.after_import("multiprocessing.popen_fork", _follow_signals)
        import_hook.after_import("multiprocessing.spawn", _follow_spawning)


def arm(fields: list[Any]) -> None:
    """In a spawned child, before any of the script."""
    setup = RankSetup(*fields)._replace(origin=SPAWNED)
    if setup.world_size == 1:
        startup.install_patches(setup)
    expect_children(setup)


class _Arming:
    def __reduce__(self) -> tuple[Any, ...]:
        assert _parents_setup is not None
        names = {"folder": _parents_setup.job_folder, "fields": list(_parents_setup)}
        return exec, (_ARM_CHILD, names)


def _follow_spawning(spawn: Any) -> None:
    def prepare(call: PatchedCall) -> Around:
        yield
        if not _is_helper():
            call.result = {**call.result, "distdebug": _Arming()}

    with channel.degrading("follow spawned children"):
        observe(spawn, "get_preparation_data", prepare)


def _is_helper() -> bool:
    """Whether the child that is being started can be no rank, so is left as it is."""
    if channel.setup is not None and channel.setup.origin == SPAWNED:
        return True
    files = (frame.f_code.co_filename for frame in frames.outward(sys._getframe()))
    return any(file.endswith("torch/utils/data/dataloader.py") for file in files)


def _follow_processes(module: Any) -> None:
    def start(_: PatchedCall) -> None:
        global _has_children
        _has_children = _has_children or not _is_helper()

    def bootstrap(call: PatchedCall) -> None:
        call["self"].run = functools.partial(_reporting, call["self"].run)

    def join(call: PatchedCall) -> Around:
        yield
        process = call["self"]
        if _follows_children() and process.exitcode is not None:
            # After the last of its ranks, the parent is rank 0 again.
            _ask_for_rank(ChildReaped(process.pid, process.exitcode))

    with channel.degrading("follow child processes"):
        observe(module.BaseProcess, "start", start)
        observe(module.BaseProcess, "_bootstrap", bootstrap)
        observe(module.BaseProcess, "join", join)


def _follow_signals(module: Any) -> None:
    """A pool ends its workers by a signal, and that is no failure of theirs."""

    def send(call: PatchedCall) -> None:
        if _follows_children() and call["self"].returncode is None:
            channel.ask(EndingChild(call["self"].pid))

    with channel.degrading("follow the end of a child"):
        observe(module.Popen, "_send_signal", send)


def _follows_children() -> bool:
    setup, parents = channel.setup, _parents_setup
    is_parent = setup is not None and setup.origin != SPAWNED
    return _has_children and is_parent and parents is not None and parents.world_size == 1


def _reporting(run: Function) -> None:
    try:
        run()
    except BaseException as error:
        if channel.setup is not None:
            shutdown.tell_of(error)
        shutdown.drop_our_frames(error)
        raise
    else:
        if channel.setup is not None:
            shutdown.report_success()
    finally:
        channel.stop_answering()


def _ask_for_rank(question: Message) -> None:
    """Tell the launcher of something that can make this parent another rank, and become that."""
    if (setup := channel.setup) is not None and (new := channel.ask(question, NewRank)):
        channel.setup = setup._replace(rank=new.rank, world_size=new.world_size)
        startup.wait_to_begin()
        debugger.script_begins(False)


def _follow_init(torch: Any) -> None:
    """Scripts import init_process_group by name, so what it calls is wrapped."""

    def meet(call: PatchedCall) -> None:
        if place := rendezvous.place_in(call.arguments):
            _enlist(*place)

    def new_group(call: PatchedCall) -> Around:
        if not torch.distributed.is_initialized():  # given a store, it has made no rendezvous
            _enlist(call["group_rank"], call["group_size"])
        with _without_parents_local_rank():
            yield

    with channel.degrading("follow ranks that the script starts"):
        observe(torch.distributed.distributed_c10d, "rendezvous", meet)
        observe(torch.distributed.distributed_c10d, "_new_process_group_helper", new_group)


@contextlib.contextmanager
def _without_parents_local_rank() -> Iterator[None]:
    """From torch 2.15, NCCL takes its GPU from LOCAL_RANK, which every child has inherited as 0.

    Under python there would be no such variable, and torch would go by the rank.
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


def _enlist(rank: int, world_size: int) -> None:
    global _has_asked_in
    setup, parents = channel.setup, _parents_setup
    if parents is None or not 0 <= rank < world_size:
        return
    if setup is not None:
        if _follows_children() and setup.world_size == 1 < world_size:
            _ask_for_rank(ParentBecomesRank(rank, world_size))
    elif _has_asked_in is None:  # else this is a rank's own child, or has been turned down
        _has_asked_in = os.getpid()
        with contextlib.suppress(OSError):  # the job has ended
            _become_rank(parents, rank, world_size)


def _become_rank(parents: RankSetup, rank: int, world_size: int) -> None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    with socket_address(str(parents.job_folder), CHILDREN_SOCKET) as address:
        connection.connect(address)
    request = {"rank": rank, "world_size": world_size, "pid": os.getpid(), "parent": parents.rank}
    readers, (stdout, stderr, faults) = zip(*(os.pipe() for _ in range(3)), strict=True)
    setup = None
    try:
        socket.send_fds(connection, [json.dumps(request).encode()], readers)
        if (setup := startup.become_rank(connection, faults, on_loss=lambda: None)) is None:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError):
                stream.flush()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
    finally:
        for descriptor in (*readers, stdout, stderr, *([faults] if setup is None else [])):
            os.close(descriptor)
    stops_on_entry = startup.wait_to_begin()
    caller = next(filter(frames.is_users, frames.outward(sys._getframe())), None)
    debugger.begin_in(caller, stops_on_entry)
