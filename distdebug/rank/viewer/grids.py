"""Reads a tensor or a numpy array as rows and columns, a window at a time."""

from __future__ import annotations

import abc
import math
import sys
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.rank.core.patching import short_name
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.tensors import examine, numerics, on_host, readiness, shard_formats

MAX_SCANNED = 1 << 22  # for the range of values, which the answer for each window repeats
MAX_DECODED = 1 << 24
_KINDS = {"bool": "b", "int": "i", "uint": "u", "complex": "c"}


class Grid(abc.ABC):
    """An array's first plane: its last two dimensions. A vector is one column."""

    class_name: str  # the class that PyCharm is to take the array for
    kind: str  # numpy's letter for the dtype, such as `f`
    dtype: str
    column_type: str  # the dtype as its library writes it

    def __init__(self, data: Any) -> None:
        leading = data.shape[:-2]
        if 0 in leading:
            leading, data = (), data.reshape(0, 0)
        self.plane_suffix = "[0]" * len(leading)  # extends the array's expression to the plane's
        index = [(None, None), (slice(None), None), (0,) * len(leading)][min(len(data.shape), 2)]
        self._plane = data[index]
        self.rows, self.columns = map(int, self._plane.shape)

    @abc.abstractmethod
    def read(self, rows: range, columns: range) -> list[list[Any]]: ...

    def bounds(self) -> tuple[float, float] | None:
        """The least and greatest finite values, if known. Complex ones count by magnitude."""
        is_scanned = self.kind in "biufc" and 0 < self.rows * self.columns <= MAX_SCANNED
        return self._scan() if is_scanned else None

    @abc.abstractmethod
    def _scan(self) -> tuple[float, float] | None: ...


def grid_of(value: Any) -> Grid:
    """Raises UsageError, with the reason, if the value is no array or cannot be read now."""
    if examine.is_tensor(value):
        with unobserved():
            return _TensorGrid(value)
    if issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ())):
        return _NumpyGrid(value)
    is_table = type(value).__module__.partition(".")[0] in ("pandas", "polars")
    advice = "; add `.to_numpy()` to the expression" if is_table else ""
    raise UsageError(
        f"distdebug can view tensors and numpy arrays, but not a {type(value).__name__}{advice}"
    )


class _NumpyGrid(Grid):
    class_name = "numpy.ndarray"

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.kind = array.dtype.kind
        self.dtype = self.column_type = str(array.dtype)

    def read(self, rows: range, columns: range) -> list[list[Any]]:
        return [[self._plane[row, column] for column in columns] for row in rows]

    def _scan(self) -> tuple[float, float] | None:
        numpy = sys.modules["numpy"]
        values = numpy.asarray(self._plane)
        values = abs(values) if self.kind == "c" else values
        finite = values[numpy.isfinite(values)]
        return (finite.min(), finite.max()) if finite.size else None


class _TensorGrid(Grid):
    class_name = "torch.Tensor"

    def __init__(self, tensor: Any) -> None:
        found = examine.examine(tensor)
        data = _dense_data(tensor, found)
        super().__init__(data)
        self.dtype = short_name(data.dtype)
        self.column_type = f"torch.{self.dtype}"
        self.kind = next((k for start, k in _KINDS.items() if self.dtype.startswith(start)), "f")
        if list(data.shape) != found.local_shape:  # under vmap, no index reaches the batch
            self.plane_suffix = ""
        elif self.plane_suffix and shard_formats.is_dtensor(tensor):
            self.plane_suffix = ".to_local()" + self.plane_suffix

    def read(self, rows: range, columns: range) -> list[list[Any]]:
        with unobserved():
            window = self._plane[rows.start : rows.stop, columns.start : columns.stop]
            try:
                chunks = numerics.chunks(window, math.inf, widen=self.kind in "fc")
                flat = [value for chunk in chunks for value in chunk.tolist()]
            except on_host.CannotCopy as error:
                raise UsageError(f"{error}; step the other ranks past it") from None
        width = len(columns)
        return [flat[row * width : (row + 1) * width] for row in range(len(rows))]

    def _scan(self) -> tuple[float, float] | None:
        try:
            with unobserved():
                found = numerics.statistics(self._plane, math.inf)
        except on_host.CannotCopy:  # a window may still be small enough
            return None
        return None if found.min is None or found.max is None else (found.min, found.max)


def _dense_data(tensor: Any, found: examine.Examined) -> Any:
    """This rank's values, in a tensor that can be sliced."""
    if (data := found.data) is None:
        raise UsageError(f"{found.type_and_shape} cannot be viewed: {found.unread}")
    if not (found.indices or data.is_quantized):
        return data
    if data.is_cuda and readiness.kernel_could_block():
        raise UsageError("pending: a collective is unfinished; step the other ranks past it")
    if math.prod(found.local_shape or ()) > MAX_DECODED:
        raise UsageError(f"a sparse or quantized tensor may have up to {MAX_DECODED:,} elements")
    return tensor.detach().cpu().to_dense() if found.indices else data.cpu().dequantize()
