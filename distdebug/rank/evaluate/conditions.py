"""What the session calls in a breakpoint's condition: for a module, and for `ignore`."""

from __future__ import annotations

import dis
from collections import Counter
from types import FrameType

from distdebug.rank.core import frames
from distdebug.rank.evaluate import context, places
from distdebug.rank.modules import paths, position, stack

_hits: Counter[int] = Counter()


def enters_module(number: int, model: str, path: str) -> bool:
    """Whether the breakpoint's function has just been called on the chosen module.

    A process that has not seen the module chosen, such as a rank of the next run, goes by its name.
    """
    evaluation = context.current()
    frame = evaluation.frame if evaluation else None
    if frame is None or not _has_just_begun(frame):
        return False
    calls = stack.calls(list(frames.outward(frame)))
    module = stack.first_argument(frame)
    if not paths.is_module(module):  # a function that the script has assigned to `forward`
        module = calls[-1].module if calls else None
    if (chosen := places.chosen_modules.get(number)) and chosen() is not None:
        return module is chosen()
    running = [call.module for call in calls]
    return module is not None and position.name_of(module, running) == (model, path)


def is_past(number: int, count: int) -> bool:
    """Count a hit, and return whether the first `count` hits are over."""
    _hits[number] += 1
    return _hits[number] > count


def _has_just_begun(frame: FrameType) -> bool:
    """Python comes back to a function's first line if that is a loop, or begins a long call."""
    starts = (offset for offset, line in dis.findlinestarts(frame.f_code) if line == frame.f_lineno)
    return frame.f_lineno == frame.f_code.co_firstlineno or frame.f_lasti <= next(starts, 0)
