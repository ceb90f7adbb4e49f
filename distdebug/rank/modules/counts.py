"""Counts the rank's optimizer steps, and each module's calls within a step.

Steps are always counted. Calls are counted only once the rank has a debugger.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distdebug.rank.core import backward, channel, frames
from distdebug.rank.core.patching import (
    assign,
    hidden_from_compiler,
    loaded_torch,
    observe,
    weak_table,
)
from distdebug.rank.modules import paths

StepHook = Callable[[Any], None]

step: int | None = None  # None if steps may have been missed
has_optimizer = False  # see `watch_optimizers`
_backwards_before_step = 0
_first_optimizer = 0  # its id
_calls: dict[tuple[int, bool], _Count] = {}  # by the module's id, and whether it is a recompute
_are_calls_whole = False  # whether calls have been counted since this step began
_origins = weak_table()  # by an autograd Function's ctx: the module and call that made it
_ignoring: set[int] = set()  # threads that run an expression for the debugger
_before_steps: list[tuple[str, StepHook]] = []  # each with its purpose
_after_steps: list[tuple[str, StepHook]] = []
_has_torch = _wants_calls = False
_COMPILED = "_compiled_call_impl"
_MAX_COUNTED = 100_000


class _Count(weakref.ref):  # type: ignore[type-arg]
    """Refers to a module, and holds the number of its calls."""

    calls = 0


def count_steps(torch: Any, may_be_late: bool) -> None:
    """`may_be_late` means that the script may have trained before it became a rank."""
    global step, has_optimizer, _has_torch
    is_being_compiled = torch.compiler.is_dynamo_compiling

    def before_step(optimizer: Any, *_: object) -> None:
        if not is_being_compiled() and _before_steps:
            _call_at_step(_before_steps, optimizer)

    def after_step(optimizer: Any, *_: object) -> None:
        global step
        if is_being_compiled():  # a count in compiled code would compile it again at each step
            step = None
        else:
            _call_at_step(_after_steps, optimizer)
            _note_step(optimizer)

    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(hidden_from_compiler(before_step))
    hooks.register_optimizer_step_post_hook(hidden_from_compiler(after_step))
    has_optimizer = may_be_late and bool(paths.instances(torch.optim.Optimizer))
    step = None if has_optimizer else 0
    _has_torch = True
    if _wants_calls:
        _count_calls(torch, may_be_late)


def watch_optimizers(torch: Any) -> None:
    """Keep `has_optimizer` up to date from now on."""

    def note_optimizer(_: object) -> None:
        global has_optimizer
        has_optimizer = True

    observe(torch.optim.Optimizer, "add_param_group", note_optimizer)


def around_steps(purpose: str, before: StepHook, after: StepHook) -> None:
    """Call these with the optimizer at each of the script's steps, but not at an inner one's."""
    _before_steps.append((purpose, before))
    _after_steps.append((purpose, after))


def _call_at_step(hooks: list[tuple[str, StepHook]], optimizer: Any) -> None:
    if hooks and not is_ignoring():
        stepping = sys._getframe(2).f_code  # torch's wrapper of every optimizer's `step`
        if sum(frame.f_code is stepping for frame in frames.outward(sys._getframe(2))) == 1:
            for purpose, hook in hooks:
                with channel.degrading(purpose):
                    hook(optimizer)


def count_calls() -> None:
    """Begin to count calls, now or as soon as the script has imported torch."""
    global _wants_calls
    _wants_calls = True
    if _has_torch:
        _count_calls(loaded_torch(), may_be_late=True)


def _note_step(optimizer: Any) -> None:
    """A step ends when the first optimizer steps after a backward.

    So a second optimizer for the same gradients, or an inner one, ends no step of its own. In a
    script that never calls backward, the first optimizer to step ends each step.
    """
    global step, _are_calls_whole, _backwards_before_step, _first_optimizer
    _first_optimizer = _first_optimizer or id(optimizer)
    has_new_gradients = backward.count > _backwards_before_step
    if step is not None and (
        has_new_gradients or (not backward.count and id(optimizer) == _first_optimizer)
    ):
        step += 1
        _calls.clear()
        _are_calls_whole, _backwards_before_step = True, backward.count


def _count_calls(torch: Any, may_be_late: bool) -> None:
    """Count without a hook or a wrapper, since either would change how torch calls a module.

    Each call of a module begins by reading its `_compiled_call_impl`, which is None by default.
    A property in place of that default sees every call, and adds no frame to the stack.
    """
    global _are_calls_whole
    calling = torch.nn.Module._wrapped_call_impl.__code__
    is_being_compiled = torch.compiler.is_dynamo_compiling
    graph_task = torch._C._current_graph_task_id

    def read(module: Any) -> Any:
        compiled = module.__dict__.get(_COMPILED)
        if is_being_compiled():
            return compiled
        caller = sys._getframe(1)
        # For a module that has been compiled in place, torch reads the attribute a second time.
        is_first = compiled is None or caller.f_lineno == calling.co_firstlineno + 1
        if caller.f_code is calling and is_first and threading.get_ident() not in _ignoring:
            key = (id(module), graph_task() != -1)
            if (count := _calls.get(key)) is None or count() is not module:
                if len(_calls) >= _MAX_COUNTED:  # the script makes modules, and takes no step
                    _forget_dead()
                count = _calls[key] = _Count(module)
            count.calls += 1
        return compiled

    def write(module: Any, compiled: Any) -> None:
        module.__dict__[_COMPILED] = compiled

    def note_origin(context: Any, *_: object, **__: object) -> None:
        for frame in frames.outward(sys._getframe(1)):
            if frame.f_code is calling:
                module = frame.f_locals["self"]
                _origins[context] = weakref.ref(module), call_of(module, graph_task() != -1)
                return

    torch.jit.unused(hidden_from_compiler(read))  # else TorchScript would compile the property
    _are_calls_whole = not (may_be_late and paths.instances(torch.nn.Module))
    _calls.clear()
    assign(torch.nn.Module, **{_COMPILED: property(read, write)})
    assign(torch.autograd.function.BackwardCFunction, __init__=note_origin)


def call_of(module: Any, is_recompute: bool) -> int | None:
    count = _calls.get((id(module), is_recompute))
    return count.calls if _are_calls_whole and count is not None and count() is module else None


def backward_call() -> int | None:
    """Which call of backward() in this step is the latest."""
    return None if step is None else backward.count - _backwards_before_step


def origin_of(context: object) -> tuple[Any, int | None]:
    """The module whose forward applied an autograd Function, and the number of that call."""
    is_context = issubclass(type(context), loaded_torch().autograd.function.BackwardCFunction)
    module, call = _origins.get(context, (None, None)) if is_context else (None, None)
    return (module() if module else None), call


@contextlib.contextmanager
def ignoring_calls() -> Iterator[None]:
    """Leave out this thread's calls, which are the user's expressions and not the script's."""
    is_outermost = (thread := threading.get_ident()) not in _ignoring
    _ignoring.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _ignoring.discard(thread)


def is_ignoring() -> bool:
    """Whether an expression of the user's is running here, or in a backward that it has begun."""
    return bool(_ignoring) and (threading.get_ident() in _ignoring or _serves_ignored_thread())


def _serves_ignored_thread() -> bool:
    return (call := backward.caller()) is not None and call.thread.ident in _ignoring


def _forget_dead() -> None:
    for key, count in list(_calls.items()):
        if count() is None:
            _calls.pop(key, None)
