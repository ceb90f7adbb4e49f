"""Stops a rerun at the first difference that `diff` has found, and sets distdebug.reference."""

from __future__ import annotations

import sys
from typing import Any

from distdebug.model import recording
from distdebug.model.measurements import key_of
from distdebug.model.recording import BACKWARD, FORWARD, INPUT, StopAt
from distdebug.rank.checks import findings
from distdebug.rank.core import channel, identity
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.debugger import stops
from distdebug.rank.recording import reading, values
from distdebug.rank.recording.reading import Listed
from distdebug.rank.recording.recorder import Place, Recorder, uses_real_gpu

_has_stopped = False


def at_module(recorder: Recorder, place: Place) -> None:
    """Call this before a module runs. A difference in backward stops at the module's forward."""
    stop = recorder.order.stop
    if stop and stop.phase in (INPUT, FORWARD, BACKWARD) and stop.nth == place.nth:
        names = stop.names
        if place.name == names[identity.rank() if len(names) > 1 else 0]:
            at_phase(recorder, stop.phase)


def at_phase(recorder: Recorder, phase: str) -> None:
    global _has_stopped
    stop = recorder.order.stop
    if stop is None or _has_stopped or (stop.step, stop.phase) != (recorder.step, phase):
        return
    _has_stopped = True
    with unobserved(), channel.degrading("read the reference's tensor"):
        vars(sys.modules["distdebug"])["reference"] = _reference(stop)
    if (frame := findings.users_frame(findings.callers())) is not None:
        stops.at_difference(frame)


def _reference(stop: StopAt) -> Any:
    """The whole tensor, on this rank's device. That of several microbatches is a list."""
    listed = [
        Listed(index.header.rank, e)
        for index in recording.read(stop.reference)
        for e in index.entries
        if key_of(e.step, e.phase, e.name, e.slot, e.nth) == stop.key and not e.is_sketch
    ]
    pieces = reading.pieces(stop.reference, listed, [values.DTENSOR])
    ranks = {piece.rank for piece in pieces}
    own = [
        p.tensor
        for p in pieces
        if p.rank == (identity.rank() if identity.rank() in ranks else min(ranks))
    ]
    if uses_real_gpu():
        own = [tensor.cuda() for tensor in own]
    return own[0] if len(own) == 1 else own or None
