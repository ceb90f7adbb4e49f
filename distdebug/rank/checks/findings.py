"""What the checks share: a rank asks the launcher, and stops if the answer is a finding."""

from __future__ import annotations

import sys
from types import FrameType

from distdebug.model.messages.answers import Stop
from distdebug.model.messages.from_rank import FindingSeen
from distdebug.model.snapshot import short_place
from distdebug.model.wire import Message
from distdebug.rank.core import backward, channel, frames
from distdebug.rank.debugger import stops


def callers() -> list[FrameType]:
    """The stack of the script's call, innermost first. It must not outlive the call."""
    # Leave out the asking frame: the cycle would keep the script's tensors and groups alive.
    return [*frames.outward(sys._getframe(2)), *backward.callers_frames()]


def users_frame(stack: list[FrameType]) -> FrameType | None:
    visible = [frame for frame in stack if not frames.is_ours(frame.f_code.co_filename)]
    return next(filter(frames.is_users, visible), visible[0] if visible else None)


def place_of(frame: FrameType | None) -> str:
    return short_place(frame.f_code.co_filename, frame.f_lineno) if frame else "a native thread"


def ask(question: Message, frame: FrameType | None, held: str) -> None:
    """`held` says where the rank is, if it stops: "before a mismatched collective"."""
    stop_if_told(channel.ask(question, Stop), frame, held)


def stop_if_told(answer: Stop | None, frame: FrameType | None, held: str) -> None:
    if answer is not None:
        if frame is not None:
            stops.at_finding(frame, f"is held {held} at {place_of(frame)}", answer.is_culprit)
        channel.ask(FindingSeen())  # never answered: the job ends
