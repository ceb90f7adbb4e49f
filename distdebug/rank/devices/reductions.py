"""--cpu: NCCL's reductions, made of those that gloo has."""

from __future__ import annotations

from typing import Any

from distdebug.rank.core.patching import Function, c10d, loaded_torch
from distdebug.rank.devices import works

_GLOO_HAS_AVERAGE = (2, 8)  # and reduce_scatter of a list
_OPTIONS = ("timeout", "asyncOp", "rootRank", "rootTensor")


class _Reduction:
    """One call's reduce op: what gloo is asked for, and what is done before and after that."""

    def __init__(self, group: Any, tensors: Any, args: Any, kwargs: dict[str, Any]) -> None:
        torch = loaded_torch()
        ops = torch.distributed.ReduceOp
        given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
        op = next((op for op in given if type(op) in (ops, ops.RedOpType)), ops.SUM)
        tensor = next(works.flat(tensors))
        is_float = tensor.is_floating_point() or tensor.is_complex()
        self._args, self._kwargs = args, kwargs
        self._factor = self._divisor = self._instead = None
        self._is_float8 = works.is_float8(tensor)
        if op == ops.PREMUL_SUM:
            if not is_float:
                raise TypeError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
            self._factor, self._instead = op.__getstate__()[1], ops.SUM
        elif tensor.dtype == torch.bool:
            self._instead = ops.MAX if op == ops.SUM else None  # a sum would store 2 for True
        elif op == ops.AVG and not is_float:
            self._divisor, self._instead = group.size(), ops.SUM
        elif op == ops.AVG and torch.__version__ < _GLOO_HAS_AVERAGE:
            self._factor, self._instead = 1 / group.size(), ops.SUM
        self.has_last_step = self._is_float8 or self._divisor is not None

    def before(self, tensor: Any) -> Any:
        """What gloo is given for an input. This never changes the input."""
        if self._is_float8:
            tensor = tensor.detach().float()
        if self._factor is not None:  # NCCL rounds the factor to the tensor's type
            factor = loaded_torch().as_tensor(self._factor, dtype=tensor.dtype)
            tensor = tensor.detach() * factor.reshape(())
        return tensor

    def after(self, reduced: Any) -> Any:
        if self._divisor is None:
            return reduced
        return reduced.div(self._divisor, rounding_mode="trunc")

    def run(self, start: Function, *tensors: Any, kind: type | None = None) -> Any:
        """Start the operation. `kind` is its class of options, if that is not the call's."""

        def changed(value: Any) -> Any:
            ops = loaded_torch().distributed.ReduceOp
            if type(value) in (ops, ops.RedOpType):
                return value if self._instead is None else self._instead
            if not hasattr(value, "reduceOp") or (self._instead is None and kind is None):
                return value
            options = (kind or type(value))()
            options.reduceOp = changed(value.reduceOp)
            for name in _OPTIONS:
                if hasattr(value, name) and hasattr(options, name):
                    setattr(options, name, getattr(value, name))
            return options

        named = {name: changed(value) for name, value in self._kwargs.items()}
        return start(*tensors, *map(changed, self._args), **named)

    def into(self, work: Any, outputs: list[Any], reduced: list[Any]) -> Any:
        """The Work that ends by putting gloo's results into the script's tensors."""

        def finish() -> None:
            for output, values in zip(outputs, reduced, strict=True):
                works.write(output, self.after(values))

        return works.then(work, finish, outputs, self._args, self._kwargs)


def all_reduce(start: Function, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    reduction = _Reduction(group, tensors, args, kwargs)
    prepared = works.mapped(reduction.before, tensors)
    own, copies = list(works.flat(tensors)), list(works.flat(prepared))
    if reduction.has_last_step:
        return reduction.into(reduction.run(start, prepared), own, copies)
    for tensor, copy in zip(own, copies, strict=True):
        if copy is not tensor:
            works.write(tensor, copy)
    return reduction.run(start, tensors)


def reduce(start: Function, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo leaves partial sums in the tensors of ranks other than the root, so give it copies."""
    given = (getattr(value, "rootRank", value) for value in (*args, *kwargs.values()))
    root = kwargs.get("root", next((value for value in given if type(value) is int), 0))
    if root == group.rank():
        return all_reduce(start, group, tensors, *args, **kwargs)
    reduction = _Reduction(group, tensors, args, kwargs)
    return reduction.run(
        start, works.mapped(lambda t: reduction.before(t).detach().clone(), tensors)
    )


def scatter_whole(
    start: Function, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    reduction = _Reduction(group, inputs, args, kwargs)
    outputs, inputs = works.mapped(works.flattened, [outputs, inputs])
    pairs = list(zip(works.flat(outputs), works.flat(inputs), strict=False))
    is_right = all(whole.numel() == part.numel() * group.size() for part, whole in pairs)
    if not (reduction.has_last_step and is_right):
        work = reduction.run(start, outputs, works.mapped(reduction.before, inputs))
        return works.with_future(work, outputs, args, kwargs)
    parts = [list(whole.reshape(group.size(), -1)) for _, whole in pairs]
    return _scatter_by_all_reduce(reduction, group, [part for part, _ in pairs], parts)


def scatter_list(
    start: Function, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    reduction = _Reduction(group, inputs, args, kwargs)
    own, parts = list(works.flat(outputs)), list(works.flat(inputs))
    is_right = len(parts) == group.size() and [parts[group.rank()].numel()] == [
        output.numel() for output in own
    ]
    is_old = loaded_torch().__version__ < _GLOO_HAS_AVERAGE
    if is_right and (reduction.has_last_step or is_old):
        return _scatter_by_all_reduce(reduction, group, own, [parts])
    prepared = works.mapped(reduction.before, inputs)
    if is_right and parts[group.rank()].shape != own[0].shape:  # NCCL compares only the sizes
        outputs, prepared = works.mapped(works.flattened, [outputs, prepared])
    return works.with_future(reduction.run(start, outputs, prepared), own, args, kwargs)


def _scatter_by_all_reduce(
    reduction: _Reduction, group: Any, outputs: list[Any], inputs: list[list[Any]]
) -> Any:
    """gloo's own reduce_scatter is an all_reduce too, but has no future for a last step."""
    torch = loaded_torch()
    parts = [reduction.before(part).detach().flatten() for each in inputs for part in each]
    whole = torch.cat(parts)
    own = whole.split([len(part) for part in parts])[group.rank() :: group.size()]
    work = reduction.run(group.allreduce, [whole], kind=c10d(torch).AllreduceOptions)
    return reduction.into(work, outputs, list(own))
