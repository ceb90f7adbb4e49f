"""Reads a tensor or a numpy array as rows and columns, a window at a time."""

from __future__ import annotations

import abc
import math
import sys
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.rank.core.patching import short_name
from distdebug.rank.tensors import examine, numerics, on_host, readiness, shard_formats
from distdebug.rank.viewer import cells

# The viewer colours cells by the range of all values, and each window's answer repeats the range.
MAX_SCANNED = 1 << 24
_MAX_SCANNED_IN_PYTHON = 1 << 16


class Grid(abc.ABC):
    """An array's first plane: its last two dimensions. A vector is one column."""

    class_name: str  # the class that PyCharm is to take the array for
    kind: str  # numpy's letter for the dtype, such as `f`
    dtype: str
    column_type: str  # the dtype as its library writes it
    local_suffix = ""  # what an expression needs before an index, to mean this rank's part

    def __init__(self, data: Any) -> None:
        self.dimensions = len(data.shape)
        self.leading = max(self.dimensions - 2, 0)  # how many dimensions are fixed at index 0
        if 0 in data.shape[: self.leading]:
            self.leading, data = 0, data.reshape(0, 0)
        index = [(None, None), (slice(None), None), (0,) * self.leading][min(self.dimensions, 2)]
        self._plane = data[index]
        self.rows, self.columns = map(int, self._plane.shape)

    @abc.abstractmethod
    def read(self, rows: range, columns: range) -> list[list[Any]]: ...

    @abc.abstractmethod
    def text(self, value: Any) -> str: ...

    def bounds(self) -> tuple[str, str]:
        """The least and greatest values. If they are not known, zeros turn the colours off."""
        if self.kind not in "biufc" or not self.rows * self.columns:
            return "0", "0"
        if self.rows * self.columns <= MAX_SCANNED and (ends := self._ends()):
            return self.text(ends[0]), self.text(ends[1])
        return ("0j", "0j") if self.kind == "c" else ("0", "0")

    @abc.abstractmethod
    def _ends(self) -> tuple[Any, Any] | None: ...


def grid_of(value: Any) -> Grid:
    """Raises UsageError, with the reason, if the value is no array or cannot be read now."""
    if examine.is_tensor(value):
        with examine.unobserved():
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

    def text(self, value: Any) -> str:
        return str(value)

    def _ends(self) -> tuple[Any, Any]:
        return self._plane.min(), self._plane.max()


class _TensorGrid(Grid):
    class_name = "torch.Tensor"

    def __init__(self, tensor: Any) -> None:
        data = _dense_data(tensor)
        super().__init__(data)
        self.dtype = short_name(data.dtype)
        self.column_type = f"torch.{self.dtype}"
        starts = {"bool": "b", "int": "i", "uint": "u", "complex": "c"}
        self.kind = next((k for start, k in starts.items() if self.dtype.startswith(start)), "f")
        if shard_formats.is_dtensor(tensor):
            self.local_suffix = ".to_local()"

    def read(self, rows: range, columns: range) -> list[list[Any]]:
        with examine.unobserved():
            window = self._plane[rows.start : rows.stop, columns.start : columns.stop]
            try:
                chunks = numerics.chunks(window, math.inf, widen=self.kind in "fc")
                flat = [value for chunk in chunks for value in chunk.tolist()]
            except on_host.CannotCopy as error:
                raise UsageError(f"{error}; step the other ranks past it") from None
        width = len(columns)
        return [flat[row * width : (row + 1) * width] for row in range(len(rows))]

    def text(self, value: Any) -> str:
        return cells.text(value, self.dtype)

    def _ends(self) -> tuple[Any, Any] | None:
        with examine.unobserved():
            if not _could_block(self._plane):
                try:
                    return self._plane.amin().item(), self._plane.amax().item()
                except RuntimeError:  # torch does not order every dtype
                    pass
        if self.rows * self.columns > _MAX_SCANNED_IN_PYTHON:
            return None
        values = [v for row in self.read(range(self.rows), range(self.columns)) for v in row]
        if nans := [value for value in values if value != value]:
            return nans[0], nans[0]
        return min(values, key=_parts), max(values, key=_parts)


def _parts(number: complex) -> tuple[float, float]:
    return number.real, number.imag


def _could_block(data: Any) -> bool:
    return bool(data.is_cuda and readiness.kernel_could_block())


def _dense_data(tensor: Any) -> Any:
    """This rank's values, in a tensor that can be sliced."""
    found = examine.examine(tensor)
    if (data := found.data) is None:
        raise UsageError(f"{found.type_and_shape} cannot be viewed: {found.unread}")
    if not (found.indices or data.is_quantized):
        return data
    if _could_block(data):
        raise UsageError("pending: a collective is unfinished; step the other ranks past it")
    if math.prod(found.local_shape or ()) > MAX_SCANNED:
        raise UsageError(f"a sparse or quantized tensor may have up to {MAX_SCANNED:,} elements")
    return tensor.detach().cpu().to_dense() if found.indices else data.cpu().dequantize()
