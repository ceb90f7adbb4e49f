"""Lifts torch's timeouts, so that a pause of any length kills nothing.

They are lifted where they are set: torch cannot change one that is already counting. The script's
own are noted, for a rank that loses its launcher and trains on.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from distdebug.model.limits import LIFTED_SECONDS, NCCL_WITHOUT_TIMEOUTS
from distdebug.model.rank_setup import JOINED
from distdebug.rank.c10d import call_log, groups
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Function, c10d, wrap

LIFTED = timedelta(seconds=LIFTED_SECONDS)

_TIMED_METHODS = {
    "Store": ["set_timeout", "wait", "barrier"],
    "Work": ["wait"],
    "ProcessGroupGloo": ["_set_default_timeout"],
    "ProcessGroupNCCL": ["_set_default_timeout"],
}
# After a CUDA error the watchdog aborts the rank, so nothing could be looked at. ProcessGroupNCCL
# reads the first of these, and NCCL2 the second. They also turn off the abort on a timeout.
_NCCL_WITHOUT_ABORTS = {
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}
_NCCL_BACKENDS = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
# Nearly every method of these has an overload that takes a timeout.
_TIMED_CLASSES = ["ProcessGroup", "Backend"]
_SETTERS = ("set_timeout", "_set_default_timeout")
_STORES_DEFAULT = timedelta(seconds=300)

_is_lifting = False
_is_debugged: Callable[[], bool] = bool
_own: weakref.WeakKeyDictionary[Any, timedelta] = weakref.WeakKeyDictionary()  # groups and stores
_own_variables: dict[str, str | None] = {}
_shortest: timedelta | None = None  # of the groups', also of one that is still being made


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


def own_seconds(group_name: str) -> float | None:
    """The script's timeout for a group, else its shortest. None if none has been lifted."""
    group = groups.by_name().get(group_name)
    timeout = _shortest if group is None else _own.get(group, _shortest)
    return timeout.total_seconds() if timeout else None


def restore() -> None:
    """For what begins from now on."""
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
    """init_process_group gives its timeout to its store too."""
    if hasattr(group, "_device_types"):  # a rank that is no member gets a number
        _own[group] = timeout
        if store is not None and groups.world().default_pg in (None, group):
            _own[store] = timeout


def _note_shortest(timeout: timedelta) -> None:
    global _shortest
    _shortest = min(timeout, _shortest or timeout)


def _lift_existing(torch: Any) -> None:
    """A worker may join after its framework has made the group."""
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
    """A backend reads these as it is made, and the script may have set its own by then."""
    variables = dict(NCCL_WITHOUT_TIMEOUTS)
    if setup := channel.setup:
        # A joined rank may have to train on without us, so a debugger alone is no reason there.
        may_stop_at_error = setup.post_mortem or (_is_debugged() and setup.origin != JOINED)
        variables.update(_NCCL_WITHOUT_ABORTS if may_stop_at_error else {})
    for name in variables:
        _own_variables.setdefault(name, os.environ.get(name))
    os.environ.update(variables)


def _lift_groups(torch: Any) -> None:
    python_side = torch.distributed.distributed_c10d
    signature = inspect.signature(python_side._new_process_group_helper)

    def new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not _is_lifting:
            return original(*args, **kwargs)
        _set_nccls_variables()
        call = signature.bind(*args, **kwargs)
        own, call.arguments["timeout"] = call.arguments.get("timeout") or LIFTED, LIFTED
        _note_shortest(own)
        options = call.arguments.get("backend_options") or call.arguments.get("pg_options")
        if options is not None and hasattr(options, "_timeout"):
            options._timeout = LIFTED  # torch warns when the two differ
        made = original(*call.args, **call.kwargs)
        with channel.degrading("note the script's own timeout"):
            _note_group(made[0], made[1], own)
            if not _is_lifting:  # the launcher was lost meanwhile
                restore()
        return made

    def meet(original: Function, *args: Any, **kwargs: Any) -> Any:
        _note_shortest(kwargs.get("timeout") or LIFTED)
        return _with_lifted_arguments(original, *args, **kwargs)

    wrap(python_side, "_new_process_group_helper", new_group)
    wrap(python_side, "rendezvous", meet)
    wrap(python_side, "_store_based_barrier", _with_lifted_arguments)


def _lift_methods(torch: Any) -> None:
    special: dict[str, Function] = dict.fromkeys(_SETTERS, _set_lifted)
    special["split_group"] = _split_lifted
    methods = dict(_TIMED_METHODS)
    for class_name in _TIMED_CLASSES:
        owner = getattr(c10d(torch), class_name)
        methods[class_name] = [name for name in vars(owner) if _takes_timedelta(owner, name)]
    for class_name, names in methods.items():
        owner = getattr(c10d(torch), class_name, None)
        for name in names:
            if hasattr(owner, name):
                around = special.get(name, _with_lifted_arguments)
                wrap(owner, name, _wait_lifted if class_name == "Work" else around)


