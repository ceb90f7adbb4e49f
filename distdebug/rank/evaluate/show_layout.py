"""Implements `distdebug.layout`, which prints in a script and only returns in a console."""

from __future__ import annotations

from distdebug.rank.evaluate import context
from distdebug.rank.tensors import examine, summary


class Drawing(str):
    """A string whose repr is its text, so that a console shows the drawing unescaped."""

    def __repr__(self) -> str:
        return str(self)


def show_layout(tensor: object) -> str:
    if not examine.is_tensor(tensor):
        raise TypeError(f"layout needs a tensor, and was given a {type(tensor).__name__}")
    text = Drawing(summary.layout(tensor))
    evaluation = context.current()
    if evaluation is None or evaluation.purpose == context.CONDITION:
        print(text)
    return text
