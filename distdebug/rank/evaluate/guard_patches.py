"""Guards the ways to wait, communicate or crash that the dispatcher shows too late, or never."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from distdebug.model.calls import NEW_GROUP, Call
from distdebug.rank.c10d import groups, nccl_calls
from distdebug.rank.core import identity
from distdebug.rank.core.patching import Function, PatchedCall, Refusal, loaded_torch, observe
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.evaluate import context, gpu_guard, refusals
from distdebug.rank.evaluate.context import Evaluation
from distdebug.rank.tensors import examine, readiness

_RAW_READS = ("numpy", "tolist")
_MAY_READ_RAW = re.compile(r"numpy|tolist|array")


def watch() -> None:
    """Patch whichever of the guarded functions have been imported since the last call."""
    for entry in list(_unpatched):
        module, path, name, check = entry
        owner: Any = sys.modules.get(module)
        if owner and not getattr(owner.__spec__, "_initializing", False):
            _unpatched.remove(entry)
            for step in path:
                owner = getattr(owner, step)
            if hasattr(owner, name) or check not in _OF_GPU:  # a CPU build lacks some GPU functions
                observe(owner, name, functools.partial(_if_evaluating, check))


@contextlib.contextmanager
def checking_reads(evaluation: Evaluation) -> Iterator[None]:
    """Guard Tensor.numpy and Tensor.tolist, but only during an expression that may call them.

    The patches cannot stay, since torch.compile recognises these methods by identity.
    """
    is_needed = _MAY_READ_RAW.search(evaluation.source)
    kind = getattr(loaded_torch(), "Tensor", None) if is_needed else None
    names = [name for name in _RAW_READS if kind and name not in vars(kind)]
    for name in names:
        observe(kind, name, functools.partial(_if_evaluating, _raw_read))
    try:
        yield
    finally:
        for name in names:
            delattr(kind, name)


def _if_evaluating(check: Function, call: PatchedCall) -> None:
    if evaluation := context.current():
        try:
            check(evaluation, *call.args[:1])
        except Refusal:
            raise
        except Exception as error:  # going on unchecked could hang the job
            refusals.refuse(evaluation, f"cannot tell whether {call.patch.name} is safe: {error!r}")


def _raw_read(evaluation: Evaluation, tensor: Any) -> None:
    with unobserved():
        if examine.is_freed(tensor):
            refusals.refuse(evaluation, refusals.FREED)


def _wait(evaluation: Evaluation, awaited: Any) -> None:
    is_done = getattr(awaited, "is_completed", None) or awaited.done
    if evaluation.may_wait:
        return
    # On a GPU the wait would return at once, and leave the program's stream stuck behind a peer.
    if nccl_calls.is_held(awaited) and not readiness.soon(is_done):
        refusals.refuse_wait(evaluation)
    if evaluation.guard_number is None and not is_done():
        refusals.refuse_wait(evaluation)


def _new_group(evaluation: Evaluation, *_: object) -> None:
    refusals.permit(evaluation, Call(NEW_GROUP, NEW_GROUP, tuple(range(identity.world_size()))))


def _unshard(evaluation: Evaluation, module: Any) -> None:
    """Check FSDP1's all_gather early.

    FSDP1 allocates before it gathers, so after a later refusal it would take the unfilled memory
    for the weights.
    """
    group = module.process_group
    if module.sharding_strategy.name != "NO_SHARD" and (members := groups.members(group)):
        refusals.permit(evaluation, Call("FSDP's all_gather", groups.name_of(group), members))


_FSDP = "torch.distributed.fsdp"
_OF_GPU = (gpu_guard.check_device_wait, gpu_guard.check_stream_wait, gpu_guard.check_device_choice)
_DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
_unpatched: list[tuple[str, tuple[str, ...], str, Function]] = [
    ("torch._C._distributed_c10d", ("Work",), "wait", _wait),
    ("torch", ("_C", "Future"), "wait", _wait),
    *(("torch", ("_C",), name, gpu_guard.check_device_wait) for name in _DEVICE_WAITS),
    ("torch", ("_C",), "_accelerator_emptyCache", gpu_guard.check_device_wait),
    ("torch.cuda.streams", ("Stream",), "synchronize", gpu_guard.check_stream_wait),
    ("torch.cuda.streams", ("Event",), "synchronize", gpu_guard.check_stream_wait),
    ("torch.cuda.streams", ("Event",), "wait", gpu_guard.check_stream_wait),
    ("torch.cuda", (), "_exchange_device", gpu_guard.check_device_choice),
    ("torch", ("_C",), "_cuda_setDevice", gpu_guard.check_device_choice),
    # Each new group is named here first, from a counter that must stay equal on all ranks.
    ("torch.distributed.distributed_c10d", (), "_process_group_name", _new_group),
    (_FSDP, ("FullyShardedDataParallel",), "forward", _unshard),
    (_FSDP, ("_unshard_param_utils",), "_validate_unshard_params_args", _unshard),
]
