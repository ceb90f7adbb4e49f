"""Owns a rank's recording: which step it is in, and the entries that it writes."""

from __future__ import annotations

import contextlib
import linecache
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from distdebug.model.messages.from_rank import Recorded
from distdebug.model.recording import WEIGHTS, End, Entry, Order
from distdebug.rank.core import channel, frames, identity
from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.recording import changes, files, values
from distdebug.rank.recording.files import Files
from distdebug.rank.tensors import examine


class Place(NamedTuple):
    """The fields of an Entry that are known before its values are."""

    name: str
    call: int = 0
    nth: int = 0
    parent: str | None = None
    file: str = ""
    line: int = 0
    source: str = ""


class Recorder:
    """Writes entries while the step is one of those ordered. A failed write ends the recording."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.step = 0
        self.is_finished = False
        self.has_plain_updates = True
        self._files: Files | None = None
        self._has_failed = self._is_parent = False
        self._skipped_steps = 0
        self._lock = threading.RLock()  # backward may run on several threads

    @property
    def is_recording(self) -> bool:
        is_due = self.order.first_step <= self.step and self.order.folder is not None
        return is_due and not (self.is_finished or self._has_failed)

    def add(
        self, phase: str, place: Place, labelled: Any, parameter: Any = None, **facts: Any
    ) -> None:
        """Record tensors, each given with its slot. `parameter` is the one that they belong to."""
        with self._lock, self._writing(), unobserved():
            stored: dict[int, tuple[files.Stored, dict[str, Any]] | None] = {}
            for slot, tensor in labelled if self.is_recording else ():
                if id(tensor) not in stored:
                    stored[id(tensor)] = self._store(tensor, phase, parameter)
                if found := stored[id(tensor)]:
                    own = place._asdict() | found[0]._asdict() | found[1] | facts
                    own |= {"time": time.time_ns(), "requires_grad": tensor.requires_grad}
                    self._open().add(Entry(step=self.step, phase=phase, slot=slot, **own))

    def skip_step(self) -> None:
        self._skipped_steps += 1
        with self._lock:
            if self._files is not None:
                self._files.drop_step()

    def end_step(self) -> None:
        with self._lock, self._writing():
            if self._files is not None:
                self._files.end_step()
        self.step += 1
        if self.step > self.order.last_step:
            self.finish()

    def finish(self) -> None:
        if self.is_finished:
            return
        steps = max(0, self.step - self.order.first_step)
        with self._lock, self._writing():
            if self.order.folder is not None and not self._has_failed:
                facts = (_uses_tf32(), changes.has_removed_dropout, self.has_plain_updates)
                self._open().end(End(steps, *facts, tuple(changes.guessed), self._skipped_steps))
        self.is_finished, self._files = True, None
        if not self._is_parent:
            channel.send(Recorded(steps))

    def _store(
        self, tensor: Any, phase: str, parameter: Any
    ) -> tuple[files.Stored, dict[str, Any]] | None:
        local = examine.local_values(tensor)
        if local is None or (placement := values.placement(tensor, local, parameter)) is None:
            return None
        if local.is_complex():
            local, placement = loaded_torch().view_as_real(local.resolve_conj()), {}
        elif not files.can_store(local):
            local = local.float()
        return self._open().store(
            local, phase == WEIGHTS and self.order.has_whole_weights
        ), placement

    def _open(self) -> Files:
        assert self.order.folder is not None and channel.setup is not None
        if self._files is None:
            self._files = Files(
                self.order, self.order.folder, identity.rank(), channel.setup.world_size
            )
        return self._files

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except files.LargerJob:
            self._has_failed = self._is_parent = True
        except OSError as error:
            self._has_failed, self._files = True, None
            channel.notice(
                f"cannot write the recording in {self.order.folder} ({error.strerror}), so it is "
                "cut short; choose another folder, or lower --record-budget"
            )


def calling_frame() -> FrameType | None:
    """The innermost frame outside torch: the user's, or that of a library of models."""
    for frame in frames.outward(sys._getframe(1)):
        file = frame.f_code.co_filename
        is_passing_on = frame.f_code.co_name in ("__call__", "wrapper") and not frames.is_users(
            frame
        )
        if not (frames.is_torchs(file) or frames.is_ours(file) or is_passing_on):
            return frame
    return None


def line_of(frame: FrameType | None) -> tuple[str, int, str]:
    if frame is None:
        return "", 0, ""
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return file, line, linecache.getline(file, line).strip()[:200]


def uses_real_gpu() -> bool:
    """Whether the script has used CUDA, and not what --cpu emulates."""
    torch, is_emulated = loaded_torch(), channel.setup is not None and channel.setup.emulates_gpus
    return torch is not None and torch.cuda.is_initialized() and not is_emulated


def _uses_tf32() -> bool:
    """Whether the script has asked for float32 matrix products with 10 bits of precision."""
    if not uses_real_gpu():
        return False
    matmul = loaded_torch().backends.cuda.matmul
    return bool(getattr(matmul, "fp32_precision", "") == "tf32" or matmul.allow_tf32)
