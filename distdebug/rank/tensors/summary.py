"""Describes a tensor for the user: in one line, or with a drawing of its sharding."""

from __future__ import annotations

import math
import time
from typing import Any

from distdebug.model.sharding import length, name_region
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.tensors import examine, numerics
from distdebug.rank.tensors.examine import Examined
from distdebug.rank.tensors.layout import draw

SMALL_ELEMENTS = 12
# Statistics are always shown up to _CHEAP_ELEMENTS, and never above _COSTLY_ELEMENTS. In between,
# they are shown until a listing of variables has taken _LISTING_SECONDS.
_CHEAP_ELEMENTS = 1 << 14
_COSTLY_ELEMENTS = 1 << 22
_LISTING_SECONDS = 0.1


class _Allowance:
    """The time that one listing of variables may spend on statistics.

    The debugger does not say when a listing starts, so a pause between calls stands for that.
    """

    def __init__(self) -> None:
        self._started = self._last_used = -math.inf

    def is_left(self) -> bool:
        now = time.monotonic()
        if now - self._last_used > _LISTING_SECONDS:
            self._started = now
        self.note_use()
        return now - self._started < _LISTING_SECONDS

    def note_use(self) -> None:
        self._last_used = time.monotonic()


_allowance = _Allowance()


def one_line(tensor: Any) -> str:
    with unobserved():
        found = examine.examine(tensor)
        content = ", ".join(filter(None, [found.encoding, _content(found)]))
    part = held(found)
    line = f"{_heading(found)}; {part}: {content}" if part else f"{_heading(found)}: {content}"
    return f"{line}, requires_grad" if found.requires_grad else line


def layout(tensor: Any) -> str:
    with unobserved():
        found = examine.examine(tensor, read=False)
    if found.sharding is None:
        how = (
            f"this rank's shard of a tensor that {found.sharded_by} has cut; it does not say where"
            if found.sharded_by
            else "a plain tensor, which records no sharding. If the script cuts it by hand, "
            "`gather EXPR dim=D` puts it together"
        )
        return f"{_heading(found)}\n{how}"
    lines = [_heading(found), draw(found.sharding)]
    if is_irregular(found):
        lines.append(
            f"warning: this rank's part has shape {found.local_shape}, which these placements do "
            "not give, so the offsets above are wrong"
        )
    return "\n".join(lines)


def is_irregular(found: Examined) -> bool:
    """Whether the local shard's shape contradicts the placements, as DTensor.from_local allows."""
    sharding = found.sharding
    if sharding is None or sharding.rank not in sharding.ranks:
        return False
    expected = list(map(length, sharding.region(sharding.rank)))
    return expected != found.local_shape and bool(
        math.prod(expected) or math.prod(found.local_shape or ())
    )


def values(data: Any) -> str:
    return _nested(numerics.plain(data).tolist(), str(data.dtype) == "torch.bool")


def number(value: complex, digits: int = 6) -> str:
    if isinstance(value, int):
        return str(value)
    text = f"{value:.{digits}g}"
    return f"{text}.0" if text.lstrip("-").isdigit() else text


def name_statistics(found: numerics.Statistics) -> str:
    counts = [f"{n} {name}" for n, name in ((found.nan, "NaN"), (found.inf, "Inf")) if n]
    named = zip(("min", "max", "mean"), found, strict=False)
    return ", ".join(counts + [f"{name} {number(n, 4)}" for name, n in named if n is not None])


def _heading(found: Examined) -> str:
    heading = f"{found.kind} {found.type_and_shape} {found.device}".lstrip()
    return f"{heading}, {found.sharding}" if found.sharding else heading


def held(found: Examined) -> str:
    """Say which part of a distributed tensor this rank holds, or return "" for a plain one."""
    sharding = found.sharding
    if sharding is None:
        return f"this rank's shard ({found.sharded_by})" if found.sharded_by else ""
    if sharding.rank not in sharding.ranks:
        return "this rank is outside the mesh"
    if is_irregular(found):
        return f"this rank holds an irregular part of shape {found.local_shape}"
    region = sharding.region(sharding.rank)
    if sharding.is_partial:
        where = f" of {name_region(region)}" if sharding.is_sharded else ""
        return f"only this rank's partial term{where}"
    if not sharding.is_sharded:
        return "this rank's copy"
    return f"this rank holds {name_region(region) if all(region) else 'nothing'}"


def _content(found: Examined) -> str:
    if found.data is None:
        return found.unread
    count = found.data.numel()
    try:
        if count <= SMALL_ELEMENTS:
            return values(found.data) if count else "empty"
        if (not _allowance.is_left() and count > _CHEAP_ELEMENTS) or count > _COSTLY_ELEMENTS:
            return "expand for statistics"
        text = name_statistics(numerics.statistics(found.data, math.inf))
    except (RuntimeError, NotImplementedError) as error:
        return examine.cannot_read(error)
    _allowance.note_use()
    return f"of magnitudes, {text}" if found.data.is_complex() else text


def _nested(content: Any, as_bool: bool) -> str:
    if isinstance(content, list):
        return f"[{', '.join(_nested(item, as_bool) for item in content)}]"
    return str(bool(content)) if as_bool else number(content)
