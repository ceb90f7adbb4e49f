"""Lets expressions say RANK, LOCAL_RANK, WORLD_SIZE, distdebug and `_`, without defining them."""

from __future__ import annotations

import ast
import re

GATHERED = ("_", "_gathered")  # the second is for a script that has a `_` of its own
_RECALL = "__import__('importlib').import_module('distdebug.rank.evaluate.gathered').recall({!r})"
_MENTION = re.compile(r"\b(RANK|LOCAL_RANK|WORLD_SIZE|distdebug|_|_gathered)\b")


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
        scopes = ("locals()", "globals()", "vars(__import__('builtins'))")  # gettext puts `_` there
        lookup = f"({name} if {' or '.join(f'{name!r} in {each}' for each in scopes)} else {value})"
        return ast.parse(lookup, mode="eval").body


def numbers(rank: int, local_rank: int, world_size: int) -> dict[str, int]:
    return {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": world_size}


def bind(code: str, numbers: dict[str, int], has_gathered: bool = False) -> str:
    if not _MENTION.search(code):
        return code
    gathered = {name: _RECALL.format(name) for name in GATHERED if has_gathered}
    binder = _Binder({**numbers, **gathered, "distdebug": "__import__('distdebug')"})
    try:
        tree = binder.visit(ast.parse(code.strip()))
        return ast.unparse(tree) if binder.changed else code
    except (SyntaxError, ValueError, RecursionError):
        return code  # the rank will report the error
