"""Adapts to frameworks: one file for each, loaded once the script imports the framework."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from distdebug.rank.core import channel, import_hook

# Each file in this folder, and the framework's module whose import triggers it.
_TRIGGERS = {
    "accelerate": "accelerate.state",
    "colossalai": "colossalai.accelerator.cpu_accelerator",
    "ray": "ray",
    "torchtitan": "torchtitan.trainer",
    "transformers": "transformers.training_args",
}


def adapt_when_imported() -> None:
    for name, trigger in _TRIGGERS.items():
        import_hook.after_import(trigger, functools.partial(_adapt, name))


def _adapt(name: str, theirs: ModuleType) -> None:
    if channel.setup is not None:
        with channel.degrading(f"adapt to {name}"):
            importlib.import_module(f"{__name__}.{name}").adapt(theirs, channel.setup)
