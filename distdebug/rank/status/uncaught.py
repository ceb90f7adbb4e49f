"""Reads from the source whether an exception that is in flight will end the script.

The launcher may end the job on this answer, so any doubt counts as "may be caught".
"""

from __future__ import annotations

import ast
import builtins
import linecache
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import cast

from distdebug.rank.core import frames

_SWALLOWING_CONTEXTS = ("suppress", "raises")


def may_be_caught(error: BaseException, stack: Iterable[FrameType]) -> bool:
    """Whether a frame of `stack`, which is innermost first, may catch `error` and go on."""
    for frame in stack:
        file = frame.f_code.co_filename
        if frames.is_ours(file) or frames.is_debugger(file):
            continue
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # the file has been edited since it was loaded
            return True
        for node in reversed(_statements_around(tree, frame.f_lineno or 0)):
            if isinstance(node, ast.With) and _is_swallowing(node):
                return True
            is_try = hasattr(node, "handlers")  # with `except` or `except*`
            handler = _handler_for(error, cast(ast.Try, node), frame) if is_try else None
            if handler is not None and not _raises_again(handler):
                return not _exits_with_an_error(handler.body[-1])
    return False


def _statements_around(node: ast.AST, line: int) -> list[ast.AST]:
    """The nodes that enclose a line, outermost first, within the line's own function."""
    found: list[ast.AST] = []
    while inner := [child for child in _children(node) if _holds([child], line)]:
        node = inner[0]
        found = [] if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else [*found, node]
    return found


def _children(node: ast.AST) -> Iterable[ast.AST]:
    if isinstance(node, ast.Match):  # a case has no line numbers of its own
        return [statement for case in node.cases for statement in case.body]
    return ast.iter_child_nodes(node)


def _holds(body: list[ast.AST] | list[ast.stmt], line: int) -> bool:
    first: int = getattr(body[0], "lineno", 0)
    return first <= line <= (getattr(body[-1], "end_lineno", 0) or 0)


def _handler_for(error: BaseException, node: ast.Try, frame: FrameType) -> ast.ExceptHandler | None:
    """The clause that is handling the error, or that would get it from the frame's line."""
    line = frame.f_lineno or 0
    for handler in node.handlers:
        is_guarding = _holds(node.body, line) and _may_match(error, handler.type, frame)
        if is_guarding or _holds(handler.body, line):
            return handler
    return None


def _may_match(error: BaseException, kinds: ast.expr | None, frame: FrameType) -> bool:
    if isinstance(kinds, ast.Tuple):
        return any(_may_match(error, kind, frame) for kind in kinds.elts)
    found = _looked_up(kinds, frame)
    return not isinstance(found, type) or isinstance(error, found)


def _looked_up(node: ast.expr | None, frame: FrameType) -> object:
    """The value of a global name or of a module's attribute, found without running any code."""
    if isinstance(node, ast.Name):
        return frame.f_globals.get(node.id, vars(builtins).get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _looked_up(node.value, frame)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return None


def _is_swallowing(node: ast.With) -> bool:
    return any(_callee(item.context_expr) in _SWALLOWING_CONTEXTS for item in node.items)


def _raises_again(handler: ast.ExceptHandler) -> bool:
    """Whether the clause ends by raising its error again, with no way round that `raise`."""
    last, ways_round = handler.body[-1], (ast.Return, ast.Continue, ast.Break)
    is_bare_raise = isinstance(last, ast.Raise) and (
        last.exc is None or getattr(last.exc, "id", "") == handler.name
    )
    return is_bare_raise and not any(isinstance(node, ways_round) for node in ast.walk(handler))


def _exits_with_an_error(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not (isinstance(call, ast.Call) and _callee(call) in ("exit", "_exit") and call.args):
        return False
    return isinstance(call.args[0], ast.Constant) and bool(call.args[0].value)


def _callee(node: ast.expr) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))
