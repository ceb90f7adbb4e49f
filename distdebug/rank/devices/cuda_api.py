"""--cpu: emulates torch.cuda, torch.accelerator and autocast, and refuses what needs a GPU."""

from __future__ import annotations

import abc
import contextlib
import os
import sys
import types
from collections import Counter
from typing import Any, NoReturn

from distdebug.rank.core import identity, import_hook
from distdebug.rank.core.patching import Function, assign, change_argument, replace
from distdebug.rank.devices import callers, device_tags, streams
from distdebug.rank.devices.interception import is_gpu, stand_in_for

NAME = "CPU (emulating a GPU)"
_CAPABILITY = (8, 0)
_TENSOR_TYPES = (
    "BFloat16",
    "Bool",
    "Byte",
    "Char",
    "Double",
    "Float",
    "Half",
    "Int",
    "Long",
    "Short",
)
_IDLE = (
    "synchronize",
    "init",
    "empty_cache",
    "ipc_collect",
    "set_sync_debug_mode",
    "_record_memory_history",
    "set_per_process_memory_fraction",
)


class _Memory:
    """Memory statistics of the emulated GPU's tensors. The peak is sampled only at queries."""

    peak = 0

    def now(self, device: object = None) -> int:
        held = device_tags.bytes_held()
        self.peak = max(self.peak, held)
        return held

    def most(self, device: object = None) -> int:
        return max(self.now(), self.peak)

    def reset(self, device: object = None) -> None:
        self.peak = 0

    def free_and_total(self, device: object = None) -> tuple[int, int]:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return total - self.now(), total

    def statistics(self, device: object = None) -> Counter[str]:
        sizes = {"current": self.now(), "peak": self.most()}
        kinds = ("allocated", "reserved", "active")
        return Counter({f"{k}_bytes.all.{when}": n for k in kinds for when, n in sizes.items()})


