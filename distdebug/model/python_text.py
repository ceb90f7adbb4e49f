"""Tells typed Python from commands and from mistakes."""

import ast


def is_python(text: str, mode: str = "exec") -> bool:
    try:
        ast.parse(text, mode=mode)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
