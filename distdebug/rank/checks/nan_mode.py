"""The dispatch mode through which --check-nan sees every operator, in backward too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from distdebug.rank.checks import nan_operators
from distdebug.rank.core import channel
from distdebug.rank.core.patching import hidden_from_compiler, loaded_torch
from distdebug.rank.core.unobserved import pass_control_flow_through
from distdebug.rank.cuda import graph_capture
from distdebug.rank.modules import counts

_PURPOSE = "look for NaN in an operator"
# Under any dispatch mode, torch computes these gradients by a formula that rounds differently.
_WITH_OTHER_FORMULA = {
    *("prod.default", "prod.dim_int", "cumprod.default", "cumprod_.default"),
    *("masked_fill.Tensor", "masked_fill_.Tensor"),
}
# Under any dispatch mode, these compute the vectors too, by a method that rounds differently.
_VALUES_ONLY = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")

_new_results: list[Any] = []  # of _WITH_OTHER_FORMULA; autograd gives them their nodes afterwards
_libraries: list[Any] = []  # torch removes a library's kernels when the library is freed
# Older torch crashes on popping a mode that has no other owner, as printing a tensor does.
_modes: list[Any] = []


def is_watching() -> bool:
    """False in a DataLoader worker, once `serve` has gone, in an expression, and in a capture."""
    is_rank = channel.setup is not None and channel.is_open()
    return is_rank and not (counts.is_ignoring() or graph_capture.is_capturing())


def enter(torch: Any, on_operator: Callable[[], None]) -> None:
    """Watch this thread from now on. Autograd carries the mode to its own threads."""
    core = torch._C

    class NanCheck(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # True makes torch import dynamo, which takes seconds

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # else torch.cond and FlexAttention could not be compiled, as they must be

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            compiler = set_compiler(None)
            try:
                # Another mode below this one is tracing the script, and would trace the checks too.
                if core._len_torch_dispatch_stack() or not is_watching():
                    return _run(operator, args, kwargs)
                if types and hasattr(operator, "_schema") and not all(map(is_plain, types)):
                    return NotImplemented  # run the subclass; the operators that it calls come back
                if _new_results:
                    _guarded(keep_usual_formulas)
                after = _guarded(nan_operators.before, operator, args, kwargs)
                result = _run(operator, args, kwargs)
                if getattr(operator, "__name__", "") in _WITH_OTHER_FORMULA:
                    _new_results.append(result)
                if after is not None:
                    _guarded(after, result)
                    _guarded(on_operator)
                return result
            finally:
                set_compiler(compiler)

    is_plain, set_compiler = nan_operators.is_plain, core._dynamo.eval_frame.set_eval_frame
    hidden_from_compiler(NanCheck.__torch_dispatch__)
    pass_control_flow_through(torch, NanCheck)
    _keep_usual_methods(torch)
    _modes.append(NanCheck())
    # Entering by `with` would set process-wide flags, by which torch changes what it does.
    core._push_on_torch_dispatch_stack(_modes[-1])


def _keep_usual_methods(torch: Any) -> None:
    """Turn the mode off for each operator in _VALUES_ONLY, unless its gradient is needed.

    torch decomposes them before they reach a mode, so the kernel that does this must be autograd's.
    """
    core = torch._C

    def kernel(operator: Any, matrix: Any, *args: Any, **kwargs: Any) -> Any:
        is_alone = core._len_torch_dispatch_stack() == 1
        is_ours = is_alone and core._get_dispatch_stack_at(0) in _modes
        needs_gradient = matrix.requires_grad and torch.is_grad_enabled()
        needs_vectors = needs_gradient or core._are_functorch_transforms_active()
        is_off = is_ours and not needs_vectors and nan_operators.is_plain(type(matrix))
        with torch.utils._python_dispatch._pop_mode_temporarily() if is_off else nullcontext():
            return operator._op_dk(
                core.DispatchKey.CompositeImplicitAutograd, matrix, *args, **kwargs
            )

    hidden_from_compiler(kernel)
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for name in _VALUES_ONLY:
        operator = getattr(torch.ops.aten, name).default
        for key in ("AutogradCPU", "AutogradCUDA"):
            _libraries[-1].impl(name, functools.partial(kernel, operator), key)


def keep_usual_formulas() -> None:
    """Turn the mode off for the backward of each operator in _WITH_OTHER_FORMULA."""
    core = loaded_torch()._C
    taken = []

    def turn_off(*_: object) -> None:
        if core._len_torch_dispatch_stack() == 1:  # else the script has a mode of its own
            taken.append(core._pop_torch_dispatch_stack(None))

    def turn_on(*_: object) -> None:
        if taken:
            core._push_on_torch_dispatch_stack(taken.pop())

    while _new_results:
        if (node := _new_results.pop().grad_fn) is not None:
            node.register_prehook(turn_off)
            node.register_hook(turn_on)


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    try:
        with loaded_torch()._C.DisableTorchFunction():
            return function(*args)
    except Exception as error:
        channel.warn_of_fault(_PURPOSE, error)
        return None


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator as it would run without a mode.

    Inside a mode, torch ignores lazy conjugation and autocast. An operator that calls others, as
    linalg.pinv and custom operators do, would then give another result.
    """
    if not hasattr(operator, "_op"):
        return operator(*args, **kwargs)
    core = loaded_torch()._C
    lazy, autocast = _keys()
    excluded = core._dispatch_tls_local_exclude_set() - lazy
    if _is_outermost(operator):
        with core._RestorePythonTLSSnapshot():  # the keys at the time of the script's call
            excluded = excluded - (autocast - core._dispatch_tls_local_exclude_set())
    included = core._dispatch_tls_local_include_set()
    with core._ForceDispatchKeyGuard(included, excluded), core.DisableTorchFunction():
        return operator._op(*args, **kwargs)


@functools.cache
def _keys() -> tuple[Any, Any]:
    key, key_set = loaded_torch()._C.DispatchKey, loaded_torch()._C.DispatchKeySet
    lazy = key_set(key.Conjugate) | key_set(key.Negative) | key_set(key.ZeroTensor)
    return lazy, key_set(key.AutocastCPU) | key_set(key.AutocastCUDA)


@functools.cache
def _is_outermost(operator: Any) -> bool:
    """Whether the script itself has called it: a custom operator, or one that is not decomposed."""
    if operator.namespace in ("aten", "prim", "prims"):
        composite = loaded_torch()._C.DispatchKey.CompositeImplicitAutograd
        has_kernels = loaded_torch()._C._dispatch_has_kernel(operator.name())
        return bool(has_kernels and operator.has_kernel_for_dispatch_key(composite))
    return nan_operators.kind_of(operator).role is nan_operators.Role.COMPUTES
