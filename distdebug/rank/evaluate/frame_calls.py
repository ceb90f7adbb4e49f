"""Answers the session's questions about a stopped frame, on the thread that is stopped.

The questions come over the probe channel, one at a time. The values that they refer to are held
only until `serve` returns, so none of the script's objects is kept alive.
"""

from __future__ import annotations

import base64
import itertools
import time
from types import FrameType
from typing import Any

from distdebug.model.errors import UsageError
from distdebug.model.leaves import MAX_LEAVES, MAX_LOCALS, Declaration, Leaf
from distdebug.model.messages.answers import FrameOrder
from distdebug.model.messages.from_rank import FrameCallTurn
from distdebug.model.sharding import Sharding, global_index
from distdebug.model.viewing import Viewing
from distdebug.model.wire import Json
from distdebug.rank.c10d import meshes
from distdebug.rank.core import channel
from distdebug.rank.core.patching import loaded_torch, short_name
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.evaluate import (
    context,
    gathered,
    hand_shards,
    interrupts,
    places,
    refusals,
    view_array,
)
from distdebug.rank.evaluate.guard import evaluate_in
from distdebug.rank.modules import paths
from distdebug.rank.tensors import (
    declared,
    digests,
    examine,
    numerics,
    readiness,
    shard_formats,
    summary,
)
from distdebug.rank.tensors.gather import Gather


def serve(number: int, frame: FrameType) -> Any:
    """Run the session's orders until they end. Returns the gathered tensor, if any, to show."""
    readiness.begin_grace()
    call = _FrameCall(frame)
    answer: Json = {}
    while order := channel.ask(FrameCallTurn(number, answer), FrameOrder):
        try:
            answer = getattr(call, order.method)(**order.arguments)
        except (UsageError, refusals.Refused) as error:
            answer = {"error": str(error)}
        except BaseException as error:  # the user's expression may even call sys.exit
            answer = {"error": f"{type(error).__name__}: {error}"[:2000]}
    return call.gathered


