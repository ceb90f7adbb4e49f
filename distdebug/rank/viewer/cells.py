"""The text of one cell of an array. No I/O."""

from __future__ import annotations

import contextlib
import numbers
import struct
from typing import Any

_MAX_TEXT = 1000


def text(value: Any, dtype: str, pattern: str = "") -> str:
    """Apply a pattern such as `%.3f`. If there is none that suits the value, write it plainly."""
    if pattern and not pattern.endswith("s") and isinstance(value, numbers.Real):
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # such as NaN under %d
            return pattern % (value,)
    plain = str(_shortened(value, dtype))
    if pattern.endswith("s"):
        plain = pattern % plain
    return plain if len(plain) <= _MAX_TEXT else plain[:_MAX_TEXT] + "..."


def _shortened(value: Any, dtype: str) -> Any:
    """Drop the digits that a number gained when it was widened to Python's float."""
    if type(value) is complex and dtype in ("complex32", "complex64"):
        return complex(_shortened(value.real, "float32"), _shortened(value.imag, "float32"))
    if type(value) is not float or dtype in ("float64", "object"):
        return value
    code = "e" if dtype == "float16" else "f"
    for decimals in range(9):
        candidate = float(f"{value:.{decimals}e}")
        try:
            if struct.unpack(code, struct.pack(code, candidate))[0] == value:
                return candidate
        except OverflowError:  # it was rounded up, past the dtype's largest value
            continue
    return value
