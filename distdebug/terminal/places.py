"""Reads a breakpoint's `PLACE[, CONDITION]`, whose file name may hold any character."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from distdebug.model.python_text import is_python

_MAX_PLACE_CHARACTERS = 8192
_LINE_OR_FUNCTION = re.compile(r"[\w.]+")


class Place(NamedTuple):
    """Where a breakpoint is wanted, as it was typed."""

    file: str  # empty for the file of the selected frame
    target: str  # a line or a function
    condition: str


def read(text: str, is_file: Callable[[str], bool]) -> Place:
    """Choose the first reading that names a file which exists, or else the likeliest one.

    A comma or a colon may be part of the file's name or of the condition. The name may be written
    as it is, or quoted as for a shell.
    """
    commas = (found.start() for found in re.finditer(",", text[:_MAX_PLACE_CHARACTERS]))
    readings = [
        Place(file, target.strip(), text[end + 1 :].strip())
        for end in (*commas, len(text))
        for file, _, target in (place.rpartition(":") for place in _spellings(text[:end].strip()))
    ]
    sound = [place for place in readings if _LINE_OR_FUNCTION.fullmatch(place.target)]
    for place in sound:
        if place.file and is_file(place.file):
            return place
    usable = (place for place in sound if not place.condition or is_python(place.condition, "eval"))
    return next(usable, [*sound, *readings][0])


def _spellings(place: str) -> list[str]:
    if len(place) <= _MAX_PLACE_CHARACTERS:
        with contextlib.suppress(ValueError):  # a quote that is not closed
            if len(words := shlex.split(place)) == 1 and words != [place]:
                return [place, *words]
    return [place]