class _FrameCall:
    """The state of one series of orders. Each public method is an order from the session."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._value: Any = None
        self._walks: dict[str, digests.Walk] = {}
        self._measuring: tuple[examine.Examined, int, numerics.Spread] | None = None
        self._gathering: Gather | None = None
        self._cut: Sharding | None = None  # how the user says that `_value` is cut
        self._declaring = hand_shards.Declaring(frame)
        self.gathered: Any = None

    def digest_locals(self, seconds: float) -> Json:
        deadline, room = time.monotonic() + seconds, MAX_LEAVES
        named = [
            (name, value)
            for name, value in list(self._frame.f_locals.items())
            if name.isidentifier()
            and not name.startswith("__")
            and not digests.is_definition(value)
        ]
        found = {}
        # Scalars go first, and each value gets half the remaining budget, so that none starves.
        named.sort(
            key=lambda pair: (not digests.is_scalar(pair[1]), not examine.is_tensor(pair[1]))
        )
        for name, value in named[:MAX_LOCALS]:
            left = max(deadline - time.monotonic(), 0.02)
            advice = f"; try `compare {name}`"
            found[name] = self._digest(name, value, max(room // 2, 1), left / 2, advice)
            room -= len(found[name])
        return {"values": found}

    def evaluate(self, expression: str, guard: int) -> Json:
        evaluation = context.Evaluation(context.EXPRESSION, expression, guard)
        with interrupts.interruptible():
            self._value = evaluate_in(self._frame, evaluation)
        return {"note": evaluation.note}

    def view(self, expression: str, viewing: Json) -> Json:
        return {"result": view_array.answer(self._frame, expression, Viewing(**viewing))}

    def digest_value(self, seconds: float) -> Json:
        with declared.marked(self._value, self._cut):
            found = self._digest("", self._value, MAX_LEAVES, seconds, "; compare a part of it")
        is_module = paths.is_module(self._value)
        return {"values": {"": found}, "is_module": is_module, "mesh": meshes.dimensions()}

    def find_place(self, text: str, number: int) -> Json:
        return places.find(text, number, self._frame)

    def find_group(self, over: str) -> Json:
        return {"members": hand_shards.members_of(over, self._frame)}

    def match_shards(self, declarations: list[Any]) -> Json:
        return self._declaring.match([Declaration(*fields) for fields in declarations])

    def resize_shards(self, uneven: dict[str, list[int]]) -> Json:
        self._declaring.mark(uneven)
        return {}

    def cut_value(self, dim: int | None, members: list[int], over: str, sizes: list[int]) -> Json:
        """Take the value for a part of a tensor, and return its size along `dim`."""
        if not examine.is_tensor(self._value):
            raise UsageError(f"gather needs a tensor, and not {type(self._value).__name__}")
        if shard_formats.is_dtensor(self._value):
            raise UsageError("a DTensor knows how it is cut, so write only `gather EXPR`")
        with unobserved():
            self._cut = declared.cut(self._value.shape, dim, members, over, sizes)
            return {"size": 0 if dim is None else self._value.shape[dim]}

    def forget_gathered(self) -> Json:
        gathered.value = None
        return {}

    def read(self, name: str, path: str, chunk: int) -> Json:
        with unobserved():
            values = self._chunk(name, path, chunk)[1]
            content = base64.b64encode(numerics.to_bytes(values)).decode()
        return {"content": content, "dtype": short_name(values.dtype)}

    def begin_measuring(self, name: str, path: str, chunk: int, rank: int) -> Json:
        with unobserved():
            start, mine = self._chunk(name, path, chunk)
            self._measuring = (self._walks[name].tensors[path], start, numerics.Spread(rank, mine))
        return {}

    def measure(self, rank: int, content: str, dtype: str) -> Json:
        assert self._measuring is not None
        found, start, spread = self._measuring
        with unobserved():
            gap, position, values = spread.add(rank, _decode(content, dtype))
        for digits in (6, 9, 17):  # use the fewest digits that tell the values apart
            shown = {owner: summary.number(value, digits) for owner, value in values.items()}
            if len(set(shown.values())) > 1:
                break
        index: list[int] = []
        rest = start + position
        for size in reversed(found.data.shape):
            rest, within = divmod(rest, size)
            index.insert(0, within)
        if found.sharding and not summary.is_irregular(found):
            index = global_index(found.sharding.region(found.sharding.rank), index)
        return {"gap": gap, "index": index, "values": list(shown.items())}

    def begin_gathering(self) -> Json:
        with unobserved(), declared.marked(self._value, self._cut):
            is_tensor = examine.is_tensor(self._value)
            found = examine.examine(self._value, read=False) if is_tensor else None
            self._gathering = Gather(found)
        return {"holders": self._gathering.holders()}

    def take(self, rank: int, content: str, dtype: str) -> Json:
        assert self._gathering is not None
        with unobserved():
            self._gathering.take(rank, _decode(content, dtype))
        return {}

    def finish_gathering(self) -> Json:
        assert self._gathering is not None
        with unobserved():
            self.gathered = gathered.value = self._gathering.whole()
            with context.entering(context.Evaluation(context.EXPRESSION)):
                printed = repr(self.gathered)
        is_small = self.gathered.numel() <= summary.SMALL_ELEMENTS
        return {"text": summary.one_line(self.gathered) + ("" if is_small else f"\n{printed}")}

    def _digest(self, name: str, value: Any, room: int, seconds: float, advice: str) -> list[Leaf]:
        try:
            self._walks[name] = digests.Walk(value, room, time.monotonic() + seconds)
            return self._walks[name].leaves
        except digests.TooLarge:
            reason = f"it has over {room} parts{advice}"
        except numerics.TooSlow:
            reason = f"reading it takes over {seconds:.2g} s{advice}"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:200]
        return [Leaf("", type(value).__name__, unread=reason)]

    def _chunk(self, name: str, path: str, number: int) -> tuple[int, Any]:
        """A chunk's offset in the flattened tensor, and the chunk's values."""
        views = numerics.views(self._walks[name].tensors[path].data)
        start = sum(view.numel() for view in itertools.islice(views, number))
        return start, numerics.plain(next(views)).reshape(-1)


def _decode(content: str, dtype: str) -> Any:
    return numerics.from_bytes(base64.b64decode(content), getattr(loaded_torch(), dtype))
