"""Reads the names, members and backends of process groups from torch's private state."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from distdebug.model import counters
from distdebug.model.hang_evidence import Record
from distdebug.model.messages.from_rank import FormedGroup, UsesTorch
from distdebug.rank.core import channel
from distdebug.rank.core.patching import PatchedCall, loaded_torch, observe, weak_table

_COLLECTIVE_METHODS = ("all", "_allgather", "barrier", "broadcast", "gather", "scatter")
_REDUCING_METHODS = ("reduce", "_reduce_scatter")

is_followed = False
has_full_group = False
_ever_joined = False
# Members of destroyed groups, by id: a `finally` may destroy a group before its error is reported.
_destroyed: dict[int, tuple[int, ...] | None] = {}
_gpu_backends: weakref.WeakKeyDictionary[Any, GpuBackend | None] = weak_table()


class GpuBackend:
    """A group's NCCL backend and its capabilities. Holds only a weak reference to the group."""

    def __init__(self, group: Any, backend: Any) -> None:
        self._group = weakref.ref(group)
        self.backend = backend
        self.name = str(group.group_name)
        self.rank: int = group.rank()
        self.counter = counters.of_group(self.name, on_gpu=True)
        self.has_hooks = hasattr(group, "register_post_hook")
        kind = type(backend).__name__
        self.has_flight_recorder = kind == "ProcessGroupNCCL"
        self.is_nccl2 = kind in ("ProcessGroupNCCL2", "ProcessGroupNCCLLazy")

    @functools.cached_property
    def constant(self) -> Record:
        """The Record fields that all of this backend's collectives share."""
        return Record("a collective", group=self.name, members=members(self._group()), on_gpu=True)

    def sequence_number(self) -> int:
        return int(self.backend._get_sequence_number_for_group())


def follow(torch: Any) -> None:
    global is_followed

    def destroy(_: PatchedCall) -> None:
        _destroyed.update({id(group): members(group) for group in world().pg_group_ranks})

    python_side = torch.distributed.distributed_c10d
    observe(python_side, "_update_default_pg", lambda call: _note_default(call["pg"]))
    observe(torch.distributed, "destroy_process_group", destroy)
    is_followed = True
    channel.send(UsesTorch())
    _note_default(world().default_pg)  # a worker may join after it has made its group


def _note_default(group: Any) -> None:
    global _ever_joined, has_full_group
    if group is not None:
        _ever_joined = True
        if channel.setup is not None and group.size() >= channel.setup.world_size:
            has_full_group = True
            channel.send(FormedGroup())


def collective_methods(group_class: type) -> list[str]:
    return [m for m in vars(group_class) if m.startswith(_COLLECTIVE_METHODS + _REDUCING_METHODS)]


@functools.cache
def usual_name(method: str) -> str:
    name = method.strip("_").removesuffix("_base").replace("alltoall", "all_to_all")
    return name.replace("allreduce", "all_reduce").replace("allgather", "all_gather")


def has_left() -> bool:
    return _ever_joined and not loaded_torch().distributed.is_initialized()


def by_name() -> dict[str, Any]:
    names = list(world().pg_names.items()) if is_followed else []
    return {str(name): group for group, name in names}


def members(group: Any) -> tuple[int, ...] | None:
    """The group's global ranks, in the group's order."""
    if ranks := world().pg_group_ranks.get(group):
        return tuple(sorted(ranks, key=ranks.get))
    return _destroyed.get(id(group))


def name_of(group: Any) -> str:
    return str(world().pg_names.get(group, ""))


def gpu_backend(group: Any) -> GpuBackend | None:
    """The group's NCCL backend, if any. gloo is not one, since it blocks even on a GPU."""
    try:
        return _gpu_backends[group]
    except KeyError:
        nccl = backends(group, "NCCL")
        return _gpu_backends.setdefault(group, GpuBackend(group, nccl[0]) if nccl else None)


def gpu_backends() -> list[GpuBackend]:
    return list(filter(None, map(gpu_backend, by_name().values())))


def has_cpu_backend(group: Any) -> bool:
    return gpu_backend(group) is None or any(each.type == "cpu" for each in group._device_types)


def sequence_number(group: Any, on_gpu: bool) -> int | None:
    """The count of the group's CPU or GPU backend. gloo and NCCL each keep their own."""
    nccl = gpu_backend(group)
    try:
        if on_gpu:
            return nccl.sequence_number() if nccl else None
        owner = group if nccl is None else group._get_backend(loaded_torch().device("cpu"))
        return int(owner._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # not every backend counts
        return None


def backends(group: Any, kind: str) -> list[Any]:
    """The group's backends whose class has `kind` in its name, without torch's debug wrapper."""
    outer = [group._get_backend(device) for device in getattr(group, "_device_types", ())]
    inner = [getattr(backend, "wrapped_pg", backend) for backend in outer]
    return [backend for backend in inner if kind in type(backend).__name__]


def world() -> Any:
    return loaded_torch().distributed.distributed_c10d._world


def means_all(chosen: Any) -> bool:
    """Whether destroy_process_group, given this argument, destroys every group."""
    return chosen is None or chosen is world().default_pg
