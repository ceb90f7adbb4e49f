"""Reads the marks by which torch and other frameworks record how a tensor is sharded."""

from __future__ import annotations

import math
from typing import Any

from distdebug.model.leaves import GATHERED
from distdebug.model.sharding import Placement, Sharding, length
from distdebug.rank.c10d import groups, meshes
from distdebug.rank.core import identity
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.tensors import declared

# Attributes that mark a tensor as a shard, for when `sharding_of` cannot tell which one it is.
_MARKS = {
    "shard_fn": "ColossalAI",
    "is_moe_tensor": "ColossalAI",
    "tensor_model_parallel": "Megatron",
    "ds_tensor": "DeepSpeed ZeRO-3",
}


def is_dtensor(tensor: Any) -> bool:
    return any(kind.__name__ == "DTensor" for kind in type(tensor).__mro__)


def has_mark(tensor: Any) -> bool:
    """Whether a tensor that is no DTensor holds only a part of its values."""
    if (sharding := sharding_of(tensor)) is not None:
        return sharding.is_sharded or sharding.is_partial
    return bool(sharded_by(tensor))


def is_zero3(tensor: Any) -> bool:
    return vars(tensor).get("ds_tensor") is not None


def local_part(tensor: Any, sharding: Sharding | None) -> Any:
    """The plain tensor that has this rank's values."""
    if is_dtensor(tensor):
        return tensor._local_tensor
    if sharding is not None and sharding.unflattened is not None:  # ZeRO-3 pads the last parts
        return tensor.ds_tensor[: length(sharding.region(sharding.rank)[0])]
    return tensor


def stage_of(parameter: Any) -> str:
    """What tells a parameter from others of its name: its pipeline stage, and Megatron's expert."""
    expert = meshes.index_along("ep") if _is_experts(parameter) else 0
    return f"{meshes.index_along('pp')} {expert}"


def is_master(tensor: Any, is_beside_named: bool) -> bool:
    """Whether an optimizer's tensor that no module holds is a master weight or a flat buffer.

    Otherwise it is a parameter of the script's own, such as a temperature. `is_beside_named` means
    that the optimizer also has parameters which a module does hold.
    """
    is_parameter = isinstance(tensor, loaded_torch().nn.Parameter)
    return not (is_parameter or (is_beside_named and tensor.requires_grad))


def sharded_by(tensor: Any) -> str:
    """Name the framework that has sharded a plain tensor without saying how, or return ""."""
    marks = vars(tensor)
    if whole := marks.get("_unpadded_unsharded_size"):  # FSDP1's flat parameter
        return "FSDP" if tensor.numel() < whole.numel() else ""
    if marks.get("_fsdp_flattened") and tensor.dim() == 1:  # when gathered, it is no longer flat
        return "FSDP"
    found = (name for mark, name in _MARKS.items() if marks.get(mark, False) is not False)
    return next(found, "")


def fsdp_shards(module: Any) -> dict[int, str]:
    """Map the id of each FSDP1 parameter to this rank's shard, or to "" if it has the whole."""
    found = {}
    for wrapper in module.modules():
        handle: Any = vars(wrapper).get("_handle")
        if type(handle).__name__ == "FlatParamHandle":
            flat = handle.flat_param
            part = f"shard {handle.rank}" if sharded_by(flat) else ""
            found.update({id(parameter): part for parameter in (flat, *(flat._params or ()))})
    return found


