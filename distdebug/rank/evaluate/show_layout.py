"""`distdebug.layout`, which prints for a script and only returns for a debugger's console."""

from __future__ import annotations

from distdebug.rank.evaluate import context
from distdebug.rank.tensors import examine, summary


class Drawing(str):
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
