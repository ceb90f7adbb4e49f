"""Keeps what the debugger runs from starting a collective alone, or waiting for a paused rank.

A dispatch mode sees every operator, also those that DTensor and C++ call. It is on only during
a look, and only on that thread, so the running program never meets it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from distdebug.model.calls import Call
from distdebug.model.ranks import name_ranks
from distdebug.rank import calls, channel
from distdebug.rank.patching import Function, c10d, loaded_torch, wrap
from distdebug.rank.values import frameworks, looks, presentation, readiness, tensors
from distdebug.rank.values.looks import Look

PART_NOTE = "only this rank's part of a sharded or partial value"
_TO_PYTHON = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_PLAIN_KINDS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")

has_session = True  # False under an editor's own debugger, which has no `all:`


class Refused(RuntimeError):
    __module__ = "distdebug"


@contextlib.contextmanager
def guarding(look: Look) -> Iterator[Look]:
    mode = None
    if not looks.stack() and hasattr(loaded_torch(), "compiler"):  # torch has finished loading
        with channel.degrading("keep expressions from communicating"):
            presentation.cover_reprs()
            made = _mode_class()(looks.stack())
            # Not `with`: that sets flags for the whole process, whose other threads run on.
            loaded_torch()._C._push_on_torch_dispatch_stack(made)
            mode = made
    try:
        with looks.looking(look):
            yield look
    finally:
        if mode is not None:
            loaded_torch()._C._pop_torch_dispatch_stack(None)


@functools.cache
def _mode_class() -> type:
    torch = loaded_torch()
    if torch.distributed.is_available():
        wrap(c10d(torch).Work, "wait", _wait_for_work)
        # Every new group is named here first, by a counter that must stay equal on all ranks.
        wrap(torch.distributed.distributed_c10d, "_process_group_name", _name_new_group)

    class Guard(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        supports_higher_order_operators = True

        def __init__(self, stack: list[Look]) -> None:
            super().__init__()
            self._stack = stack  # autograd takes the mode along to its own threads

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # else the first operator imports it, for seconds

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if self._stack and hasattr(operator, "_schema"):
                _check(self._stack[-1], operator, args, kwargs or {})
            if any(kind.__name__ not in _PLAIN_KINDS for kind in types):
                return NotImplemented  # the subclass runs, and we see the operators that it calls
            return operator(*args, **(kwargs or {}))

    return Guard


def _check(look: Look, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    namespace, _, name = operator._schema.name.partition("::")
    flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    given = [item for item in flat if tensors.is_tensor(item)]
    with tensors.unobserved():
        for tensor in given:
            if not (look.may_wait or operator.is_view):
                _require_idle(look, tensor.device)
            if not operator.is_view and tensors.is_freed(tensor):
                _refuse(look, "a tensor's storage is freed, so reading it could crash the rank")
            if _gives_a_part(tensor, name):
                look.note = PART_NOTE
    if namespace not in calls.NAMESPACES:
        return
    if name == "wait_tensor":
        arrived = look.may_wait or readiness.results_have_arrived(given[0].device)
        if arrived is False or (arrived is None and look.ballot is None):
            _refuse_wait(look)
    elif call := calls.read(operator, args, kwargs):
        _permit(look, call)


def _gives_a_part(tensor: Any, operator: str) -> bool:
    if not frameworks.is_dtensor(tensor):
        return frameworks.has_mark(tensor)
    sharding = frameworks.sharding_of(tensor) if operator in _TO_PYTHON else None
    return sharding is not None and (sharding.is_sharded or sharding.is_partial)


def _require_idle(look: Look, device: Any) -> None:
    if device not in look.idle_gpus:  # asked once, or the expression's own kernels would count
        if readiness.gpu_is_busy(device):
            _refuse(
                look,
                f"pending: {device} is busy, perhaps in a collective whose peer is paused; "
                "step the other ranks, or try again",
            )
        look.idle_gpus.add(device)


def _permit(look: Look, call: Call) -> None:
    if channel.setup is None:  # a child that the expression forked
        return
    rank = channel.setup.rank
    if set(call.members) <= {rank}:
        look.has_communicated = True
        return
    if look.ballot is None:
        others = name_ranks(set(call.members) - {rank})
        _refuse(
            look,
            f"this would start {call.name} on rank {rank} without {others}, and so hang or corrupt "
            f"the job. {_advice(look)}",
        )
    is_quiet = look.has_communicated or not call.group or readiness.group_is_quiet(call.group)
    verdict = channel.ask("ballot", number=look.ballot, call=call, is_quiet=is_quiet)
    if not verdict.get("go"):
        _refuse(look, verdict.get("reason") or "the editor has left")
    look.has_communicated = True


def _advice(look: Look) -> str:
    if not has_session:
        return "`all: EXPR` runs it on all ranks, when the editor attaches over DAP"
    source = look.source.strip()
    fits = source and len(source) <= 60 and "\n" not in source
    return f"With all its ranks stopped, type `all: {source if fits else 'EXPR'}` in the console"


def _wait_for_work(original: Function, work: Any, *args: Any, **kwargs: Any) -> Any:
    look = looks.current()
    if look and look.ballot is None and not (look.may_wait or work.is_completed()):
        _refuse_wait(look)
    return original(work, *args, **kwargs)


def _name_new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    if (look := looks.current()) and channel.setup is not None:
        _permit(look, Call("new_group", "new_group", tuple(range(channel.setup.world_size))))
    return original(*args, **kwargs)


def _refuse_wait(look: Look) -> NoReturn:
    _refuse(
        look,
        "pending: this would wait for a collective that other ranks may not have reached; "
        "step them past it first",
    )


def _refuse(look: Look, reason: str) -> NoReturn:
    look.refusal = reason
    raise Refused(reason)
