"""--check-nan: looks at the loss and the weights, and reports what has reached them.

A NaN or an Inf anywhere else is no finding, since healthy code has many. The flags are read once a
step: after the optimizer, after GradScaler's update, or for want of those, after backward or after
the model's call.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from distdebug.model import non_finite
from distdebug.model.messages.from_rank import FoundNonFinite, WhereToStop
from distdebug.model.non_finite import GRADIENTS, LAST_SCALAR, LOSS, OUTPUT, WEIGHTS, Finding
from distdebug.rank.checks import (
    findings,
    nan_flags,
    nan_flow,
    nan_mode,
    nan_operators,
    nan_sites,
    nan_transfers,
)
from distdebug.rank.checks.loss_scale import Skips
from distdebug.rank.checks.nan_flow import Region, Span
from distdebug.rank.core import backward, channel, frames, import_hook
from distdebug.rank.core.patching import (
    Around,
    PatchedCall,
    hidden_from_compiler,
    loaded_torch,
    observe,
)
from distdebug.rank.core.unobserved import has_real_tensors, unobserved
from distdebug.rank.modules import counts, paths, stack
from distdebug.rank.tensors import examine

_MAX_OPERATORS = 100_000  # in one period, which bounds the memory of a script that takes no steps

# By what was reached: the step, and the span that has the values.
_reached: dict[str, tuple[int | None, Span]] = {}
_skips = Skips()
_operators = 0
_scaler_will_update = _is_on = False
_script_frame: FrameType | None = None  # where a rank stops over a finding at its script's end
_changed_by_hand: dict[int, Any] = {}  # parameters, by id


def check_nan(torch: Any) -> None:
    global _is_on
    nan_flags.prepare(torch)
    counts.watch_optimizers(torch)
    observe(torch.nn.Module, "_call_impl", _around_module)
    observe(torch.autograd, backward.ENGINE, _around_backward)
    observe(torch.amp.GradScaler, "step", _before_scalers_step)
    observe(torch.amp.GradScaler, "update", _around_scalers_update)
    import_hook.after_import(
        "torch.distributed.fsdp.sharded_grad_scaler",
        lambda module: observe(module.ShardedGradScaler, "update", _around_scalers_update),
    )
    counts.around_steps("look for NaN in the weights", _before_step, _after_step)
    nan_operators.on_parameter, nan_operators.on_scalar = _note_parameter, _note_scalar
    os.register_at_fork(after_in_child=_forget)
    nan_mode.enter(torch, hidden_from_compiler(_count_operator))
    _is_on = True


def ask_where_to_stop() -> None:
    """Call this before the script runs. After `restart origin`, the launcher names an operator."""
    nan_sites.stop_before = channel.ask(WhereToStop(), non_finite.StopPoint)


def at_end(has_failed: bool) -> None:
    """Look at what the script has done since its last step."""
    if not (_is_on and nan_mode.is_watching() and nan_flags.can_read_soon(1 if has_failed else 30)):
        return
    _read()
    channel.send(nan_transfers.progress())
    wanted = [LOSS, WEIGHTS, *([] if backward.count else [OUTPUT])]
    wanted += [GRADIENTS] if _skips.are_endless(has_script_ended=True) else []
    _report([*wanted, LAST_SCALAR] if has_failed else wanted, _script_frame)


def _forget() -> None:
    _reached.clear()
    nan_flags.forget()
    nan_transfers.forget()


# The events of a training loop


def _around_module(call: PatchedCall) -> Around:
    modules, task = nan_sites.this_thread.modules, loaded_torch()._C._current_graph_task_id()
    modules.append((weakref.ref(call.args[0]), task))
    try:
        yield
    finally:
        modules.pop()
    if not (modules or backward.count) and _can_look():
        outputs = [output for _, output in examine.tensors_in(call.result)]
        _look_at(OUTPUT, outputs, counts.step)
        # Otherwise a backward may yet follow, and the output is reported only if none does.
        if not (counts.has_optimizer or any(output.requires_grad for output in outputs)):
            _end_step([OUTPUT])


def _around_backward(call: PatchedCall) -> Around:
    if backward.is_in_engine() or not _can_look():
        return
    nan_mode.keep_usual_formulas()
    nan_sites.backward_call = nan_sites.here("backward")
    roots = filter(examine.is_tensor, call.args[0])
    _look_at(LOSS, [root for root in roots if root.numel() == 1], nan_sites.step())
    steps = counts.step
    yield
    if not counts.has_optimizer or counts.step != steps:  # the optimizer may step inside backward
        _end_step([LOSS, WEIGHTS])


def _before_step(optimizer: Any) -> None:
    nan_sites.this_thread.optimizer = f"{type(optimizer).__name__}.step"


def _after_step(optimizer: Any) -> None:
    if _can_look():
        trained = [
            each for each in paths.parameters_of(optimizer) if each.requires_grad or _gradient(each)
        ]
        _look_at(WEIGHTS, trained, counts.step)
    nan_sites.this_thread.optimizer = ""
    if _can_look() and not (_scaler_will_update or backward.is_in_engine()):
        _end_step([LOSS, WEIGHTS])


def _before_scalers_step(call: PatchedCall) -> None:
    global _scaler_will_update
    if call.args[0].is_enabled() and _can_look():
        _scaler_will_update = True
        gradients = [each for p in paths.parameters_of(call["optimizer"]) for each in _gradient(p)]
        _look_at(GRADIENTS, gradients, counts.step)


def _around_scalers_update(call: PatchedCall) -> Around:
    global _scaler_will_update
    scaler, _scaler_will_update = call.args[0], False
    if not (scaler.is_enabled() and scaler._scale is not None and _can_look()):
        return
    with unobserved():
        before = scaler._scale.clone()
    yield
    with unobserved():
        scales = [nan_flags.exact_extremes(scale)[0] for scale in (before, scaler._scale)]
    nan_flags.with_values((scales[0], scales[1]), _note_scales)
    _end_step([LOSS, WEIGHTS, GRADIENTS])


def _note_scales(before: float, after: float) -> None:
    _skips.note_update(before, after)
    if not _skips.count:
        _reached.pop(GRADIENTS, None)


def _note_parameter(parameter: Any) -> None:
    if backward.count and not counts.has_optimizer:
        _changed_by_hand[id(parameter)] = parameter


def _note_scalar(span: Span | None) -> None:
    if span is not None and not _is_intended(span):
        _reached[LAST_SCALAR] = (span.events[-1].site.step, span)


def _count_operator() -> None:
    global _operators
    _operators += 1
    if _operators >= _MAX_OPERATORS:
        _read()


# Looking at values


def _can_look() -> bool:
    return nan_mode.is_watching() and has_real_tensors() and not stack.is_inferring_shapes()


def _gradient(tensor: Any) -> list[Any]:
    return [] if (gradient := examine.gradient(tensor)) is None else [gradient]


def _local(tensor: Any) -> tuple[Any, Region | None]:
    local = examine.local_values(tensor)
    return local, None if local is None else nan_flags.region_of(local)


def _look_at(what: str, tensors: Sequence[Any], step: int | None) -> None:
    """Measure these anew, since code outside torch may have changed them."""
    global _script_frame
    if _script_frame is None:
        _script_frame = next(filter(_is_top_of_script, reversed(findings.callers())), None)
    site = nan_sites.here(f"the {what}")
    with unobserved():
        for tensor in tensors:
            local, region = _local(tensor)
            if region is not None:
                gradients = _gradient(tensor) if what == WEIGHTS else ()
                suspects = [each for _, each in map(_local, gradients) if each is not None]
                ends = nan_flags.extremes(local, region)
                nan_flags.with_flags(ends, _note_values, what, step, region, site, suspects)


def _is_top_of_script(frame: FrameType) -> bool:
    """Such a frame has no variables of its own, which holding it would keep alive."""
    return frame.f_code.co_name == "<module>" and frames.is_users(frame)


def _note_values(flags: int, what: str, step: int | None, *where: Any) -> None:
    span = nan_flow.found(flags, *where)
    if span is not None and (what == LOSS or not _is_intended(span)):
        step = span.events[-1].site.step if step is None else step
        first_step, first = _reached.setdefault(what, (step, span))
        is_same_period = first.events[-1].site.stop.period == span.events[-1].site.stop.period
        if is_same_period and nan_flow.suspicion(span) < nan_flow.suspicion(first):
            _reached[what] = (first_step, span)


def _is_intended(span: Span) -> bool:
    """Whether the values are a mask: constants, or -inf that is not the result of an overflow."""
    first = span.events[0]
    if span.flags == nan_flow.HAS_MINUS_INF:
        return first.how != non_finite.COMPUTED or first.site.operator.startswith("log")
    return not span.flags & nan_flow.HAS_NAN and first.how == non_finite.CONSTANT


def _read() -> None:
    global _operators
    _look_at(WEIGHTS, [_changed_by_hand.pop(key) for key in list(_changed_by_hand)], None)
    _operators = 0
    with unobserved():
        nan_flags.read()
    nan_sites.begin_period()


def _end_step(wanted: list[str]) -> None:
    _read()
    _reached.pop(LAST_SCALAR, None)
    if not _skips.are_endless(has_script_ended=False):
        wanted = [what for what in wanted if what != GRADIENTS]
    if any(what in _reached for what in wanted):
        _report(wanted, findings.users_frame(findings.callers()))


def _report(wanted: list[str], frame: FrameType | None) -> None:
    if what := next((what for what in wanted if what in _reached), ""):
        step, span = _reached[what]
        _reached.clear()
        finding = Finding(what, nan_flow.kind_of(span.flags), step, nan_sites.trace_of(span))
        if what == GRADIENTS:
            finding = finding._replace(skipped_steps=_skips.count, scale=_skips.scale)
        findings.ask(FoundNonFinite(finding), frame, f"after the {finding.kind} was found")