def replicated_by_ddp(module: Any) -> set[int]:
    """The ids of the parameters that torch's DDP keeps equal on every rank of the job."""
    return {
        id(parameter)
        for wrapper in module.modules()
        if isinstance(wrapper, loaded_torch().nn.parallel.DistributedDataParallel)
        and wrapper.process_group.size() == identity.world_size()
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def sharding_of(tensor: Any) -> Sharding | None:
    if is_dtensor(tensor):
        return _of_dtensor(tensor._spec)
    if (sharding := declared.sharding_of(tensor)) is not None:
        return sharding
    if (layout := vars(tensor).get("dist_layout")) is not None:
        return _of_colossalai(layout)
    if is_zero3(tensor):
        return _of_zero3(tensor)
    return _of_megatron(tensor) if vars(tensor).get("tensor_model_parallel") else None


def _of_megatron(tensor: Any) -> Sharding | None:
    """The marks do not name a group. Megatron's layers use those of parallel_state by default."""
    name = "etp" if _is_experts(tensor) and meshes.megatron_members("etp") else "tp"
    members, shape = meshes.megatron_members(name), list(tensor.shape)
    dim, stride = (vars(tensor).get(f"partition_{mark}") for mark in ("dim", "stride"))
    if not members or dim is None or not declared.has_dim(shape, dim):
        return None
    shape[dim] *= len(members)
    placement = Placement(dim % len(shape), stride or 1)
    mesh = ((len(members),), members, identity.rank(), (name,))
    return Sharding(tuple(shape), (placement,), *mesh, source="by Megatron")


def _is_experts(tensor: Any) -> bool:
    return vars(tensor).get("allreduce") is False


def _of_zero3(tensor: Any) -> Sharding | None:
    """ZeRO-3 keeps a flat part in `ds_tensor`. The parameter itself is empty until it is used."""
    group = vars(tensor).get("ds_process_group") or groups.world().default_pg
    if not (members := groups.members(group) if group else None):
        return None
    shape, mesh = tuple(tensor.ds_shape), ((len(members),), members, identity.rank())
    if tensor.ds_status.name == "AVAILABLE":
        return Sharding(shape, (Placement(),), *mesh, source=GATHERED)
    flat = (math.prod(shape),)
    return Sharding(flat, (Placement(0),), *mesh, unflattened=shape, source="flattened by ZeRO-3")


def _of_dtensor(spec: Any) -> Sharding:
    shape, mesh = tuple(spec.shape), spec.mesh.mesh
    placements = tuple(_placement(placement, len(shape)) for placement in spec.placements)
    # torch 2.10 also sets shard_order for a strided shard, which only repeats its split factor.
    is_strided = any(placement.split_factor > 1 for placement in placements)
    order = () if is_strided else getattr(spec, "shard_order", None) or ()
    return Sharding(
        shape,
        placements,
        tuple(mesh.shape),
        tuple(mesh.flatten().tolist()),
        identity.rank(),
        tuple(spec.mesh.mesh_dim_names or ()),
        tuple(axis for entry in order for axis in entry.mesh_dims),
    )


def _placement(placement: Any, dimensions: int) -> Placement:
    if placement.is_replicate():
        return Placement()
    if not placement.is_partial():
        return Placement(placement.dim % dimensions, int(getattr(placement, "split_factor", 1)))
    if hasattr(placement, "mask_buffer"):
        return Placement(reduction="masked sum")
    if hasattr(placement, "norm_type"):
        return Placement(reduction=f"{float(placement.norm_type):g}-norm")
    return Placement(reduction=str(placement.reduce_op))


def _of_colossalai(layout: Any) -> Sharding:
    mesh, mesh_shape = layout.device_mesh, tuple(layout.device_mesh.shape)
    cuts = layout.sharding_spec.dim_partition_dict
    dims = {axis: dim % len(layout.global_shape) for dim, axes in cuts.items() for axis in axes}
    return Sharding(
        tuple(layout.global_shape),
        tuple(Placement(dims.get(axis)) for axis in range(len(mesh_shape))),
        mesh_shape,
        _colossalai_ranks(mesh, mesh_shape),
        identity.rank(),
        order=tuple(dims),
    )


def _colossalai_ranks(mesh: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if mesh.logical_mesh_id is not None:
        return tuple(mesh.logical_mesh_id.flatten().tolist())
    # A mesh that is made from process groups knows only this rank's group along each axis.
    rank, groups = identity.rank(), mesh._process_group_dict[identity.rank()]
    ranks = [rank]
    for axis in range(len(shape)):
        line = loaded_torch().distributed.get_process_group_ranks(groups[axis])
        ranks = [start + member - rank for start in ranks for member in line]
    if len(set(ranks)) != math.prod(shape):
        raise ValueError("the mesh's process groups do not form a grid")
    return tuple(ranks)
