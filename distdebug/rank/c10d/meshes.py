"""Knows the named dimensions of the script's DeviceMeshes and of Megatron, and describes groups."""

from __future__ import annotations

import sys
from typing import Any

from distdebug.model import meshes
from distdebug.model.ranks import name_ranks
from distdebug.rank.c10d import groups
from distdebug.rank.core import channel, identity
from distdebug.rank.core.patching import Around, PatchedCall, loaded_torch, observe
from distdebug.rank.core.unobserved import unobserved

_MEGATRON_DIMENSIONS = {
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
    "etp": "_EXPERT_TENSOR_PARALLEL_GROUP",
}

# Each mesh's dimensions, by their names. No mesh is kept, since it would keep its groups alive.
_meshes: dict[tuple[str, ...], dict[str, tuple[int, ...]]] = {}


def follow(torch: Any) -> None:
    def note_mesh(call: PatchedCall) -> Around:
        yield
        mesh = call.args[0]
        names = tuple(mesh.mesh_dim_names or ())
        # A script may slice its mesh in every forward, so a slice is read only the first time.
        if names and (names not in _meshes or call.kwargs.get("_init_backend", True)):
            _meshes.pop(names, None)
            _meshes[names] = _dimensions_of(mesh)

    def note_end(call: PatchedCall) -> None:
        if groups.means_all(call["group"]):
            _meshes.clear()

    observe(torch.distributed.device_mesh.DeviceMesh, "__init__", note_mesh)
    observe(torch.distributed, "destroy_process_group", note_end)


def dimensions() -> dict[str, tuple[int, ...]]:
    """Every named dimension. Those of the mesh that cuts the job most finely come first."""
    named = ((name, megatron_members(name)) for name in _MEGATRON_DIMENSIONS)
    found = {name: members for name, members in named if members}
    newest_first = reversed(list(_meshes.values()))
    for mesh in sorted(newest_first, key=lambda m: -sum(len(ranks) > 1 for ranks in m.values())):
        found.update({name: members for name, members in mesh.items() if name not in found})
    return found


def coordinates() -> str:
    if (setup := channel.setup) is None:
        return ""
    own = {name: members for name, members in dimensions().items() if setup.rank in members}
    return meshes.name_coordinates(meshes.coordinates(setup.rank, own, setup.world_size))


def index_along(dimension: str) -> int:
    members = dimensions().get(dimension, ())
    return members.index(identity.rank()) if identity.rank() in members else 0


def megatron_members(dimension: str) -> tuple[int, ...] | None:
    group = _megatron_state().get(_MEGATRON_DIMENSIONS[dimension])
    return groups.members(group) if is_group(group) else None


def is_group(value: object) -> bool:
    return issubclass(type(value), classes()[:1])


def is_group_or_mesh(kind: type) -> bool:
    return issubclass(kind, classes())


def members(value: Any) -> tuple[int, ...] | None:
    """The global ranks of a group or a mesh, in its own order."""
    return groups.members(value) if is_group(value) else tuple(_ranks(value).flatten().tolist())


def describe(value: Any) -> str:
    """Describe a ProcessGroup or a DeviceMesh in one line."""
    if not is_group(value):
        return _describe_mesh(value)
    if value not in groups.world().pg_group_ranks:
        return "ProcessGroup, destroyed or unknown to torch.distributed"
    own = groups.members(value) or ()
    parts = [f"ProcessGroup {_backend(value)}", _in_order(own), f"name {groups.name_of(value)!r}"]
    if value is groups.world().default_pg:
        parts.append("the default group")
    if names := [name for name, ranks in dimensions().items() if ranks == own and len(own) > 1]:
        parts.append(f"mesh dimension {' or '.join(names)}")
    if names := [name for name, group in _megatron_state().items() if group is value]:
        parts.append(f"Megatron's {names[0].strip('_').lower()}")
    return ", ".join(parts)


def _describe_mesh(mesh: Any) -> str:
    ranks, names = _ranks(mesh), mesh.mesh_dim_names
    sizes = map("{}={}".format, names, ranks.shape) if names else map(str, ranks.shape)
    text = f"DeviceMesh ({', '.join(sizes)}) {mesh.device_type}"
    known = groups.by_name()
    # The names of a mesh's groups moved from `_dim_group_infos` in torch 2.8.
    own = vars(mesh).get("_dim_group_names") or [
        i[2] for i in vars(mesh).get("_dim_group_infos", ())
    ]
    backends = dict.fromkeys(_backend(known[name]) for name in own if name in known)
    parts = [text, *backends, _in_order(tuple(ranks.flatten().tolist()))]
    if names and (place := _dimensions_of(mesh)):
        indices = {name: along.index(identity.rank()) for name, along in place.items()}
        parts.append(f"this rank is at {meshes.name_coordinates(indices)}")
    return ", ".join(parts)


def _dimensions_of(mesh: Any) -> dict[str, tuple[int, ...]]:
    with unobserved():
        ranks = mesh.mesh
        return {
            name: tuple(ranks[(*place[:axis], slice(None), *place[axis + 1 :])].tolist())
            for place in (ranks == identity.rank()).nonzero().tolist()[:1]
            for axis, name in enumerate(mesh.mesh_dim_names)
        }


def _ranks(mesh: Any) -> Any:
    with unobserved():
        return mesh.mesh


def _backend(group: Any) -> str:
    return str(groups.world().pg_map[group][0])


def _in_order(ranks: tuple[int, ...]) -> str:
    return name_ranks(ranks) if list(ranks) == sorted(ranks) else f"ranks {list(ranks)}"


def _megatron_state() -> dict[str, Any]:
    return dict(getattr(sys.modules.get("megatron.core.parallel_state"), "__dict__", {}))


def classes() -> tuple[type, ...]:
    group = getattr(getattr(loaded_torch(), "distributed", None), "ProcessGroup", None)
    mesh = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    return (group, mesh) if group and mesh else ()
