"""Decides whether GradScaler's skipped steps are its ordinary search for a scale, or endless."""

from __future__ import annotations

_FEWEST_SKIPS = 3
_MOST_SKIPS = 50  # for a scaler that lowers its scale slowly
_LONGEST_FALL = 256.0
_LOWEST_SCALE = 2.0**-14  # the smallest normal number in float16


class Skips:
    """Counts the steps that one scaler has skipped in a row."""

    def __init__(self) -> None:
        self.count = 0
        self.scale = 1.0
        self._last_good_scale = 0.0

    def note_update(self, before: float, after: float) -> None:
        self.scale = after
        if after < before:
            self.count += 1
        else:
            self.count, self._last_good_scale = 0, before

    def are_endless(self, has_script_ended: bool) -> bool:
        """A scale below 1 is no proof by itself: a loss that is a large sum needs one."""
        if self.count >= _MOST_SKIPS:
            return True
        has_fallen = self.scale * _LONGEST_FALL <= self._last_good_scale
        is_hopeless = has_fallen or self.scale < _LOWEST_SCALE or has_script_ended
        return self.count >= _FEWEST_SKIPS and self.scale < 1 and is_hopeless
