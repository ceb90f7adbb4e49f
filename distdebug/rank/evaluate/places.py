"""Finds the code that the user means by `b model.layers[2].mlp` or `b package.module.function`."""

from __future__ import annotations

import dis
import inspect
import re
import sys
import weakref
from types import CodeType, FrameType, MethodType
from typing import Any

from distdebug.model import user_code
from distdebug.model.errors import UsageError
from distdebug.model.module_paths import name_some
from distdebug.model.wire import Json
from distdebug.rank.core import frames
from distdebug.rank.evaluate import context
from distdebug.rank.evaluate.guard import evaluate_in
from distdebug.rank.modules import paths, position, stack

# By the session's number for a breakpoint: the module that its expression gave on this rank.
chosen_modules: dict[int, weakref.ref[Any]] = {}


def find(text: str, number: int, frame: FrameType) -> Json:
    """Returns the file and line to stop at. For a module, also its `model` and `path`."""
    running = [call.module for call in stack.calls(list(frames.outward(frame)))]
    value = _value_of(text, frame, running)
    module = value if paths.is_module(value) else getattr(value, "__self__", None)
    if not paths.is_module(module):
        return _start_of(text, value, stack.code_of(value))
    is_forward = module is value or getattr(value, "__name__", "") == "forward"
    module = paths.unwrapped(module) if is_forward else module
    code = stack.forward_code(module) if is_forward else stack.code_of(value)
    if code is None and is_forward:
        raise UsageError(f"{text} has no forward in Python; it holds {_inside(module)}")
    place = _start_of(text, value, code)
    chosen_modules[number] = weakref.ref(module)
    return {**place, **position.name_of(module)._asdict()}


def _start_of(text: str, value: Any, code: CodeType | None) -> Json:
    if code is None or user_code.is_generated(code.co_filename):
        kind = type(value).__name__
        raise UsageError(
            f"{text} is no module, and no function with a source file, but of type {kind}"
        )
    lines = (line for _, line in dis.findlinestarts(code) if line and line != code.co_firstlineno)
    file = code.co_filename
    is_skipped = user_code.is_installed(file) and not user_code.is_users(file)
    return {"file": file, "line": next(lines, code.co_firstlineno), "is_skipped": is_skipped}


def _value_of(text: str, frame: FrameType, running: list[Any]) -> Any:
    """Read the text as Python, or else as a loaded function's name, or else as a module's path."""
    try:
        return evaluate_in(frame, context.Evaluation(context.EXPRESSION, text))
    except Exception:
        parts = re.findall(r"[^.\[\]'\"\s]+", text)
    for count in range(len(parts) - 1, 0, -1):
        value: Any = sys.modules.get(".".join(parts[:count]))
        for name in parts[count:]:
            value = inspect.getattr_static(value, name, None)
        if value is not None:
            return value
    variable = {**frame.f_globals, **frame.f_locals}.get(parts[0] if parts else "")
    if paths.is_module(variable):
        return _follow([(variable, 1)], parts)
    models = paths.models(running)
    named = [(m, 1) for m in models if [paths.class_name(m)] == parts[:1]]
    if not (models and parts):
        raise UsageError(
            f"there is no function {text} yet, and no model has been built; "
            f"write FILE:LINE or FILE:FUNCTION"
        )
    return _follow([*((model, 0) for model in models), *named], parts)


def _follow(starts: list[tuple[Any, int]], parts: list[str]) -> Any:
    """Follow a path to a module or to one of its methods.

    Each start is a module, and how many of the parts name that module.
    """
    ends = []
    for module, depth in starts:
        while depth < len(parts):
            inside = paths.children(module)
            if parts[depth] not in inside:
                inside = paths.children(paths.unwrapped(module))
            if parts[depth] not in inside:
                break
            module, depth = inside[parts[depth]], depth + 1
        if parts[depth:] in ([], ["forward"]) and depth:
            return module
        if depth and len(parts) == depth + 1:
            owner = paths.unwrapped(module)
            method = inspect.getattr_static(type(owner), parts[-1], None)
            if inspect.isfunction(method):
                return MethodType(method, owner)
            if isinstance(method, staticmethod | classmethod):
                return method.__func__
        ends.append((module, depth))
    module, depth = max(ends, key=lambda end: end[1])
    holder = ".".join(parts[:depth]) or paths.class_name(module)
    missing = ".".join(parts[: depth + 1])
    missing = f"module {missing}" if depth else f"function {missing}, and no such module"
    raise UsageError(f"there is no {missing}; {holder} holds {_inside(module)}")


def _inside(module: Any) -> str:
    names = list(paths.children(paths.unwrapped(module)))
    is_list = len(names) > 2 and names == [*map(str, range(len(names)))]
    return f"0 to {len(names) - 1}" if is_list else name_some(names) or "no modules"
