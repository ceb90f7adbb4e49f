"""Follows destroy_process_group, which on NCCL waits until every peer has called it too.

So `finally: destroy_process_group()` can block for ever while an exception is ending the rank. That
exception is reported to the launcher before the wait begins.
"""

from __future__ import annotations

import sys
import threading
import weakref
from types import FrameType
from typing import Any

from distdebug.model import counters
from distdebug.model.hang_evidence import MAKER, Record
from distdebug.model.messages.from_rank import Destroyed, Destroying
from distdebug.model.snapshot import DESTROYING
from distdebug.rank.c10d import call_log, groups, last_calls, nccl_calls
from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Around, PatchedCall, loaded_torch, observe, weak_table
from distdebug.rank.debugger import stops
from distdebug.rank.status import crashes, uncaught

_gloo_backends: weakref.WeakKeyDictionary[Any, list[Any]] = weak_table()  # by group


def follow(torch: Any) -> None:
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        observe(module, DESTROYING, _destroy)
        if torch.__version__ < (2, 8):
            observe(module, DESTROYING, _free_gloo_after_its_group)


def _free_gloo_after_its_group(_: PatchedCall) -> None:
    """Keep each gloo backend alive until just after its group has been freed.

    Freeing a backend joins gloo's threads, and one of those may need the GIL to free a tensor.
    Before torch 2.8, the group frees its backend with the GIL held, which can hang for ever.
    The backend's own Python object releases the GIL first.
    """
    for group in groups.by_name().values():
        _gloo_backends[group] = groups.backends(group, "Gloo")


def _destroy(call: PatchedCall) -> Around:
    if not (ending := _groups_ended_by(call["group"])):
        return
    has_reported = _report_error(sys.exc_info()[1], sys._getframe(1))
    call.note = _count(ending)
    try:
        yield
    finally:
        if has_reported:
            channel.send(Destroyed())
        _forget(ending)


def _groups_ended_by(chosen: Any) -> list[Any]:
    """The groups with a GPU backend that `destroy_process_group(chosen)` destroys."""
    known = list(groups.by_name().values())
    ending = known if groups.means_all(chosen) else [g for g in known if g is chosen]
    return [group for group in ending if groups.gpu_backend(group) is not None]


def _count(ending: list[Any]) -> Record:
    """Count this call for each group, and return the record of the largest group's wait."""
    records = []
    for group in ending:
        counter = counters.of_destroying(groups.name_of(group))
        call_log.destroyed[counter] += 1
        record = Record(DESTROYING, MAKER, groups.name_of(group), groups.members(group))
        records.append(
            record._replace(lane=counter, number=call_log.destroyed[counter], on_gpu=True)
        )
    return max(records, key=lambda record: len(record.members or ()))


def _forget(ended: list[Any]) -> None:
    for group in ended:
        nccl_calls.release_group(group)
        _keep_for_late_works(groups.gpu_backend(group))
    if not groups.by_name():
        last_calls.forget()
    for counter, number in call_log.destroyed.items():
        last_calls.publish(Record(DESTROYING, MAKER, lane=counter), number, "", None, False)


def _keep_for_late_works(backend: groups.GpuBackend | None) -> None:
    """Leak a ProcessGroupNCCL2 backend before torch 2.15.

    In torch 2.14 a Work uses its backend as the Work is freed, even if the backend was freed first.
    A script that still holds a Work would then hang at exit.
    """
    if backend is not None and backend.is_nccl2 and loaded_torch().__version__ < (2, 15):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend.backend))


def _report_error(error: BaseException | None, caller: FrameType) -> bool:
    """Report the failure that the main thread is handling. Returns whether there is one."""
    is_failure = isinstance(error, Exception) or (
        isinstance(error, SystemExit) and crashes.exit_code(error) != 0
    )
    is_main = threading.get_ident() == frames.main_thread().ident
    if error is None or not is_failure or not is_main or channel.setup is None:
        return False
    crash = crashes.describe(error) if isinstance(error, Exception) else None
    is_fatal = not uncaught.may_be_caught(error, frames.outward(caller))
    channel.send(Destroying(crashes.exit_code(error), crash, is_fatal))
    if is_fatal and crash and not crash.lost_peer:
        stops.after_failure(error, crash)  # stop now, since destroy_process_group may never return
    return True
