"""Where a rank is in its model and in training."""

from __future__ import annotations

from typing import NamedTuple

FORWARD, RECOMPUTE, BACKWARD = "forward", "recompute", "backward"


class Position(NamedTuple):
    """A thread's module, phase, step and call. Each is empty or None where it is unknown."""

    module: str = ""  # the path from the model; empty for the model itself
    model: str = ""  # the class of the outermost module that holds this one
    phase: str = ""
    step: int | None = None  # how many optimizer steps the rank has taken
    call: int | None = None  # which of the module's calls in this step, from 1
    is_eval: bool = False

    def __str__(self) -> str:
        # Outside a model, step 0 says nothing: a script that does not train is always there.
        has_step = self.step is not None and (self.step or self.phase)
        parts = (
            self.module or self.model,
            self.phase,
            has_step and f"step {self.step}",
            self.call and f"call {self.call}",
            self.is_eval and "eval mode",
        )
        return ", ".join(str(part) for part in parts if part)
