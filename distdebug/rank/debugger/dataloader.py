"""Warns of a breakpoint that only a DataLoader worker would reach. Workers are not debugged."""

from __future__ import annotations

from typing import Any

from distdebug.model.snapshot import short_place
from distdebug.rank.core import channel
from distdebug.rank.core.patching import PatchedCall, observe
from distdebug.rank.debugger import lifecycle as debugger
from distdebug.rank.status.reachable import reachable_code


def warn_of_missed_breakpoints(torch: Any) -> None:
    def start_workers(call: PatchedCall) -> None:
        if debugger.is_running():
            loader = call["loader"]
            _warn([loader.dataset, loader.collate_fn, loader.worker_init_fn])

    observe(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def _warn(roots: list[Any]) -> None:
    for code in reachable_code(roots):
        if marked := debugger.breakpoint_lines(code.co_filename):
            hit = marked & {line for _, _, line in code.co_lines()}
            if hit:
                channel.notice(
                    f"the breakpoint at {short_place(code.co_filename, min(hit))} is in code "
                    "that DataLoader workers run, and they do not stop; "
                    "num_workers=0 makes it stop",
                    topic="worker breakpoints",
                )
                return
