"""--check-replicas: sends checksums of an optimizer's parameters to the launcher at each step."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distdebug.model.leaves import Leaf
from distdebug.model.messages.answers import Stop, Unconfirmed
from distdebug.model.messages.from_rank import LeftJoin, MayStep, Stepped
from distdebug.model.replicas import (
    BYPASSED,
    NEEDS_ALL,
    NO_SYNC,
    NOT_COMPARED,
    Checksums,
    Parameter,
    Start,
)
from distdebug.rank.c10d import call_log
from distdebug.rank.checks import findings
from distdebug.rank.core import backward, channel, identity, import_hook
from distdebug.rank.core.patching import PatchedCall, loaded_torch, observe, weak_table
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.cuda import graph_capture
from distdebug.rank.modules import counts, paths
from distdebug.rank.tensors import checksums, digests, examine, shard_formats

_HELD = "after the replicas have parted"
_NO_SETTINGS = ("params", "param_names")
_SIMPLE = (type(None), bool, int, float, str)


@dataclass
class _Followed:
    """What is kept about one optimizer."""

    number: int
    count: int  # of its parameters
    ddps: list[weakref.ref[Any]]  # the wrappers that hold them
    reports: int = 0
    backwards: int = 0  # backward.count at its last step
    is_confirmed: bool = True  # the launcher has compared its last report
    # For each of `ddps`, how many of its forwards had run at the last step.
    forwards: list[int] = field(default_factory=list)


_followed = weak_table()  # by optimizer
_forwards = weak_table()  # by DDP wrapper: how many have run, and whether the last one was to sync
_numbers = itertools.count()
_joins = 0
_has_reported = False


def check_replicas(torch: Any) -> None:
    observe(torch.nn.parallel.DistributedDataParallel, "forward", _note_forward)
    import_hook.after_import(
        "torch.distributed.algorithms.join", lambda m: observe(m.Join, "__exit__", _leave_join)
    )
    counts.around_steps("compare the replicas", _before_step, _after_step)


def at_end() -> None:
    if channel.setup and channel.setup.check_replicas and backward.count and not _has_reported:
        channel.notice(
            "--check-replicas has compared nothing: it needs a torch.optim.Optimizer that steps "
            "outside backward, torch.compile and CUDA graphs"
        )


def _note_forward(call: PatchedCall) -> None:
    if loaded_torch().is_grad_enabled():
        ddp = call.args[0]
        _forwards[ddp] = (_forwards_of(ddp)[0] + 1, ddp.require_backward_grad_sync)


def _leave_join(_: PatchedCall) -> None:
    """Under Join, ranks take different numbers of steps on purpose, and are then made equal."""
    global _joins
    _joins += 1
    for followed in _followed.values():
        followed.reports, followed.is_confirmed = 0, True
    channel.send(LeftJoin(_joins))


def _is_checked() -> bool:
    is_rank = channel.setup is not None and channel.is_open()
    return is_rank and not (backward.is_in_engine() or graph_capture.is_capturing())


def _before_step(optimizer: Any) -> None:
    if not _is_checked():
        return
    parameters, followed = paths.parameters_of(optimizer), _followed.get(optimizer)
    if followed is not None and not followed.is_confirmed:
        frame = findings.users_frame(findings.callers())
        findings.ask(MayStep(followed.number), frame, _HELD)
    if followed is None or followed.count != len(parameters):
        with unobserved():
            start, ddps = _start(optimizer, parameters)
        followed = _followed[optimizer] = _Followed(next(_numbers), len(parameters), ddps)
        followed.forwards = [0] * len(ddps)
        _report(optimizer, followed, start)


def _after_step(optimizer: Any) -> None:
    if _is_checked() and (followed := _followed.get(optimizer)) is not None:
        _report(optimizer, followed, None)
        followed.backwards = backward.count
        followed.forwards = [_forwards_of(each())[0] for each in followed.ddps]


def _report(optimizer: Any, followed: _Followed, start: Start | None) -> None:
    global _has_reported
    parameters = paths.parameters_of(optimizer)
    settings = {
        name if len(optimizer.param_groups) == 1 else f"{name} of group {index}": value
        for index, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in _NO_SETTINGS
    }
    with unobserved():
        gradients = [None if start else _gradient(parameter) for parameter in parameters]
        values = [*parameters, *gradients, *settings.values()]
        given = {id(each): examine.local_values(each) for each in filter(examine.is_tensor, values)}
        tensors = {key: local for key, local in given.items() if local is not None}
        sums = dict(zip(tensors, checksums.of_tensors(list(tensors.values())), strict=True))
    frame = findings.users_frame(findings.callers())
    report = Checksums(
        *(followed.number, _joins, followed.reports, counts.step, findings.place_of(frame)),
        weights=tuple(sums.get(id(each), NOT_COMPARED) for each in parameters),
        gradients=tuple(g if g is None else sums.get(id(g), NOT_COMPARED) for g in gradients),
        settings={name: _setting(value, sums) for name, value in settings.items()},
        backwards=backward.count - followed.backwards,
        ddp=_why_unreduced(followed),
        start=start,
    )
    followed.reports += 1
    _has_reported = True
    answer: Any = channel.ask(Stepped(report), Stop, Unconfirmed)
    followed.is_confirmed = answer is None
    findings.stop_if_told(answer if isinstance(answer, Stop) else None, frame, _HELD)


def _gradient(parameter: Any) -> Any:
    """The gradient; or NOT_COMPARED if it is placed unlike its parameter, as a partial sum is."""
    gradient = examine.gradient(parameter)
    if shard_formats.is_dtensor(gradient) and gradient.placements != parameter.placements:
        return NOT_COMPARED
    return gradient


def _setting(value: Any, sums: dict[int, int]) -> str:
    if id(value) in sums:
        return f"a tensor with checksum {sums[id(value)]:x}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_setting(each, sums) for each in value)})"
    return repr(value) if isinstance(value, _SIMPLE) else type(value).__name__


def _forwards_of(ddp: Any) -> tuple[int, bool]:
    return (0, True) if ddp is None else _forwards.get(ddp, (0, True))


def _why_unreduced(followed: _Followed) -> str:
    reasons = []
    for reference, earlier in zip(followed.ddps, followed.forwards, strict=True):
        if (ddp := reference()) is not None:
            count, syncs = _forwards_of(ddp)
            own = "" if ddp.find_unused_parameters or ddp.static_graph else NEEDS_ALL
            reasons.append(BYPASSED if count == earlier else own if syncs else NO_SYNC)
    return next((reason for reason in (BYPASSED, NO_SYNC, NEEDS_ALL) if reason in reasons), "")


def _start(optimizer: Any, parameters: Sequence[Any]) -> tuple[Start, list[weakref.ref[Any]]]:
    """Describe the parameters with what `compare` knows of shards, and find their DDP wrappers."""
    names, own = paths.parameter_names(), set(map(id, parameters))
    under_ddp: set[int] = set()
    fsdp_shards: dict[int, str] = {}
    ddps = []
    for model in paths.models():
        under_ddp |= shard_formats.replicated_by_ddp(model)
        fsdp_shards |= shard_formats.fsdp_shards(model)
        ddps += [
            weakref.ref(module)
            for module in model.modules()
            if isinstance(module, loaded_torch().nn.parallel.DistributedDataParallel)
            and not own.isdisjoint(map(id, module.parameters()))
        ]
    described = []
    for index, (parameter, is_constant) in enumerate(
        zip(parameters, _are_constant(parameters), strict=True)
    ):
        found = examine.examine(parameter, read=False)
        path, facts = names.get(id(parameter)), (is_constant, parameter.requires_grad)
        is_master = path is None and shard_formats.is_master(parameter, not own.isdisjoint(names))
        if is_master and not shard_formats.is_dtensor(parameter):
            # A framework copies its marks to master weights, even where it has cut those further.
            part = f"{shard_formats.stage_of(parameter)} {found.dtype}{found.local_shape}"
            described.append(Parameter(f"parameter {index}", part, (), *facts, is_master=True))
            continue
        leaf = digests.placed(Leaf("", ""), found)
        holders = tuple(range(identity.world_size()) if id(parameter) in under_ddp else leaf.mesh)
        part = fsdp_shards.get(id(parameter), leaf.part)
        part = f"{shard_formats.stage_of(parameter)} {leaf.form or found.type_and_shape} {part}"
        described.append(Parameter(path or f"parameter {index}", part, holders, *facts))
    kind = type(optimizer)
    has_transfers = bool(call_log.transfers_started or call_log.has_functional_transfers)
    may_reduce = not kind.__module__.startswith("torch.optim")
    return Start(kind.__name__, tuple(described), has_transfers, may_reduce), ddps


def _are_constant(parameters: Sequence[Any]) -> list[bool]:
    """Whether each parameter has a single value. Checksums keep that to one wait for a GPU."""
    ends: list[Any] = []
    for local in map(examine.local_values, parameters):
        is_empty = local is None or not local.numel() or local.is_complex()
        ends += [loaded_torch().zeros(())] * 2 if is_empty else local.aminmax()
    sums = checksums.of_tensors(ends)
    return [low == high for low, high in zip(sums[::2], sums[1::2], strict=True)]
