"""Follows a training loop for --record: its steps, weights, loss, gradients and updates.

A step ends once the optimizers have stepped. In a script that has no optimizer, it ends when an
outermost module is called again.
"""

from __future__ import annotations

from typing import Any

from distdebug.model.messages.from_rank import RecordingIsOver
from distdebug.model.recording import GRADIENT, LOSS, UPDATE, WEIGHTS, Order
from distdebug.rank.core import backward, channel
from distdebug.rank.core.patching import Around, PatchedCall, loaded_torch, observe
from distdebug.rank.core.unobserved import has_real_tensors, unobserved
from distdebug.rank.cuda import graph_capture
from distdebug.rank.modules import counts, paths, stack
from distdebug.rank.recording import changes, recorder, stopping, values
from distdebug.rank.recording.modules import Modules
from distdebug.rank.recording.names import Names
from distdebug.rank.recording.recorder import Place, Recorder
from distdebug.rank.tensors import examine

_loop: Loop | None = None


def record(torch: Any, order: Order) -> None:
    global _loop
    loop = _loop = Loop(order)
    observe(torch.nn.Module, "_call_impl", loop.around_module)
    observe(torch.autograd, backward.ENGINE, loop.around_backward)
    observe(torch.amp.GradScaler, "update", loop.before_scalers_update)
    counts.watch_optimizers(torch)
    counts.around_steps("record a step", loop.before_step, loop.after_step)
    if order.without_dropout:
        changes.turn_dropout_off(torch)


def at_end(has_failed: bool) -> None:
    """A script that fails leaves its recording without an end, which marks it as cut short."""
    if channel.setup is not None and channel.setup.recording is not None and not has_failed:
        (_loop or Loop(channel.setup.recording)).end_script()


