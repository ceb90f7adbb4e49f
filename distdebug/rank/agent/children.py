"""Handles scripts that start their own ranks: a child becomes one in init_process_group.

A forked child inherits the setup and the patches. A spawned child gets them through the preparation
data that multiprocessing sends. A child that cannot be a rank gets only its parent's GPUs.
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
from distdebug.rank.core.patching import Around, Function, PatchedCall, note_torch_loaded, observe
from distdebug.rank.debugger import eager
from distdebug.rank.debugger import lifecycle as debugger

# A spawned child runs this before it has the parent's sys.path. It may lack distdebug.
_SET_UP_CHILD = """
import os, sys
try:
    sys.path.insert(0, os.path.join(folder, "path"))
    try:
        from distdebug.rank.agent import children
    finally:
        del sys.path[0]
    children.set_up_spawned_child(fields, is_helper)
except Exception as error:
    print(f"distdebug: warning: cannot follow a child process ({error!r})", file=sys.stderr)
"""

_parents_setup: RankSetup | None = None
_has_requested_rank = False  # a forked child inherits this
_has_children = False
_is_helper_process = False


def expect_children(setup: RankSetup) -> None:
    global _parents_setup
    if setup.job_folder is not None:
        _parents_setup = setup
        import_hook.after_import("torch", _follow_init)
        import_hook.after_import("multiprocessing.process", _follow_processes)
        import_hook.after_import("multiprocessing.popen_fork", _follow_signals)
        import_hook.after_import("multiprocessing.spawn", _follow_spawning)


def set_up_spawned_child(fields: list[Any], is_helper: bool) -> None:
    """Install distdebug's hooks in a spawned child, before any of the script runs."""
    global _parents_setup, _is_helper_process
    setup = RankSetup(*fields)._replace(origin=SPAWNED)
    if setup.world_size == 1 and not is_helper:
        startup.install_patches(setup)
    elif _remaps_gpus(setup):
        import_hook.after_import("torch", lambda torch: _remap_gpus(torch, setup))
    if is_helper:
        _parents_setup, _is_helper_process = setup, True
        import_hook.after_import("multiprocessing.spawn", _follow_spawning)
    else:
        expect_children(setup)


def _remaps_gpus(setup: RankSetup) -> bool:
    return setup.emulates_gpus or bool(setup.shared_gpus)


def _remap_gpus(torch: Any, setup: RankSetup) -> None:
    from distdebug.rank.devices import emulation, sharing

    note_torch_loaded(torch)
    with channel.degrading("give a child process its parent's GPUs"):
        if setup.emulates_gpus:
            emulation.emulate(torch)
        else:
            sharing.share(torch, setup.shared_gpus)
        if setup.emulates_gpus and setup.eager:
            eager.force(torch)


class _ChildSetup:
    """Unpickling this object in a spawned child installs distdebug's hooks there."""

    def __init__(self, setup: RankSetup, is_helper: bool) -> None:
        self._names = {"folder": setup.job_folder, "fields": list(setup), "is_helper": is_helper}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_SET_UP_CHILD, self._names)


def _follow_spawning(spawn: Any) -> None:
    def prepare(call: PatchedCall) -> Around:
        yield
        assert _parents_setup is not None
        is_helper = _is_helper()
        if not is_helper or _remaps_gpus(_parents_setup):
            call.result = {**call.result, "distdebug": _ChildSetup(_parents_setup, is_helper)}

    with channel.degrading("follow spawned children"):
        observe(spawn, "get_preparation_data", prepare)


def _is_helper() -> bool:
    """Whether the child being started cannot be a rank: a DataLoader worker, or a rank's child."""
    if _is_helper_process or (channel.setup is not None and channel.setup.origin == SPAWNED):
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
            # Once its last child rank has been reaped, the parent is rank 0 again.
            _ask_for_rank(ChildReaped(process.pid, process.exitcode))

    with channel.degrading("follow child processes"):
        observe(module.BaseProcess, "start", start)
        observe(module.BaseProcess, "_bootstrap", bootstrap)
        observe(module.BaseProcess, "join", join)


def _follow_signals(module: Any) -> None:
    """Announce signals to children, so that a pool ending its workers is not seen as a failure."""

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
            shutdown.report_error(error)
        shutdown.drop_our_frames(error)
        raise
    else:
        if channel.setup is not None:
            shutdown.report_success()
    finally:
        channel.stop_answering()


def _ask_for_rank(question: Message) -> None:
    """Send an event that may change this parent's rank, and adopt the rank in the answer."""
    if (setup := channel.setup) is not None and (new := channel.ask(question, NewRank)):
        channel.setup = setup._replace(rank=new.rank, world_size=new.world_size)
        startup.wait_to_begin()
        debugger.script_begins(False)


def _follow_init(torch: Any) -> None:
    """Detect init_process_group by the functions that it calls, since scripts import it by name."""

    def on_rendezvous(call: PatchedCall) -> None:
        if place := rendezvous.place_in(call.arguments):
            _request_rank(*place)

    def new_group(call: PatchedCall) -> Around:
        if not torch.distributed.is_initialized():  # given a store, torch makes no rendezvous
            _request_rank(call["group_rank"], call["group_size"])
        with _without_parents_local_rank():
            yield

    with channel.degrading("follow ranks that the script starts"):
        observe(torch.distributed.distributed_c10d, "rendezvous", on_rendezvous)
        observe(torch.distributed.distributed_c10d, "_new_process_group_helper", new_group)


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


def _request_rank(rank: int, world_size: int) -> None:
    global _has_requested_rank
    setup, parents = channel.setup, _parents_setup
    if parents is None or not 0 <= rank < world_size:
        return
    if setup is not None:
        if _follows_children() and setup.world_size == 1 < world_size:
            _ask_for_rank(ParentBecomesRank(rank, world_size))
    elif not _has_requested_rank:  # else this is a rank's child, or the launcher has refused it
        _has_requested_rank = True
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
