"""Works out a thread's Position from its stack."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from distdebug.model.position import BACKWARD, FORWARD, RECOMPUTE, Position
from distdebug.rank.core import backward
from distdebug.rank.modules import counts, paths
from distdebug.rank.modules.paths import Name
from distdebug.rank.modules.stack import Call, first_argument

# The result of the last search by each module's id, and the call of the model that it was made in.
_names: dict[int, tuple[weakref.ref[Any], Name]] = {}
_searched_in: object = None


def of_stack(stack: Sequence[FrameType], calls: Sequence[Call], is_stopped: bool) -> Position:
    engines = [depth for depth, f in enumerate(stack) if f.f_code.co_name == backward.ENGINE]
    if engines and not (calls and calls[-1].entry < engines[0]):
        phase = BACKWARD
        module, call = _in_backward(stack[: engines[0]], is_stopped)
        call = call or counts.backward_call()
    elif calls:
        phase, module = RECOMPUTE if engines else FORWARD, calls[-1].module
        is_direct = calls[-1].entry == calls[-1].forward  # a call of `forward` is not counted
        call = None if is_direct else counts.call_of(module, bool(engines))
    else:
        return Position(step=counts.step)
    if module is None:
        return Position(phase=phase, step=counts.step, call=call)
    model, path = name_of(module, [each.module for each in calls])
    return Position(path, model, phase, counts.step, call, vars(module).get("training") is False)


def name_of(module: Any, running: Sequence[Any] = ()) -> Name:
    """`running` are the modules that are being called, outermost first.

    One search serves a whole forward or backward, since no script regroups its modules meanwhile.
    """
    global _names, _searched_in
    outermost = [(id(each), counts.call_of(each, False)) for each in running[:1]]
    now = (outermost, counts.step, backward.count)
    known, is_in_call = _names.get(id(module)), bool(running) or backward.is_running()
    if known is None or known[0]() is not module or now != _searched_in or not is_in_call:
        found = reversed(list(paths.names([*running, module])))
        _names, _searched_in = {id(each): (weakref.ref(each), name) for each, name in found}, now
        known = _names.get(id(module))
    return known[1] if known else Name(type(module).__name__, "")  # it holds itself


def _in_backward(stack: Sequence[FrameType], is_stopped: bool) -> tuple[Any, int | None]:
    """The module whose autograd Function or backward hook is running, and its call's number."""
    for frame in reversed(stack):
        if is_stopped or frame.f_code.co_name == "apply":  # torch's frame that calls `backward`
            if paths.is_module(first := first_argument(frame)):
                return paths.unwrapped(first), None
            if (origin := counts.origin_of(first))[0] is not None:
                return paths.unwrapped(origin[0]), origin[1]
    return None, None
