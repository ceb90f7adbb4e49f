"""--cpu: runs a script that is written for CUDA and NCCL on the CPU and gloo."""

from __future__ import annotations

import importlib
from typing import Any

from distdebug.rank.core import channel, import_hook
from distdebug.rank.core.patching import Function, assign, change_argument, replace
from distdebug.rank.devices import (
    callers,
    collectives,
    cuda_api,
    device_tags,
    dtensor_randomness,
    kernels,
    randomness,
    tensor_calls,
)
from distdebug.rank.devices.interception import intercept, is_gpu


def emulate(torch: Any) -> None:
    cuda_api.emulate(torch)
    randomness.emulate(torch)
    dtensor_randomness.emulate(torch)
    kernels.emulate(torch)
    collectives.emulate(torch)
    _distribute_on_cpu(torch)
    device_tags.send_with_tensors(torch)
    import_hook.after_import("torch._dynamo.output_graph", _trace_on_cpu)
    intercept(torch, tensor_calls.handle)


def _trace_on_cpu(graphs: Any) -> None:
    """Remap devices as the compiler records calls: it hides torch.cond's branches from our mode."""

    def record(
        original: Function,
        tracer: Any,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        *rest: Any,
        **named: Any,
    ) -> Any:
        # A move to the GPU becomes no move, since one to the CPU would drop the tensor's tag.
        is_move = kind == "call_method" and target in ("to", "cuda")
        if is_move and target == "cuda":
            target, args, kwargs = "to", args[:1], {}
        elif is_move and is_gpu(args[1] if len(args) > 1 else kwargs.get("device")):
            args = (args[0], *args[2:])
            kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        elif is_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        return original(tracer, kind, target, args, kwargs, *rest, **named)

    with channel.degrading("emulate CUDA in compiled code"):
        replace(graphs.SubgraphTracer, "create_proxy", record)


def _distribute_on_cpu(torch: Any) -> None:
    def dropped(_: object) -> None:
        return None

    def on_gloo(backend: Any) -> Any:
        return "gloo" if "nccl" in str(backend).lower() or "cuda" in str(backend) else backend

    def join(original: Function, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(on_gloo(backend or "gloo"), *args, **kwargs)

    def mesh_on_cpu(device_type: str) -> str:
        return "cpu" if is_gpu(device_type) else device_type

    def in_fsdp(fsdp: Any) -> None:
        def build(original: Function, *args: Any, **kwargs: Any) -> None:
            original(*args, **{**kwargs, "device_id": torch.device("cpu")})

        replace(fsdp.FullyShardedDataParallel, "__init__", build)

    for module in (torch.distributed, torch.distributed.distributed_c10d):
        replace(module, "init_process_group", join)
        change_argument(module, "new_group", "backend", on_gloo)
        for name in ("init_process_group", "new_group"):
            change_argument(module, name, "device_id", dropped)
            change_argument(module, name, "pg_options", dropped)
        change_argument(module, "barrier", "device_ids", dropped)
    meshes = importlib.import_module("torch.distributed.device_mesh")
    change_argument(meshes.DeviceMesh, "__init__", "device_type", mesh_on_cpu)
    parallel = torch.nn.parallel.DistributedDataParallel
    change_argument(parallel, "__init__", "device_ids", dropped)
    change_argument(parallel, "__init__", "output_device", dropped)
    # This method only rejects the CPU.
    assign(parallel, _passing_sync_batchnorm_handle=lambda *_: None)
    replace(torch.nn.SyncBatchNorm, "forward", _normalize_across_ranks(torch))
    import_hook.after_import("torch.distributed.fsdp", in_fsdp)
    import_hook.after_import("torch.distributed.tensor._api", _move_dtensors)


def _on_gpu(tensor: Any) -> Any:
    index = device_tags.gpu_of(tensor)
    return tensor_calls.move(tensor, device_tags.current() if index is None else index)


def _move_dtensors(api: Any) -> None:
    def distribute(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if device_tags.gpu_of(tensor) is None and tensor.is_leaf and not tensor.is_meta:
            tensor = _on_gpu(tensor.detach()).requires_grad_(tensor.requires_grad)
        return original(tensor, *args, **kwargs)

    def from_local(local_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        must_move = callers.is_script() and not local_tensor.is_meta
        return plain_from_local(
            _on_gpu(local_tensor) if must_move else local_tensor, *args, **kwargs
        )

    def unwrap(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        device_tags.put_on(device_tags.holder(result), device_tags.gpu_of(tensor))
        return result

    replace(api, "distribute_tensor", distribute)
    plain_from_local = api.DTensor.from_local
    assign(api.DTensor, from_local=staticmethod(from_local))
    replace(api.DTensor, "to_local", unwrap)
    replace(api.DTensor, "full_tensor", unwrap)


def _normalize_across_ranks(torch: Any) -> Function:
    """A SyncBatchNorm.forward for the CPU, since torch has those kernels only for GPUs."""

    class Summed(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, values: Any, group: Any) -> Any:
            context.group, total = group, values.clone()
            torch.distributed.all_reduce(total, group=group)
            return total

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return Summed.apply(gradient.contiguous(), context.group), None

    def forward(original: Function, layer: Any, batch: Any) -> Any:
        distributed, group = torch.distributed, layer.process_group
        if not (
            layer.training
            and distributed.is_initialized()
            and distributed.get_world_size(group) > 1
        ):
            return original(layer, batch)
        values = batch.transpose(0, 1).flatten(1).double()
        own = [
            values.sum(1),
            values.square().sum(1),
            values.new_full((len(values),), values.shape[1]),
        ]
        total, squares, count = Summed.apply(torch.stack(own), group)
        mean = total / count
        variance = squares / count - mean.square()
        if layer.track_running_stats:
            layer.num_batches_tracked += 1
            weight = (
                layer.momentum
                if layer.momentum is not None
                else 1 / layer.num_batches_tracked.item()
            )
            with torch.no_grad():
                for kept, new in (
                    (layer.running_mean, mean),
                    (layer.running_var, variance * count / (count - 1)),
                ):
                    kept.lerp_(new.to(kept.dtype), weight)
        result = (batch.movedim(1, -1) - mean) / (variance + layer.eps).sqrt()
        result = result * layer.weight + layer.bias if layer.affine else result
        return result.movedim(-1, 1).to(batch.dtype)

    return forward
