"""--cpu: the tensors of a collective, and the Work of one whose result needs a last step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from distdebug.rank.core.patching import Function, c10d, loaded_torch


def flat(nested: Any) -> Iterator[Any]:
    """The tensors in nested lists."""
    if isinstance(nested, loaded_torch().Tensor):
        yield nested
    elif isinstance(nested, (list, tuple)):
        for item in nested:
            yield from flat(item)


def mapped(change: Function, nested: Any) -> Any:
    if isinstance(nested, (list, tuple)):
        return [mapped(change, item) for item in nested]
    return change(nested) if isinstance(nested, loaded_torch().Tensor) else nested


def is_subclass(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not loaded_torch().Tensor.__torch_dispatch__


def is_float8(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.element_size() == 1)


def flattened(tensor: Any) -> Any:
    """NCCL takes a whole whose parts are stacked or concatenated, and gloo only the latter."""
    return tensor.detach().view(-1) if tensor.is_contiguous() else tensor


def write(target: Any, values: Any) -> None:
    """Write as a collective does: unseen by autograd, and into inference tensors too."""
    with loaded_torch().inference_mode():
        target.data.copy_(values.view(target.shape))


def then(
    work: Any, finish: Callable[[], None], results: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A Work that also runs `finish`. `args` and `kwargs` hold the call's options."""

    def finished(done: Any) -> list[Any]:
        done.value()  # raises if the operation failed
        finish()
        return list(flat(results))

    if _is_async(args, kwargs):
        # This runs on gloo's thread, so the result arrives even if the script never waits.
        return _work_class()(work, work.get_future().then(finished), results)
    work.wait()
    finish()
    return work


def with_future(work: Any, results: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For gloo's reduce_scatter, which has no future and completes only inside wait()."""
    return _work_class()(work, None, results) if _is_async(args, kwargs) else work


def _is_async(args: Any, kwargs: dict[str, Any]) -> bool:
    return all(getattr(option, "asyncOp", True) for option in (*args, *kwargs.values()))


@functools.cache
def _work_class() -> Any:
    torch = loaded_torch()

    class Work(c10d(torch).Work):  # type: ignore[misc]
        def __init__(self, work: Any, future: Any, results: Any) -> None:
            super().__init__()
            self._work, self._future, self._results = work, future, list(flat(results))

        def wait(self, *args: Any, **kwargs: Any) -> bool:
            if self._future is None or not self._future.done():
                self._work.wait(*args, **kwargs)
            if self._future is None:
                self._future = torch.futures.Future()
                self._future.set_result(self._results)
            self._future.wait()
            return True

        def get_future(self) -> Any:
            if self._future is None:
                self.wait()
            return self._future

        def is_completed(self) -> bool:
            return bool(self.get_future().done())

        def is_success(self) -> bool:
            return bool(self._work.is_success())

        def result(self) -> list[Any]:
            return self._results

        synchronize = wait

    return Work
