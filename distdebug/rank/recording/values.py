"""Reads which part of a tensor a rank has, and where a framework keeps a parameter's values."""

from __future__ import annotations

import math
from typing import Any

from distdebug.model.sharding import Sharding, length
from distdebug.rank.tensors import examine, shard_formats

DTENSOR, MARKS = "DTensor", "marks"


def placement(tensor: Any, local: Any, parameter: Any = None) -> dict[str, Any] | None:
    """The fields of an Entry that say which part this is. None if the parts cannot be joined.

    `parameter` is the one whose marks apply to a tensor that is no DTensor.
    """
    is_dtensor = shard_formats.is_dtensor(tensor)
    if not is_dtensor and (parameter is None or shard_formats.is_dtensor(parameter)):
        return {}
    sharding = shard_formats.sharding_of(tensor if is_dtensor else parameter)
    if sharding is None:
        return {}
    reductions = {each.reduction for each in sharding.placements}
    if sharding.rank not in sharding.ranks or not reductions <= {"", "sum", "avg"}:
        return None
    region = sharding.region(sharding.rank)
    if local.numel() and tuple(map(length, region)) != tuple(local.shape):
        return {}  # the script has made the DTensor from parts of unequal sizes
    return {
        "sharded_by": DTENSOR if is_dtensor else MARKS,
        "mesh": sharding.ranks,
        "whole_shape": sharding.shape,
        "region": region,
        **_replica_and_weight(sharding),
    }


def _replica_and_weight(sharding: Sharding) -> dict[str, Any]:
    place, axes = sharding.coordinates[sharding.rank], list(enumerate(sharding.placements))
    averaged = (sharding.mesh_shape[axis] for axis, each in axes if each.reduction == "avg")
    replica = tuple(place[axis] for axis, each in axes if each.dim is None and not each.reduction)
    return {"replica": replica, "weight": 1 / math.prod(averaged)}


def trained_values(parameter: Any) -> Any:
    """The tensor that the optimizer updates: Megatron's master weight, or else the parameter."""
    master = vars(parameter).get("main_param")
    if examine.is_tensor(master) and master.shape == parameter.shape:
        return master
    if shard_formats.is_zero3(parameter):
        return shard_formats.local_part(parameter, shard_formats.sharding_of(parameter))
    return parameter


def gradient(parameter: Any) -> Any:
    """Megatron accumulates gradients in `main_grad`."""
    own = vars(parameter).get("main_grad")
    return own if examine.is_tensor(own) else examine.gradient(parameter)
