"""Keeps a multiplex's sources up to date when the host cannot copy all their frames.

A reader that spends longer on a frame than its camera takes to send the next falls ever further behind, however many
frames are dropped after their copy. So under such a load, some are dropped before it.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from clflow.util.event_loop import Flag
from clflow.util.workers import COPIERS, before_slow_work, current, when_free

# How much longer a reader may take over its frames than it has waited for them. That sees it through a brief stall.
_ALLOWANCE_SECONDS = 0.1
# A skipped frame may turn out to be its source's last. So none is, until this many more have met a crowd than have not.
_LASTING_FRAMES = 1000


class Turnstile:
    """Lets only a few readers copy a frame at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Under the lock. A turn passes straight to whoever has waited longest.
        self._free, self._line = COPIERS, deque[Flag]()
        # Those that have read a frame, and not yet put it in their lane.
        self.crowd: set[Pace] = set()
        # Any reader writes it. A lost update only moves the start of skipping by a frame.
        self._pressure = 0

    def is_overloaded(self) -> bool:
        """Asked once for each frame that comes."""
        is_crowded = len(self.crowd) >= COPIERS
        self._pressure = min(self._pressure + 1, 2 * _LASTING_FRAMES) if is_crowded else max(self._pressure - 1, 0)
        return is_crowded and self._pressure > _LASTING_FRAMES

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """It is given up at the start of a long wait, as for a file or for decoding."""
        with when_free(self._lock):
            if must_wait := not self._free:
                before_slow_work()
                self._line.append(called := Flag())
            else:
                self._free -= 1
        if must_wait:
            called.block()
        held, outer = [self._pass_on], (current.on_wait, current.waits_on_copies)

        def give_up() -> None:
            while held:
                held.pop()()

        try:
            current.on_wait, current.waits_on_copies = give_up, False
            yield
        finally:
            current.on_wait, current.waits_on_copies = outer
            give_up()

    def _pass_on(self) -> None:
        with when_free(self._lock):
            if self._line:
                self._line.popleft().set()
            else:
                self._free += 1


class Pace:
    """One reader's balance of time: what it has waited for its source, less what its frames have taken."""

    def __init__(self, turnstile: Turnstile) -> None:
        self._turnstile, self._balance = turnstile, _ALLOWANCE_SECONDS

    def admits(self, waited: float) -> bool:
        """Whether to take in a frame that came after so many seconds. If so, `leave` must follow."""
        self._balance, turnstile = min(self._balance + waited, _ALLOWANCE_SECONDS), self._turnstile
        if turnstile.is_overloaded() and self._balance < 0:
            return False
        turnstile.crowd.add(self)
        return True

    def leave(self, spent: float = 0) -> None:
        self._turnstile.crowd.discard(self)
        self._balance = max(self._balance - spent, -_ALLOWANCE_SECONDS)
