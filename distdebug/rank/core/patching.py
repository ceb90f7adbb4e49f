"""The one registry of what distdebug changes in a rank: in torch, Python and the debugger.

`observe` adds code around a function, and a fault in that code costs one warning. `replace` and
`assign` change what a function does, as --cpu must, so their exceptions reach the script.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Generator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from distdebug.rank.core import channel, import_hook

Function = Callable[..., Any]
Around = Generator[None, None, None]
Observer = Callable[["PatchedCall"], Around | None]
_F = TypeVar("_F", bound=Function)

patches: dict[tuple[Any, str], Patch] = {}  # by module or class, and attribute
_to_hide: list[tuple[CodeType, bool]] = []  # code to hide from the compiler once torch has loaded
_torch: Any = None


class Refusal(RuntimeError):
    """What an observer raises to stop the call. Any other exception counts as its fault."""


class Patch:
    """One changed attribute: what it held before, and the code that distdebug has added."""

    def __init__(self, owner: Any, name: str) -> None:
        self.name = name
        self.original: Any = getattr(owner, name, None)
        self.function: Any = self.original  # the original, inside any replacements
        self.observers: tuple[Observer, ...] = ()  # the newest first
        self.wrapper: Function | None = None

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters that can be passed by position."""
        declared = inspect.signature(self.original).parameters.values()
        return tuple(each.name for each in declared if each.kind < each.VAR_POSITIONAL)


