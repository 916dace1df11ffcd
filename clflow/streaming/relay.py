"""Passes a pipeline's state from each frame of a source to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job


class Relay:
    """One source's state, which goes when this does. Its window's lock guards it.

    `busy` is the job of the one frame that may be on its way. Whoever starts that may `hand_to` without the lock.
    """

    def __init__(self, set_state: Callable[[Job, Any], None]) -> None:
        self._set_state = set_state
        self.busy: Job | None = None
        # What the last good frame left.
        self._state: Any = None

    def hand_to(self, job: Job) -> None:
        """Before a frame's job is submitted, or joins a batch."""
        job.keeps_state = True
        if self._state:
            self._set_state(job, self._state)

    def take_from(self, job: Job, place: int = 0) -> None:
        """For a job that is done, before its outcome is taken. One that failed leaves the state as it was."""
        if job is self.busy:
            state, self.busy = job.states.pop(place, None), None
            if job.error is None and place not in job.errors:
                self._state = state
