"""Lets expressions say RANK, LOCAL_RANK, WORLD_SIZE and distdebug, without defining them."""

from __future__ import annotations

import ast
import re

_MENTION = re.compile(r"\b(RANK|LOCAL_RANK|WORLD_SIZE|distdebug)\b")


class _Binder(ast.NodeTransformer):
    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        self.changed = False

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._values or not isinstance(node.ctx, ast.Load):
            return node
        self.changed = True
        # The script's own variable of that name wins.
        name, value = node.id, self._values[node.id]
        lookup = f"({name} if {name!r} in locals() or {name!r} in globals() else {value})"
        return ast.parse(lookup, mode="eval").body


def numbers(rank: int, local_rank: int, world_size: int) -> dict[str, int]:
    return {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": world_size}


def bind(code: str, numbers: dict[str, int]) -> str:
    if not _MENTION.search(code):
        return code
    binder = _Binder({**numbers, "distdebug": "__import__('distdebug')"})
    try:
        tree = binder.visit(ast.parse(code.strip()))
        return ast.unparse(tree) if binder.changed else code
    except (SyntaxError, ValueError, RecursionError):
        return code  # the rank will report the error
