"""Answers PyCharm's data viewer about an expression, under the guards."""

from __future__ import annotations

from types import FrameType

from distdebug.model.errors import UsageError
from distdebug.model.python_text import is_python
from distdebug.model.viewing import ARRAY, Viewing
from distdebug.rank.evaluate import context, guard, refusals
from distdebug.rank.viewer import array_xml, grids, table_text


def answer(frame: FrameType, expression: str, viewing: Viewing) -> str:
    """`expression` is the viewer's, with names such as RANK filled in."""
    if not is_python(expression, "eval"):
        raise UsageError(f"{viewing.name[:80]!r} is not a Python expression")
    # The viewer evaluates its expression again for each window, so a change would be repeated.
    evaluation = context.Evaluation(context.EXPRESSION, expression, only_reads=True)
    try:
        value = guard.evaluate_in(frame, evaluation)
    except refusals.Refused:
        if evaluation.refusal == refusals.ONLY_READ:
            raise UsageError("the viewer's expression may not change a tensor in place") from None
        raise
    # The cells of a numpy array can be any objects, and writing them runs their code.
    with guard.guarding(context.Evaluation(context.SHOWING, only_reads=True)):
        if viewing.form == ARRAY:
            return array_xml.write(grids.grid_of(value), viewing)
        if type(value) is dict and value.keys() >= {"data", "sort_keys"}:  # how the viewer sorts
            return table_text.write(grids.grid_of(value["data"]), viewing, value["sort_keys"])
        return table_text.write(grids.grid_of(value), viewing)
