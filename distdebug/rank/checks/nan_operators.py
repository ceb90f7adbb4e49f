"""Measures what each torch operator reads and writes, and passes that on to nan_flow.py."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from distdebug.model.non_finite import COMPUTED, CONSTANT, DATA, RECEIVED, UNINITIALIZED, UNSEEN
from distdebug.rank.c10d import calls
from distdebug.rank.checks import nan_flags, nan_flow, nan_sites, nan_transfers
from distdebug.rank.checks.nan_flow import Region, Span
from distdebug.rank.checks.nan_sites import Site
from distdebug.rank.core.patching import loaded_torch

After = Callable[[Any], None]  # takes an operator's result


class Role(enum.Enum):
    """What an operator does to values."""

    NONE = enum.auto()  # it makes a view, or returns no tensor
    ALLOCATES = enum.auto()  # its result holds whatever was in memory
    IMPORTS = enum.auto()  # it makes a tensor of memory that is not torch's
    PICKS = enum.auto()  # it copies a few values of an input that may be huge
    COMPUTES = enum.auto()
    COMMUNICATES = enum.auto()


class Kind(NamedTuple):
    """What an operator's schema says, in the form that each call needs."""

    name: str
    role: Role
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    unread: frozenset[str] = frozenset()  # arguments whose values do not matter
    is_foreach: bool = False  # item i of each list belongs with item i of the others


_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty_strided"}
_ROLES = {
    **dict.fromkeys((*_ALLOCATING, "new_empty"), Role.ALLOCATES),
    **dict.fromkeys(("lift_fresh", "set"), Role.IMPORTS),
    **dict.fromkeys(("index", "index_select", "embedding", "gather", "take"), Role.PICKS),
    **dict.fromkeys(("unsafe_view", "unsafe_split", "unsafe_split_with_sizes"), Role.NONE),
    **dict.fromkeys(("efficientzerotensor", "record_stream", "wait_tensor", "resize"), Role.NONE),
    # In inference mode these are not decomposed, and may copy although their schemas say "view".
    **dict.fromkeys(("to", "contiguous", "reshape", "flatten"), Role.COMPUTES),
}
_OVERWRITING = {"copy", "fill", "zero", "uniform", "normal", "random", "bernoulli", "exponential"}
_USUAL_NAMES = {"to_copy": "to", "safe_softmax": "softmax", "nll_loss_forward": "nll_loss"}

# Both are set by nan_check.py.
on_parameter: Callable[[Any], None] = lambda parameter: None  # noqa: E731
on_scalar: Callable[[Span | None], None] = lambda span: None  # noqa: E731


@functools.cache
def kind_of(operator: Any) -> Kind:
    if (schema := getattr(operator, "_schema", None)) is None:  # such as torch.cond
        return Kind(operator.name(), Role.COMPUTES)
    namespace, _, name = schema.name.partition("::")
    name = name.strip("_")
    is_foreach = name.startswith(("foreach", "fused_", "amp_foreach"))
    name = name.removeprefix("foreach_")
    written = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    unread = {argument.name for argument in written if argument.kwarg_only}
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    has_result = any("Tensor" in str(each.type) for each in schema.returns)
    is_view = operator.is_view or loaded_torch().Tag.inplace_view in operator.tags
    role = Role.COMPUTES if (written or has_result) and not is_view else Role.NONE
    role = _ROLES.get(name, role) if namespace == "aten" or name == "wait_tensor" else role
    if namespace in calls.NAMESPACES and name != "wait_tensor":
        role = Role.COMMUNICATES
    arguments = tuple(argument.name for argument in schema.arguments)
    changed = tuple(argument.name for argument in written)
    name = _USUAL_NAMES.get(name, name)
    return Kind(name, role, arguments, changed, frozenset(unread), is_foreach)


