"""Lifts torch's timeouts, so that a pause of any length kills nothing.

Each timeout is lifted where it is set, since torch cannot change one that is already counting. The
script's own values are saved, for a rank that loses its launcher and trains on.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

from distdebug.model.limits import LIFTED_SECONDS, NCCL_WITHOUT_TIMEOUTS
from distdebug.model.rank_setup import JOINED
from distdebug.rank.c10d import call_log, groups
from distdebug.rank.core import channel
from distdebug.rank.core.patching import (
    Around,
    Function,
    PatchedCall,
    assign,
    c10d,
    hidden_from_compiler,
    observe,
    weak_table,
)

LIFTED = timedelta(seconds=LIFTED_SECONDS)

_TIMED_METHODS = {
    "Store": ["set_timeout", "wait", "barrier"],
    "Work": ["wait"],
    "ProcessGroupGloo": ["_set_default_timeout"],
    "ProcessGroupNCCL": ["_set_default_timeout"],
}
# After a CUDA error the watchdog aborts the rank, leaving nothing to debug. These variables stop
# that: ProcessGroupNCCL reads the first, and NCCL2 the second. They also stop aborts on a timeout.
_NCCL_WITHOUT_ABORTS = {
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}
_NCCL_BACKENDS = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
# Nearly every method of these classes has an overload that takes a timeout.
_TIMED_CLASSES = ["ProcessGroup", "Backend"]
_SETTERS = ("set_timeout", "_set_default_timeout")
_STORES_DEFAULT = timedelta(seconds=300)

_is_lifting = False
_is_debugged: Callable[[], bool] = bool
# The script's own timeouts, by group or store.
_own: weakref.WeakKeyDictionary[Any, timedelta] = weak_table()
_of_loader: weakref.WeakKeyDictionary[Any, float] = weak_table()  # by a DataLoader's iterator
_own_variables: dict[str, str | None] = {}
# The script's shortest timeout for any group, even one that is still being made.
_shortest: timedelta | None = None


def lift(torch: Any, is_debugged: Callable[[], bool]) -> None:
    global _is_lifting, _is_debugged
    _is_lifting, _is_debugged = True, is_debugged
    for part in (
        _lift_existing,
        _lift_groups,
        _lift_methods,
        _lift_options,
        _lift_stores,
        _lift_nccl,
        _lift_loader,
        _lift_rpc,
    ):
        with channel.degrading("lift every timeout"):
            part(torch)


def of_loader_in(stack: list[FrameType]) -> tuple[FrameType, float] | None:
    """The frame in which a stack waits for a DataLoader, and that loader's lifted timeout."""
    for frame in stack:
        if frame.f_code.co_name == "_get_data" and frame.f_code.co_filename.endswith("loader.py"):
            seconds = _of_loader.get(frame.f_locals["self"])
            return (frame, float(seconds)) if seconds else None
    return None


def own_seconds(group_name: str) -> float | None:
    """The script's timeout for a group, else its shortest. None if none has been lifted."""
    group = groups.by_name().get(group_name)
    timeout = _shortest if group is None else _own.get(group, _shortest)
    return timeout.total_seconds() if timeout else None


def restore() -> None:
    """Restore the script's timeouts and NCCL variables. Waits in progress are not affected."""
    global _is_lifting
    _is_lifting = False
    for name, value in _own_variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    for owner, timeout in list(_own.items()):
        _set(owner, timeout)


def _set(owner: Any, timeout: timedelta) -> None:
    if not hasattr(owner, "_device_types"):
        owner.set_timeout(timeout)
    for backend in _backends(owner):
        _setter(backend)(timeout)


def _setter(backend: Any) -> Any:
    return getattr(backend, "_set_default_timeout", None) or getattr(backend, "set_timeout", None)


def _backends(group: Any) -> list[Any]:
    found = map(group._get_backend, group._device_types) if hasattr(group, "_get_backend") else ()
    return [backend for backend in found if _setter(backend)]


