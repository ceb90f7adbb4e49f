"""Runs torch.compile'd code eagerly, since compiled code silently skips breakpoints.

Each compiled function is made eager by itself. A global switch, such as the force_eager stance,
would also reach export, and operators such as torch.cond, which are wrong unless they are compiled.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import FrameType
from typing import Any

from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Around, PatchedCall, observe
from distdebug.rank.debugger import lifecycle as debugger

# The modules whose functions call torch.compile on their caller's behalf.
_ALIASES = ("torch", "torch.compiler", "torch.nn.modules.module")
# This module's functions have no line of the user's to stop on. Eagerly, they need far more memory.
_FLEX_ATTENTION = "torch.nn.attention.flex_attention"


def force(torch: Any) -> None:
    def compile_(call: PatchedCall) -> Around:
        model = call["model"]
        if model is None:  # this is the decorator form, which calls torch.compile again
            return
        # torch names a backend where it needs a graph. Without one, it only wants speed.
        if "backend" in call.kwargs and (callers := _torchs_frames()):
            _warn_of_breakpoints(callers)
            return
        if getattr(model, "__module__", "") == _FLEX_ATTENTION and not _emulates_gpus():
            return
        yield  # torch.compile has checked its arguments
        compiled = call.result
        # torch.compile returns its argument if it is disabled, and changes a class in place.
        if compiled is not model or isinstance(model, type):
            # run() compiles nothing, and gives a module the same wrapper and `_orig_mod` keys.
            call.result = torch._dynamo.run(model)
            if inspect.isfunction(compiled) and hasattr(compiled, "aot_compile"):
                call.result.aot_compile = compiled.aot_compile
            _tell_user()

    observe(torch, "compile", compile_)


def _torchs_frames() -> list[FrameType]:
    """The frames of the torch function that calls torch.compile. Empty if other code calls it."""
    found: list[FrameType] = []
    for frame in frames.outward(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if frames.is_ours(frame.f_code.co_filename) or (module in _ALIASES and not found):
            continue
        if not module.startswith("torch.") or module in _ALIASES:
            break
        found.append(frame)
    return found


def _warn_of_breakpoints(callers: list[FrameType]) -> None:
    """Warn of a breakpoint in a function that was passed to torch, such as a branch of cond."""
    if debugger.has_line_breakpoints():
        passed = [v for f in callers for v in f.f_locals.values() if inspect.isfunction(v)]
        if place := debugger.breakpoint_in(passed):
            channel.notice(
                f"the breakpoint at {place} cannot hit here: torch compiles what is passed to "
                f"{callers[-1].f_code.co_name}()"
            )


def _emulates_gpus() -> bool:
    return channel.setup is not None and channel.setup.emulates_gpus


@functools.cache
def _tell_user() -> None:
    setup = channel.setup
    reasons = {
        "breakpoints hit": True,
        "--cpu sees every call": _emulates_gpus(),
        "--check-nan sees every operator": setup and setup.check_nan,
        "every module is recorded (the compiler's own bugs are then not seen)": setup
        and setup.recording,
    }
    why = " and ".join(reason for reason, applies in reasons.items() if applies)
    channel.notice(
        f"torch.compile runs eagerly on all ranks, so that {why}; --keep-compile turns that off"
    )
