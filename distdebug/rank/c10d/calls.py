"""Describes a call of a torch communication operator, from the dispatcher's arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distdebug.model.calls import Call
from distdebug.rank.c10d import groups
from distdebug.rank.core import channel
from distdebug.rank.core.patching import c10d, loaded_torch, short_name

# Each operator's usual name, and the argument whose shapes are the same on every rank.
COLLECTIVES = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),  # the inputs may be uneven
    "allgather_coalesced_": ("all_gather_coalesced", "output_lists"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", "inputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", "outputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather_single", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all_single", "input"),
    "barrier": ("barrier", ""),
}
NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_TRANSFERS = ("send", "recv", "isend", "irecv", "batch_p2p")
_SHAPES_SHOWN = 3

_has_warned_of_reduce_op = False


def read(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Describe a call. None if it does not communicate, or torch.distributed lacks its group."""
    schema = operator._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False), **kwargs)
    group = _group(given.get("process_group", given.get("group_name")))
    members = groups.members(group) if group is not None else None
    if not members:
        return None
    own_name = schema.name.partition("::")[2]
    name, sized_by = COLLECTIVES.get(own_name) or (
        own_name.strip("_"),
        "inputs" if "inputs" in given else "input",
    )
    if name.startswith(_TRANSFERS):
        peers = given.get("peer_list") or [given[key] for key in ("src", "dst") if key in given]
        return Call(name, "", tuple(members[peer] for peer in peers) or members)
    tensors = list(_flat(given.get(sized_by, [])))
    root: Any = given.get("root_rank", given.get("src"))
    call = Call(
        name,
        groups.name_of(group),
        members,
        dtype="/".join(sorted({short_name(t.dtype) for t in tensors})),
        reduce_op=_reduce_op(given.get("reduce_op")),
        root=members[root] if root in range(len(members)) else root,
    )
    if "all_to_all" in name or "alltoall" in name:
        return call._replace(**_splits(given, len(members)))
    return call._replace(shapes=_shapes(tensors))


def _group(given: Any) -> Any:
    torch = loaded_torch()
    if isinstance(given, str):
        return c10d(torch)._resolve_process_group(given)
    return c10d(torch).ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def _flat(nested: Any) -> Iterator[Any]:
    if isinstance(nested, (list, tuple)):
        for item in nested:
            yield from _flat(item)
    else:
        yield nested


def _shapes(tensors: list[Any]) -> str:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(shapes) > 1 and len(set(shapes)) == 1:
        return f"{list(shapes[0])} x {len(shapes)}"
    shown = " ".join(str(list(shape)) for shape in shapes[:_SHAPES_SHOWN])
    hidden = shapes[_SHAPES_SHOWN:]
    # The hash of a tuple of integers is the same in every process.
    return f"{shown} and {len(hidden)} more #{hash(tuple(hidden)):x}" if hidden else shown


def _reduce_op(given: Any) -> str:
    global _has_warned_of_reduce_op
    if given is None or isinstance(given, str):
        return (given or "").upper()
    if not given._has_method("op"):
        if channel.setup and channel.setup.check_collectives and not _has_warned_of_reduce_op:
            _has_warned_of_reduce_op = True
            channel.notice("warning: this torch is too old for reduce ops to be compared")
        return ""
    return str(c10d(loaded_torch()).ReduceOp.RedOpType(given.op()).name)


def _splits(given: dict[str, Any], size: int) -> dict[str, Any]:
    def elements(side: str) -> tuple[int, ...]:
        if f"{side}_tensors" in given:
            return tuple(tensor.numel() for tensor in given[f"{side}_tensors"])
        tensor, rows = given.get(side), given.get(f"{side}_split_sizes")
        if tensor is None or not tensor.dim():
            return ()
        row = tensor.shape[1:].numel()
        return tuple(count * row for count in rows or [tensor.shape[0] // size] * size)

    sends, receives = elements("input"), elements("output")
    return {"sends": sends, "receives": receives} if len(sends) == len(receives) == size else {}
