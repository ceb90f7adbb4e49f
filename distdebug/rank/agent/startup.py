"""What makes a process a rank, however it was started: its hooks, its answers, its first wait."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from distdebug.model import versions
from distdebug.model.wire import LAUNCHED, STACK_SIGNAL, Message, RankSetup
from distdebug.rank import frameworks
from distdebug.rank.agent import collective_check, destroy_group
from distdebug.rank.c10d import groups, rendezvous, timeouts, waits
from distdebug.rank.core import backward, channel, import_hook
from distdebug.rank.cuda import graph_capture, streams
from distdebug.rank.debugger import dataloader, eager, native_threads, stops
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.loading import imports
from distdebug.rank.status import hang_evidence, snapshots


def adapt(setup: RankSetup) -> None:
    import_hook.after_import("torch", lambda torch: _adapt_torch(torch, setup))
    import_hook.after_import("pdb", stops.replace_pdb_set_trace)
    frameworks.adapt_when_imported()
    with channel.degrading("follow imports"):
        imports.observe(records=setup.origin == LAUNCHED)


def report_faults_to(descriptor: int, with_sigterm: bool = False) -> None:
    """Send a segfault's stack to the launcher, which prints it only for the first cause.

    A launcher that is not the rank's parent sees no exit code, so SIGTERM leaves a stack too.
    """
    os.set_inheritable(descriptor, False)
    faulthandler.enable(descriptor)
    # Only the interrupted thread's: reading a running thread's frames could crash.
    faulthandler.register(getattr(signal, STACK_SIGNAL), descriptor, all_threads=False)
    if with_sigterm and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)
    os.register_at_fork(after_in_child=report_faults_to_stderr)


def report_faults_to_stderr() -> None:
    faulthandler.enable(2)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else the script's has replaced ours
        faulthandler.unregister(signal.SIGTERM)


def pass_gate() -> Message:
    """Wait until the launcher lets this rank go on. The reply is empty if it has gone."""
    while debug_order := (reply := channel.ask("ready", pid=os.getpid())).get("debug"):
        debugger.start(debug_order)
    return reply


def answer(message: Message) -> Message | None:
    kind = message["kind"]
    if groups.gpu_backends() and not graph_capture.is_capturing():
        streams.adopt_device()  # a dump queries CUDA events, which would make a context on GPU 0
    if kind == "snapshot" or (kind == "snapshot_if_unwinding" and snapshots.unwinding()):
        return {"snapshot": snapshots.take(message.get("is_urgent", True))}
    if kind == "pulse":
        imports.note_other_sources()
        debugger.reconsider_tracing()
        return {"pulse": hang_evidence.pulse()}
    if kind == "survey":
        return {"survey": hang_evidence.take()}
    if kind == "usage":
        return {"usage": [time.monotonic(), time.process_time(), _resident_bytes()]}
    if kind == "peek":
        from distdebug.rank.evaluate import blocked_frames

        blocked_frames.start(message)
        return None
    if kind == "drop_store":
        rendezvous.drop_store()
    if kind == "debug":
        debugger.start_from_side_thread(message["debug"])
    return {}


def _resident_bytes() -> int | None:
    try:
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def _adapt_torch(torch: Any, setup: RankSetup) -> None:
    if warning := versions.untested_torch(str(torch.__version__)):
        channel.notice(f"warning: {warning}")
    steps: list[tuple[bool, str, Callable[[Any], None]]] = [
        (setup.lift_timeouts, "lift timeouts", lambda t: timeouts.lift(t, debugger.is_running)),
        (setup.loopback_only, "keep the store on loopback", rendezvous.keep_store_on_loopback),
        (True, "check the ranks that init_process_group is given", rendezvous.report_claims),
        (True, "follow communication", waits.follow),
        (True, "follow destroy_process_group", destroy_group.follow),
        (True, "follow backward", backward.follow),
        (True, "follow CUDA graphs", graph_capture.follow),
        (True, "take over torch.distributed.breakpoint", stops.replace_torch_breakpoint),
        (True, "watch DataLoader workers", dataloader.warn_of_missed_breakpoints),
        (True, "trace native threads", native_threads.trace_callbacks),
        (setup.check_collectives, "check collectives", collective_check.check_collectives),
        (setup.emulates_gpus, "emulate CUDA", _emulate_gpus),
        (bool(setup.shared_gpus), "share GPUs", lambda torch: _share_gpus(torch, setup)),
        (setup.eager, "run torch.compile eagerly", eager.force),
    ]
    for wanted, purpose, step in steps:
        if wanted:
            with channel.degrading(purpose):
                step(torch)


def _emulate_gpus(torch: Any) -> None:
    from distdebug.rank.devices import emulation

    emulation.emulate(torch)


def _share_gpus(torch: Any, setup: RankSetup) -> None:
    from distdebug.rank.devices import sharing

    sharing.share(torch, setup.shared_gpus)