def _wait_lifted(original: Function, work: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo's send and recv keep the timeout that their group was made with, unless given one."""
    if args or kwargs:
        return _with_lifted_arguments(original, work, *args, **kwargs)
    if call_log.transfers_started and (group := call_log.group_of_cpu_transfer(work)) in _own:
        return original(work, LIFTED if _is_lifting else _own[group])
    return original(work)


def _split_lifted(original: Function, *args: Any, **kwargs: Any) -> Any:
    group = _with_lifted_arguments(original, *args, **kwargs)
    if isinstance(kwargs.get("timeout"), timedelta):
        _note_group(group, None, kwargs["timeout"])
    return group


def _set_lifted(original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
    for timeout in (*args, *kwargs.values()):
        if _is_lifting and isinstance(timeout, timedelta) and timeout != LIFTED:
            # A backend's Python object may not outlive this call, but its group's does.
            holders = [group for group in list(_own) if owner in _backends(group)]
            _own[holders[0] if holders else owner] = timeout
    return _with_lifted_arguments(original, owner, *args, **kwargs)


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
        setattr(owner, name, original.setter(lambda self, value: setter(self, _lifted(value))))


def _lift_stores(torch: Any) -> None:
    """Constructors have a default timeout, so there may be no argument to replace."""

    def with_timeout(original: Function, *args: Any, **kwargs: Any) -> None:
        options = c10d(torch).ProcessGroupGloo._Options
        given = [a for a in (*args, *kwargs.values()) if isinstance(a, (timedelta, options))]
        if not given and _is_lifting:
            kwargs["timeout"] = LIFTED
        _with_lifted_arguments(original, *args, **kwargs)
        if isinstance(args[0], c10d(torch).Store) and given != [LIFTED]:
            _own[args[0]] = given[0] if given else _STORES_DEFAULT

    def then_set_timeout(original: Function, store: Any, *args: Any, **kwargs: Any) -> None:
        original(store, *args, **kwargs)
        store.set_timeout(_STORES_DEFAULT)  # which lifts it

    wrap(c10d(torch).TCPStore, "__init__", with_timeout)
    wrap(c10d(torch).ProcessGroupGloo, "__init__", with_timeout)
    wrap(c10d(torch).FileStore, "__init__", then_set_timeout)


def _lift_nccl(torch: Any) -> None:
    """A backend that the script makes itself has a timeout in its options, or else a default."""

    def construct(original: Function, backend: Any, *args: Any, **kwargs: Any) -> None:
        if _is_lifting:
            _set_nccls_variables()
        _with_lifted_arguments(original, backend, *args, **kwargs)
        if _is_lifting and backend.options._timeout != LIFTED:
            _setter(backend)(LIFTED)

    for kind in {getattr(c10d(torch), name, None) for name in _NCCL_BACKENDS} - {None}:
        wrap(kind, "__init__", construct)


def _lift_loader(torch: Any) -> None:
    def without_timeout(original: Function, iterator: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        if _is_lifting:
            iterator._timeout = 0

    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", without_timeout)


def _lift_rpc(torch: Any) -> None:
    rpc = getattr(torch.distributed, "rpc", None)
    if rpc is None or not rpc.is_available():
        return
    invoke_signature = inspect.signature(rpc.api._invoke_rpc)

    def invoke(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = invoke_signature.bind(*args, **kwargs)
        if _is_lifting:
            call.arguments["rpc_timeout"] = float(LIFTED_SECONDS)
        return original(*call.args, **call.kwargs)

    def start(original: Function, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if _is_lifting and isinstance(argument, rpc.RpcBackendOptions):
                argument.rpc_timeout = float(LIFTED_SECONDS)
        return original(*args, **kwargs)

    wrap(rpc.api, "_invoke_rpc", invoke)
    wrap(rpc, "_init_rpc_backend", start)


def _with_lifted_arguments(original: Function, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):  # few calls have one, and each call of ours is traced
        if isinstance(value, timedelta):
            return original(*map(_lifted, args), **{n: _lifted(v) for n, v in kwargs.items()})
    return original(*args, **kwargs)


def _lifted(value: Any) -> Any:
    # Zero tells Work.wait "no limit", and lets NCCL return without blocking the CPU.
    return LIFTED if _is_lifting and isinstance(value, timedelta) and value else value
