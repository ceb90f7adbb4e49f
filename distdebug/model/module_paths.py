"""Folds and matches the dotted paths of modules and parameters, such as `layers.3.wo.weight`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?:^|(?<=[.']))\d+(?=[.']|$)|(?<=\[)\d+(?=\])")
_MAX_NAMED = 12


def folded(path: str) -> str:
    """`layers.*.wo` for `layers.3.wo`, which all repeated layers share."""
    return _INDEX.sub("*", path)


def matches(path: str, patterns: str) -> bool:
    """Whether the path, or its end from a dot on, fits one of the comma-separated patterns."""
    return any(
        fnmatch.fnmatchcase(f".{path}", f"*.{pattern.strip().lstrip('.')}")
        for pattern in patterns.split(",")
    )


def name_some(names: Iterable[str]) -> str:
    """List names in one line, without repeats."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MAX_NAMED} more" if len(unique) > _MAX_NAMED else ""
    return ", ".join(unique[:_MAX_NAMED]) + more
