"""Keeps a snapshot that is taken while a tensor is being printed from changing later operators.

torch's `_tensor_str._str` keeps a dispatch guard in a local variable, and relies on the end of its
frame to release that guard. A snapshot or a debugger can keep the frame alive for longer. The guard
would then put back the dispatch keys of the time of printing, and so turn autocast on again, for
example.
"""

from __future__ import annotations

import sys
from typing import Any

from distdebug.rank.core import frames
from distdebug.rank.core.patching import Around, PatchedCall, observe


def release_guard_on_time(torch: Any) -> None:
    observe(torch._tensor_str, "_str_intern", _release_callers_guard)


def _release_callers_guard(_: PatchedCall) -> Around:
    outward = frames.outward(sys._getframe(1))
    caller = next(frame for frame in outward if not frames.is_ours(frame.f_code.co_filename))
    guard = caller.f_locals.get("guard") if caller.f_code.co_name == "_str" else None
    try:
        yield
    finally:
        if guard is not None:
            guard.__exit__(None, None, None)