class Loop:
    """Owns the recording, and decides where each step ends."""

    def __init__(self, order: Order) -> None:
        self._recorder = Recorder(order)
        self._names = Names()
        self._modules = Modules(self._recorder, self._names)
        self._backwards = 0  # in this step
        self._backwards_before_step: int | None = None  # None outside an optimizer's step
        self._has_weights = False
        self._has_stepped = False
        self._unstepped: set[int] | None = None  # the ids of this step's trained parameters

    def around_module(self, call: PatchedCall) -> Around | None:
        if not self._is_watching():
            return None
        is_recorded = True
        if not (self._modules.is_in_call or backward.is_in_engine()):
            # With an optimizer, a call without gradients is an evaluation, which ranks may skip.
            is_training = loaded_torch().is_grad_enabled() or not counts.has_optimizer
            if is_recorded := is_training and not stack.is_inferring_shapes():
                self._before_outermost_call(call.args[0])
        if self._recorder.is_finished:
            return None
        return self._modules.around(call, is_recorded)

    def around_backward(self, call: PatchedCall) -> Around:
        if not self._is_watching() or backward.is_in_engine() or stack.is_inferring_shapes():
            return
        losses = [root for root in call.args[0] if examine.is_tensor(root) and root.numel() == 1]
        stopping.at_phase(self._recorder, LOSS)
        place = Place("", self._backwards, 0, None, *recorder.line_of(recorder.calling_frame()))
        self._recorder.add(LOSS, place, [("loss", loss) for loss in losses[:1]])
        self._backwards += 1
        yield
        self._modules.end_backward()

    def before_step(self, optimizer: Any) -> None:
        self._backwards_before_step = None
        if not self._is_watching() or self._recorder.is_finished or backward.is_in_engine():
            return
        self._backwards_before_step = self._backwards
        self._recorder.has_plain_updates &= type(optimizer).__name__ == "SGD"
        if self._recorder.is_recording and self._has_weights:
            self._add_parameters(WEIGHTS, self._names.add_loose(optimizer))
        if self._backwards:
            self._add_gradients(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._backwards_before_step is None or not self._is_watching():
            return
        if self._backwards != self._backwards_before_step:  # the step's closure has run backward
            self._add_gradients(optimizer)
        stepped = self._parameters_of(optimizer)
        self._add_parameters(UPDATE, stepped)
        stopping.at_phase(self._recorder, UPDATE)
        self._unstepped = (self._unstepped or set()) - {id(parameter) for _, parameter in stepped}
        self._has_stepped = True
        if not self._unstepped:  # else another optimizer may follow
            self._end_step()

    def before_scalers_update(self, call: PatchedCall) -> None:
        """Forget an iteration whose step GradScaler has skipped, with its infinite gradients."""
        is_skipped = self._backwards > 0 and self._unstepped is None and call.args[0].is_enabled()
        if is_skipped and self._is_watching():
            self._recorder.skip_step()
            self._modules.end_step()
            self._backwards = 0

    def end_script(self) -> None:
        if self._modules.outer_calls and not self._recorder.is_finished:
            self._end_step()
        self._recorder.finish()

    def _is_watching(self) -> bool:
        if channel.setup is None or (
            self._recorder.is_finished and not self._recorder.order.ends_job
        ):
            return False
        return not (counts.is_ignoring() or graph_capture.is_capturing()) and has_real_tensors()

    def _before_outermost_call(self, module: Any) -> None:
        name, order = self._names.of(module), self._recorder.order
        is_repeated = name is not None and self._modules.outer_calls[name] > 0
        is_next_step = is_repeated and (self._backwards > 0 or not backward.count)
        if self._has_stepped or (is_next_step and not counts.has_optimizer):
            self._end_step()
        if self._recorder.is_finished:
            if order.ends_job:
                channel.ask(RecordingIsOver())
            return
        model = self._names.add_model(module) if name is None else None
        if model is not None and order.weights_from is not None:
            with unobserved():
                changes.copy_weights(order.weights_from, self._names.parameters(model))
        if self._recorder.is_recording and (model is not None or not self._has_weights):
            self._add_parameters(
                WEIGHTS, self._names.parameters(model if self._has_weights else None)
            )
            self._has_weights = True
        stopping.at_phase(self._recorder, WEIGHTS)

    def _end_step(self) -> None:
        if self._backwards and self._unstepped is None:
            # No optimizer has stepped. The script may have updated its weights by hand.
            self._add_parameters(GRADIENT, self._names.parameters())
            self._add_parameters(UPDATE, self._names.parameters())
            stopping.at_phase(self._recorder, GRADIENT)
            stopping.at_phase(self._recorder, UPDATE)
        self._modules.end_step()
        self._backwards, self._has_stepped, self._unstepped = 0, False, None
        self._recorder.end_step()

    def _add_gradients(self, optimizer: Any) -> None:
        if self._unstepped is None:
            named = self._names.parameters()
            self._unstepped = {id(each) for _, each in named if values.gradient(each) is not None}
        stopping.at_phase(self._recorder, GRADIENT)
        self._add_parameters(GRADIENT, self._parameters_of(optimizer))

    def _parameters_of(self, optimizer: Any) -> list[tuple[str, Any]]:
        """An optimizer that holds only master weights or flat buffers is taken to step them all."""
        held = set(map(id, paths.parameters_of(optimizer)))
        named = list(self._names.parameters())
        own = [(name, p) for name, p in named if {id(p), id(values.trained_values(p))} & held]
        return [*(own or named), *self._names.loose(optimizer)]

    def _add_parameters(self, phase: str, parameters: Any) -> None:
        line = recorder.line_of(recorder.calling_frame())
        for name, parameter in parameters if self._recorder.is_recording else ():
            tensor = (values.gradient if phase == GRADIENT else values.trained_values)(parameter)
            if tensor is not None and (phase == WEIGHTS or parameter.requires_grad):
                self._recorder.add(phase, Place(name, 0, 0, None, *line), [("", tensor)], parameter)