class PatchedCall:
    """One call, as its observers see it. `call["name"]` reads or sets an argument by name.

    An argument that was left out reads as None. Observers may also change `args` and `kwargs`
    before the call, and `result` after it. `note` is for whoever finds the call with `call_in`.
    """

    result: Any = None
    note: Any = None

    def __init__(self, patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.patch, self.args, self.kwargs = patch, list(args), kwargs
        self.suspended: list[Around] = []

    def __getitem__(self, parameter: str) -> Any:
        position = self.patch.parameters.index(parameter)
        return self.args[position] if position < len(self.args) else self.kwargs.get(parameter)

    def __setitem__(self, parameter: str, value: Any) -> None:
        position = self.patch.parameters.index(parameter)
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[parameter] = value

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy of the given arguments, by name."""
        return dict(zip(self.patch.parameters, self.args, strict=False), **self.kwargs)


def observe(owner: Any, name: str, observer: Observer, parameters: tuple[str, ...] = ()) -> None:
    """Run `observer(call)` before each call of `owner.name`.

    An observer that is a generator goes on from its `yield` after the call. If the call raises,
    only its `finally` and `except GeneratorExit` blocks run. Native functions have no signature,
    so give their `parameters` to read arguments by name.
    """
    patch = _wrapped(owner, name, parameters)
    hidden_from_compiler(observer)
    patch.observers = (observer, *patch.observers)


def replace(owner: Any, name: str, replacement: Function) -> None:
    """Make `owner.name(...)` call `replacement(original, ...)`, inside any observers."""
    patch = _wrapped(owner, name)
    hidden_from_compiler(replacement, with_callees=False)
    patch.function = functools.partial(replacement, patch.function)


def change_argument(
    owner: Any, name: str, parameter: str, change: Function, parameters: tuple[str, ...] = ()
) -> None:
    """Pass one argument through `change` whenever it is given, if this torch has the function."""
    if owner is None or not hasattr(owner, name):
        return
    names = _wrapped(owner, name, parameters).parameters
    position = names.index(parameter) if parameter in names else sys.maxsize

    def with_changed(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if parameter in kwargs:
            kwargs[parameter] = change(kwargs[parameter])
        elif position < len(args):
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    replace(owner, name, with_changed)


def assign(owner: Any, /, **values: Any) -> None:
    """Set attributes to values that never call the original ones."""
    for name, value in values.items():
        patch = patches[owner, name] = Patch(owner, name)
        if isinstance(value, FunctionType) and inspect.isroutine(patch.original):
            value = _named_as(patch, owner, _copy(hidden_from_compiler(value, with_callees=False)))
        setattr(owner, name, value)


class Bracket:
    """A `with` block from a generator that behaves as an observer's does.

    Use this around the script's code. contextlib.contextmanager would set an attribute of the
    script's exception, which a frozen dataclass refuses.
    """

    def __init__(self, around: Around | None = None) -> None:
        self._around = around or (step for step in (None,))  # by default, do nothing

    def __enter__(self) -> None:
        next(self._around)

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            next(self._around, None)
        self._around.close()


def call_in(frame: FrameType, *observers: Observer) -> PatchedCall | None:
    """The call that a wrapper's frame is making. If `observers` are given, it must have one."""
    if frame.f_code.co_name == "patched" and frame.f_globals is globals():
        call: PatchedCall | None = frame.f_locals.get("call")
        if call and (not observers or any(each in call.patch.observers for each in observers)):
            return call
    return None


def _wrapped(owner: Any, name: str, parameters: tuple[str, ...] = ()) -> Patch:
    """The patch of `owner.name`. A function is wrapped once, however many modules patch it."""
    current = getattr(owner, name)
    # An object's patch is listed under its class, so a new debugger's patch frees the old debugger.
    home = owner if isinstance(owner, (type, ModuleType)) else type(owner)
    patch = patches.get((home, name))
    if patch is None or patch.wrapper is not current:
        patch = patches[home, name] = Patch(owner, name)
        if isinstance(owner, type) and not isinstance(current, FunctionType):
            patch.function = _called_by_name(current, name)
        patch.wrapper = _named_as(patch, owner, _wrapper_for(patch, home))
        setattr(owner, name, patch.wrapper)
    if parameters:
        patch.parameters = parameters
    return patch


def _named_as(patch: Patch, owner: Any, function: Function) -> Function:
    """Give a function the original's name and signature, and let pickle find it by that name."""
    functools.update_wrapper(function, patch.original)
    if isinstance(owner, ModuleType):  # the original may be defined in another module
        function.__module__, function.__qualname__ = owner.__name__, patch.name
    return function


def _copy(function: FunctionType) -> FunctionType:
    """A function object with the same behaviour, since one function may stand in for several."""
    parts = (function.__code__, function.__globals__, None, function.__defaults__)
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _wrapper_for(patch: Patch, home: Any) -> Function:
    # While torch.compile traces a call, no real call is made, so there is nothing to observe.
    is_torchs = getattr(home, "__module__", home.__name__).startswith("torch")
    compiler = getattr(loaded_torch(), "compiler", None) if is_torchs else None
    is_being_compiled = getattr(compiler, "is_dynamo_compiling", bool)

    def patched(*args: Any, **kwargs: Any) -> Any:
        if not patch.observers or is_being_compiled():
            return patch.function(*args, **kwargs)
        call = PatchedCall(patch, args, kwargs)
        try:
            _run_before(call, patch.observers)
            call.result = patch.function(*call.args, **call.kwargs)
        except BaseException:
            _run_after(call, has_raised=True)
            raise
        if call.suspended:
            _run_after(call, has_raised=False)
        return call.result

    return hidden_from_compiler(patched, with_callees=False)


def _run_before(call: PatchedCall, observers: tuple[Observer, ...]) -> None:
    for observer in observers:
        try:
            if (around := observer(call)) is not None:
                call.suspended.append(around)
                next(around, None)
        except Refusal:
            raise
        except Exception as error:
            channel.warn_of_fault(f"follow {call.patch.name}", error)


def run_new_observers(call: PatchedCall, earlier: tuple[Observer, ...]) -> None:
    """For an observer that has installed patches: let them observe the call that is under way."""
    _run_before(call, tuple(each for each in call.patch.observers if each not in earlier))


def _run_after(call: PatchedCall, has_raised: bool) -> None:
    while call.suspended:
        try:
            if has_raised:
                call.suspended.pop().close()
            else:
                next(call.suspended.pop(), None)
        except Exception as error:
            channel.warn_of_fault(f"follow {call.patch.name}", error)


def _called_by_name(native: Function, name: str) -> Function:
    """Call a pybind method from a frame that has its name, and the object as first argument.

    From any other frame, pybind takes our wrapper for a subclass's override and calls it for ever.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return hidden_from_compiler(functools.wraps(native)(call), with_callees=False)


def hidden_from_compiler(function: _F, with_callees: bool = True) -> _F:
    """Keep torch.compile from compiling this function when code outside a graph calls it.

    A function that is marked before torch has loaded is hidden along with the next one.
    """
    if code := getattr(getattr(function, "func", function), "__code__", None):  # else it is native
        _to_hide.append((code, with_callees))
    if hasattr(loaded_torch(), "compiler"):  # torch has finished loading
        with channel.degrading("keep torch.compile out of distdebug's code"):
            _tell_compiler(loaded_torch())
    return function


def weak_table() -> weakref.WeakKeyDictionary[Any, Any]:
    """A WeakKeyDictionary whose callback torch.compile skips when compiled code frees a key."""
    table: Any = weakref.WeakKeyDictionary()
    table._remove.__code__ = table._remove.__code__.replace()  # a copy, for this table alone
    hidden_from_compiler(table._remove)
    return table  # type: ignore[no-any-return]


def _tell_compiler(torch: Any) -> None:
    """Use only the compiler's native part: importing torch._dynamo takes seconds."""
    frames = torch._C._dynamo.eval_frame
    while _to_hide:
        code, with_callees = _to_hide.pop(0)  # in order, so that a later mark wins
        if hasattr(frames, "skip_code"):
            frames.skip_code(code)
        else:
            actions = frames._FrameAction
            for_callees = actions.SKIP if with_callees else actions.DEFAULT
            frames.set_code_exec_strategy(
                code, frames._FrameExecStrategy(actions.SKIP, for_callees)
            )


def loaded_torch() -> Any:
    """torch if the script has imported it, else None."""
    return _torch or sys.modules.get("torch")


def note_torch_loaded(torch: Any) -> None:
    """As an import ends, our threads can find its module missing from sys.modules for a moment."""
    global _torch
    _torch = torch


def short_name(constant: object) -> str:
    """`float32` for torch.float32."""
    return str(constant).removeprefix("torch.")


def c10d(torch: Any) -> Any:
    """The C++ side of torch.distributed."""
    return torch._C._distributed_c10d


_to_hide += import_hook.CALLED_BY_IMPORTS
_to_hide += [
    (each.__code__, True)
    for each in (
        *(PatchedCall.__init__, _run_before, _run_after),
        *(Bracket.__init__, Bracket.__enter__, Bracket.__exit__),
    )
]
