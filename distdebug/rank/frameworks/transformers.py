"""--cpu: turns off the Trainer's GPU-only options, which it would refuse without a GPU."""

from __future__ import annotations

from typing import Any

from distdebug.model.rank_setup import RankSetup
from distdebug.rank.core.patching import PatchedCall, observe


def adapt(module: Any, setup: RankSetup) -> None:
    def check(call: PatchedCall) -> None:
        arguments = call["self"]
        arguments.use_cpu, arguments.tf32 = True, None
        if arguments.ddp_backend == "nccl":
            arguments.ddp_backend = "gloo"

    if setup.emulates_gpus:
        observe(module.TrainingArguments, "__post_init__", check)