def _note_group(group: Any, store: Any, timeout: timedelta) -> None:
    """Save a group's timeout. init_process_group gives the same timeout to its store."""
    if hasattr(group, "_device_types"):  # a non-member gets an int in place of a group
        _own[group] = timeout
        if store is not None and groups.world().default_pg in (None, group):
            _own[store] = timeout


def _note_shortest(timeout: timedelta) -> None:
    global _shortest
    _shortest = min(timeout, _shortest or timeout)


def _lift_existing(torch: Any) -> None:
    """Lift the timeouts of existing groups: a worker may join after its framework made them."""
    for group, (_, store) in list(groups.world().pg_map.items()):
        for backend in _backends(group)[:1]:
            _note_group(group, store, backend.options._timeout)
            _note_shortest(_own[group])
            if "Gloo" in type(backend).__name__ and not hasattr(backend, "set_timeout"):
                channel.notice(
                    "warning: this torch cannot lift the timeout of a gloo group that exists; "
                    "call distdebug.join before init_process_group"
                )
    for owner in list(_own):
        _set(owner, LIFTED)


def _set_nccls_variables() -> None:
    """Set NCCL's variables just before a backend reads them, to override the script's own."""
    variables = dict(NCCL_WITHOUT_TIMEOUTS)
    if setup := channel.setup:
        # A joined rank may have to train on alone, so only --post-mortem turns its aborts off.
        may_stop_at_error = setup.post_mortem or (_is_debugged() and setup.origin != JOINED)
        variables.update(_NCCL_WITHOUT_ABORTS if may_stop_at_error else {})
    for name in variables:
        _own_variables.setdefault(name, os.environ.get(name))
    os.environ.update(variables)


def _lift_groups(torch: Any) -> None:
    def new_group(call: PatchedCall) -> Around:
        if not _is_lifting:
            return
        _set_nccls_variables()
        own, call["timeout"] = call["timeout"] or LIFTED, LIFTED
        _note_shortest(own)
        options = call.arguments.get("backend_options") or call.arguments.get("pg_options")
        if options is not None and hasattr(options, "_timeout"):
            options._timeout = LIFTED  # torch warns when the two differ
        yield
        _note_group(call.result[0], call.result[1], own)
        if not _is_lifting:  # the launcher was lost meanwhile
            restore()

    def on_rendezvous(call: PatchedCall) -> None:
        _note_shortest(call.kwargs.get("timeout") or LIFTED)
        _lift_arguments(call)

    python_side = torch.distributed.distributed_c10d
    observe(python_side, "_new_process_group_helper", new_group)
    observe(python_side, "rendezvous", on_rendezvous)
    observe(python_side, "_store_based_barrier", _lift_arguments)


def _lift_methods(torch: Any) -> None:
    special: dict[str, Function] = dict.fromkeys(_SETTERS, _lift_setting)
    special["split_group"] = _lift_split
    methods = dict(_TIMED_METHODS)
    for class_name in _TIMED_CLASSES:
        owner = getattr(c10d(torch), class_name)
        methods[class_name] = [name for name in vars(owner) if _takes_timedelta(owner, name)]
    for class_name, names in methods.items():
        owner = getattr(c10d(torch), class_name, None)
        for name in names:
            if hasattr(owner, name):
                observer = special.get(name, _lift_arguments)
                observe(owner, name, _lift_wait if class_name == "Work" else observer)


def _lift_wait(call: PatchedCall) -> None:
    """Set Work.wait's timeout. Without one, gloo's send and recv use their group's first one."""
    if len(call.args) > 1 or call.kwargs:
        _lift_arguments(call)
    elif call_log.transfers_started:
        group = call_log.group_of_cpu_transfer(call.args[0])
        if group in _own:
            call.args.append(LIFTED if _is_lifting else _own[group])


def _lift_split(call: PatchedCall) -> Around:
    own = call.kwargs.get("timeout")
    _lift_arguments(call)
    yield
    if isinstance(own, timedelta):
        _note_group(call.result, None, own)


