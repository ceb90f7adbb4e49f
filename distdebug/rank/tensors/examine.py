"""Reads a tensor's dtype, shape and sharding, and its local data if that is safe to read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distdebug.model.leaves import PENDING
from distdebug.model.sharding import Sharding
from distdebug.rank.core import channel
from distdebug.rank.core.patching import loaded_torch, short_name
from distdebug.rank.tensors import on_host, readiness, shard_formats

_READABLE_DEVICES = ("cpu", "cuda", "xpu", "mps")
_MAX_DEPTH = 3
_MAX_ITEMS = 64


@dataclass
class Examined:
    """What is known about a tensor: its metadata, its sharding, and its data or why it has none."""

    kind: str  # the class, or empty for a plain tensor
    dtype: str
    shape: list[int] | None  # the global shape; None if the tensor is ragged
    device: str
    requires_grad: bool
    sharding: Sharding | None = None
    sharded_by: str = ""  # the framework that sharded it, if `sharding` is not known
    local_shape: list[int] | None = None
    data: Any = None  # a plain, detached tensor
    unread: str = ""  # why there is no data
    encoding: str = ""  # how the data is stored, if not as a dense block of values
    indices: Any = None  # a sparse tensor's index tensors

    @property
    def type_and_shape(self) -> str:
        return f"{self.dtype}{self.shape if self.shape is not None else '[ragged]'}"


def is_tensor(value: object) -> bool:
    return issubclass(type(value), getattr(loaded_torch(), "Tensor", ()))


def examine(tensor: Any, owner: Any = None, read: bool = True) -> Examined:
    """Describe a tensor. Call this inside `unobserved`.

    For a gradient or an optimizer's state, `owner` is the parameter whose sharding it shares.
    """
    name = type(tensor).__name__
    found = Examined(
        kind="" if name == "Tensor" else name,
        dtype=short_name(tensor.dtype),
        shape=_shape(tensor),
        device=str(tensor.device),
        requires_grad=tensor.requires_grad,
    )
    is_own = owner is None or shard_formats.is_dtensor(tensor) or shard_formats.is_zero3(owner)
    marked = tensor if is_own else owner
    with channel.degrading("read how a tensor is sharded"):
        found.sharding = shard_formats.sharding_of(marked)
    if found.sharding is not None:
        found.shape = list(found.sharding.whole_shape)
    else:
        is_dtensor = shard_formats.is_dtensor(tensor)
        found.sharded_by = "DTensor" if is_dtensor else shard_formats.sharded_by(marked)
    local = shard_formats.local_part(tensor, found.sharding)
    found.local_shape = _shape(local)
    if read:
        try:
            found.data = _data(local, found)
        except _Unread as reason:
            found.unread = str(reason)
        except (RuntimeError, NotImplementedError) as error:
            found.unread = cannot_read(error)
    return found


def cannot_read(error: Exception) -> str:
    return f"not read ({str(error).strip().partition(chr(10))[0][:80]})"


def tensors_in(value: Any, label: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Each tensor in nested tuples, lists and dicts, with its label extended by its place."""
    if is_tensor(value):
        yield label, value
    elif depth and isinstance(value, (list, tuple, dict)):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value[:_MAX_ITEMS])
        for place, item in items:
            yield from tensors_in(item, f"{label} {place}", depth - 1)


def local_values(tensor: Any) -> Any:
    """This rank's values as a dense tensor, or None. This waits for a collective's result."""
    local = tensor._local_tensor if shard_formats.is_dtensor(tensor) else tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        # As the script's own wait would: gloo's last copy must not count as an in-place change.
        with loaded_torch()._C._AutoDispatchBelowADInplaceOrView():
            local = loaded_torch().ops._c10d_functional.wait_tensor(local.elem)
    is_dense = local.layout is loaded_torch().strided and not (local.is_nested or local.is_meta)
    if (
        not is_dense
        or local.is_quantized
        or local._is_zerotensor()
        or is_wrapper(local)
        or is_freed(local)
    ):
        return None
    return local


