"""Records each module's inputs and outputs, and their gradients.

`Module._call_impl` is wrapped, since a global hook would run inside a module's own hooks, and so
see a row-parallel layer's output before its all_reduce.
"""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distdebug.model.recording import BACKWARD, FORWARD, INPUT
from distdebug.rank.core import backward, channel
from distdebug.rank.core.patching import Around, PatchedCall, hidden_from_compiler, loaded_torch
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.modules import paths
from distdebug.rank.recording import changes, recorder, stopping
from distdebug.rank.recording.names import Names
from distdebug.rank.recording.recorder import Place, Recorder
from distdebug.rank.tensors import examine, numerics

_Use = tuple[Place, str]  # a module's call, and the slot of a tensor in it


@dataclass
class _Call:
    """A module that is being called."""

    module: Any
    place: Place | None  # None if the call is not recorded
    is_random: bool = False  # its own code has drawn random numbers so far
    inner_calls: Counter[str] = field(default_factory=Counter)  # kept by the outermost call


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.random_state: object = None


class Modules:
    """Owns the calls in progress, and the gradient hooks of one step."""

    def __init__(self, recorder: Recorder, names: Names) -> None:
        self.outer_calls: Counter[str] = Counter()  # in this step
        self._recorder = recorder
        self._names = names
        self._thread = _Thread()
        self._uses: dict[tuple[object, int], list[_Use]] = {}  # by autograd's node and its output
        self._handles: list[Any] = []
        # Calls that ran without gradients, which reentrant checkpointing will run again.
        self._to_recompute: dict[str, list[Place]] = {}

    @property
    def is_in_call(self) -> bool:
        return bool(self._thread.calls)

    def end_step(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for table in (self.outer_calls, self._uses, self._to_recompute):
            table.clear()

    def end_backward(self) -> None:
        """Drop the nodes whose gradients have come, which would otherwise keep their graphs."""
        self._uses = {key: uses for key, uses in self._uses.items() if uses}

    def around(self, call: PatchedCall, is_recorded: bool) -> Around:
        calls, module = self._thread.calls, paths.unwrapped(call.args[0])
        if calls and calls[-1].module is module:  # a wrapper, such as DDP, calls its module
            return
        name, is_recompute = self._names.of(module), backward.is_in_engine()
        is_recorded &= name is not None and (
            not calls or is_recompute or calls[0].place is not None
        )
        place = self._place(name, is_recompute) if is_recorded and name is not None else None
        inputs = _activations(call.args[1:], "input") + _activations(call.kwargs, "input")
        before = {id(tensor): _node_of(tensor) for _, tensor in inputs}
        if place is not None:
            if not is_recompute:
                stopping.at_module(self._recorder, place)
                self._recorder.add(INPUT, place, inputs, is_random=self._note_randomness())
            self._follow_gradients(inputs, place)
        calls.append(own := _Call(module, place))
        try:
            yield
            is_random = self._note_randomness() if place and not is_recompute else False
        finally:
            calls.pop()
        is_unchanged = id(call.result) in before and before[id(call.result)] == _node_of(
            call.result
        )
        if (
            is_unchanged
            and not paths.children(module)
            and not own.is_random
            and _is_identity(module)
        ):
            for uses in filter(None, [self._uses.get(_node_of(call.result))]):
                uses[:] = [use for use in uses if use[0] is not place]
            return
        if self._recorder.order.noise and not paths.children(module):
            call.result = changes.with_noise(call.result, self._recorder.order.noise, name or "")
        if place is not None:
            outputs = _activations(call.result, "output")
            if not is_recompute:
                self._recorder.add(FORWARD, place, outputs, is_random=is_random)
            self._follow_gradients(outputs, place)

    def _place(self, name: str, is_recompute: bool) -> Place | None:
        calls = self._thread.calls
        if is_recompute:  # microbatches go backward in their order, and a microbatch's calls do not
            waiting = self._to_recompute.get(name)
            found = min(waiting or (), key=lambda place: (place.call, -place.nth), default=None)
            if waiting and found is not None:
                waiting.remove(found)
            return found
        line = recorder.line_of(recorder.calling_frame())
        if calls and (outermost := calls[0].place) is not None:
            parent = next(each.place.name for each in reversed(calls) if each.place)
            place = Place(name, outermost.call, calls[0].inner_calls[name], parent, *line)
            calls[0].inner_calls[name] += 1
        else:
            place = Place(name, self.outer_calls[name], 0, None, *line)
            self.outer_calls[name] += 1
        if not loaded_torch().is_grad_enabled():
            self._to_recompute.setdefault(name, []).append(place)
        return place

    def _note_randomness(self) -> bool:
        """Whether the innermost module has drawn random numbers. Call this as control passes."""
        torch, own = loaded_torch(), self._thread
        with unobserved():
            state: object = hash(numerics.to_bytes(torch.default_generator.get_state()))
            if recorder.uses_real_gpu():
                state = (
                    state,
                    torch.cuda.default_generators[torch.cuda.current_device()].get_offset(),
                )
        has_drawn, own.random_state = state != own.random_state, state
        if own.calls:
            own.calls[-1].is_random |= has_drawn
        return bool(own.calls) and own.calls[-1].is_random

    def _follow_gradients(self, tensors: list[tuple[str, Any]], place: Place) -> None:
        if not (loaded_torch().is_grad_enabled() and self._recorder.is_recording):
            return
        for slot, tensor in tensors:
            # A scalar's gradient is only the weight of a loss, which the loop may choose freely.
            if tensor.requires_grad and tensor.numel() > 1:
                if not self._uses.get(key := _node_of(tensor)):
                    self._uses[key] = []
                    self._handles.append(tensor.register_hook(self._hook(self._uses[key])))
                self._uses[key].append((place, slot))

    def _hook(self, uses: list[_Use]) -> Any:
        def record(gradient: Any) -> None:
            # A gradient is the sum over all of a tensor's users. The innermost one comes first,
            # and then the modules that have made the tensor, from the outermost in.
            with channel.degrading("record a gradient"):
                while uses and gradient is not None:
                    place, slot = uses.pop()
                    self._recorder.add(BACKWARD, place, [(slot, gradient)])

        return hidden_from_compiler(record)


def _activations(value: Any, label: str) -> list[tuple[str, Any]]:
    parameter = loaded_torch().nn.Parameter
    return [each for each in examine.tensors_in(value, label) if not isinstance(each[1], parameter)]


def _node_of(tensor: Any) -> tuple[object, int]:
    """Equal for as long as a tensor has the same gradient, which an in-place change ends."""
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (None, id(tensor))


def _is_identity(module: Any) -> bool:
    """Whether a module that returns its input has also left it unchanged."""
    return type(module).__name__ == "Identity" or "Dropout" in type(module).__name__
