"""--share-gpus: device numbers wrap round, and the script sees one GPU for each rank."""

from __future__ import annotations

import functools
import os
from typing import Any

from distdebug.rank.core import channel, identity, import_hook
from distdebug.rank.core.patching import (
    Around,
    Function,
    PatchedCall,
    assign,
    change_argument,
    observe,
    replace,
)
from distdebug.rank.devices import callers
from distdebug.rank.devices.interception import index_of, intercept, is_gpu, stand_in_for

_NCCL_WITH_SWITCH = (2, 30)  # the first version with NCCL_MULTI_RANK_GPU_ENABLE
_RANKS_WITH_SWITCH = 2  # per GPU: NCCL's manual warns of hangs with more


def share(torch: Any, gpus: int) -> None:
    def wrapped(device: Any) -> Any:
        if isinstance(device, list):
            return list(map(wrapped, device))
        if not is_gpu(device) or (index := index_of(device)) is None or index < gpus:
            return device
        return index % gpus if isinstance(device, int) else torch.device("cuda", index % gpus)

    def handle(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("to", "cuda") and len(args) > 1:
            args = (args[0], wrapped(args[1]), *args[2:])
        elif name == "_parse_to" and args:
            args = (wrapped(args[0]), *args[1:])
        elif name == "type":
            args = tuple(map(_real_type, args))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": wrapped(kwargs["device"])}
        result = function(*args, **kwargs)
        # Remap a new torch.device too, so that it equals the device of tensors moved to it.
        return wrapped(result) if function is torch.device else result

    def count(original: Function) -> int:
        return max(original(), identity.gpu_count()) if callers.is_script() else int(original())

    def construct(kind: type, device: Any, *args: Any, **kwargs: Any) -> Any:
        return kind(wrapped(device), *args, **kwargs)

    intercept(torch, handle)
    accelerator = getattr(torch, "accelerator", None)
    memory = getattr(accelerator, "memory", None)
    for module in (torch.cuda, torch.cuda.memory, accelerator, memory):
        change_argument(module, "_get_device_index", "device", wrapped)
    for name in ("get_rng_state", "set_rng_state"):
        change_argument(torch.cuda, name, "device", wrapped)
    change_argument(torch.cuda.Stream, "__new__", "device", wrapped)
    change_argument(torch.UntypedStorage, "__new__", "device", wrapped, ("cls",))
    _wrap_generators(torch)
    _wrap_tensor_types(torch, wrapped)
    change_argument(getattr(accelerator, "device_index", None), "__init__", "device", wrapped)
    for name in ("Generator", "Stream", "Event"):
        stand_in_for(torch, name, functools.partial(construct, getattr(torch, name)))
    for module in filter(None, (torch.cuda, accelerator)):
        replace(module, "device_count", count)
    change_argument(
        torch.serialization, "default_restore_location", "location", lambda at: str(wrapped(at))
    )
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        change_argument(module, "init_process_group", "device_id", wrapped)
        change_argument(module, "new_group", "device_id", wrapped)
        change_argument(module, "barrier", "device_ids", wrapped)
    parallel = torch.nn.parallel.DistributedDataParallel
    change_argument(parallel, "__init__", "device_ids", wrapped)
    change_argument(parallel, "__init__", "output_device", wrapped)
    import_hook.after_import(
        "torch.distributed.fsdp",
        lambda fsdp: change_argument(
            fsdp.FullyShardedDataParallel, "__init__", "device_id", wrapped
        ),
    )

    def new_group(call: PatchedCall) -> None:
        if not torch.distributed.is_initialized():  # a spawned child learns its rank only now
            os.environ.update(nccl_variables(version, gpus, call["group_rank"], call["group_size"]))

    version = _nccl_version(torch)
    if identity.world_size() > 1:
        os.environ.update(nccl_variables(version, gpus, identity.rank(), identity.world_size()))
    else:
        observe(torch.distributed.distributed_c10d, "_new_process_group_helper", new_group)


class _Generators(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index % len(self) if type(index) is int and self else index)


def _wrap_generators(torch: Any) -> None:
    """Make torch.cuda.default_generators wrap round too, once CUDA's start has filled it in."""

    def start_cuda(_: PatchedCall) -> Around:
        yield
        assign(torch.cuda, default_generators=_Generators(torch.cuda.default_generators))

    if hasattr(torch._C, "_cuda_init"):
        observe(torch._C, "_cuda_init", start_cuda)


class _TensorType(type):
    """A proxy for torch.cuda.FloatTensor or its like, which cannot be patched or subclassed."""

    real: Any
    wrapped: Function

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = cls.wrapped(kwargs["device"])
        return cls.real(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


def _real_type(value: Any) -> Any:
    return value.real if isinstance(value, _TensorType) else value


def _wrap_tensor_types(torch: Any, wrapped: Function) -> None:
    for name, real in list(vars(torch.cuda).items()):
        if isinstance(real, type(torch.FloatTensor)):
            fields = {"real": real, "wrapped": staticmethod(wrapped), "__module__": "torch.cuda"}
            assign(torch.cuda, **{name: _TensorType(name, (), fields)})
    change_argument(torch._C, "_set_default_tensor_type", "t", _real_type, ("t",))


def nccl_variables(version: tuple[int, ...], gpus: int, rank: int, size: int) -> dict[str, str]:
    """The variables that let ranks share a GPU, which NCCL refuses if their host ids are equal."""
    if version >= _NCCL_WITH_SWITCH and size <= _RANKS_WITH_SWITCH * gpus:
        # NVLS fails on a shared GPU.
        return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    # With different host ids, NCCL connects the ranks over a network, so restrict that to sockets.
    run_id = os.environ.get("DISTDEBUG_RUN_ID", "")
    return {
        "NCCL_HOSTID": f"distdebug-{run_id}-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }


def _nccl_version(torch: Any) -> tuple[int, ...]:
    if torch.distributed.is_nccl_available():
        with channel.degrading("read NCCL's version"):
            return tuple(torch.cuda.nccl.version()[:2])
    return ()
