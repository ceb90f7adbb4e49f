"""Hides distdebug's own tensor operations from the script."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core.patching import Function, loaded_torch, replace


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our reads from the program's modes, subclasses, autograd and autocast."""
    if (torch := loaded_torch()) is None:
        yield
        return
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def has_real_tensors() -> bool:
    """Not so inside torch.func, or while the script is being traced."""
    core = loaded_torch()._C
    keys = (core._TorchDispatchModeKey.PROXY, core._TorchDispatchModeKey.FAKE)
    is_traced = any(core._get_dispatch_mode(key) is not None for key in keys) or core._is_tracing()
    return not is_traced and core._functorch.peek_interpreter_stack() is None


def pass_control_flow_through(torch: Any, mode: type) -> None:
    """Register a dispatch mode of ours with torch.cond and its like, as torch 2.4 requires."""

    def register(original: Function, operator: Any, *args: Any, **kwargs: Any) -> Any:
        operator.python_key_mode_table[mode] = lambda _, *a, **k: operator(*a, **k)
        return original(operator, *args, **kwargs)

    if torch.__version__ < (2, 5):
        replace(torch._ops.HigherOrderOperator, "dispatch", register)
