"""Sets up a rank's channel, hooks and patches, however its process was started."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib.util
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from distdebug.model import versions
from distdebug.model.addresses import LOOPBACK_VARIABLES
from distdebug.model.messages.from_rank import Ready, Replaced, UsesTorch
from distdebug.model.rank_setup import (
    BREAKPOINT_HOOK,
    FOUND,
    JOINED,
    LAUNCHED,
    SPAWNED,
    STACK_SIGNAL,
    RankSetup,
)
from distdebug.rank import frameworks
from distdebug.rank.agent import (
    destroy_group,
    exec_calls,
    handlers,
    shutdown,
    stdin,
)
from distdebug.rank.c10d import meshes, rendezvous, shared_files, timeouts, waits
from distdebug.rank.checks import collectives, nan_check, replica_check
from distdebug.rank.core import (
    backward,
    channel,
    frames,
    import_hook,
    patching,
    printing,
    unobtrusive,
)
from distdebug.rank.cuda import graph_capture
from distdebug.rank.debugger import dataloader, eager, native_threads, other_debuggers, stops
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import imports
from distdebug.rank.modules import counts
from distdebug.rank.status import history_log

_TorchStep = tuple[bool, str, Callable[[Any], None]]  # whether it is wanted, its purpose, the step

_has_patches = False
_done: set[str] = set()  # the steps of `_adapt_torch` that have run, by purpose


def become_rank(
    connection: socket.socket,
    fault_fd: int | None,
    on_loss: Callable[[], None],
    is_worker: bool = False,
    known: Any = None,
) -> RankSetup | None:
    """Every rank starts here. Returns None, and changes nothing, if the launcher hangs up.

    `fault_fd` is where faulthandler is to write, unless the launcher has passed a descriptor.
    `on_loss` runs on the channel's thread once the launcher has gone. `known` is the setup that
    this process had before an os.exec. Call `wait_to_begin` next.
    """
    if (setup := channel.connect(connection, known)) is None:
        return None
    if known:
        channel.send(Replaced())
    with channel.degrading("report crashes and stacks"):
        # A launcher that is not the rank's parent sees no exit code, so SIGTERM leaves a stack too.
        with_sigterm = setup.origin != LAUNCHED and not is_worker
        if fault_fd is None:
            fault_fd = unobtrusive.renumbered(setup.fault_fd)
            setup = channel.setup = setup._replace(fault_fd=fault_fd)
        _report_faults_to(fault_fd, with_sigterm)
    for origins, step in _STEPS:
        if setup.origin in origins:
            step(setup)
    channel.serve(handlers.handle, on_loss)
    return setup


def wait_to_begin() -> bool:
    """Wait until the launcher lets the script run. Returns whether to stop on entry."""
    stops_on_entry = stops.wait_for_launcher(Ready(os.getpid()))
    if channel.setup is not None and channel.setup.check_nan:
        nan_check.ask_where_to_stop()
    return stops_on_entry


def install_patches(setup: RankSetup) -> None:
    global _has_patches
    if _has_patches:  # a child gets them before it is a rank, or inherits them
        return
    _has_patches = True
    import_hook.after_import("torch", lambda torch: _adapt_torch(torch, setup))
    other_debuggers.take_over_when_imported()
    exec_calls.follow()
    with channel.degrading("keep forks away from a debugger that is starting"):
        debugger.hold_forks_during_start()
    frameworks.adapt_when_imported()
    with channel.degrading("follow imports"):
        imports.follow(records=setup.origin == LAUNCHED or setup.watches_sources)


def _report_faults_to(descriptor: int, with_sigterm: bool) -> None:
    """Send a segfault's stack to the launcher, which prints it only for the first cause."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(descriptor)
    # Only the interrupted thread's stack is dumped: reading a running thread's frames could crash.
    faulthandler.register(getattr(signal, STACK_SIGNAL), descriptor, all_threads=False)
    if with_sigterm and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)
    os.register_at_fork(after_in_child=report_faults_to_stderr)


def report_faults_to_stderr() -> None:
    faulthandler.enable(2)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else the script has its own handler
        faulthandler.unregister(signal.SIGTERM)


def _take_breakpoint_calls(setup: RankSetup) -> None:
    os.environ["PYTHONBREAKPOINT"] = os.environ.get("PYTHONBREAKPOINT") or BREAKPOINT_HOOK


def _debug_packages(setup: RankSetup) -> None:
    frames.debug_packages(())
    for name in setup.debug_packages:
        top = name.partition(".")[0]
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            channel.notice(
                f"warning: --debug-package {name} has no effect, since the ranks' Python has no "
                "such package; give the name that you import"
            )