def _lift_setting(call: PatchedCall) -> None:
    owner = call.args[0]
    for timeout in (*call.args, *call.kwargs.values()):
        if _is_lifting and isinstance(timeout, timedelta) and timeout != LIFTED:
            # Save under the group: a backend's Python object may not outlive this call.
            holders = [group for group in list(_own) if owner in _backends(group)]
            _own[holders[0] if holders else owner] = timeout
    _lift_arguments(call)


def _takes_timedelta(owner: type, name: str) -> bool:
    member = getattr(owner, name)
    return name != "__init__" and callable(member) and "timedelta" in (member.__doc__ or "")


def _lift_options(torch: Any) -> None:
    for name, owner in vars(c10d(torch)).items():
        if name.endswith("Options"):
            _lift_property(owner, "timeout")
    _lift_property(getattr(c10d(torch).Backend, "Options", object), "_timeout")


def _lift_property(owner: type, name: str) -> None:
    original = vars(owner).get(name)
    if isinstance(original, property) and (setter := original.fset):
        set_lifted = hidden_from_compiler(lambda self, value: setter(self, _lifted(value)))
        assign(owner, **{name: original.setter(set_lifted)})


def _lift_stores(torch: Any) -> None:
    """Lift the timeouts of store and gloo constructors, including their default values."""

    def with_timeout(call: PatchedCall) -> Around:
        timed = (timedelta, c10d(torch).ProcessGroupGloo._Options)
        given = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, timed)]
        if not given and _is_lifting:
            call.kwargs["timeout"] = LIFTED
        _lift_arguments(call)
        yield
        if isinstance(call.args[0], c10d(torch).Store) and given != [LIFTED]:
            _own[call.args[0]] = given[0] if given else _STORES_DEFAULT

    def then_set_timeout(call: PatchedCall) -> Around:
        yield
        call.args[0].set_timeout(_STORES_DEFAULT)  # our patch of set_timeout notes and lifts it

    observe(c10d(torch).TCPStore, "__init__", with_timeout)
    observe(c10d(torch).ProcessGroupGloo, "__init__", with_timeout)
    observe(c10d(torch).FileStore, "__init__", then_set_timeout)


def _lift_nccl(torch: Any) -> None:
    """Lift the timeout of an NCCL backend that the script constructs, with or without options."""

    def construct(call: PatchedCall) -> Around:
        if _is_lifting:
            _set_nccls_variables()
        _lift_arguments(call)
        yield
        if _is_lifting and call.args[0].options._timeout != LIFTED:
            _setter(call.args[0])(LIFTED)

    for kind in {getattr(c10d(torch), name, None) for name in _NCCL_BACKENDS} - {None}:
        observe(kind, "__init__", construct)


def _lift_loader(torch: Any) -> None:
    def without_timeout(call: PatchedCall) -> Around:
        yield
        if _is_lifting:
            _of_loader[call["self"]], call["self"]._timeout = call["self"]._timeout, 0

    observe(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", without_timeout)


def _lift_rpc(torch: Any) -> None:
    def invoke(call: PatchedCall) -> None:
        if _is_lifting:
            call["rpc_timeout"] = float(LIFTED_SECONDS)

    def start(call: PatchedCall) -> None:
        if _is_lifting and (options := call["rpc_backend_options"]) is not None:
            options.rpc_timeout = float(LIFTED_SECONDS)

    rpc = getattr(torch.distributed, "rpc", None)
    if rpc is not None and rpc.is_available():
        observe(rpc.api, "_invoke_rpc", invoke)
        observe(rpc, "_init_rpc_backend", start)


def _lift_arguments(call: PatchedCall) -> None:
    # Few calls have a timeout, and a debugger slows each Python call, so check before mapping.
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, timedelta):
            call.args = list(map(_lifted, call.args))
            call.kwargs = {name: _lifted(each) for name, each in call.kwargs.items()}
            return


def _lifted(value: Any) -> Any:
    # Zero tells Work.wait "no limit", and lets NCCL return without blocking the CPU.
    return LIFTED if _is_lifting and isinstance(value, timedelta) and value else value
