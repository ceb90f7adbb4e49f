"""--cpu: lifts torch's limits on the CPU's kernels, and names --cpu as the cause of the rest."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

from distdebug.rank.core import channel, frames, import_hook
from distdebug.rank.core.patching import Function, assign, loaded_torch, replace

_CAPTURABLE_ON = "_get_capturable_supported_devices"
# What torch says when the CPU lacks an operator, or lacks it for a type that mainly GPUs use.
_NO_KERNEL = re.compile(
    r"Could not run '.*' with arguments from the '\w*CPU' backend"
    r"|does not have a kernel registered for cpu"
    r"|(not implemented for|[Uu]nsupported dtype) '?(Half|BFloat16|ComplexHalf|Float[48]_)"
    r"|(not (yet )?(supported|implemented|available)|unsupported|not support).* (on|for) (the )?CPU"
    r"|only (\w+ ){1,2}(on|for) (CUDA|GPU)",
    re.IGNORECASE,
)


def emulate(torch: Any) -> None:
    import_hook.after_import("torch.nn.attention.flex_attention", _train_flex_attention)
    for name, module in list(sys.modules.items()):  # each optimizer has imported the function
        if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE_ON):
            replace(module, _CAPTURABLE_ON, _with_cpu)


def _with_cpu(original: Function, *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), "cpu"]


def _train_flex_attention(module: Any) -> None:
    """Only the compiled kernel is limited on the CPU, but torch's checks stop the eager one too."""

    def validate(query: Any, key: Any, value: Any) -> None:
        is_training = query.requires_grad or key.requires_grad or value.requires_grad
        if is_training and loaded_torch().compiler.is_dynamo_compiling():
            # Unless it needs a full graph, the compiler now leaves this call to run eagerly.
            raise NotImplementedError(
                "distdebug --cpu cannot emulate FlexAttention's backward under --keep-compile"
            )

    def options(original: Function, query: Any, key: Any, value: Any, *rest: Any) -> Any:
        if loaded_torch().compiler.is_dynamo_compiling():
            return original(query, key, value, *rest)
        return original(*(part.to("meta") for part in (query, key, value)), *rest)

    with channel.degrading("emulate FlexAttention's backward"):
        assign(module, _validate_device=validate)
        replace(module, "_apply_kernel_options", options)


def histogram(function: Function, values: Any, *args: Any, **kwargs: Any) -> Any:
    """histc, which takes integers only on a GPU. Routers count their experts' tokens with it."""
    if values.is_floating_point() or kwargs.get("out") is not None:
        return function(values, *args, **kwargs)
    return function(values.double(), *args, **kwargs).to(values.dtype)


def explain(error: Exception) -> None:
    """Reword an error from a call on the emulated GPU, if it says that the CPU lacks a kernel."""
    text = error.args[0] if len(error.args) == 1 else None
    if isinstance(text, str) and "distdebug --cpu" not in text:
        first_line = text.partition("\n")[0]
        if _NO_KERNEL.search(first_line) and not _is_raised_by_script(error):
            error.args = (f"distdebug --cpu cannot emulate this, for lack of a CPU kernel: {text}",)


def _is_raised_by_script(error: Exception) -> bool:
    """Calls such as backward() run the script's own code, which may use the same words."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frames.is_users(frame)
