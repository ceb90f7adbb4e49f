"""What the comparison of two recordings tells the launcher, and how large an error may be."""

from __future__ import annotations

from typing import NamedTuple

WORST_ERROR = 1e30  # stands for an infinite error, which JSON cannot hold
COARSE_EPSILON = 1e-5  # above this, the precision is that of 16 bits or of TF32
_FINE_JUMP = 32.0
_HIGHEST_JUMP = 0.25
_NOISE_IN_EPSILONS = 16.0  # for float32, where smaller noise would seldom flip a ReLU


class Measurement(NamedTuple):
    """How far one of the job's tensors is from the reference's."""

    step: int
    phase: str
    name: str
    slot: str
    error: float  # |job - reference| / |reference|
    tolerance: float
    ranks: tuple[int, ...] = ()  # those whose part is off, or else all that have the tensor
    nth: int = 0
    parent: str | None = None
    file: str = ""
    line: int = 0
    source: str = ""
    own_names: tuple[str, ...] = ()  # `name` on each of the job's ranks, if some have another
    layout: str = ""  # how the parts fit, if they do
    summed: tuple[int, ...] = ()  # it fits only as a sum over these ranks, and others like them
    factor: float = 1.0  # it fits only as this multiple of the reference's
    is_float: bool = True
    requires_grad: bool = False
    is_data: bool = False  # it has come from outside the model
    is_random: bool = False
    is_sketch: bool = False
    is_same_on_ranks: bool = False  # there are several ranks, and all have the same values
    has_uneven_calls: bool = False  # some ranks have called the model more often than others
    replicas_differ: bool = False  # the ranks have all of it, and not the same values

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance

    @property
    def key(self) -> str:
        return key_of(self.step, self.phase, self.name, self.slot, self.nth)


class Progress(NamedTuple):
    """How many tensors have been compared."""

    done: int
    total: int


class Summary(NamedTuple):
    """The comparison's last message."""

    sizes: tuple[int, ...]  # the number of ranks in the reference, and in the job
    unpaired: tuple[str, ...]
    epsilon: float
    has_noise: bool  # a perturbed run of the reference was there to set the tolerance
    dropout_was_off: bool = False
    guessed: tuple[str, ...] = ()
    skipped_steps: tuple[int, ...] = (0, 0)  # by GradScaler, in the reference and in the job


class Refused(NamedTuple):
    """A recording cannot be read."""

    reason: str
    is_wrong_use: bool


def key_of(step: int, phase: str, name: str, slot: str, nth: int) -> str:
    return f"{step} {phase} {nth} {slot} of {name}"


def noise_for(epsilon: float) -> float:
    """The relative noise for a perturbed run: about one rounding, at each leaf module."""
    return epsilon / 2 if epsilon > COARSE_EPSILON else epsilon * _NOISE_IN_EPSILONS


class Tolerance:
    """An error is too large if it jumps above all earlier errors, and above the perturbed run's.

    No fixed limit would do: rounding errors grow along the model, and grow a thousandfold at an
    optimizer's step.
    """

    def __init__(self, epsilon: float, has_noise: bool, is_same_layout: bool) -> None:
        self._largest, self._noise = epsilon, 0.0
        self._has_failed = False
        # In 16 bits, one flipped ReLU or router can raise the error ninefold.
        coarse = 2.0 if has_noise else 3.0 if is_same_layout else 10.0
        self._jump = coarse if epsilon > COARSE_EPSILON else _FINE_JUMP

    @property
    def limit(self) -> float:
        return max(min(self._jump * self._largest, _HIGHEST_JUMP), 2 * self._noise)

    def note_noise(self, error: float) -> None:
        self._noise = max(self._noise, error)

    def note(self, tensor: Measurement) -> None:
        """After a wrong tensor, errors may be its effects, and so must not raise the limit."""
        self._has_failed |= tensor.is_wrong
        if tensor.is_float and not self._has_failed:
            self._largest = max(self._largest, tensor.error)

    def note_step(self, drift: float) -> None:
        """`drift` is the relative distance between the two runs' weights after the step."""
        self._largest, self._has_failed = max(self._largest, drift), False
