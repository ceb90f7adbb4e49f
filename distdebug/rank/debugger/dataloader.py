"""Warns of a breakpoint that only a DataLoader worker would reach. Workers are not debugged."""

from __future__ import annotations

from typing import Any

from distdebug.rank.core import channel
from distdebug.rank.core.patching import PatchedCall, observe
from distdebug.rank.debugger import lifecycle as debugger


def warn_of_missed_breakpoints(torch: Any) -> None:
    def start_workers(call: PatchedCall) -> None:
        if debugger.is_running():
            loader = call["loader"]
            _warn([loader.dataset, loader.collate_fn, loader.worker_init_fn])

    observe(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def _warn(roots: list[Any]) -> None:
    if place := debugger.breakpoint_in(roots):
        channel.notice(
            f"the breakpoint at {place} is in code that DataLoader workers run, and they do not "
            "stop; num_workers=0 makes it stop",
            topic="worker breakpoints",
        )
