"""Decides which callers see the emulated GPUs, and which see the real devices.

The script sees the emulated GPUs. Libraries see the real devices, so that they take their own paths
for the CPU. Lightning counts as the script, since it would refuse `accelerator="gpu"`.
"""

from __future__ import annotations

import itertools
import sys

from distdebug.model import user_code
from distdebug.rank.core import frames

_LIKE_THE_SCRIPT = ("lightning", "lightning_fabric", "pytorch_lightning")
# Functions that only forward a call, so are skipped in the search for the caller.
_FORWARDERS = ("__torch_function__", "handle_torch_function")
_MODULE_MOVES = ("convert", "_apply", "to")
# Functions in which torch means the host by "cpu", and may free the original tensor afterwards.
_OFFLOADS = ("to_cpu", "_iterate_state_dict")


def is_script() -> bool:
    for frame in frames.outward(sys._getframe(1)):
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        moves_module = code.co_name in _MODULE_MOVES and user_code.is_library(code.co_filename)
        if not (frames.is_ours(code.co_filename) or code.co_name in _FORWARDERS or moves_module):
            # A script that is run with -m may be installed, so its package counts as the script.
            main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
            is_trusted = package in (*_LIKE_THE_SCRIPT, "__main__", main.partition(".")[0])
            return is_trusted or not (user_code.is_library(code.co_filename) or package == "torch")
    return False


def is_offloading() -> bool:
    theirs = (
        f for f in frames.outward(sys._getframe(1)) if not frames.is_ours(f.f_code.co_filename)
    )
    return any(frame.f_code.co_name in _OFFLOADS for frame in itertools.islice(theirs, 2))
