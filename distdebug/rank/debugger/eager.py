"""Runs torch.compile'd code eagerly: compiled code passes breakpoints in silence."""

from __future__ import annotations

from typing import Any

from distdebug.rank.core import channel
from distdebug.rank.core.patching import Function, wrap


def force(torch: Any) -> None:
    forced = False

    def compile_eagerly(original: Function, *args: Any, **kwargs: Any) -> Any:
        nonlocal forced
        if not forced:
            forced = True
            with channel.degrading("run torch.compile eagerly"):
                _switch_off(torch)
                channel.notice(
                    "torch.compile runs eagerly on all ranks, so that breakpoints hit and --cpu "
                    "sees every call; --keep-compile turns that off"
                    if channel.setup and channel.setup.emulates_gpus
                    else "torch.compile runs eagerly on all ranks, so that breakpoints hit; "
                    "--keep-compile turns that off"
                )
        # Still called, so that modules keep their wrapper and checkpoints their `_orig_mod` keys.
        return original(*args, **kwargs)

    wrap(torch, "compile", compile_eagerly)


def _switch_off(torch: Any) -> None:
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:  # before torch 2.6
        torch._dynamo.config.disable = True
