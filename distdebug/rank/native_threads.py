"""Makes breakpoints hit on threads that C++ made: autograd's, and a backend's.

Before Python 3.12 a debugger sees only the threads that it was told of, so the Python code that
torch calls on such threads tells it first.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from distdebug.rank import debugger
from distdebug.rank.patching import Function, wrap


def trace_callbacks(torch: Any) -> None:
    if sys.version_info >= (3, 12):
        return
    wrap(torch.autograd, "_engine_run_backward", _trace_engine_thread)
    wrap(torch.autograd.function.BackwardCFunction, "apply", _trace_then_call)
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name, _trace_callback)


def _trace_engine_thread(original: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph's first node runs on the thread that will run the rest, hooks included."""
    if not debugger.is_running():
        return original(outputs, *args, **kwargs)
    roots = [getattr(output, "grad_fn", None) for output in outputs]
    hooks = [root.register_prehook(_start_tracing) for root in roots if root is not None]
    try:
        return original(outputs, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()


def _start_tracing(gradients: Any) -> None:
    debugger.trace_this_thread()


def _trace_then_call(original: Function, *args: Any, **kwargs: Any) -> Any:
    debugger.trace_this_thread()
    return original(*args, **kwargs)


def _trace_callback(original: Function, future: Any, callback: Function) -> Any:
    if debugger.is_running():
        callback = functools.partial(_trace_then_call, callback)
    return original(future, callback)
