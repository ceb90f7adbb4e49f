"""Writes the rank's history of communication, as model/history.py describes it.

This sees the calls that Python makes. For those that C++ starts, as for DDP and DTensor, it notes
each backward(), and rank/status/history.py adds the rest from the flight recorder.
"""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import os
import re
import sys
import threading
import time
from types import FrameType
from typing import Any

from distdebug.model import counters, history
from distdebug.model.history import BACKWARD, CALL, COUNT, MAX_CALLS, MAX_DIMS, NewGroup, Site
from distdebug.model.messages.from_rank import HISTORY
from distdebug.model.ranks import format_ranks
from distdebug.model.snapshot import Frame, short_place
from distdebug.rank.c10d import call_log, groups, shared_files, waits
from distdebug.rank.core import backward, frames
from distdebug.rank.core.patching import PatchedCall, c10d, observe, short_name, weak_table
from distdebug.rank.modules import paths

_USER_FRAMES = 4  # enough to tell apart the callers of a helper that wraps a collective
_MAX_KEYS = 4 * history.MAX_SITES
_FSDP_FILE = "_fsdp_param_group.py"
_LISTED_RANKS = 8

generation = 0
_indexes: dict[object, int | None] = {}  # by a key that is cheap to make
_sites: dict[Site, int] = {}
_counts: list[int] = []
_text_end = 0
_slots = itertools.count()
_adding = threading.RLock()
_paths = weak_table()  # by a module that the script calls: the paths of those inside it, by id
_module_call: Any = None  # the code through which every module is called
_c10d_file = ""


def follow(torch: Any) -> None:
    global _module_call, _c10d_file
    python_side, group_class = torch.distributed.distributed_c10d, c10d(torch).ProcessGroup
    _module_call, _c10d_file = torch.nn.Module._wrapped_call_impl.__code__, python_side.__file__
    for method in groups.collective_methods(group_class):
        observe(group_class, method, _note_collective)
    call_log.on_transfer = _note_transfer
    observe(torch.autograd, backward.ENGINE, _note_backward)
    observe(python_side, "_new_group_with_tag", _note_new_group)
    observe(torch.distributed, "destroy_process_group", _note_destroying)
    os.register_at_fork(after_in_child=_forget)


def read() -> history.History:
    return history.decode(_memory()[:]) if _text_end else history.History()


def group_site(group: Any, operation: str, on_gpu: bool) -> Site:
    members = format_ranks(groups.members(group) or ())
    counter = counters.of_group(groups.name_of(group), on_gpu)
    return Site(operation, group=counter, members=members, generation=generation)


def ranks_of_new_group(call: PatchedCall) -> str | None:
    """The ranks that are given to new_group, or None if only its members need to call it."""
    if call["use_local_synchronization"]:
        return None
    given = call["ranks"]
    if given is not None and not isinstance(given, (list, tuple, range, set)):
        return "some ranks"  # reading an iterator would use it up
    ranks = sorted(map(int, range(groups.world().default_pg.size()) if given is None else given))
    return str(ranks) if len(ranks) <= _LISTED_RANKS else f"ranks {format_ranks(ranks)}"


def _note_collective(call: PatchedCall) -> None:
    group, *given = call.args
    if len(groups.world().pg_group_ranks.get(group, ())) < 2:
        return
    method = call.patch.name
    # Most methods take their outputs first, and then their inputs.
    tensor = _first_tensor(given[1:2]) if "reduce" not in method or "scatter" in method else None
    tensor = _first_tensor(given[:1]) if tensor is None else tensor
    has_gpu = groups.gpu_backend(group) is not None
    on_gpu = has_gpu and (tensor.is_cuda if tensor is not None else _is_gpu_barrier(group, call))
    before = call_log.collectives_started(group, on_gpu)
    _add(
        groups.usual_name(method), group, on_gpu, None, 0 if before is None else before + 1, tensor
    )


def _note_transfer(
    direction: str, group: Any, on_gpu: bool, peer: int | None, number: int | None, tensor: Any
) -> None:
    members = groups.members(group)
    if members:
        _add(direction, group, on_gpu, None if peer is None else members[peer], number or 0, tensor)


def _note_backward(_: PatchedCall) -> None:
    if groups.world().default_pg is not None and not backward.is_in_engine():
        _add(BACKWARD, None, False, None, 0, None)


def _note_new_group(call: PatchedCall) -> None:
    if groups.world().default_pg is not None and (ranks := ranks_of_new_group(call)) is not None:
        line = backward.users_line(sys._getframe(1))
        with _adding:
            _append(NewGroup(ranks, short_place(line.file, line.line) if line else ""))


def _note_destroying(call: PatchedCall) -> None:
    global generation
    generation += groups.means_all(call["group"])


