"""Tracks which tensors are on an emulated GPU. The tag is on the storage, so views share it."""

from __future__ import annotations

import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from distdebug.rank.core.patching import Function, loaded_torch

_MARK = "_distdebug_gpu"
_marked: weakref.WeakSet[Any] = weakref.WeakSet()
_here = threading.local()


def current() -> int:
    return int(getattr(_here, "index", 0))


def set_current(index: int) -> None:
    _here.index = index


def holder(tensor: Any) -> Any:
    with loaded_torch()._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # sparse, or inside torch.func
            return tensor


def gpu_of(tensor: Any) -> int | None:
    # An untagged DTensor counts as on the GPU: torch moves it to its mesh's device, which is the
    # CPU.
    unless_marked = current() if type(tensor).__name__ == "DTensor" else None
    return getattr(holder(tensor), _MARK, unless_marked)


def put_on(storage: Any, index: int | None) -> None:
    setattr(storage, _MARK, index)
    if index is not None and isinstance(storage, loaded_torch().UntypedStorage):
        _marked.add(storage)


def send_with_tensors(torch: Any) -> None:
    """Keep the tag of a tensor that multiprocessing sends to another process."""
    plain = torch.multiprocessing.reductions.reduce_storage

    def reduce(storage: Any) -> Any:
        index = getattr(storage, _MARK, None)
        return plain(storage) if index is None else (_rebuild, (index, *plain(storage)))

    ForkingPickler.register(torch.UntypedStorage, reduce)


def _rebuild(index: int, rebuild: Function, args: tuple[Any, ...]) -> Any:
    torch, storage = loaded_torch(), rebuild(*args)
    # In torch 2.4, a tensor's storage is another Python object than the one that was rebuilt.
    view = torch.empty(0, dtype=torch.uint8, device="cpu")
    put_on(holder(view.set_(getattr(storage, "_untyped_storage", storage))), index)
    return storage


def bytes_held() -> int:
    return sum(storage.nbytes() for storage in list(_marked))
