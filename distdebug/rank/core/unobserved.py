"""Hides distdebug's own tensor operations from the script."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from distdebug.rank.core.patching import loaded_torch


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our reads from the program's modes, subclasses, autograd and autocast."""
    if (torch := loaded_torch()) is None:
        yield
        return
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
