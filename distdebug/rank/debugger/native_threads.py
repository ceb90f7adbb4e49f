"""Makes the debugger trace threads that C++ started: autograd's, and a c10d backend's.

Before Python 3.12 a debugger sees only the threads that are registered with it. So the Python code
that torch calls on such threads first registers its thread.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from distdebug.rank.core import backward, channel
from distdebug.rank.core.patching import (
    Around,
    Function,
    PatchedCall,
    hidden_from_compiler,
    loaded_torch,
    observe,
)
from distdebug.rank.cuda import graph_capture, streams
from distdebug.rank.debugger import advance
from distdebug.rank.debugger import lifecycle as debugger

_visited: set[Any] = set()  # devices whose autograd thread the debugger knows


def trace_callbacks(torch: Any) -> None:
    observe(torch.autograd, backward.ENGINE, _run_backward)
    if sys.version_info < (3, 12):
        function = torch.autograd.function.BackwardCFunction
        observe(function, "apply", lambda _: debugger.trace_this_thread())
        for name in ("then", "add_done_callback"):
            observe(torch._C.Future, name, _trace_callback, ("self", "callback"))


def _run_backward(call: PatchedCall) -> Around:
    is_outermost = not backward.is_in_engine()
    if is_outermost and debugger.is_running():
        _prepare_threads(call["t_outputs"])
    try:
        yield
    finally:
        if is_outermost and debugger.is_running():
            advance.follow_this_thread()
            debugger.backward_has_ended()


def _prepare_threads(outputs: Any) -> None:
    torch = loaded_torch()
    with channel.degrading("follow backward onto autograd's threads"):
        devices = {torch.device("cuda", index) for index in streams.used_devices()}
        with torch._C.DisableTorchFunction():
            devices |= {out.device for out in outputs if isinstance(out, torch.Tensor)}
        for device in () if graph_capture.is_capturing() else devices:
            is_due = device not in _visited or advance.is_under_way()
            if is_due and device.type in ("cuda", "xpu", "mps") and _is_real(device):
                _visited.add(device)
                _run_on_thread_of(device, _enter_thread)
        debugger.backward_begins()


def _is_real(device: Any) -> bool:
    """Whether the device is in use. A fake tensor can name a GPU that the process never used."""
    return device.type != "cuda" or device.index in streams.used_devices()


def _enter_thread() -> None:
    debugger.add_autograd_thread()
    advance.follow_this_thread()


def _run_on_thread_of(device: Any, action: Callable[[], None]) -> None:
    """Run `action` on autograd's thread for a device, by a backward that launches no kernel."""
    torch, caller = loaded_torch(), threading.get_ident()

    def hook(gradient: Any) -> None:
        if threading.get_ident() != caller:  # the script can turn autograd's threads off
            action()

    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        leaf = torch.empty(0, device=device, requires_grad=True)
        leaf.register_hook(hook)
        torch.autograd.Variable._execution_engine.run_backward(
            (leaf,),
            (leaf.detach(),),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def _trace_callback(call: PatchedCall) -> None:
    if debugger.is_running():
        call["callback"] = functools.partial(_trace_then_call, call["callback"])


@functools.partial(hidden_from_compiler, with_callees=False)
def _trace_then_call(callback: Function, future: Any) -> Any:
    debugger.trace_this_thread()
    return callback(future)
