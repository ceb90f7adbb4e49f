"""Gives the debugger distdebug's text for tensors and groups, even inside other values."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from distdebug.rank.c10d import meshes
from distdebug.rank.core.patching import Function, loaded_torch, replace
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.evaluate import context, nodes
from distdebug.rank.evaluate.show_layout import Drawing
from distdebug.rank.tensors import examine, readiness, summary

_covered: set[int] = set()
_covering = threading.Lock()


class Presenter:
    """A string provider and a type resolver, for both debugpy's and PyCharm's pydevd."""

    def __init__(self, *own_kinds: type) -> None:
        self._own_kinds = own_kinds

    def can_provide(self, kind: type, name: str) -> bool:
        return issubclass(kind, self._own_kinds + _torch_types()) or (
            self is FOR_TEXT and meshes.is_group_or_mesh(kind)
        )

    def get_str(self, value: Any, *_: object) -> str:
        return repr(value) if isinstance(value, self._own_kinds) else describe(value)

    def get_str_in_context(self, value: Any, purpose: str) -> str:
        if purpose == "clipboard" and examine.is_tensor(value):
            with context.entering(context.Evaluation(context.EXPRESSION)):
                return repr(value)
        return self.get_str(value)

    def get_dictionary(self, value: Any) -> nodes.Children:
        if isinstance(value, nodes.Node):
            return value.children()
        return nodes.of_tensor(value) if examine.is_tensor(value) else nodes.of_storage(value)

    def resolve(self, value: Any, name: str) -> Any:
        return self.get_dictionary(value).get(name)

    def get_contents_debug_adapter_protocol(
        self, value: Any, fmt: object = None
    ) -> list[tuple[str, Any, str | None]]:
        """List (name, value, suffix). The suffix extends the expression for Add to Watch."""
        if isinstance(value, nodes.LocalPart):  # its one child is the expression's result
            return [("value", value.result, "")]
        is_attribute = examine.is_tensor(value)
        return [
            (
                name,
                child,
                f".{name}" if is_attribute and not isinstance(child, nodes.Text) else None,
            )
            for name, child in self.get_dictionary(value).items()
        ]


FOR_TEXT = Presenter(nodes.Text, Drawing)
FOR_CHILDREN = Presenter(nodes.Node)
CHILDLESS = (nodes.Text, Drawing)


def describe(value: Any) -> str:
    """Summarise a value of torch's. Never raises, or the debugger would use the unsafe repr."""
    try:
        if meshes.is_group_or_mesh(type(value)):
            return meshes.describe(value)
        if examine.is_tensor(value):
            return summary.one_line(value)
        storage = nodes.of_storage(value)
        return f"{type(value).__name__} of {storage['bytes']} bytes on {storage['device']}"
    except Exception as error:
        return f"{type(value).__name__}: {examine.cannot_read(error)}"


def cover_reprs() -> None:
    """Patch tensors' reprs, which containers, dataclasses and users' classes call."""
    with _covering:
        kinds = list(_torch_types())
        for kind in kinds:
            kinds += kind.__subclasses__()
            for name in ("__repr__", "__str__") if id(kind) not in _covered else ():
                if getattr(kind, name) is not getattr(object, name) and (
                    name in vars(kind) or kind in _torch_types()
                ):
                    replace(kind, name, _repr)
            _covered.add(id(kind))
        for kind in meshes.classes():
            if id(kind) not in _covered:
                replace(kind, "__repr__", _repr)
                _covered.add(id(kind))


def _repr(original: Function, value: Any, *args: Any, **kwargs: Any) -> Any:
    evaluation = context.current()
    if evaluation is None and not getattr(
        threading.current_thread(), "is_pydev_daemon_thread", False
    ):
        return original(value, *args, **kwargs)
    if evaluation is not None and evaluation.purpose != context.SHOWING and _is_printable(value):
        return original(value, *args, **kwargs)  # the user asked for torch's text, as in print(t)
    return describe(value)


def _is_printable(value: Any) -> bool:
    if not examine.is_tensor(value):  # torch's text for a group is only an address
        return meshes.is_group_or_mesh(type(value)) and not meshes.is_group(value)
    with unobserved():
        data = examine.examine(value).data
        # torch's repr launches kernels, which no guard sees.
        return data is not None and not (data.is_cuda and readiness.kernel_could_block())


def _torch_types() -> tuple[type, ...]:
    names = ("Tensor", "UntypedStorage", "TypedStorage")
    return tuple(filter(None, (getattr(loaded_torch(), name, None) for name in names)))


def noted(result: Any, note: str) -> nodes.LocalPart:
    text: Callable[[Any], str] = describe if examine.is_tensor(result) else repr
    return nodes.LocalPart(f"{text(result)[:500]}  ({note})", result)


def shape_and_dtype(value: Any) -> list[str]:
    """The attributes of a variable by which JetBrains' IDEs describe an array. Never raises."""
    value = value.result if type(value) is nodes.LocalPart else value
    with contextlib.suppress(Exception):  # a nested tensor has no shape
        if examine.is_tensor(value):
            with unobserved():
                return [f"shape: {tuple(value.shape)}", f"dtype: {value.dtype}"]
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            return [f"shape: {value.shape}", f"dtype: {value.dtype}"]
    return []