def before(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After | None:
    """Look at a call that is about to run. Returns what is to look at its result."""
    kind = kind_of(operator)
    if kind.role is Role.NONE:
        if nan_sites.makes_node():
            nan_sites.here(kind.name)
        return None
    given = dict(zip(kind.arguments or map(str, range(len(args))), args, strict=False), **kwargs)
    if kind.role is Role.COMMUNICATES:
        return _before_transfer(operator, args, kwargs, given)
    if kind.name == "copy" and _ends_collective(*args[:2]):
        return None
    site = nan_sites.here(kind.name)
    if kind.role in (Role.ALLOCATES, Role.IMPORTS):
        return functools.partial(_after_arrival, kind, site)
    read = [value for name, value in given.items() if name not in kind.unread]
    changed = [given.get(name) for name in kind.written]
    if kind.role is Role.PICKS:
        inputs, how = [region for _, region in _regions(read)], UNSEEN
    else:
        is_constant = any(type(value) is float and not math.isfinite(value) for value in read)
        inputs, how = _measured(read, site), CONSTANT if is_constant else COMPUTED

    def after(result: Any) -> None:
        for outputs in changed or [result]:
            if kind.is_foreach and isinstance(outputs, (list, tuple)):
                for index, output in enumerate(outputs):
                    own = [_item(value, index, len(outputs)) for value in read]
                    _note_outputs(output, site, [region for _, region in _regions(own)], how, [])
            else:
                _note_outputs(outputs, site, inputs, how, [] if changed or how == UNSEEN else read)

    return after


def _ends_collective(target: Any, source: Any) -> bool:
    """gloo's reduce_scatter works in a buffer of its own, and `wait` copies the result out."""
    is_receiving = any(region.memory.is_receiving for _, region in _regions([target]))
    return (
        is_receiving
        and isinstance(source, loaded_torch().Tensor)
        and not nan_flags.is_known(source)
    )


def _item(value: Any, index: int, length: int) -> Any:
    return value[index] if isinstance(value, (list, tuple)) and len(value) == length else value


def _regions(values: Iterable[Any]) -> Iterator[tuple[Any, Region]]:
    """Each tensor that can be measured, with its bytes."""
    tensor_class = loaded_torch().Tensor
    for value in values:
        if isinstance(value, tensor_class):
            if is_plain(type(value)) and (region := nan_flags.region_of(value)) is not None:
                yield value, region
        elif isinstance(value, (list, tuple)):
            yield from _regions(value)


def is_plain(kind: Any) -> bool:
    """Whether a class of tensors has its own values, unlike DTensor, which wraps others."""
    return kind.__torch_dispatch__ is loaded_torch().Tensor.__torch_dispatch__


def _measured(values: Iterable[Any], site: Site) -> list[Region]:
    """The inputs' regions. Those that no operator has written in this period are measured now."""
    regions = []
    for tensor, region in _regions(values):
        regions.append(region)
        measured = region.memory.measured
        if (region.start, region.stop) not in measured and not (
            measured and (0, tensor.untyped_storage().nbytes()) in measured
        ):
            nan_flags.with_flags(nan_flags.extremes(tensor, region), nan_flow.found, region, site)
    return regions


def _note_outputs(
    outputs: Any, site: Site, inputs: list[Region], how: str, read: list[Any]
) -> None:
    """`read` are the arguments that still have the values which the operator has read."""
    for tensor, region in _regions([outputs]):
        ends = nan_flags.extremes(tensor, region)
        if tensor.is_cpu and ends is not nan_flags.FINITE:
            # numpy may have changed an input since it was measured. On a CPU, it is cheap to know.
            for given, own in _regions(read):
                nan_flags.with_flags(nan_flags.extremes(given, own), nan_flow.found, own, site)
        action = _write_scalar if tensor.dim() == 0 else nan_flow.written
        nan_flags.with_flags(ends, action, region, site, inputs, how)
        if isinstance(tensor, loaded_torch().nn.Parameter):
            on_parameter(tensor)


def _write_scalar(flags: int, *details: Any) -> None:
    on_scalar(nan_flow.written(flags, *details))


def _after_arrival(kind: Kind, site: Site, result: Any) -> None:
    for tensor, region in _regions([result]):
        if kind.role is Role.ALLOCATES:
            nan_flags.in_turn(nan_flow.arrived, region, UNINITIALIZED, site)
        elif not (region.memory.measured or region.memory.spans):  # else it is known memory
            # torch makes such a scalar of the number in `x[mask] = -inf`.
            nan_flags.in_turn(nan_flow.arrived, region, DATA if tensor.dim() else CONSTANT, site)


def _before_transfer(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]
) -> After | None:
    if (call := calls.read(operator, args, kwargs)) is None or "barrier" in call.name:
        return None
    transfer = nan_transfers.begin(call, operator.namespace == "c10d", given.get("tag"))
    site = nan_sites.here(call.name)
    sent = _measured(nan_transfers.sides(given, None, transfer)[0], site)
    if not transfer.name.endswith("recv"):
        nan_flags.in_turn(nan_transfers.note_sent, transfer, sent)

    def after(result: Any) -> None:
        # The call may not have finished, so its results are measured when they are first read.
        for _, region in _regions(nan_transfers.sides(given, result, transfer)[1]):
            region.memory.measured.clear()
            region.memory.is_receiving = True
            nan_flags.in_turn(nan_flow.arrived, region, RECEIVED, site, transfer)

    return after
