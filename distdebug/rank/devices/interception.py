"""Passes every torch call through a handler, on every thread and in backward too."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from typing import Any

from distdebug.rank.core import backward
from distdebug.rank.core.patching import (
    Function,
    assign,
    hidden_from_compiler,
    loaded_torch,
    replace,
)
from distdebug.rank.devices import callers

Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]


def intercept(torch: Any, handler: Handler) -> None:
    class Devices(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Function, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(function, args, kwargs or {})

    def inside_mode(original: Function, *args: Any, **kwargs: Any) -> Any:
        if any(mode is ours for mode in torch.overrides._get_current_function_mode_stack()):
            return original(*args, **kwargs)
        with ours:
            return original(*args, **kwargs)

    def with_default_device(
        original: Function, context: Any, function: Function, *rest: Any, **named: Any
    ) -> Any:
        """Handle the default device here: its mode runs below ours, which never sees it."""
        call = dict(zip(("types", "args", "kwargs"), rest, strict=False), **named)
        kwargs = dict(call.get("kwargs") or {})
        if function in default_device._device_constructors() and kwargs.get("device") is None:
            return handler(function, call.get("args", ()), {**kwargs, "device": context.device})
        return original(context, function, *rest, **named)

    def entered_thread(original: Function, thread: threading.Thread) -> Any:
        with ours:
            return original(thread)

    ours = Devices()
    hidden_from_compiler(Devices.__torch_function__)
    default_device = importlib.import_module("torch.utils._device")
    replace(default_device.DeviceContext, "__torch_function__", with_default_device)
    # torch turns a mode off while it handles a call such as backward(), so turn ours on again.
    replace(torch.autograd, backward.ENGINE, inside_mode)
    replace(threading.Thread, "_bootstrap_inner", entered_thread)
    ours.__enter__()


def is_gpu(device: object) -> bool:
    """Whether `device` names a GPU, in any spelling: 1, "cuda", "cuda:1" or a torch.device."""
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (type(device) is loaded_torch().device and device.type == "cuda")  # type: ignore[attr-defined]


def index_of(device: Any) -> int | None:
    if isinstance(device, str):
        number = device.partition(":")[2]
        return int(number) if number else None
    return device if device is None or isinstance(device, int) else device.index


def stand_in_for(torch: Any, name: str, emulated: Function, by_default: bool = False) -> None:
    """Replace a C++ class, whose constructor cannot be patched. For a GPU, call `emulated`."""
    real = getattr(torch, name)

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            wants_gpu = is_gpu(device) or (device is None and by_default and callers.is_script())
            return (emulated if wants_gpu else real)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            if cls is stand_in:
                return isinstance(value, real)
            return bool(super().__instancecheck__(value))

    stand_in = Meta(name, (real,), {"__module__": real.__module__})
    assign(torch, **{name: stand_in})
