"""--cpu: emulates the GPU's random number generator.

The emulated GPU shares the host's generator, so that results equal those of the same script on the
CPU. Once the script gives the GPU a seed or state of its own, or a DTensor draws random numbers,
the two generators are separate.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core import identity
from distdebug.rank.core.patching import Function, assign, loaded_torch, replace
from distdebug.rank.devices import callers

_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)

_own: Any = None  # the emulated GPU's generator, while it is separate from the host's
_stays_separate = False
_here = threading.local()


def emulate(torch: Any) -> None:
    def seed_both(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _take(_copy_of(torch.default_generator))
        return result

    # Activation checkpointing saves only the host's state, since its tensors are on the CPU.
    def get_both(original: Function) -> Any:
        state = original()
        if not callers.is_script():
            state.gpu = _own and _own.get_state()
        return state

    def set_both(original: Function, new_state: Any) -> None:
        original(new_state)
        if "gpu" in vars(new_state):
            _set_state(new_state if new_state.gpu is None else new_state.gpu)
        elif _own is not None:
            _take(_own)

    def call_now(original: Function, action: Function, **kwargs: Any) -> None:
        """Run a lazy call at once: Megatron sets the RNG state so, and CUDA never starts."""
        action()

    replace(torch.cuda, "_lazy_call", call_now)
    assign(torch.cuda, default_generators=(_Default(),) * identity.gpu_count())

    for module in (torch, torch.random):
        replace(module, "manual_seed", seed_both)
        replace(module, "seed", seed_both)
        replace(module, "get_rng_state", get_both)
        replace(module, "set_rng_state", set_both)
    for module in (torch.cuda, torch.cuda.random):
        assign(
            module,
            manual_seed=_seed,
            manual_seed_all=_seed,
            seed=lambda: _seed(torch._C.Generator().seed()),
            seed_all=lambda: _seed(torch._C.Generator().seed()),
            initial_seed=lambda: _generator().initial_seed(),
            get_rng_state=lambda device=None: _generator().get_state(),
            get_rng_state_all=lambda: [_generator().get_state()],
            set_rng_state=lambda new_state, device=None: _set_state(new_state),
            set_rng_state_all=lambda new_states: [*map(_set_state, new_states)] and None,
        )


def keep_separate() -> None:
    """From now on, never share the host's generator."""
    global _stays_separate
    _stays_separate = True
    if _own is None:
        _take(_copy_of(loaded_torch().default_generator))


def may_draw(function: Function) -> bool:
    """Whether a torch call may draw random numbers. Most native ones are known not to."""
    return _own is not None and (not isinstance(function, _NATIVE) or _is_random(function.__name__))


@functools.cache
def _is_random(name: str) -> bool:
    torch = loaded_torch()
    operator = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in getattr(operator, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


@contextlib.contextmanager
def on_gpu() -> Iterator[None]:
    """Lend the GPU's state to the host's generator, which is the one that kernels use."""
    own, host = _own, loaded_torch().default_generator
    if own is None or getattr(_here, "is_lent", False):
        yield
        return
    saved = host.get_state()
    host.set_state(own.get_state())
    _here.is_lent = True
    try:
        yield
    finally:
        _here.is_lent = False
        own.set_state(host.get_state())
        host.set_state(saved)


def _copy_of(generator: Any) -> Any:
    return loaded_torch()._C.Generator().set_state(generator.get_state())


def _generator() -> Any:
    return _own or loaded_torch().default_generator


def _seed(seed: int) -> None:
    _take(loaded_torch()._C.Generator().manual_seed(int(seed)))


def _set_state(state: Any) -> None:
    _take(loaded_torch()._C.Generator().set_state(state))


def _take(generator: Any) -> None:
    """Make this the GPU's generator. If its state equals the host's, share the host's again.

    A script that saves and restores both states then replays the numbers that it first drew.
    """
    global _own
    torch = loaded_torch()
    with torch._C._DisableTorchDispatch():
        is_hosts = torch.equal(generator.get_state(), torch.default_generator.get_state())
    _own = None if is_hosts and not _stays_separate else generator


class _Default:
    """An entry of torch.cuda.default_generators."""

    manual_seed = staticmethod(_seed)
    set_state = staticmethod(_set_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(_generator(), name)
