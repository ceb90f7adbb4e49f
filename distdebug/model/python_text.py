"""Tells whether typed text is Python, as opposed to a command or a mistake."""

import ast


def is_python(text: str, mode: str = "exec") -> bool:
    try:
        ast.parse(text, mode=mode)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