def _set_up_as_launched(setup: RankSetup) -> None:
    """Do in a rank of `exec` what the environment does in a rank of `run`."""
    if setup.loopback_only:
        os.environ.update(LOOPBACK_VARIABLES)
    with contextlib.suppress(AttributeError, ValueError):  # the script has replaced or closed it
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


# The start-up steps in order, each with the origins that need it. Exit handlers run in reverse.
_STEPS: list[tuple[set[str], Callable[[RankSetup], object]]] = [
    ({LAUNCHED, SPAWNED, FOUND, JOINED}, lambda _: atexit.register(shutdown.let_gloo_settle)),
    ({LAUNCHED}, lambda _: atexit.register(channel.stop_answering)),
    ({LAUNCHED}, lambda _: atexit.register(rendezvous.keep_store_for_others)),
    ({FOUND, JOINED}, lambda _: atexit.register(shutdown.leave)),
    ({LAUNCHED}, lambda setup: stdin.relay() if setup.relays_input else None),
    ({LAUNCHED}, lambda _: shutdown.silence_reported_errors()),
    ({SPAWNED, FOUND, JOINED}, lambda _: shutdown.report_abrupt_exit()),
    ({LAUNCHED, SPAWNED, FOUND}, lambda setup: shared_files.share_in(setup.job_folder)),
    ({FOUND, JOINED}, _take_breakpoint_calls),
    ({FOUND}, _set_up_as_launched),
    ({LAUNCHED, SPAWNED, FOUND, JOINED}, _debug_packages),
    ({LAUNCHED, SPAWNED, FOUND, JOINED}, install_patches),
    ({SPAWNED, FOUND}, lambda _: frames.choose_main_thread()),
    # A child's patches can be older than its channel, and so could not send this.
    ({SPAWNED, FOUND}, lambda _: channel.send(UsesTorch()) if patching.loaded_torch() else None),
]


def _adapt_torch(torch: Any, setup: RankSetup) -> None:
    patching.note_torch_loaded(torch)
    if warning := versions.untested_torch(str(torch.__version__)):
        channel.notice(f"warning: {warning}")
    steps: list[_TorchStep] = [
        (setup.lift_timeouts, "lift timeouts", lambda t: timeouts.lift(t, debugger.is_running)),
        (setup.loopback_only, "keep the store on loopback", rendezvous.keep_store_on_loopback),
        (True, "check the ranks that init_process_group is given", rendezvous.report_arguments),
        (True, "follow communication", waits.follow),
        (True, "follow destroy_process_group", destroy_group.follow),
        (True, "keep snapshots from changing torch's modes", printing.release_guard_on_time),
        (True, "follow backward", backward.follow),
        (True, "keep a history of communication", history_log.follow),
        (True, "count steps", lambda torch: counts.count_steps(torch, setup.origin == JOINED)),
        (True, "follow device meshes", meshes.follow),
        (True, "follow CUDA graphs", graph_capture.follow),
        (True, "take over torch.distributed.breakpoint", stops.replace_torch_breakpoint),
        (
            not setup.follows_workers,
            "watch DataLoader workers",
            dataloader.warn_of_missed_breakpoints,
        ),
        (True, "trace native threads", native_threads.trace_callbacks),
        (setup.check_collectives, "check collectives", collectives.check_collectives),
        (
            setup.check_nan,
            "check for NaN",
            nan_check.check_nan,
        ),
        (setup.check_replicas, "check replicas", replica_check.check_replicas),
        (setup.recording is not None, "record tensors", lambda torch: _record(torch, setup)),
    ]
    _run_once(torch, steps)
    adapt_devices(torch, setup, setup.eager)


def adapt_devices(torch: Any, setup: RankSetup, is_eager: bool) -> None:
    """Install the patches that cannot wait until a process becomes a rank."""
    patching.note_torch_loaded(torch)
    steps: list[_TorchStep] = [
        (setup.emulates_gpus, "emulate CUDA", _emulate_gpus),
        (bool(setup.shared_gpus), "share GPUs", lambda torch: _share_gpus(torch, setup)),
        (is_eager, "run torch.compile eagerly", eager.force),
    ]
    _run_once(torch, steps)


def _run_once(torch: Any, steps: list[_TorchStep]) -> None:
    for wanted, purpose, step in steps:
        if wanted and purpose not in _done:
            _done.add(purpose)
            with channel.degrading(purpose):
                step(torch)


def _record(torch: Any, setup: RankSetup) -> None:
    from distdebug.rank.recording import steps

    assert setup.recording is not None
    steps.record(torch, setup.recording)


def _emulate_gpus(torch: Any) -> None:
    from distdebug.rank.devices import emulation

    emulation.emulate(torch)


def _share_gpus(torch: Any, setup: RankSetup) -> None:
    from distdebug.rank.devices import sharing

    sharing.share(torch, setup.shared_gpus)
