"""Writes a number as numpy would, without numpy. No I/O."""

from __future__ import annotations

import decimal
import math
import struct
from typing import Any

# For a dtype: its code in `struct`, and the magnitude from which numpy writes an exponent.
_HALF, _SINGLE, _DOUBLE = ("e", 1e3), ("f", 1e6), ("d", 1e16)
_PRECISIONS = {"float16": _HALF, "float64": _DOUBLE, "complex128": _DOUBLE}
_SMALLEST_WITHOUT_EXPONENT = 1e-4


def text(value: Any, dtype: str) -> str:
    """Write an element of a tensor, with the fewest digits that identify it in its dtype."""
    if isinstance(value, float):
        digits = _real(value, dtype)
        return f"{digits}.0" if digits.lstrip("-").isdigit() else digits
    if not isinstance(value, complex):
        return str(value)
    real, imaginary = _real(value.real, dtype), _real(value.imag, dtype)
    if real == "0":
        return f"{imaginary}j"
    return f"({real}{'' if imaginary.startswith('-') else '+'}{imaginary}j)"


def formatted(value: Any, plain: str, pattern: str) -> str:
    """Apply a pattern such as `%.3f`. `plain` is the value's text, for where that fails."""
    try:
        return pattern % (plain if pattern.endswith(("s", "r")) else value,)
    except (TypeError, ValueError, OverflowError):
        return plain


def _real(value: float, dtype: str) -> str:
    if not math.isfinite(value):
        return str(value)
    code, exponent_from = _PRECISIONS.get(dtype, _SINGLE)
    shortest = repr(value) if code == "d" else _shortest(value, code)
    number = decimal.Decimal(shortest).normalize(decimal.Context())
    if not value or _SMALLEST_WITHOUT_EXPONENT <= abs(value) < exponent_from:
        return f"{number:f}"
    mantissa, _, exponent = f"{number:e}".partition("e")
    return f"{mantissa}e{int(exponent):+03}"


def _shortest(value: float, code: str) -> str:
    for decimals in range(9):
        candidate = f"{value:.{decimals}e}"
        try:
            if struct.unpack(code, struct.pack(code, float(candidate)))[0] == value:
                return candidate
        except OverflowError:  # it was rounded up, past the dtype's largest value
            continue
    return repr(value)
