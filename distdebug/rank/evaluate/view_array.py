"""Answers PyCharm's data viewer about a value, under the guards."""

from __future__ import annotations

import re
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.viewing import ARRAY, Viewing
from distdebug.rank.evaluate import context, guard
from distdebug.rank.viewer import array_xml, grids, table_text


def answer(value: Any, viewing: Viewing) -> str:
    if re.search(r"%.*\d{4}", viewing.format):  # one cell could take gigabytes
        raise UsageError("a format's width and precision may be up to 999")
    # The cells of a numpy array can be any objects, and writing them runs their code.
    with guard.guarding(context.Evaluation(context.SHOWING, only_reads=True)):
        if viewing.form == ARRAY:
            return array_xml.write(grids.grid_of(value), viewing)
        if type(value) is dict and value.keys() >= {"data", "sort_keys"}:  # how the viewer sorts
            return table_text.write(grids.grid_of(value["data"]), viewing, value["sort_keys"])
        return table_text.write(grids.grid_of(value), viewing)