def _add(
    operation: str, group: Any, on_gpu: bool, peer: int | None, number: int, tensor: Any
) -> None:
    """Log one call. This runs at every collective, so all that is slow is done once a site."""
    lines: list[object] = []
    called = module_frame = fsdp_frame = None
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and len(lines) < 2 * _USER_FRAMES:
        code = frame.f_code
        if frames.is_users_file(code.co_filename):
            lines += (id(code), frame.f_lineno)
        elif code is _module_call:
            module_frame = module_frame or frame
        elif code.co_filename == _c10d_file and waits.is_communication(code.co_name):
            called = (code.co_name, frame.f_lineno)
        elif code.co_filename.endswith(_FSDP_FILE):
            fsdp_frame = fsdp_frame or frame
        frame = frame.f_back
    module = module_frame.f_locals["self"] if module_frame else None
    unit = getattr(fsdp_frame.f_locals.get("self"), "_module_fqn", None) if fsdp_frame else None
    thread, caller = _thread_name(), backward.caller()
    owner = (id(group), generation, on_gpu, peer, id(module), unit, thread, caller and caller.place)
    if (key := (operation, called, owner, *lines)) not in _indexes:
        site = group_site(group, operation, on_gpu) if group else Site(operation)
        name, part = called or ("", 0)
        site = site._replace(called=name, part=part, peer=peer, thread=thread, stack=_stack())
        site = site._replace(module=unit or _path_of(module), is_fsdp=fsdp_frame is not None)
        _index(key, site)
    if (index := _indexes.get(key)) is not None:
        _write(index, number, tensor)


def _index(key: object, site: Site) -> None:
    with _adding:
        if site not in _sites and len(_sites) < history.MAX_SITES and _append(site):
            _counts.append(0)
            _sites[site] = len(_sites)
        if len(_indexes) >= _MAX_KEYS:
            _indexes.clear()
        _indexes[key] = _sites.get(site)


def _write(index: int, number: int, tensor: Any) -> None:
    shape, dtype = ((), b"") if tensor is None else (tuple(tensor.shape), _dtype_name(tensor.dtype))
    if len(shape) > MAX_DIMS:
        shape = (math.prod(shape[: 1 - MAX_DIMS]), *shape[1 - MAX_DIMS :])
    count = _counts[index] = _counts[index] + 1
    memory, offset = _memory(), history.CALLS_OFFSET + next(_slots) % MAX_CALLS * CALL.size
    COUNT.pack_into(memory, history.COUNTS_OFFSET + index * COUNT.size, count)
    sizes = (*shape, *(0,) * MAX_DIMS)[:MAX_DIMS]
    CALL.pack_into(memory, offset, time.time_ns(), index, count, number, dtype, len(shape), *sizes)


def _append(record: Site | NewGroup) -> bool:
    global _text_end
    line = history.encode_line(record)
    if has_room := _text_end + len(line) < history.TEXT_BYTES:
        _memory()[_text_end : _text_end + len(line)] = line
        _text_end += len(line)
    return has_room


def _stack() -> tuple[Frame, ...]:
    """The user's innermost frames, or on a library's own thread, the library's."""
    here = frames.visible_frames([*frames.outward(sys._getframe()), *backward.callers_frames()])
    outside = [f for f in here if not f.f_code.co_filename.endswith((_c10d_file, "c10d_logger.py"))]
    return tuple(
        map(frames.describe, (list(filter(frames.is_users, here)) or outside)[:_USER_FRAMES])
    )


def _path_of(module: Any) -> str:
    """The path from the outermost module that is being called, which needs no search for models."""
    if module is None:
        return ""
    calling = [f for f in frames.outward(sys._getframe()) if f.f_code is _module_call]
    outermost = calling[-1].f_locals["self"]
    if type(outermost).__hash__ is None:  # it is a dataclass, and cannot be a key
        return next((path for path, each in paths.walk(outermost) if each is module), "")
    if id(module) not in _paths.get(outermost, ()):
        _paths[outermost] = {id(each): path for path, each in paths.walk(outermost)}
    return str(_paths[outermost].get(id(module), ""))


def _thread_name() -> str:
    """Empty for the main thread and autograd's. Numbers are dropped, since threads come and go."""
    ident = threading.get_ident()
    if ident == frames.main_thread().ident or backward.is_in_engine():
        return ""
    name = getattr(vars(threading)["_active"].get(ident), "name", "native")
    return re.sub(r"[-_]\d+", "", name)


def _first_tensor(given: list[Any]) -> Any:
    while given and isinstance(given[0], (list, tuple)):
        given = list(given[0][:1])
    return given[0] if given and hasattr(given[0], "is_cuda") and not given[0].is_nested else None


def _is_gpu_barrier(group: Any, call: PatchedCall) -> bool:
    device = getattr(call.kwargs.get("opts") or call.args[-1], "device", None)
    return not groups.has_cpu_backend(group) or getattr(device, "type", "cpu") == "cuda"


@functools.cache
def _dtype_name(dtype: object) -> bytes:
    return short_name(dtype).encode()


@functools.cache
def _memory() -> mmap.mmap:
    return shared_files.create(HISTORY, history.FILE_BYTES)


def _forget() -> None:
    """In a forked child, which would otherwise write to its parent's file."""
    global _text_end, _adding
    _text_end, _adding = 0, threading.RLock()
    for table in (_indexes, _sites, _counts):
        table.clear()
    _memory.cache_clear()
