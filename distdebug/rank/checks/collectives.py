"""--check-collectives: asks the launcher before each collective that the other ranks do not expect.

The hook is a kernel in torch's dispatcher, so it also sees the calls that C++ makes.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from types import FrameType
from typing import Any

from distdebug.model.calls import NEW_GROUP, Call
from distdebug.model.messages.answers import Matched, Stop
from distdebug.model.messages.from_rank import Collective
from distdebug.model.messages.to_rank import RecallCollective
from distdebug.model.snapshot import short_place
from distdebug.rank.c10d import calls, groups
from distdebug.rank.checks import findings
from distdebug.rank.checks.call_series import Series
from distdebug.rank.core import backward, channel
from distdebug.rank.core.patching import Function, PatchedCall, hidden_from_compiler, observe
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status import history_log

_series: dict[tuple[object, ...], Series] = defaultdict(Series)
_may_skip = False
_libraries: list[Any] = []  # kernels stay registered only while their Library is alive


def check_collectives(torch: Any) -> None:
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    # Every call passes through BackendSelect, even in inference mode, and only after any tracing.
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    for name in calls.COLLECTIVES:
        if hasattr(torch.ops.c10d, name):
            kernel = _kernel(torch, getattr(torch.ops.c10d, name).default, below)
            _libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)
    observe(torch.distributed.distributed_c10d, "_new_group_with_tag", _check_new_group)


def _check_new_group(call: PatchedCall) -> None:
    if channel.setup is None or (world := groups.world().default_pg) is None:
        return
    if world.size() > 1 and (ranks := history_log.ranks_of_new_group(call)) is not None:
        _report(Call(NEW_GROUP, NEW_GROUP, tuple(range(world.size())), ranks), on_gpu=False)


def _kernel(torch: Any, operator: Any, below: Any) -> Function:
    backends = (torch._C.DispatchKey.Meta, torch._C.DispatchKey.CUDA)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_meta, on_gpu = map(keys.has, backends)
        if channel.setup is not None and not is_meta:
            with channel.degrading("check a collective"):
                _check(operator, args, kwargs, on_gpu)
        return operator.redispatch(keys & below, *args, **kwargs)

    return hidden_from_compiler(kernel)


def _check(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_gpu: bool) -> None:
    call = calls.read(operator, args, kwargs)
    if call is not None and len(call.members) > 1:
        _report(call, on_gpu)


def _report(call: Call, on_gpu: bool) -> None:
    global _may_skip
    line = backward.users_line(sys._getframe(1))
    place = short_place(line.file, line.line) if line else ""
    # A group can have a CPU and a GPU backend, whose collectives need no common order.
    series = _series[call.group, call.members, on_gpu]
    turn = series.add(call, place, _may_skip and line is not None and not debugger.is_running())
    if not turn.must_ask:
        return
    stack = findings.callers()
    caller = findings.users_frame(stack)
    blocks = call.name == NEW_GROUP or _blocks(stack)
    place = findings.place_of(caller)
    question = Collective(call, place, turn.number, on_gpu, blocks, turn.has_expectation)
    answer: Any = channel.ask(question, Stop, Matched)
    if isinstance(answer, Matched):
        _may_skip = answer.may_skip
    else:
        findings.stop_if_told(answer, caller, "before a mismatched collective")


def recall(asked: RecallCollective) -> Collective | None:
    made = _series[asked.group, asked.members, asked.on_gpu].recall(asked.number)
    return made and Collective(*made, asked.number, asked.on_gpu, False, True)


def _blocks(stack: list[FrameType]) -> bool:
    """Whether the call is synchronous. The operator has that argument only in newer torch."""
    for frame in stack[:12]:
        if frame.f_code.co_filename.endswith("distributed_c10d.py"):
            return not frame.f_locals.get("async_op", True)
    return False
