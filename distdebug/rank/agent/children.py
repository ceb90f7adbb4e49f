"""Follows the processes that multiprocessing starts, and prepares any followed process.

A forked child inherits all that its parent has. A spawned child is started with the hook,
rank/sitecustomize.py, which calls back into this file. A child that cannot be a rank gets only its
parent's GPUs.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from types import ModuleType
from typing import Any

from distdebug.model.decoding import decode
from distdebug.model.following import (
    CHILD_VARIABLE,
    COMMAND_VARIABLE,
    Following,
    hook_folder,
    hook_variables,
)
from distdebug.model.messages.from_rank import ChildReaped, EndingChild
from distdebug.model.rank_setup import FOUND, SPAWNED, RankSetup
from distdebug.rank.agent import joining, shutdown, startup, workers
from distdebug.rank.core import channel, frames, identity, import_hook
from distdebug.rank.core.patching import Around, Function, PatchedCall, observe

_following: Following | None = None
_follows_multiprocessing = False


def follow_script(setup: RankSetup) -> None:
    """Under `run`, in a rank that distdebug has started."""
    if setup.job_folder is not None:
        _adopt(Following(setup._replace(origin=SPAWNED)))
        import_hook.after_import("torch", joining.join_in_init)
        _follow_multiprocessing()


def follow_command() -> None:
    """Under `exec`, in a process that boot.py runs."""
    _adopt(_read_variables())
    import_hook.after_import("torch", _prepare_torch)
    _follow_multiprocessing()


def follow_after(module: ModuleType) -> None:
    """The hook calls this once the process has imported torch, or is about to start a child."""
    if _following is None:
        _adopt(following := _read_variables())
        if following.patches_first:
            startup.install_patches(following.setup)
    if module.__name__ == "torch":
        _prepare_torch(module)
    else:
        _follow_multiprocessing()


def _read_variables() -> Following:
    text = os.environ.pop(CHILD_VARIABLE, None)
    following = decode(Following, json.loads(bytes.fromhex(text or os.environ[COMMAND_VARIABLE])))
    if text:  # take the hook out again, so that this child has its parent's environment
        rest = os.environ.pop("PYTHONPATH")[len(hook_folder(following.setup)) + 1 :]
        os.environ.update({"PYTHONPATH": rest} if rest else {})
    return following


def _adopt(following: Following) -> None:
    global _following
    _following = following
    joining.options = following.setup if following.may_be_rank else None
    if following.setup.origin == FOUND:
        identity.gpus_without_rank = following.setup.world_size


def _prepare_torch(torch: Any) -> None:
    assert _following is not None
    setup = _following.setup
    # A rank of `exec` may compile its model before it calls init_process_group.
    is_eager = setup.eager and (setup.emulates_gpus or setup.origin == FOUND)
    if channel.setup is None and not _following.patches_first:
        startup.adapt_devices(torch, setup, is_eager)
    if _following.may_be_rank:
        joining.join_in_init(torch)


def _follow_multiprocessing() -> None:
    global _follows_multiprocessing
    if not _follows_multiprocessing:
        _follows_multiprocessing = True
        import_hook.after_import("multiprocessing.process", _follow_processes)
        import_hook.after_import("multiprocessing.popen_fork", _follow_signals)
        import_hook.after_import("multiprocessing.util", _follow_spawning)


def _follow_spawning(util: Any) -> None:
    def spawn(call: PatchedCall) -> Around:
        if _following is None or "multiprocessing.resource_tracker" in str(call["args"]):
            return
        setup = _following.setup
        patches_first = setup.origin == SPAWNED and setup.world_size == 1 and not _is_helper()
        child = Following(setup, _may_start_ranks(), patches_first)
        # putenv leaves os.environ alone, so the script's other threads see no change.
        for name, value in (ours := hook_variables(CHILD_VARIABLE, child, os.environ)).items():
            os.putenv(name, value)
        try:
            yield
        finally:
            for name in ours:
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)

    with channel.degrading("follow spawned children"):
        observe(util, "spawnv_passfds", spawn)


def _may_start_ranks() -> bool:
    """Under `run`, a rank that the script has started cannot start ranks in its turn."""
    is_spawned = channel.setup is not None and channel.setup.origin == SPAWNED
    return joining.options is not None and not is_spawned


def _is_helper() -> bool:
    """Whether the child being started cannot be a rank: a DataLoader worker, or a rank's child."""
    files = (frame.f_code.co_filename for frame in frames.outward(sys._getframe()))
    is_loaders = any(file.endswith("torch/utils/data/dataloader.py") for file in files)
    return is_loaders or not _may_start_ranks()


def _follow_processes(module: Any) -> None:
    def start(call: PatchedCall) -> Around:
        if not workers.mark(call["self"]) and not _is_helper():
            joining.has_children = True
        yield
        workers.note_started(call["self"])

    def bootstrap(call: PatchedCall) -> None:
        call["self"].run = functools.partial(_reporting, call["self"].run)
        workers.begin_if_marked(call["self"])

    def join(call: PatchedCall) -> Around:
        yield
        process = call["self"]
        if joining.is_parent_of_ranks() and process.exitcode is not None:
            # Once its last child rank has been reaped, the parent is rank 0 again.
            joining.ask_as_parent(ChildReaped(process.pid, process.exitcode))

    with channel.degrading("follow child processes"):
        observe(module.BaseProcess, "start", start)
        observe(module.BaseProcess, "_bootstrap", bootstrap)
        observe(module.BaseProcess, "join", join)


def _follow_signals(module: Any) -> None:
    """Announce signals to children, so that a pool ending its workers is not seen as a failure."""

    def send(call: PatchedCall) -> None:
        workers.before_signal(call["self"])
        if joining.is_parent_of_ranks() and call["self"].returncode is None:
            channel.ask(EndingChild(call["self"].pid))

    with channel.degrading("follow the end of a child"):
        observe(module.Popen, "_send_signal", send)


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
