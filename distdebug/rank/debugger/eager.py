"""Runs torch.compile'd code eagerly, since compiled code silently skips breakpoints."""

from __future__ import annotations

from typing import Any

from distdebug.rank.core import channel
from distdebug.rank.core.patching import PatchedCall, observe


def force(torch: Any) -> None:
    forced = False

    def before_compile(_: PatchedCall) -> None:
        nonlocal forced
        if not forced:
            forced = True
            _switch_off(torch)
            channel.notice(
                "torch.compile runs eagerly on all ranks, so that breakpoints hit and --cpu "
                "sees every call; --keep-compile turns that off"
                if channel.setup and channel.setup.emulates_gpus
                else "torch.compile runs eagerly on all ranks, so that breakpoints hit; "
                "--keep-compile turns that off"
            )

    # torch.compile is still called, so modules keep their wrapper and checkpoints `_orig_mod` keys.
    observe(torch, "compile", before_compile)


def _switch_off(torch: Any) -> None:
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:  # before torch 2.6
        torch._dynamo.config.disable = True
