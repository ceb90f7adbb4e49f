"""Implements `distdebug.layout`, which prints in a script and only returns in a console."""

from __future__ import annotations

from distdebug.rank.evaluate import context
from distdebug.rank.modules import paths
from distdebug.rank.tensors import examine, module_layout, summary


class Drawing(str):
    """A string whose repr is its text, so that a console shows the drawing unescaped."""

    def __repr__(self) -> str:
        return str(self)


def show_layout(tensor: object) -> str:
    if paths.is_module(tensor):
        text = Drawing(module_layout.table(tensor))
    elif examine.is_tensor(tensor):
        text = Drawing(summary.layout(tensor))
    else:
        kind = type(tensor).__name__
        raise TypeError(f"layout needs a tensor or a module, and was given a {kind}")
    evaluation = context.current()
    if evaluation is None or evaluation.purpose == context.CONDITION:
        print(text)
    return text
