"""--cpu: makes gloo's collectives accept what NCCL's do, and give the same results.

The patches are on ProcessGroup's methods, which torch.distributed's functions and FSDP call. Each
call still starts exactly one operation on every rank, so that hang reports can pair them up.
"""

from __future__ import annotations

import functools
from typing import Any

from distdebug.rank.core.patching import Function, c10d, loaded_torch, replace
from distdebug.rank.devices import reductions, works

FUNCTIONAL_MOVES = ("all_gather_into_tensor", "all_to_all_single", "broadcast")
_HEADER = 8  # the bytes in which a rank states how much it gives to an uneven all_gather


def emulate(torch: Any) -> None:
    group_class = c10d(torch).ProcessGroup
    # Several have two names, since torch 2.13 renamed them.
    methods: dict[tuple[str, ...], Function] = {
        ("allreduce", "allreduce_coalesced"): reductions.all_reduce,
        ("reduce",): reductions.reduce,
        ("reduce_scatter",): reductions.scatter_list,
        ("_reduce_scatter_base", "reduce_scatter_single"): reductions.scatter_whole,
        ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"): (
            reductions.scatter_whole
        ),
        ("allgather",): _gather_list,
        ("_allgather_base", "all_gather_single"): _gather_whole,
        ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"): _gather_whole,
        ("alltoall",): _exchange_lists,
        ("alltoall_base", "all_to_all_single"): _move,
        ("broadcast", "gather", "gather_single", "scatter", "allgather_coalesced"): _move,
    }
    for names, emulated in methods.items():
        for name in names:
            if hasattr(group_class, name):
                replace(group_class, name, functools.partial(_on_plain_tensors, emulated))


def _on_plain_tensors(
    emulated: Function, original: Function, group: Any, *args: Any, **kwargs: Any
) -> Any:
    """Leave a call alone if it is being traced, or has subclasses that handle it themselves."""
    torch = loaded_torch()
    tensors = list(works.flat(args))
    if not tensors or any(works.is_subclass(tensor) or tensor.is_meta for tensor in tensors):
        return original(group, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        return emulated(functools.partial(original, group), group, *args, **kwargs)


def movable(tensor: Any) -> Any:
    """A view of the tensor with a dtype that gloo can carry, which float8 is not."""
    return tensor.detach().view(loaded_torch().uint8) if works.is_float8(tensor) else tensor


def _move(start: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    return start(*works.mapped(movable, args), **kwargs)


def _gather_whole(
    start: Function, group: Any, whole: Any, part: Any, *args: Any, **kwargs: Any
) -> Any:
    return _move(start, group, *works.mapped(works.flattened, [whole, part]), *args, **kwargs)


def _gather_list(
    start: Function, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """gloo needs tensors of one shape, so pad the others to one length."""
    torch = loaded_torch()
    parts, (own, *others) = list(works.flat(outputs)), list(works.flat(inputs))
    is_wrong = others or len(parts) != group.size() or any(p.dtype != own.dtype for p in parts)
    if is_wrong or all(part.shape == own.shape for part in parts):
        return _move(start, group, outputs, inputs, *args, **kwargs)
    if own.numel() != parts[group.rank()].numel():
        raise ValueError(
            f"all_gather was given a tensor of shape {list(own.shape)}, but this rank's place in "
            f"the list has shape {list(parts[group.rank()].shape)}"
        )
    longest = max(part.numel() for part in parts)
    # With equal sizes there is no header, since other ranks may have equal shapes too.
    is_even = all(part.numel() == longest for part in parts)
    header = 0 if is_even else max(_HEADER // own.element_size(), 1)
    carrier = torch.uint8 if own.element_size() == 1 and not is_even else movable(own).dtype
    sent = own.new_zeros(header + longest, dtype=carrier)
    sent[header : header + own.numel()] = own.detach().view(carrier).flatten()
    if header:
        sent[:header].view(torch.int64)[0] = own.numel()
    else:
        sent = sent.view(parts[0].shape)
    with torch.inference_mode(False):  # older versions of gloo cannot write to inference tensors
        received = [torch.empty_like(sent) for _ in parts]

    def unpack() -> None:
        for rank, (part, padded) in enumerate(zip(parts, received, strict=True)):
            given = int(padded[:header].view(torch.int64)[0]) if header else longest
            if given != part.numel():
                raise ValueError(
                    f"all_gather expected {part.numel()} elements from the group's rank {rank}, "
                    f"which gave {given}"
                )
            works.write(part, padded.view(-1)[header : header + given].view(part.dtype))

    tensors = (received, sent) if isinstance(inputs, torch.Tensor) else ([received], [sent])
    return works.then(start(*tensors, *args, **kwargs), unpack, parts, args, kwargs)


def _exchange_lists(
    start: Function, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Join each list into one tensor, even if it is even here: another rank's may not be."""
    torch = loaded_torch()
    dtypes = {tensor.dtype for tensor in (*outputs, *inputs)}
    if len(dtypes) > 1 or not len(outputs) == len(inputs) == group.size():
        return start(outputs, inputs, *args, **kwargs)
    sent = torch.cat([movable(part).detach().flatten() for part in inputs])
    sizes = [[part.numel() for part in parts] for parts in (outputs, inputs)]
    received = sent.new_empty(sum(sizes[0]))

    def unpack() -> None:
        for part, values in zip(outputs, received.split(sizes[0]), strict=True):
            works.write(part, values.view(part.dtype))

    work = group.alltoall_base(received, sent, *sizes, *args, **kwargs)
    return works.then(work, unpack, outputs, args, kwargs)


def functional(operator: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Call one of FUNCTIONAL_MOVES. C++ starts these, past the patches on ProcessGroup."""
    is_functional = "c10d_functional" in str(operator)
    if not is_functional or not works.is_float8(tensor) or works.is_subclass(tensor):
        return operator(tensor, *args, **kwargs)
    return operator(movable(tensor), *args, **kwargs).view(tensor.dtype)
