"""Sketches, which stand for large tensors once a recording is past its budget.

A sketch is a tensor's norm, followed by its sums along each dimension: for a matrix, one sum for
each row and then one for each column. The ranks' sketches can be compared with the reference's
without knowing which rank has which part. The sums show most errors at their true size, and the
norm shows the rest, such as a wrong factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distdebug.rank.core.patching import loaded_torch

MASK_SIZE = 1e30  # a larger value is a mask, such as the lowest float, and is no part of a norm


def widened(tensor: Any) -> Any:
    """In float32 at least."""
    return tensor.to(loaded_torch().promote_types(tensor.dtype, loaded_torch().float32))


def of_tensor(tensor: Any) -> Any:
    torch = loaded_torch()
    values = widened(torch.atleast_1d(tensor))
    values = values.masked_fill(values.abs() > MASK_SIZE, 0)
    parts = [values.square().sum().sqrt().view(1)]
    for dim in range(values.dim()):
        others = [other for other in range(values.dim()) if other != dim]
        has_sums = values.numel() > values.shape[dim]  # as sums_along expects
        parts.append(values.sum(others) if has_sums else values.sum().view(1))
    return torch.cat(parts).double()


def sums_along(sketch: Any, shape: Sequence[int], dim: int) -> Any:
    """The sum for each index of a dimension. A vector's sketch has only its total."""
    sizes = [size if math.prod(shape) > size else 1 for size in shape or [1]]
    return sketch[1:].split(sizes)[dim]
