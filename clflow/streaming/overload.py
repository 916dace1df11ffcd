"""Keeps a multiplex's sources up to date when the host cannot copy all their frames.

A reader that spends longer on a frame than its camera takes to send the next falls ever further behind, however many
frames are dropped after their copy. So under such a load, some are dropped before it.
"""

from __future__ import annotations

from clflow.util.workers import COPIERS

# How much longer a reader may take over its frames than it has waited for them. That sees it through a brief stall.
_ALLOWANCE_SECONDS = 0.1
# The debt of one that has used that up. It keeps most readers out of the line for a copy, so that the line is short.
_DEBT_SECONDS = 1.0
# A skipped frame may turn out to be its source's last. So none is, until this many more have met a crowd than have not.
_LASTING_FRAMES = 1000


class Crowd:
    """The readers that have read a frame, and not yet put it in their lane."""

    def __init__(self) -> None:
        self.readers: set[Pace] = set()
        # Any reader writes these, and a lost update moves the start of skipping by a frame. The second counts the times
        # that it was empty, which shows that no reader was behind, as between the frames of cameras that are in step.
        self._pressure = self.rests = 0

    def is_overloaded(self) -> bool:
        """Asked once for each frame that comes."""
        is_crowded = len(self.readers) >= COPIERS
        self._pressure = min(self._pressure + 1, 2 * _LASTING_FRAMES) if is_crowded else max(self._pressure - 1, 0)
        return is_crowded and self._pressure > _LASTING_FRAMES


class Pace:
    """One reader's balance of time: what it has waited for its source, less what its frames have taken."""

    def __init__(self, crowd: Crowd) -> None:
        self._crowd, self._balance = crowd, _ALLOWANCE_SECONDS
        self._rests = crowd.rests

    def admits(self, waited: float) -> bool:
        """Whether to take in a frame that came after so many seconds. If so, `leave` must follow."""
        crowd = self._crowd
        has_rested, self._rests = self._rests != crowd.rests and self._balance >= 0, crowd.rests
        self._balance = _ALLOWANCE_SECONDS if has_rested else min(self._balance + waited, _ALLOWANCE_SECONDS)
        if crowd.is_overloaded() and self._balance < 0:
            return False
        crowd.readers.add(self)
        return True

    def leave(self, spent: float = 0) -> None:
        self._crowd.readers.discard(self)
        self._crowd.rests += not self._crowd.readers
        self._balance = -_DEBT_SECONDS if spent > self._balance >= 0 else max(self._balance - spent, -_DEBT_SECONDS)
