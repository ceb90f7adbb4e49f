"""Keeps an expression from waiting on a GPU that a paused rank blocks, or using another's GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from distdebug.rank.core import identity
from distdebug.rank.core.patching import Function, hidden_from_compiler, loaded_torch
from distdebug.rank.cuda import streams
from distdebug.rank.evaluate import context, refusals
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.tensors import readiness

# These functions copy Python data to the GPU and wait for the copy, unseen by any dispatch mode.
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_INDEXING = ("__getitem__", "__setitem__")


def require_usable(evaluation: Evaluation, device: Any) -> None:
    """Refuse an operator's device if it is another rank's GPU, or is busy."""
    if device.type == "cuda":
        if device.index is None and streams.used_devices():
            device = loaded_torch().device("cuda", loaded_torch()._C._cuda_getDevice())
        _require_own(evaluation, device)
    if evaluation.may_wait or device in evaluation.idle_gpus:
        return
    # Checked once per device, or the expression's own kernels would count as busy.
    if readiness.stream_is_busy(device):
        refuse_busy(evaluation, str(device))
    evaluation.idle_gpus.add(device)


def check_device_wait(evaluation: Evaluation, *_: object) -> None:
    """Refuse a call that waits for every stream, like cuda.synchronize, if the GPU is busy."""
    if not evaluation.may_wait and streams.used_devices():
        require_usable(evaluation, loaded_torch().device("cuda"))
        if readiness.device_is_busy():
            refuse_busy(evaluation, "the GPU")


def check_stream_wait(evaluation: Evaluation, stream_or_event: Any) -> None:
    if not (evaluation.may_wait or readiness.soon(stream_or_event.query)):
        refuse_busy(evaluation, "the GPU")


def check_device_choice(evaluation: Evaluation, index: int) -> None:
    if index >= 0:
        _require_own(evaluation, loaded_torch().device("cuda", index))


def refuse_busy(evaluation: Evaluation, what: str) -> NoReturn:
    refusals.refuse(
        evaluation,
        f"pending: {what} is busy, perhaps in a collective whose peer is paused; "
        "step the other ranks, or try again",
    )


def _require_own(evaluation: Evaluation, device: Any) -> None:
    """Refuse another rank's GPU: a first use takes hundreds of megabytes until the rank exits."""
    core, used = loaded_torch()._C, streams.used_devices()
    if identity.world_size() == 1 or not hasattr(core, "_cuda_getDeviceCount"):
        return
    index = device.index or 0
    own = used or [identity.local_rank() % max(core._cuda_getDeviceCount(), 1)]
    if index not in own:
        refusals.refuse(
            evaluation,
            f"cuda:{index} is not this rank's GPU, and may be another's; use cuda:{own[0]}",
        )


@contextlib.contextmanager
def checking_copies(evaluation: Evaluation) -> Iterator[None]:
    """Check this thread's copies to the GPU, if an expression is running and CUDA has started."""
    if evaluation.purpose == context.SHOWING or not streams.used_devices():
        yield
    else:
        with _mode_class()(evaluation):
            yield


@functools.cache
def _mode_class() -> type:
    torch = loaded_torch()

    class CopyGuard(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __init__(self, evaluation: Evaluation) -> None:
            super().__init__()
            self._evaluation = evaluation

        def __torch_function__(
            self, function: Function, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            device = _copies_to(getattr(function, "__name__", ""), args, kwargs or {})
            if device is not None and torch.device(device).type == "cuda":
                require_usable(self._evaluation, torch.device(device))
            return function(*args, **(kwargs or {}))

    hidden_from_compiler(CopyGuard.__torch_function__, with_callees=False)
    return CopyGuard


def _copies_to(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return args[0].device if any(isinstance(i, (list, tuple)) for i in indices) else None
    if name not in _FROM_DATA:
        return None
    if kwargs.get("device") is not None:
        return kwargs["device"]
    return args[0].device if name == "new_tensor" else loaded_torch().get_default_device()
