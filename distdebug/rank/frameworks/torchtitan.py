"""--cpu: turns off torchtitan's CUDA graphs, which it uses by default and --cpu cannot emulate."""

from __future__ import annotations

from typing import Any

from distdebug.model.rank_setup import RankSetup
from distdebug.rank.core import channel
from distdebug.rank.core.patching import PatchedCall, observe


def adapt(module: Any, setup: RankSetup) -> None:
    def build(call: PatchedCall) -> None:
        training = call["config"].training
        if not getattr(training, "disable_cuda_graphs", True):
            training.disable_cuda_graphs = True
            channel.notice("--cpu has no CUDA graphs, so sets torchtitan's disable_cuda_graphs")

    if setup.emulates_gpus:
        observe(module.Trainer, "__init__", build)
