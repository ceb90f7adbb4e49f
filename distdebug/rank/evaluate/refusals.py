"""Decides whether an expression may communicate, and words the refusal if not."""

from __future__ import annotations

from typing import NoReturn

from distdebug.model import counters
from distdebug.model.calls import Call
from distdebug.model.messages.answers import Permission
from distdebug.model.messages.from_rank import GuardedCollective
from distdebug.model.ranks import name_ranks
from distdebug.rank.c10d import call_log
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Refusal
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.tensors import readiness

FREED = "a tensor's storage is freed, so reading it could crash the rank"

ONLY_READ = "a rank that waits in a collective can be read, but not changed"
has_session = True  # False under an editor's own debugger, which has no `all:`


class Refused(Refusal):
    """Ends an expression that would hang the job or change its result."""

    __module__ = "distdebug"


def permit(evaluation: Evaluation, call: Call) -> None:
    if channel.worker_of is not None:
        refuse(evaluation, f"a DataLoader worker cannot start {call.name}; only its rank can")
    if channel.setup is None:  # a child that the expression forked
        return
    rank = channel.setup.rank
    if set(call.members) <= {rank}:
        evaluation.has_communicated = True
        return
    if evaluation.guard_number is None:
        others = name_ranks(set(call.members) - {rank})
        refuse(
            evaluation,
            f"this would start {call.name} on rank {rank} without {others}, and so hang or corrupt "
            f"the job. {_advice(evaluation)}",
        )
    is_quiet = evaluation.has_communicated or not call.group or readiness.group_is_quiet(call.group)
    issued = call_log.issued()
    count = issued.get(counters.of_group(call.group, on_gpu=True), issued.get(call.group))
    permission = channel.ask(
        GuardedCollective(evaluation.guard_number, call, is_quiet, count), Permission
    )
    if permission is None or not permission.is_granted:
        refuse(evaluation, permission.reason if permission else "the editor has left")
    evaluation.has_communicated, evaluation.note = True, ""


def _advice(evaluation: Evaluation) -> str:
    if not has_session:
        return "`all: EXPR` runs it on all ranks, when the editor attaches over DAP"
    source = evaluation.source.strip()
    fits = source and len(source) <= 60 and "\n" not in source
    return f"With all its ranks stopped, type `all: {source if fits else 'EXPR'}` in the console"


def refuse_wait(evaluation: Evaluation) -> NoReturn:
    refuse(
        evaluation,
        "pending: this would wait for a collective that other ranks may not have reached; "
        "step them past it first",
    )


def refuse(evaluation: Evaluation, reason: str) -> NoReturn:
    evaluation.refusal = reason
    raise Refused(reason)
