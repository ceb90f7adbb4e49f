"""--cpu: handles a torch call that names a GPU, or is given a tensor on an emulated one."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from distdebug.rank.core.patching import Function, loaded_torch
from distdebug.rank.devices import callers, collectives, device_tags, kernels, randomness
from distdebug.rank.devices.interception import index_of, is_gpu

_BACKWARD = ("backward", "grad")
_KEEP_THEIR_SOURCE = ("as_tensor", "asarray")
# CUDA's autocast runs these functions in float32. The CPU's does not, and would overflow float16.
_IN_FULL_PRECISION = re.compile(
    r"__(r?pow|rdiv|rtruediv)__|acos|asin|cosh|sinh|tan|erfinv|exp|expm1|log(|2|10|1p|sumexp)|pow"
    r"|square|rsqrt|reciprocal|(cum)?(sum|prod)|(|re|group_|layer_)norm|normalize|dist"
    r"|cosine_similarity|(log_)?softmax|softmin|softplus"
)


def handle(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    torch = loaded_torch()
    if torch.compiler.is_dynamo_compiling():  # graphs have no tags, and emulation.py remaps them
        return function(*args, **kwargs)
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return _attribute(function, args[0])
    if name in ("device", "_parse_to") and args and type(args[0]) is int:
        return function(torch.device("cuda", args[0]), *args[1:], **kwargs)
    if name in ("device", "_parse_to"):
        number = kwargs.get("device")
        return function(
            *args, **{**kwargs, "device": f"cuda:{number}"} if type(number) is int else kwargs
        )
    if name in _METHODS and args and isinstance(args[0], torch.Tensor):
        return _METHODS[name](function, *args, **kwargs)
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    given = list(_tensors([*args, *kwargs.values()]))
    device = kwargs.get("device")
    if is_gpu(device):
        index, kwargs = _index(device), {**kwargs, "device": "cpu"}
    elif device is not None and callers.is_script():
        index = None
    else:
        index = next((i for i in map(device_tags.gpu_of, given) if i is not None), None)
    if index is None:
        leaves_gpu = (
            name in _KEEP_THEIR_SOURCE and given and device_tags.gpu_of(given[0]) is not None
        )
        result = function(*args, **kwargs)
        return move(result, None, copy=True) if leaves_gpu else result
    result = _run_on_gpu(function, name, args, kwargs)
    if (
        name in _KEEP_THEIR_SOURCE
        and device is not None
        and (not given or device_tags.gpu_of(given[0]) != index)
    ):
        result = result.clone()
    old = [device_tags.holder(tensor) for tensor in given]
    for holder in map(device_tags.holder, _tensors([result])):
        if not any(holder is other for other in old):  # else a view, or a write such as copy_
            device_tags.put_on(holder, index)
    return result


def _run_on_gpu(
    function: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # Each call inside backward passes through the handler itself.
    is_random = name not in _BACKWARD and randomness.may_draw(function)
    if name == "scaled_dot_product_attention":
        function = _attention
    elif name == "histc" and args:
        function = functools.partial(kernels.histogram, function)
    elif name.removesuffix(".default") in collectives.FUNCTIONAL_MOVES and args:
        function = functools.partial(collectives.functional, function)
    elif loaded_torch().is_autocast_enabled("cpu") and _IN_FULL_PRECISION.fullmatch(name):
        args = tuple(_widened(arg) for arg in args)
    try:
        if not is_random:
            return function(*args, **kwargs)
        with randomness.on_gpu():
            return function(*args, **kwargs)
    except RuntimeError as error:
        kernels.explain(error)
        raise


def _index(device: Any) -> int:
    index = index_of(device)
    return device_tags.current() if index is None else index


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, loaded_torch().Tensor):
            yield value
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            yield from _tensors(value)


def _attribute(getter: Any, tensor: Any) -> Any:
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if name not in ("device", "is_cuda", "is_cpu", "grad") or value is None:
        return value
    if (index := device_tags.gpu_of(tensor)) is None:
        return value
    if name == "grad":  # C++ made the gradient, so it has no tag yet
        device_tags.put_on(device_tags.holder(value), index)
    elif callers.is_script() and not tensor.is_meta:
        return loaded_torch().device("cuda", index) if name == "device" else name == "is_cuda"
    return value


def move(tensor: Any, index: int | None, *args: Any, **kwargs: Any) -> Any:
    """Move a tensor to an emulated GPU, or for None to the host. Copies if the device changes."""
    options = dict(zip(("dtype", "non_blocking", "copy"), args, strict=False), **kwargs)
    options["copy"] = options.get("copy", False) or device_tags.gpu_of(tensor) != index
    moved = tensor.to("cpu", **options)
    if moved is not tensor:
        device_tags.put_on(device_tags.holder(moved), index)
    return moved


def _to(function: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    torch = loaded_torch()
    options = dict(kwargs)
    target, rest = (args[0], args[1:]) if args else (options.pop("device", None), ())
    if is_gpu(target):
        return move(tensor, _index(target), *rest, **options)
    if isinstance(target, torch.Tensor) and not target.is_meta:
        return move(tensor, device_tags.gpu_of(target), target.dtype, *rest, **options)
    if isinstance(target, (str, torch.device)) and str(target).startswith("cpu"):
        if callers.is_offloading():
            return move(tensor, None, *rest, **options).clone()
        if callers.is_script():  # to a library, "cpu" is where everything already is
            return move(tensor, None, *rest, **options)
    result = function(tensor, *args, **kwargs)
    if result is not tensor and not result.is_meta:
        device_tags.put_on(device_tags.holder(result), device_tags.gpu_of(tensor))
    return result


def _cuda(
    function: Function, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    return move(tensor, _index(device), **options)


def _type(function: Function, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "emulates", "")
    if name.startswith("torch.cuda."):
        return move(function(tensor, name.replace(".cuda", "")), device_tags.current())
    if dtype is None:
        is_there = device_tags.gpu_of(tensor) is not None and callers.is_script()
        return function(tensor).replace("torch.", "torch.cuda." if is_there else "torch.")
    result = function(tensor, dtype, *args, **kwargs)
    if not isinstance(dtype, loaded_torch().dtype) and callers.is_script():  # torch.FloatTensor
        return move(result, None)
    device_tags.put_on(device_tags.holder(result), device_tags.gpu_of(tensor))
    return result


def _get_device(function: Function, tensor: Any) -> Any:
    index = device_tags.gpu_of(tensor)
    return index if index is not None and callers.is_script() else function(tensor)


_METHODS: dict[str, Function] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": lambda function, tensor, **options: move(tensor, None, **options),
    "type_as": lambda function, tensor, other: _to(loaded_torch().Tensor.to, tensor, other),
    "type": _type,
    "get_device": _get_device,
    "pin_memory": lambda function, tensor, device=None: tensor.clone(),
}


def _widened(value: Any) -> Any:
    torch = loaded_torch()
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _attention(*args: Any, **kwargs: Any) -> Any:
    torch = loaded_torch()
    switches = torch.backends.cuda
    had_math = switches.math_sdp_enabled()
    switches.enable_math_sdp(True)  # the script may have asked for a kernel that only GPUs have
    try:
        if len(args) >= 3 and type(args[0]).__name__ == "DTensor":
            return _attention_on_shards(*args, **kwargs)
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
    finally:
        switches.enable_math_sdp(had_math)


def _attention_on_shards(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Run attention on local shards, since DTensor has no rule for the CPU's attention.

    That is correct for shards of batches or heads, which are independent.
    """
    attention = loaded_torch().nn.functional.scaled_dot_product_attention
    mesh, placements = query.device_mesh, query.placements
    is_independent = all(
        p.is_replicate() or (p.is_shard() and p.dim % query.dim() < query.dim() - 2)
        for p in placements
    )
    if not is_independent or any(type(item) is type(query) for item in (*args, *kwargs.values())):
        return attention(query, key, value, *args, **kwargs)
    parts = (part.redistribute(mesh, placements).to_local() for part in (query, key, value))
    shape = (*query.shape[:-1], value.shape[-1])
    stride = loaded_torch().empty(shape, device="meta").stride()
    local = attention(*parts, *args, **kwargs).contiguous()
    return query.from_local(
        local, mesh, placements, run_check=False, shape=loaded_torch().Size(shape), stride=stride
    )
