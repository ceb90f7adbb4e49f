"""Reads what follows the expression of `compare` and `gather`, and the argument of `shard`."""

from __future__ import annotations

import re
from typing import NamedTuple

from distdebug.model.errors import UsageError
from distdebug.model.python_text import is_python

MAX_PATTERN_CHARACTERS = 4096
_CUT = re.compile(r"\s(?:dim\s*=\s*(\S*)|sum)$")
_MAX_TRIES = 20


class Arguments(NamedTuple):
    """`SUBJECT [dim=D | sum] [over GROUP]`."""

    subject: str  # an expression, or the patterns of `shard`
    dim: int | None = None
    is_sum: bool = False
    over: str = ""

    @property
    def is_cut(self) -> bool:
        return self.is_sum or self.dim is not None


def read(text: str) -> Arguments:
    """Split the text where its parts are Python, since `over` may also be in a string."""
    text = text.strip()
    if is_python(text, "eval"):
        return Arguments(text)
    if text.split()[-1] == "over" and text.split()[-2:] != ["over", "over"]:
        raise UsageError("after `over`, write a mesh dimension such as tp, or a process group")
    rest, dim, is_sum = _without_cut(text)
    for found in list(re.finditer(r"\sover\s", rest))[:_MAX_TRIES]:
        if is_python(over := rest[found.end() :].strip(), "eval"):
            subject = rest[: found.start()].strip()
            if dim is None and not is_sum and not is_python(subject, "eval"):
                subject, dim, is_sum = _without_cut(subject)
            return Arguments(subject, dim, is_sum, over)
    return Arguments(rest, dim, is_sum)


def read_shard(text: str) -> Arguments:
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise UsageError(f"`shard` takes up to {MAX_PATTERN_CHARACTERS} characters; use * in it")
    found = read(text)
    if found.dim is None:
        raise UsageError("write `shard PATTERN dim=D [over GROUP]`, as in `shard wo.weight dim=1`")
    patterns = found.subject.replace(",", " ").split()
    return found._replace(subject=",".join(pattern.strip("'\"") for pattern in patterns))


def _without_cut(text: str) -> tuple[str, int | None, bool]:
    if not (found := _CUT.search(text)):
        return text, None, False
    if found[1] is not None and not re.fullmatch(r"-?[0-9]{1,4}", found[1]):
        raise UsageError(f"dim={found[1][:40]} cannot work; give a number, such as dim=0 or dim=-1")
    return text[: found.start()].strip(), int(found[1]) if found[1] else None, found[1] is None
