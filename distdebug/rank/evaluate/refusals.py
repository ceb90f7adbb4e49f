"""Whether an expression may communicate, and what the user is told if not."""

from __future__ import annotations

from typing import NoReturn

from distdebug.model import counters
from distdebug.model.calls import Call
from distdebug.model.ranks import name_ranks
from distdebug.rank.c10d import call_log
from distdebug.rank.core import channel
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.tensors import readiness

FREED = "a tensor's storage is freed, so reading it could crash the rank"

ONLY_READ = "a rank that waits in a collective can be read, but not changed"
has_session = True  # False under an editor's own debugger, which has no `all:`


class Refused(RuntimeError):
    __module__ = "distdebug"


def permit(look: Evaluation, call: Call) -> None:
    if channel.setup is None:  # a child that the expression forked
        return
    rank = channel.setup.rank
    if set(call.members) <= {rank}:
        look.has_communicated = True
        return
    if look.ballot is None:
        others = name_ranks(set(call.members) - {rank})
        refuse(
            look,
            f"this would start {call.name} on rank {rank} without {others}, and so hang or corrupt "
            f"the job. {_advice(look)}",
        )
    is_quiet = look.has_communicated or not call.group or readiness.group_is_quiet(call.group)
    issued = call_log.issued()
    count = issued.get(counters.of_group(call.group, on_gpu=True), issued.get(call.group))
    verdict = channel.ask("ballot", number=look.ballot, call=call, is_quiet=is_quiet, count=count)
    if not verdict.get("go"):
        refuse(look, verdict.get("reason") or "the editor has left")
    look.has_communicated, look.note = True, ""


def _advice(look: Evaluation) -> str:
    if not has_session:
        return "`all: EXPR` runs it on all ranks, when the editor attaches over DAP"
    source = look.source.strip()
    fits = source and len(source) <= 60 and "\n" not in source
    return f"With all its ranks stopped, type `all: {source if fits else 'EXPR'}` in the console"


def refuse_wait(look: Evaluation) -> NoReturn:
    refuse(
        look,
        "pending: this would wait for a collective that other ranks may not have reached; "
        "step them past it first",
    )


def refuse(look: Evaluation, reason: str) -> NoReturn:
    look.refusal = reason
    raise Refused(reason)
