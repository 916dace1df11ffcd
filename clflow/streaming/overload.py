"""Keeps a multiplex's sources up to date when the host cannot copy all their frames.

A reader that waits longer for its copy than its camera takes to send the next frame falls ever further behind, however
many frames are dropped afterwards. So under such a load, some are dropped before their copy.
"""

from __future__ import annotations

from clflow.util.workers import WorkerPool

# A skipped frame may turn out to be its source's last. So none is, until this many more have been late than have not.
_LASTING_FRAMES = 1000


class Pace:
    """One reader's share of the threads that copy. The more frames it has skipped, the longer a line it will join.

    So the line stays short and every source has its turn, with no clock. The length grows as a square, so that the last
    of cameras that are in step soon gets a turn too.
    """

    # Every reader in the process writes this, and a lost update moves the start of skipping by a frame.
    _pressure = 0
    _skips, _rests, _may_skip = 0, -1, False

    def admits(self, copiers: WorkerPool) -> bool:
        """Asked once for each frame."""
        if self._may_skip and copiers.busy + len(copiers.tasks) >= copiers.count + self._skips**2:
            self._skips += 1
            return False
        # A frame is late if the copying has not paused since the one before, as it does between cameras' bursts.
        is_late, self._rests, self._skips = copiers.busy and copiers.rests == self._rests, copiers.rests, 0
        Pace._pressure = min(Pace._pressure + 1, 2 * _LASTING_FRAMES) if is_late else max(Pace._pressure - 1, 0)
        # Were all the readers to stop skipping in the same moment, their line would be as long as ever.
        self._may_skip = Pace._pressure > _LASTING_FRAMES
        return True
