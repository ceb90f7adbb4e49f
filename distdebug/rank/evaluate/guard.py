"""Keeps what the debugger runs from starting a collective alone, or waiting for a paused rank.

A dispatch mode sees every operator, including those that DTensor and C++ call. The mode is on only
during an evaluation, and only on that thread, so it never affects the running script.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from distdebug.rank.c10d import calls
from distdebug.rank.core import channel
from distdebug.rank.core.frames import outward
from distdebug.rank.core.patching import hidden_from_compiler, loaded_torch
from distdebug.rank.core.unobserved import pass_control_flow_through, unobserved
from distdebug.rank.evaluate import context, gpu_guard, guard_patches, presentation, refusals
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.modules import counts
from distdebug.rank.tensors import examine, on_host, readiness, shard_formats

PART_NOTE = "only this rank's part of a sharded or partial value"
_CHECKPOINT = "/torch/utils/checkpoint.py"
_TO_PYTHON = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_PLAIN_KINDS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")


def evaluate_in(frame: FrameType, evaluation: Evaluation) -> Any:
    """The value of the user's expression, with a frame's variables in scope."""
    with guarding(evaluation):
        return eval(evaluation.source.strip(), {**frame.f_globals, **frame.f_locals})


@contextlib.contextmanager
def guarding(evaluation: Evaluation) -> Iterator[Evaluation]:
    mode = None
    if not context.stack() and hasattr(loaded_torch(), "compiler"):  # torch has finished loading
        with channel.degrading("keep expressions from communicating"):
            presentation.cover_reprs()
            guard_patches.watch()
            made = _mode_class()(context.stack())
            # Entering the mode by `with` would set process-wide flags, while other threads run on.
            loaded_torch()._C._push_on_torch_dispatch_stack(made)
            mode = made
    if evaluation.purpose == context.EXPRESSION:
        readiness.begin_grace()
    try:
        with (
            context.entering(evaluation),
            counts.ignoring_calls(),
            _outside_checkpoint(evaluation),
            guard_patches.checking_reads(evaluation),
            gpu_guard.checking_copies(evaluation),
        ):
            yield evaluation
    finally:
        if mode is not None:
            loaded_torch()._C._pop_torch_dispatch_stack(None)


def _outside_checkpoint(evaluation: Evaluation) -> Any:
    """Keep activation checkpointing from counting the tensors that an expression saves.

    It would miss them when it recomputes the forward, and fail the script's backward.
    """
    files = (frame.f_code.co_filename for frame in outward(sys._getframe()))
    if evaluation.purpose != context.SHOWING and any(file.endswith(_CHECKPOINT) for file in files):
        torch = loaded_torch()
        if torch._C._autograd._saved_tensors_hooks_is_enabled():  # not so inside torch.func
            return torch.autograd.graph.saved_tensors_hooks(
                torch.Tensor.detach, lambda saved: saved
            )
    return contextlib.nullcontext()


@functools.cache
def _mode_class() -> type:
    torch = loaded_torch()

    class Guard(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        supports_higher_order_operators = True

        def __init__(self, stack: list[Evaluation]) -> None:
            super().__init__()
            self._stack = stack  # not thread-local: autograd carries the mode to its threads

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # True makes torch import dynamo, which takes seconds

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # else this rank alone would never again compile what is called here

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            compiler = frames.set_eval_frame(None)
            try:
                return _dispatch(self, self._stack, operator, types, args, kwargs or {})
            finally:
                frames.set_eval_frame(compiler)

    frames = torch._C._dynamo.eval_frame
    hidden_from_compiler(Guard.__torch_dispatch__)
    pass_control_flow_through(torch, Guard)
    return Guard


def _dispatch(
    mode: Any, stack: list[Evaluation], operator: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    core = loaded_torch()._C
    if not (stack and hasattr(operator, "_schema")):
        return operator(*args, **kwargs)
    flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    given = [item for item in (*flat, *kwargs.values()) if examine.is_tensor(item)]
    _check(stack[-1], operator, given, args, kwargs)
    if any(kind.__name__ not in _PLAIN_KINDS for kind in types):
        return NotImplemented  # run the subclass; the operators that it calls come back here
    if not types and (device := _gpu_to_avoid(stack[-1], operator, given, kwargs)) is not None:
        return _run_on_host(stack[-1], operator, args, kwargs, device)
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


def _gpu_to_avoid(
    evaluation: Evaluation, operator: Any, given: list[Any], kwargs: dict[str, Any]
) -> Any:
    """The results' device, if a kernel could block and the operator must run on the host."""
    if (
        evaluation.may_wait
        or operator.namespace in calls.NAMESPACES
        or on_host.launches_no_kernel(operator)
    ):
        return None
    with unobserved():
        devices = [*filter(None, [kwargs.get("device")]), *(t.device for t in given if t.is_cuda)]
    is_on_gpu = any(device.type == "cuda" for device in devices)
    return devices[0] if is_on_gpu and readiness.kernel_could_block() else None


def _run_on_host(
    evaluation: Evaluation, operator: Any, args: Any, kwargs: dict[str, Any], device: Any
) -> Any:
    if operator.namespace not in ("aten", "prims"):
        gpu_guard.refuse_busy(evaluation, "the GPU")
    try:
        with unobserved():
            return on_host.run(operator, args, kwargs, device)
    except on_host.CannotCopy as error:
        refusals.refuse(evaluation, f"{error}; step the other ranks past it")
    except NotImplementedError:  # the operator has no version for the CPU
        gpu_guard.refuse_busy(evaluation, "the GPU")


def _check(
    evaluation: Evaluation, operator: Any, given: list[Any], args: Any, kwargs: dict[str, Any]
) -> None:
    namespace, _, name = operator._schema.name.partition("::")
    if kwargs.get("device") is not None:
        gpu_guard.require_usable(evaluation, kwargs["device"])
    with unobserved():
        for tensor in given:
            if not operator.is_view:
                gpu_guard.require_usable(evaluation, tensor.device)
            if not operator.is_view and examine.is_freed(tensor):
                refusals.refuse(evaluation, refusals.FREED)
            if _gives_a_part(evaluation, tensor, name):
                evaluation.note = PART_NOTE
    if namespace not in calls.NAMESPACES:
        if evaluation.only_reads and operator._schema.is_mutable:
            refusals.refuse(evaluation, refusals.ONLY_READ)
        return
    if name == "wait_tensor":
        arrived = evaluation.may_wait or readiness.results_have_arrived(given[0].device)
        if arrived is False or (arrived is None and evaluation.guard_number is None):
            refusals.refuse_wait(evaluation)
    elif call := calls.read(operator, args, kwargs):
        refusals.permit(evaluation, call)


def _gives_a_part(evaluation: Evaluation, tensor: Any, operator: str) -> bool:
    if not shard_formats.is_dtensor(tensor):
        return shard_formats.has_mark(tensor) and not evaluation.has_communicated
    sharding = shard_formats.sharding_of(tensor) if operator in _TO_PYTHON else None
    return sharding is not None and (sharding.is_sharded or sharding.is_partial)
