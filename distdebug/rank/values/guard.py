"""Keeps what the debugger runs from starting a collective alone, or waiting for a paused rank.

A dispatch mode sees every operator, also those that DTensor and C++ call. It is on only during
a look, and only on that thread, so the running program never meets it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from distdebug.rank import calls, channel
from distdebug.rank.patching import Function, loaded_torch, wrap
from distdebug.rank.values import (
    frameworks,
    looks,
    presentation,
    readiness,
    refusals,
    side_doors,
    tensors,
)
from distdebug.rank.values.looks import Look

PART_NOTE = "only this rank's part of a sharded or partial value"
_TO_PYTHON = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_PLAIN_KINDS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")


@contextlib.contextmanager
def guarding(look: Look) -> Iterator[Look]:
    mode = None
    if not looks.stack() and hasattr(loaded_torch(), "compiler"):  # torch has finished loading
        with channel.degrading("keep expressions from communicating"):
            presentation.cover_reprs()
            side_doors.watch()
            made = _mode_class()(looks.stack())
            # Not `with`: that sets flags for the whole process, whose other threads run on.
            loaded_torch()._C._push_on_torch_dispatch_stack(made)
            mode = made
    try:
        with looks.looking(look), side_doors.checking_reads(look):
            yield look
    finally:
        if mode is not None:
            loaded_torch()._C._pop_torch_dispatch_stack(None)


@functools.cache
def _mode_class() -> type:
    torch = loaded_torch()

    class Guard(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        supports_higher_order_operators = True

        def __init__(self, stack: list[Look]) -> None:
            super().__init__()
            self._stack = stack  # autograd takes the mode along to its own threads

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # torch's way imports it, for seconds

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # else what is called here is never compiled again, on this rank alone

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            compiler = frames.set_eval_frame(None)
            try:
                return _dispatch(self, self._stack, operator, types, args, kwargs or {})
            finally:
                frames.set_eval_frame(compiler)

    frames, code = torch._C._dynamo.eval_frame, Guard.__torch_dispatch__.__code__
    if hasattr(frames, "skip_code"):
        frames.skip_code(code)
    else:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))

    def let_through(original: Function, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """torch 2.4 runs torch.cond and its like only under the modes that it was told of."""
        operator.python_key_mode_table[Guard] = lambda mode, *a, **k: operator(*a, **k)
        return original(operator, *args, **kwargs)

    if torch.__version__ < (2, 5):
        wrap(torch._ops.HigherOrderOperator, "dispatch", let_through)
    return Guard


def _dispatch(
    mode: Any, stack: list[Look], operator: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    core = loaded_torch()._C
    if not (stack and hasattr(operator, "_schema")):
        return operator(*args, **kwargs)
    flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    given = [item for item in (*flat, *kwargs.values()) if tensors.is_tensor(item)]
    _check(stack[-1], operator, given, args, kwargs)
    if any(kind.__name__ not in _PLAIN_KINDS for kind in types):
        return NotImplemented  # the subclass runs, and we see the operators that it calls
    if types or not given or operator.namespace in ("aten", "prims", *calls.NAMESPACES):
        return operator(*args, **kwargs)
    # A custom operator can call a collective, so the mode stays on inside it.
    keys = functools.reduce(lambda a, b: a | b, map(core._dispatch_keys, given))
    core._push_on_torch_dispatch_stack(mode)
    try:
        below = core._dispatch_keyset_full_after(core.DispatchKey.Python)
        return operator.redispatch(keys & below, *args, **kwargs)
    finally:
        core._pop_torch_dispatch_stack(None)


def _check(look: Look, operator: Any, given: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
    namespace, _, name = operator._schema.name.partition("::")
    with tensors.unobserved():
        for tensor in given:
            if not (look.may_wait or operator.is_view):
                _require_idle(look, tensor.device)
            if not operator.is_view and tensors.is_freed(tensor):
                refusals.refuse(look, refusals.FREED)
            if _gives_a_part(look, tensor, name):
                look.note = PART_NOTE
    if namespace not in calls.NAMESPACES:
        if look.only_reads and operator._schema.is_mutable:
            refusals.refuse(look, refusals.ONLY_READ)
        return
    if name == "wait_tensor":
        arrived = look.may_wait or readiness.results_have_arrived(given[0].device)
        if arrived is False or (arrived is None and look.ballot is None):
            refusals.refuse_wait(look)
    elif call := calls.read(operator, args, kwargs):
        refusals.permit(look, call)


def _gives_a_part(look: Look, tensor: Any, operator: str) -> bool:
    if not frameworks.is_dtensor(tensor):
        return frameworks.has_mark(tensor) and not look.has_communicated
    sharding = frameworks.sharding_of(tensor) if operator in _TO_PYTHON else None
    return sharding is not None and (sharding.is_sharded or sharding.is_partial)


def _require_idle(look: Look, device: Any) -> None:
    if device not in look.idle_gpus:  # asked once, or the expression's own kernels would count
        if readiness.gpu_is_busy(device):
            refusals.refuse(
                look,
                f"pending: {device} is busy, perhaps in a collective whose peer is paused; "
                "step the other ranks, or try again",
            )
        look.idle_gpus.add(device)
