"""Computes on the CPU what an expression asks of a GPU that is waiting for another rank.

While a collective is unfinished on some other stream, the current stream can still copy. But the
first launch of a kernel can wait for every stream, and would freeze the rank. So values are copied
to the host, and results are copied back.
"""

from __future__ import annotations

from typing import Any

from distdebug.rank.core.patching import loaded_torch

MAX_BYTES = 256 << 20


class CannotCopy(RuntimeError):
    """The operation cannot be done through a copy on the CPU. The message says why."""


def span_of(tensor: Any) -> int:
    """How many elements of its storage a tensor covers, the gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in steps) + 1 if tensor.numel() else 0


def copy(tensor: Any) -> Any:
    """Copy a GPU tensor to the CPU without launching a kernel.

    `.cpu()` launches one for a non-contiguous tensor, so the gaps between elements are copied too.
    """
    span = span_of(tensor)
    if span * tensor.element_size() > MAX_BYTES:
        raise CannotCopy(f"pending: over {MAX_BYTES >> 20} MiB, while a collective is unfinished")
    return tensor.as_strided([span], [1]).cpu().as_strided(tensor.shape, tensor.stride())


def launches_no_kernel(operator: Any) -> bool:
    """Whether the operator only allocates memory, or changes a view of it."""
    name = operator._schema.name.partition("::")[2]
    changes_view = loaded_torch().Tag.inplace_view in operator.tags
    return bool(operator.is_view or changes_view or name.startswith(("empty", "new_empty", "set_")))


def run(operator: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
    """Run a torch operator on CPU copies of its arguments, and move its results to `device`."""
    torch = loaded_torch()
    originals: dict[int, Any] = {}  # GPU tensors, by the id of their CPU copies

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            copied = copy(value)
            originals[id(copied)] = value
            return copied
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        return value.to(device) if isinstance(value, torch.Tensor) else value

    tree_map = torch.utils._pytree.tree_map
    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    arguments = operator._schema.arguments
    given = {
        **{a.name: value for a, value in zip(arguments, host_args, strict=False)},
        **host_kwargs,
    }
    written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    changed = [each for each in torch.utils._pytree.tree_leaves(written) if id(each) in originals]
    if not all(each.is_contiguous() for each in changed):
        raise CannotCopy(
            "pending: a tensor with gaps cannot change while a collective is unfinished"
        )
    results = operator(*host_args, **host_kwargs)
    if any(each.shape != originals[id(each)].shape for each in changed):
        raise CannotCopy("pending: a tensor cannot be resized while a collective is unfinished")
    for each in changed:
        originals[id(each)].copy_(each)
    return results if operator._schema.is_mutable and not changed else tree_map(to_device, results)
