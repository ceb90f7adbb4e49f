"""Runs torch.compile'd code eagerly, since compiled code silently skips breakpoints.

Each compiled function is made eager by itself. A global switch, such as the force_eager stance,
would also reach export, and operators such as torch.cond, which are wrong unless they are compiled.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from distdebug.rank.core import channel, frames
from distdebug.rank.core.patching import Around, PatchedCall, observe

# The modules whose functions call torch.compile on their caller's behalf.
_ALIASES = ("torch", "torch.compiler", "torch.nn.modules.module")
# This module's functions have no line of the user's to stop on. Eagerly, they need far more memory.
_FLEX_ATTENTION = "torch.nn.attention.flex_attention"


def force(torch: Any) -> None:
    def compile_(call: PatchedCall) -> Around:
        model = call["model"]
        if model is None or ("backend" in call.kwargs and _is_called_by_torch()):
            return
        if getattr(model, "__module__", "") == _FLEX_ATTENTION and not _emulates_gpus():
            return
        yield  # torch.compile has checked its arguments
        if call.result is not model or isinstance(model, type):  # else compilation is disabled
            # run() compiles nothing, and gives a module the same wrapper and `_orig_mod` keys.
            call.result = torch._dynamo.run(model)
            _tell_user()

    observe(torch, "compile", compile_)


def _is_called_by_torch() -> bool:
    for frame in frames.outward(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module not in _ALIASES and not frames.is_ours(frame.f_code.co_filename):
            return module.startswith("torch.")
    return False


def _emulates_gpus() -> bool:
    return channel.setup is not None and channel.setup.emulates_gpus


@functools.cache
def _tell_user() -> None:
    also = " and --cpu sees every call" if _emulates_gpus() else ""
    channel.notice(
        f"torch.compile runs eagerly on all ranks, so that breakpoints hit{also}; "
        "--keep-compile turns that off"
    )
