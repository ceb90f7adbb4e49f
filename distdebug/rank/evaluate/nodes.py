"""The children of a tensor in the editor. A node reads its data only when it is expanded."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.tensors import examine, numerics, summary

Children = dict[str, Any]

_ROWS_LISTED = 100
_VALUES_PREVIEWED = 6
_STATISTICS_SECONDS = 20


class Text:
    """A value that the debugger shows as plain text, without a string's quotes."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class Node(Text):
    """A line of text that expands to children, which are computed on demand."""

    def __init__(self, text: str, children: Callable[[], Children]) -> None:
        super().__init__(text)
        self.children = children


class LocalPart(Node):
    """An expression's result, with a note that it is only this rank's part of the value."""

    def __init__(self, text: str, result: Any) -> None:
        super().__init__(text, lambda: {"value": result})
        self.result = result


def of_tensor(tensor: Any) -> Children:
    with unobserved():
        found = examine.examine(tensor)
        children: Children = {
            "data": Text(found.unread) if found.data is None else _block(found.data),
            "grad": examine.gradient(tensor),
            "layout": _lines(summary.layout(tensor)),
        }
        if found.data is not None:
            children["statistics"] = Node("min, max, mean, NaN, Inf", lambda: _statistics(tensor))
        if found.indices:
            children["indices"] = found.indices
        children.update(shape=Text(str(found.shape)), dtype=Text(found.dtype))
        if found.sharding:
            children["local_shape"] = Text(str(found.local_shape))
        children.update(device=Text(found.device), requires_grad=found.requires_grad)
        for name, read in (("stride", tensor.stride), ("grad_fn", lambda: tensor.grad_fn)):
            try:
                children[name] = Text(str(read()))
            except RuntimeError:  # sparse tensors have no strides, and a stale view no grad_fn
                continue
    return children | {name: item for name, item in vars(tensor).items() if name not in children}


def of_storage(storage: Any) -> Children:
    untyped = getattr(storage, "_untyped_storage", storage)  # TypedStorage warns at every use
    return {"bytes": untyped.nbytes(), "device": Text(str(untyped.device))}


def _lines(text: str) -> Node:
    heading, *lines = text.splitlines()
    # Editors squeeze ordinary spaces, which would break the drawing.
    fixed = [Text(line.replace(" ", "\N{NO-BREAK SPACE}")) for line in lines]
    return Node(heading, lambda: {f"{n:02}": line for n, line in enumerate(fixed, 1)})


def _statistics(tensor: Any) -> Children:
    with unobserved():
        found = examine.examine(tensor)
        if found.data is None:
            return {"values": Text(found.unread)}
        try:
            result = numerics.statistics(found.data, time.monotonic() + _STATISTICS_SECONDS)
        except numerics.TooSlow:
            return {"values": Text(f"too many to read in {_STATISTICS_SECONDS} s; take a slice")}
        except (RuntimeError, NotImplementedError) as error:
            return {"values": Text(examine.cannot_read(error))}
    children: Children = dict(zip(("min", "max", "mean", "NaN", "Inf"), result, strict=True))
    if found.sharded_by or (found.sharding and found.local_shape is not None):
        children["of"] = Text("what this rank holds")
    return children


def _block(data: Any, first: int = 0) -> Text:
    """A node for a tensor or a slice of one. `first` is the index of the slice's first row."""
    try:
        if data.is_quantized and data.numel() <= numerics.CHUNK_ELEMENTS:
            data = data.dequantize()  # a per-channel quantized tensor cannot be indexed
        if not data.dim():
            return Text(summary.values(data))
        return Node(_preview(data), lambda: _rows(data, first))
    except (RuntimeError, NotImplementedError) as error:
        return Text(examine.cannot_read(error))


def _rows(data: Any, first: int) -> Children:
    with unobserved():
        # The tensor may have changed since it was listed.
        if unread := examine.examine(data).unread:
            return {"values": Text(unread)}
        count, step = len(data), 1
        while count > step * _ROWS_LISTED:
            step *= _ROWS_LISTED
        if step == 1:
            return {f"[{first + row}]": _block(data[row]) for row in range(count)}
        ranges = [(start, min(start + step, count)) for start in range(0, count, step)]
        return {f"[{first + a}:{first + b}]": _block(data[a:b], first + a) for a, b in ranges}


def _preview(data: Any) -> str:
    if not data.numel():
        return "[]"
    if data.numel() <= summary.SMALL_ELEMENTS:
        return summary.values(data)
    if data.dim() == 1:
        return summary.values(data[:_VALUES_PREVIEWED])[:-1] + ", ...]"
    return f"[{_preview(data[0])}{', ...' if len(data) > 1 else ''}]"
