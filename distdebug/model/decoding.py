"""Builds typed records from parsed JSON, and checks each value against the record's annotations.

A record is a NamedTuple, and travels as the list of its fields.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


class Malformed(ValueError):
    """Input that does not have the expected form. The sender is at fault, not the receiver."""


def decode(kind: type[T], value: Any) -> T:
    """Raises Malformed if `value` is not the JSON form of a `kind`."""
    return cast(T, _decoder(cast(Any, kind))(value))


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if origin in (Union, UnionType):  # only `X | None` is supported
        (present,) = [_decoder(part) for part in parts if part is not NoneType]
        return lambda value: None if value is None else present(value)
    if origin in (dict, Mapping):
        item = _decoder(parts[1])
        return lambda value: {key: item(each) for key, each in _checked(value, dict).items()}
    if origin is not None:  # a list, a Sequence, or a tuple of any length
        item, collect = _decoder(parts[0]), tuple if origin is tuple else list
        return lambda value: collect(map(item, _checked(value, list)))
    if issubclass(hint, tuple):
        return _record_decoder(hint)
    kinds = (float, int) if hint is float else (hint,)
    return lambda value: value if type(value) in kinds else _checked(value, hint)


def _record_decoder(record: Any) -> Callable[[Any], Any]:
    fields = [_decoder(hint) for hint in get_type_hints(record).values()]

    def decode_record(value: Any) -> Any:
        if len(_checked(value, list)) != len(fields):
            raise Malformed(f"a {record.__name__} has {len(fields)} fields, not {len(value)}")
        return record._make([field(item) for field, item in zip(fields, value, strict=True)])

    return decode_record


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value
