"""Reads Python source: where its functions are, and which lines can take a breakpoint."""

from __future__ import annotations

import ast
import tokenize
from collections.abc import Iterator

from distdebug.dap.client import CommandError

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
MAX_SOURCE_CHARACTERS = 8 * 1024 * 1024


def read(path: str) -> str:
    try:
        with tokenize.open(path) as file:
            text = file.read(MAX_SOURCE_CHARACTERS + 1)
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot read {path}: {reason}") from None
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise CommandError(f"{path} is over {MAX_SOURCE_CHARACTERS >> 20} MiB, and is not shown")
    return text


def line_count(text: str) -> int:
    return text.removesuffix("\n").count("\n") + 1


def extent(text: str, function: str, line: int) -> tuple[int, int]:
    """Return the first and last line of the function that runs `line`, or else of the file."""
    scope = _running(text, function, line)
    if isinstance(scope, ast.Module):
        return 1, line_count(text)
    return min(node.lineno for node in (scope, *scope.decorator_list)), scope.end_lineno or line


def statement_lines(text: str, function: str, line: int) -> list[int]:
    """Return the lines of the function's own statements, without those of nested definitions."""
    lines, nodes = set(), list(ast.iter_child_nodes(_running(text, function, line)))
    for node in nodes:
        if isinstance(node, ast.stmt):
            lines.add(node.lineno)
        if not isinstance(node, Definition):
            nodes += ast.iter_child_nodes(node)
    return sorted(lines)


def parameters(text: str, function: str, line: int) -> list[str]:
    scope = _running(text, function, line)
    if isinstance(scope, (ast.Module, ast.ClassDef)):
        return []
    given = scope.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [parameter.arg for parameter in every if parameter]


def entry_lines(text: str, name: str) -> dict[str, int]:
    """Find the functions that are called `name`.

    Returns the line of each one's first statement, by its qualified name.
    """
    found = {}
    for full_name, node in _definitions(_parse(text), ""):
        if f".{full_name}".endswith(f".{name}") and not isinstance(node, ast.ClassDef):
            has_docstring = ast.get_docstring(node) is not None and len(node.body) > 1
            found[full_name] = node.body[has_docstring].lineno
    return found


def _running(text: str, function: str, line: int) -> ast.Module | Definition:
    module = _parse(text)
    around = [
        node
        for _, node in _definitions(module, "")
        if node.name == function and node.lineno <= line <= (node.end_lineno or line)
    ]
    return around[-1] if around else module


def _definitions(parent: ast.AST, prefix: str) -> Iterator[tuple[str, Definition]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition):
            yield prefix + node.name, node
            yield from _definitions(node, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, prefix)


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # edited since, or in a newer Python's syntax
        return ast.Module([], [])