def emulate(torch: Any) -> None:
    memory = _Memory()
    shared = {
        **dict.fromkeys(_IDLE, _nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), memory.now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), memory.most),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), memory.reset),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), memory.free_and_total),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), streams.set_device),
        **dict.fromkeys(
            ("current_device", "current_device_index", "current_device_idx"), device_tags.current
        ),
        "memory_stats": memory.statistics,
        "reset_accumulated_memory_stats": _nothing,
        "memory_summary": lambda *_, **__: f"{NAME}: {memory.now()} bytes in tensors",
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "device_index": streams.DeviceScope,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_name": lambda device=None: NAME,
        "get_device_properties": lambda device=None: _properties(memory.free_and_total()[1]),
    }
    accelerator = getattr(torch, "accelerator", None)
    for module in filter(None, (torch.cuda, torch.cuda.memory, accelerator)):
        for name in shared.keys() & vars(module).keys():
            # torch's own code uses an accelerator if it finds one, so must go on finding none.
            _emulate_function(module, name, shared[name], for_all=module is not accelerator)
        _emulate_function(module, "is_available", lambda: True)
        _emulate_function(module, "device_count", identity.gpu_count)
    _emulate_function(accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    _emulate_function(torch.cuda, "is_initialized", lambda: True)
    _emulate_function(torch.distributed, "is_nccl_available", lambda: True)
    assign(
        torch.cuda,
        Stream=streams.Stream,
        Event=streams.Event,
        device=streams.DeviceScope,
        device_of=lambda tensor: streams.DeviceScope(device_tags.gpu_of(tensor)),
        get_device_capability=lambda device=None: _CAPABILITY,
        **{f"{kind}Tensor": _tensor_type(torch, kind) for kind in _TENSOR_TYPES},
    )
    assign(torch.cuda.streams, Stream=streams.Stream, Event=streams.Event)
    for name in ("Stream", "Event"):  # old versions of dynamo require these base classes
        base = getattr(sys.modules.get("torch._streambase"), f"_{name}Base", None)
        if isinstance(base, abc.ABCMeta):
            base.register(getattr(streams, name))
    assign(torch.cuda.profiler, start=_nothing, stop=_nothing)
    assign(torch.Tensor, record_stream=_nothing)
    assign(torch.cuda.nvtx, **dict.fromkeys(("range_push", "range_pop", "mark"), _nothing))
    stand_in_for(torch, "Generator", lambda *_, **__: torch._C.Generator())
    stand_in_for(torch, "Stream", streams.Stream, by_default=True)
    stand_in_for(torch, "Event", streams.Event, by_default=True)
    _autocast_on_cpu(torch)
    _refuse_kernels(torch)
    replace(torch.serialization, "default_restore_location", _restore)


def _nothing(*args: object, **kwargs: object) -> None:
    """Do nothing: the emulated GPU has no queue, cache or profiler."""


def _emulate_function(module: Any, name: str, emulated: Any, for_all: bool = False) -> None:
    def choose(original: Function, *args: Any, **kwargs: Any) -> Any:
        return (emulated if for_all or callers.is_script() else original)(*args, **kwargs)

    if hasattr(module, name):
        replace(module, name, choose)


def _properties(memory: int) -> types.SimpleNamespace:
    major, minor = _CAPABILITY
    return types.SimpleNamespace(
        name=NAME,
        gcnArchName=NAME,  # inductor reads this if torch is not built for CUDA
        major=major,
        minor=minor,
        total_memory=memory,
        multi_processor_count=os.cpu_count(),
    )


def _tensor_type(torch: Any, kind: str) -> type:
    host = getattr(torch, f"{kind}Tensor")

    class Meta(type):
        emulates, dtype = f"torch.cuda.{kind}Tensor", host.dtype

        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return host(*args).cuda(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, host) and device_tags.gpu_of(value) is not None

    return Meta(f"{kind}Tensor", (), {})


def _autocast_on_cpu(torch: Any) -> None:
    def enter(
        original: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **named: Any
    ) -> None:
        if is_gpu(device_type):
            is_on = torch.is_autocast_enabled("cpu")
            dtype = dtype or (torch.get_autocast_dtype("cpu") if is_on else torch.float16)
        # The CPU's kernels can autocast to float32, as routers do, but its constructor refuses to.
        is_widening = is_gpu(device_type) and dtype == torch.float32
        original(
            self, _on_cpu(device_type), torch.bfloat16 if is_widening else dtype, *args, **named
        )
        if is_widening:
            self.fast_dtype = dtype

    def ask(original: Function, device_type: str = "cuda") -> Any:
        return original(_on_cpu(device_type))

    replace(torch.autocast, "__init__", enter)
    replace(torch, "is_autocast_enabled", ask)
    replace(torch, "get_autocast_dtype", ask)
    assign(torch, get_autocast_gpu_dtype=torch.get_autocast_dtype)
    for module in (torch.amp, torch.amp.autocast_mode):
        for name in ("custom_fwd", "custom_bwd"):
            change_argument(module, name, "device_type", _on_cpu)
    replace(torch.amp.GradScaler, "__init__", _scale_on_cpu)


def _scale_on_cpu(
    original: Function, self: Any, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    original(self, _on_cpu(device), *args, **kwargs)


def _on_cpu(device: Any) -> Any:
    return "cpu" if is_gpu(device) else device


def _restore(original: Function, storage: Any, location: str) -> Any:
    if not is_gpu(location):
        return original(storage, location)
    device_tags.put_on(storage, int(location.partition(":")[2] or device_tags.current()))
    return storage


def _refuse_kernels(torch: Any) -> None:
    def refusal(what: str) -> Function:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f"distdebug --cpu cannot emulate {what}; it needs a real GPU")

        return refuse

    refuse_kernel = refusal("a custom CUDA kernel")

    def refuse_cuda_sources(sources: Any) -> Any:
        names = [sources] if isinstance(sources, str) else sources or []
        return refuse_kernel() if any(str(n).endswith(".cu") for n in names) else sources

    def in_extensions(module: Any) -> None:
        change_argument(module, "load", "sources", refuse_cuda_sources)
        change_argument(module, "load_inline", "cuda_sources", lambda c: c and refuse_kernel())

    def in_triton(jit: Any) -> None:
        assign(jit.JITFunction, run=refusal("a Triton kernel (try TRITON_INTERPRET=1)"))

    for name in ("CUDAGraph", "graph"):
        assign(getattr(torch.cuda, name), __new__=refusal("a CUDA graph"))
    import_hook.after_import("torch.utils.cpp_extension", in_extensions)
    import_hook.after_import("triton.runtime.jit", in_triton)
