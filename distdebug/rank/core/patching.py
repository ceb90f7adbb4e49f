"""Wraps torch's functions and methods in place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from distdebug.rank.core import channel

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

_to_hide: list[tuple[CodeType, bool]] = []  # from the compiler, once torch is loaded


def wrap(owner: Any, name: str, around: Function) -> None:
    """Make `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)
    if isinstance(owner, type) and not isinstance(original, FunctionType):
        original = _called_by_name(original, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper: Any = method if isinstance(owner, type) else function
    hidden_from_compiler(wrapper, with_callees=False)
    setattr(owner, name, functools.wraps(original)(wrapper))


def _called_by_name(native: Function, name: str) -> Function:
    """pybind takes our wrapper for a subclass's override, and would call it back without end.

    It refrains when its caller has the method's name and the object as its first argument.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return functools.wraps(native)(call)


def hidden_from_compiler(function: _F, with_callees: bool = True) -> _F:
    """Keep torch.compile from compiling this function when code outside a graph calls it.

    A function that is marked before torch has loaded is hidden along with the next one.
    """
    _to_hide.append((function.__code__, with_callees))
    if hasattr(loaded_torch(), "compiler"):  # torch has finished loading
        with channel.degrading("keep torch.compile out of distdebug's code"):
            _tell_compiler(loaded_torch())
    return function


def _tell_compiler(torch: Any) -> None:
    """This is the compiler's native part, which is loaded with torch. The rest takes seconds."""
    frames = torch._C._dynamo.eval_frame
    while _to_hide:
        code, with_callees = _to_hide.pop()
        if hasattr(frames, "skip_code"):
            frames.skip_code(code)
        else:
            actions = frames._FrameAction
            for_callees = actions.SKIP if with_callees else actions.DEFAULT
            frames.set_code_exec_strategy(
                code, frames._FrameExecStrategy(actions.SKIP, for_callees)
            )


def bind(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. pybind functions have no signature to ask."""
    return {**dict(zip(names, args, strict=False)), **kwargs}


def loaded_torch() -> Any:
    """torch if the script has imported it, else None."""
    return sys.modules.get("torch")


def short_name(constant: object) -> str:
    """`float32` for torch.float32."""
    return str(constant).removeprefix("torch.")


def c10d(torch: Any) -> Any:
    """The C++ side of torch.distributed."""
    return torch._C._distributed_c10d
