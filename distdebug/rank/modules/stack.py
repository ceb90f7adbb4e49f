"""Reads from a stack which modules are being called, and which frames only carry out a call.

Between `self.attn(x)` and `forward` lie torch's `_call_impl`, wrappers such as DDP, hooks and
decorators. This file calls those frames wrapper frames. Every stack here is innermost first.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from distdebug.model import user_code
from distdebug.rank.core import frames
from distdebug.rank.modules import paths

_CALLING = ("__call__", "_wrapped_call_impl", "_call_impl")
# What `self.layers[2].attn` runs, before any call.
_LOOKING_UP = (
    "__getattr__",
    "__getattribute__",
    "__setattr__",
    "__getitem__",
    "__iter__",
    "__len__",
)
_FUNCTIONS = (FunctionType, MethodType, functools.partial)
_MAX_SEARCHED = 50
_STAGE = "/torch/distributed/pipelining/stage.py"


class Call(NamedTuple):
    """One module's call, as depths in the stack."""

    module: Any  # without wrappers
    entry: int  # the outermost wrapper frame, or the forward if the script has called it directly
    forward: int | None  # None before the forward has begun, and after it has returned


def calls(stack: Sequence[FrameType], is_stopped: bool = True) -> list[Call]:
    """The calls in progress, outermost first.

    Reading a frame's variables keeps them alive, so unless the thread is stopped, only torch's own
    frames are read. A forward that the script calls directly is then missed.
    """
    found: list[Call] = []
    forward = None
    for depth in reversed(range(len(stack))):
        code = stack[depth].f_code
        is_entering = bool(found) and found[-1].forward is None
        if is_entering and code is forward:
            found[-1] = found[-1]._replace(forward=depth)
            continue
        is_calling = code.co_name in _CALLING
        may_read = is_stopped or (is_calling and user_code.is_installed(code.co_filename))
        if not (may_read and (is_calling or code.co_name == "forward")):
            continue
        if not paths.is_module(called := first_argument(stack[depth])):
            continue
        module = paths.unwrapped(called)
        # An unchanged module is the next wrapper frame of the same call, or super().forward().
        if not found or found[-1].module is not module or (is_calling and not is_entering):
            found.append(Call(module, depth, None))
            forward = forward_code(module)
        if not is_calling and called is module and found[-1].forward is None:
            found[-1] = found[-1]._replace(forward=depth)
    return found


def wrapper_depths(stack: Sequence[FrameType], found: Sequence[Call]) -> set[int]:
    """The wrapper frames of these calls, and the frames that look up a module's attribute."""
    depths: set[int] = set()
    for call in found:
        depths.update(range(0 if call.forward is None else call.forward + 1, call.entry + 1))
    for depth, frame in enumerate(stack):
        code = frame.f_code
        if not user_code.is_library(code.co_filename):
            break
        if code.co_name in _LOOKING_UP and paths.is_module(first_argument(frame)):
            depths.update(range(depth + 1))
    return depths


def is_inferring_shapes() -> bool:
    """A PipelineStage runs one extra forward and backward, on memory that nothing has written."""
    codes = (frame.f_code for frame in frames.outward(sys._getframe(1)))
    return any(c.co_name.endswith("_inference") and c.co_filename.endswith(_STAGE) for c in codes)


def forward_code(module: Any) -> CodeType | None:
    """The code of a module's `forward`, inside any decorators. None if it has none.

    Not every decorator uses functools.wraps, so closures are searched for a function of that name.
    """
    outermost = inspect.getattr_static(module, "forward", None)
    waiting = [outermost]
    for function in waiting:
        code = code_of(function)
        if code and code.co_name == "forward" and getattr(function, "__self__", module) is module:
            return code
        if len(waiting) < _MAX_SEARCHED and isinstance(function, (FunctionType, MethodType)):
            held = gc.get_referents(*getattr(function, "__closure__", None) or ())
            waiting += [each for each in held if issubclass(type(each), _FUNCTIONS)]
    code = code_of(outermost)
    return None if code and code.co_name == "_forward_unimplemented" else code


def code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return code_of(function.func)
    code = getattr(function, "__code__", None)
    return code if isinstance(code, CodeType) else None


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
