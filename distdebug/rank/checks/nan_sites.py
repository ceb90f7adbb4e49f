"""Says where an operator runs: its line, module and step, and in backward its forward operator.

It also stops a rerun before the operator that `restart origin` has chosen.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

from distdebug.model.non_finite import Origin, StopPoint, Trace
from distdebug.model.snapshot import place_in_package, short_place
from distdebug.rank.checks import nan_flags
from distdebug.rank.checks.nan_flow import Span
from distdebug.rank.core import backward, frames
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.debugger import stops
from distdebug.rank.modules import counts, position


class Site(NamedTuple):
    """One call of an operator."""

    operator: str
    stop: StopPoint  # for an operator in backward, that of its forward
    module: Any  # a weak reference, or an optimizer's name, or None
    step: int | None
    order: int
    library_line: tuple[str, int] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        # The modules that are being called, each with the id of the backward that it is in.
        self.modules: list[tuple[Any, int]] = []
        self.optimizer = ""  # the one whose step is running
        self.sequence_number = -1


this_thread = _Thread()
stop_before: StopPoint | None = None
backward_call: Site | None = None  # the script's latest call of backward()
_orders = itertools.count()
_occurrences: dict[tuple[str, int, str], int] = {}
# The sites of autograd's nodes, by the thread that made them and its number for them. A graph can
# outlive one period, as a GAN's does.
_nodes: dict[tuple[int | None, int], Site] = {}
_older_nodes: dict[tuple[int | None, int], Site] = {}
_paths: dict[int, tuple[weakref.ref[Any], str]] = {}  # by a module's id
_MAX_PATHS = 10_000


def begin_period() -> None:
    global _nodes, _older_nodes
    _occurrences.clear()
    if _nodes:
        _nodes, _older_nodes = {}, _nodes


def step() -> int | None:
    """The optimizer's steps so far. In a script that has no optimizer, its finished backwards."""
    return counts.step if counts.has_optimizer else backward.count - backward.is_running()


def makes_node() -> bool:
    """Whether autograd has made a node since this thread's last operator."""
    return bool(loaded_torch()._C._autograd._get_sequence_nr() != this_thread.sequence_number)


def here(operator: str) -> Site:
    """The site of the operator that is about to run."""
    core, own = loaded_torch()._C, this_thread
    task = core._current_graph_task_id()
    users, library, engine = _callers()
    module = own.modules[-1][0] if own.modules and own.modules[-1][1] == task else None
    forward = None if task == -1 else _forward_site(engine is not None)
    if users is None and forward is not None:
        if module is None and (node := core._current_autograd_node()) is not None:
            operator = _in_words(node.name())
        module = module or forward.module
        site = Site(operator, forward.stop, module, step(), next(_orders), forward.library_line)
    else:
        module = module or (forward.module if forward else own.optimizer or None)
        caller = users or library
        stop = _stop_point(operator, caller)
        line = (library.f_code.co_filename, library.f_lineno) if library and users else None
        site = Site(operator, stop, module, step(), next(_orders), line)
        if stop == stop_before and caller is not None:
            stops.at_origin(caller, operator)
    if (number := core._autograd._get_sequence_nr()) != own.sequence_number:
        own.sequence_number = number
        _nodes[threading.get_ident(), number - 1] = site
    return site


def _callers() -> tuple[FrameType | None, FrameType | None, FrameType | None]:
    """The innermost frames of the user's, of a library other than torch, and of autograd's engine.

    The search ends at the first or the last of those.
    """
    frame: FrameType | None = sys._getframe(2)
    library = None
    while frame is not None:
        code = frame.f_code
        if frames.is_users_file(code.co_filename):
            return frame, library, None
        if code.co_name == backward.ENGINE:
            return None, library, frame
        if library is None and _is_other_library(code.co_filename):
            library = frame
        frame = frame.f_back
    return None, library, None


@functools.lru_cache(maxsize=4096)
def _is_other_library(file: str) -> bool:
    return "-packages" in file and not (frames.is_torchs(file) or frames.is_ours(file))


def _forward_site(has_begun_here: bool) -> Site | None:
    """The site that made the node that is running. On a GPU, another thread has made it."""
    node = loaded_torch()._C._current_autograd_node()
    if node is None:  # a callback at the end of backward
        return backward_call
    call = None if has_begun_here else backward.caller()
    key = (call.thread.ident if call else threading.get_ident(), node._sequence_nr())
    return _nodes.get(key) or _older_nodes.get(key) or backward_call


def _stop_point(operator: str, caller: FrameType | None) -> StopPoint:
    key = (caller.f_code.co_filename, caller.f_lineno, operator) if caller else ("", 0, operator)
    count = _occurrences[key] = _occurrences.get(key, 0) + 1
    return StopPoint(nan_flags.period, *key, count)


@functools.lru_cache(maxsize=1024)
def _in_words(node: str) -> str:
    """`the backward of log_softmax` for LogSoftmaxBackward0."""
    if node.endswith("AccumulateGrad"):
        return "the accumulation of a gradient"
    name = re.sub(r"Backward\d*$", "", node.rpartition("::")[2])
    is_torchs = node[-1].isdigit()  # an autograd Function keeps its class's name
    return "the backward of " + (re.sub(r"\B(?=[A-Z])", "_", name).lower() if is_torchs else name)


def trace_of(span: Span) -> Trace:
    """A span's events, as the launcher gets them."""
    origins = []
    for kind, how, site, transfer in span.events:
        stop: StopPoint = site.stop
        origins.append(
            Origin(
                *(kind, how, site.operator),
                place=short_place(stop.file, stop.line) if stop.file else "a native thread",
                module=_path_of(site.module),
                step=site.step,
                order=site.order,
                stop=stop if stop.file else None,
                transfer=transfer,
                library_place=place_in_package(*site.library_line) if site.library_line else "",
            )
        )
    return tuple(origins)


def _path_of(reference: Any) -> str:
    if reference is None or isinstance(reference, str):
        return reference or ""
    if (module := reference()) is None:
        return ""
    if (known := _paths.get(id(module))) is None or known[0]() is not module:
        if len(_paths) >= _MAX_PATHS:
            _paths.clear()
        known = _paths[id(module)] = (reference, str(position.name_of(module)))
    return known[1]
