"""Who is told of GPUs that are not there.

The script is. Libraries are told the truth, so that they take their own paths for the CPU; but
Lightning only does as the script says, and would refuse `accelerator="gpu"`.
"""

from __future__ import annotations

import sys

from distdebug.rank import frames

_LIKE_THE_SCRIPT = ("lightning", "lightning_fabric", "pytorch_lightning")
# These only pass a call on.
_GO_BETWEENS = ("__torch_function__", "handle_torch_function")
_MODULE_MOVES = ("convert", "_apply", "to")


def is_script() -> bool:
    for frame in frames.outward(sys._getframe(1)):
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        moves_module = package == "torch" and code.co_name in _MODULE_MOVES
        if not (frames.is_ours(code.co_filename) or code.co_name in _GO_BETWEENS or moves_module):
            # A script that is run with -m may be installed, and its package is its own.
            main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
            is_trusted = package in (*_LIKE_THE_SCRIPT, "__main__", main.partition(".")[0])
            return is_trusted or not (frames.is_library(code.co_filename) or package == "torch")
    return False
