"""Keeps a multiplex's sources up to date when the host cannot copy all their frames.

A reader that waits longer for its copy than its camera takes to send the next frame falls ever further behind, however
many frames are dropped afterwards. So under such a load, some are dropped before their copy.
"""

from __future__ import annotations

from clflow.util.workers import WorkerPool

# A skipped frame may turn out to be its source's last. So none is, until this many more have been late than have not.
_LASTING_FRAMES = 1000


class Overload:
    """Any reader of one multiplex writes `pressure`, and a lost update moves the start of skipping by a frame."""

    pressure = 0


class Pace:
    """One reader's share of the threads that copy. The more frames it has skipped, the longer a line it will join.

    So the line stays short, and every source has its turn. The length grows as a square, so that the last of cameras
    that are in step soon has one too.
    """

    def __init__(self, overload: Overload, copiers: WorkerPool) -> None:
        self._overload, self._copiers = overload, copiers
        self._rests, self._may_skip = -1, False
        # When the last frame that it took in came, and when that was in its lane.
        self._came = self.copied = 0.0

    def admits(self, now: float, skips: int) -> bool:
        """Asked once for each frame. `skips` are those in a row before it that were not admitted."""
        overload, copiers = self._overload, self._copiers
        if not skips:
            # Skipping keeps waits short, so then only a pause in the copying shows that the overload is over.
            is_slow = self._may_skip or self.copied - self._came > now - self.copied
            # It pauses between the bursts of cameras that are in step, however long each waits in one.
            is_late = is_slow and copiers.rests == self._rests
            overload.pressure = min(max(overload.pressure + (1 if is_late else -1), 0), 2 * _LASTING_FRAMES)
        # A frame that comes in a small part of a copy's time was waiting already, and newer ones may wait behind it.
        is_backlog = 16 * (now - self.copied) < self.copied - self._came
        if self._may_skip and (is_backlog or copiers.busy + len(copiers.tasks) >= copiers.count + skips**2):
            return False
        # Were all the readers to stop skipping in the same moment, their line would be as long as ever.
        self._may_skip = overload.pressure > _LASTING_FRAMES
        self._rests, self._came = copiers.rests, now
        return True