def gradient(tensor: Any) -> Any:
    """Return `.grad`, or None for a tensor that keeps none, where reading it would warn."""
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


class _Unread(Exception):
    """The tensor's data cannot be read safely. The message is the reason that the user sees."""


def _shape(tensor: Any) -> list[int] | None:
    try:
        return None if tensor.is_nested else [int(size) for size in tensor.shape]
    except RuntimeError:
        return None


def _data(tensor: Any, found: Examined) -> Any:
    torch = loaded_torch()
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        found.encoding = "inside torch.func, with any batch dimensions"
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = _arrived(tensor)
    if tensor.is_nested:
        raise _Unread("nested; index it to see its parts")
    if is_wrapper(tensor):
        raise _Unread("not read: reading would run the subclass's own code")
    if tensor.device.type not in _READABLE_DEVICES:
        raise _Unread("no data" if tensor.is_meta else "not read on this kind of device")
    if readiness.stream_is_busy(tensor.device):
        raise _Unread(f"{PENDING} (the GPU is busy)")
    if tensor.layout != torch.strided:
        return _sparse_values(tensor.detach(), found)
    if is_freed(tensor):
        raise _Unread("its storage is freed")
    if tensor.is_quantized:
        found.encoding = "quantized"
    return tensor.detach()


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor is of a subclass with its own __torch_dispatch__."""
    core = loaded_torch()._C
    return bool(core._dispatch_keys(tensor).has(core.DispatchKey.Python))


def _arrived(pending: Any) -> Any:
    """Return the result inside an AsyncCollectiveTensor, or raise _Unread if it is pending."""
    if pending.completed:
        return pending.elem
    if not readiness.results_have_arrived(pending.elem.device):
        raise _Unread(f"{PENDING} (the result of a collective that may not have finished)")
    # The wait returns at once. It is needed since gloo copies some results out only in a wait.
    try:
        loaded_torch().ops._c10d_functional.wait_tensor(pending.elem)
    except RuntimeError as error:
        _restore_failure(pending.elem, error)
        raise
    return pending.elem


def _restore_failure(result: Any, error: RuntimeError) -> None:
    """Register a failed Work again: our wait consumed an error that the program must still get."""
    distributed = loaded_torch()._C._distributed_c10d

    def fail(self: object, timeout: object = None) -> bool:
        raise error

    _failed_works.append(type("FailedWork", (distributed.Work,), {"wait": fail})())
    distributed._register_work(result, _failed_works[-1])


_failed_works: list[Any] = []  # C++ does not keep a Work's Python object alive


def _sparse_values(tensor: Any, found: Examined) -> Any:
    layout = short_name(tensor.layout)
    if not layout.startswith("sparse"):
        raise _Unread(f"not read in the {layout} layout")
    if layout == "sparse_coo":
        values, found.indices = tensor._values(), [tensor._indices()]
    elif layout in ("sparse_csr", "sparse_bsr"):
        values, found.indices = tensor.values(), [tensor.crow_indices(), tensor.col_indices()]
    else:
        values, found.indices = tensor.values(), [tensor.ccol_indices(), tensor.row_indices()]
    found.encoding = f"{layout}, {values.numel()} stored values"
    return values


def is_freed(tensor: Any) -> bool:
    """Whether the storage is freed, as FSDP does while it keeps the shape. A read could crash."""
    torch = loaded_torch()
    is_wrapped = is_wrapper(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if is_wrapped or not is_dense or tensor.device.type not in _READABLE_DEVICES:
        return False
    if not tensor.numel():
        return False
    end = tensor.storage_offset() + on_host.span_of(tensor)
    storage = tensor.untyped_storage()
    return bool(storage.nbytes() < end * tensor.element_size() or not storage.data_ptr())
