"""Finds by trial how many threads should share the copy of one frame.

Hosts differ too much for a rule. One core copies a frame in less time than it takes to wake another on some, and
takes six times as long on others.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter

from clflow.util.workers import cores

# A copy that takes less than this gets no more threads, and a thread that saves less than a sixth is not kept.
_SLOW_SECONDS, _WORTH_A_THREAD = 300e-6, 5 / 6
# The copies in one trial, and those after which the trials start again.
_TRIAL, _SETTLED = 5, 500
_MOST_THREADS = 4


class _Search:
    """It adds one thread at a time, for as long as that pays."""

    def __init__(self) -> None:
        self.threads, self._settled_for = 1, 0
        # In seconds for each byte: this trial's copies, and the median of the trial before.
        self._paces: list[float] = []
        self._before = math.inf

    def settle(self, threads: int) -> None:
        self.threads, self._settled_for, self._paces, self._before = threads, _SETTLED, [], math.inf

    def note(self, nbytes: int, seconds: float) -> None:
        if self._settled_for:
            self._settled_for -= 1
            self.threads = self.threads if self._settled_for else 1
            return
        self._paces.append(seconds / nbytes)
        if len(self._paces) < _TRIAL:
            return
        pace = sorted(self._paces)[_TRIAL // 2]
        if pace > self._before * _WORTH_A_THREAD:
            self.settle(self.threads - 1)
        elif pace * nbytes < _SLOW_SECONDS or self.threads >= min(cores() // 2, _MOST_THREADS):
            self.settle(self.threads)
        else:
            self.threads, self._paces, self._before = self.threads + 1, [], pace


class CopyTrials:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        # Whoever finds the turn taken sets this, and whoever has it clears it.
        self._crowded = False
        # Only the thread that has the turn uses these. They are by the number of bits in a copy's size.
        self._searches: defaultdict[int, _Search] = defaultdict(_Search)

    def copy(self, on_threads: Callable[[int], None], nbytes: int) -> None:
        """Call `on_threads` once, with how many to use. Copies that overlap have their cores already, and get one."""
        if self._turn.locked():
            self._crowded = True
            on_threads(1)
            return
        with self._turn:
            search, start = self._searches[nbytes.bit_length()], perf_counter()
            on_threads(search.threads)
            search.note(nbytes, perf_counter() - start)
            if self._crowded:
                self._crowded = False
                search.settle(1)
