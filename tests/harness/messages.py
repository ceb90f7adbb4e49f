"""Sound and malformed fields for any typed message, made from its annotations."""

from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

_ONE_OF_EACH_TYPE = [None, True, 1, 1.5, "x", [], {}]


def example(hint):
    """A value of that type, with one item in each collection. What may be None is present."""
    origin, parts = get_origin(hint), get_args(hint)
    if NoneType in parts:
        return example(parts[0])
    if origin in (dict, Mapping):
        return {"x": example(parts[1])}
    if origin is not None:
        return (tuple if origin is tuple else list)([example(parts[0])])
    if hint is not Any and issubclass(hint, tuple):
        return hint(*map(example, get_type_hints(hint).values()))
    return {bool: True, int: 1, float: 1.5, str: "x", Any: "x"}[hint]


def malformed(hint):
    """JSON values that are not of that type. Each has one fault, at any depth."""
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Any:
        return
    if NoneType in parts:
        yield from (wrong for wrong in malformed(parts[0]) if wrong is not None)
        return
    sound = example(hint)
    kind = list if isinstance(sound, tuple) else type(sound)
    allowed = (float, int) if kind is float else (kind,)
    yield from (value for value in _ONE_OF_EACH_TYPE if type(value) not in allowed)
    if origin in (dict, Mapping):
        yield from ({"x": wrong} for wrong in malformed(parts[1]))
    elif origin is not None:
        yield from ([wrong] for wrong in malformed(parts[0]))
    elif isinstance(sound, tuple):
        yield [*sound, None]
        if sound:
            yield list(sound[:-1])
        for index, field in enumerate(get_type_hints(hint).values()):
            for wrong in malformed(field):
                yield [*sound[:index], wrong, *sound[index + 1 :]]
