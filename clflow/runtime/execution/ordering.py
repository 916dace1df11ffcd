"""Orders a run after the other commands that touch the caller's device memory."""

from __future__ import annotations

import threading

from clflow.errors import DeviceError
from clflow.runtime.execution.run import Run
from clflow.runtime.opencl.handles import Event
from clflow.runtime.opencl.memory import root_of
from clflow.runtime.opencl.queues import still_pending


class Writers:
    """The runs in flight that write to a caller's memory. A cancelled one must not undo a later one's work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Under the lock: for each allocation, the last run to write to it and that run's events.
        self._latest: dict[int, tuple[Run, list[Event]]] = {}

    def __len__(self) -> int:
        return len(self._latest)

    def enqueue(self, run: Run) -> None:
        places = run.device_memory()
        own = [event for place in places for event in getattr(place.owner, "events", ())]
        before = still_pending([*run.wait_for, *own])
        read = {root_of(place.memory)[0] for place in places if place.memory is not None}
        written = {root_of(place.memory)[0] for place in run.targets.values() if place.memory is not None}
        with self._lock:
            if not run.is_wanted():
                raise DeviceError("the run was cancelled")
            for root in read & self._latest.keys():
                before += self._latest[root][1]
            try:
                run.enqueue(before)
            finally:
                # Each of a run's kernels follows `before`, so its own events stand for those too.
                if any(launcher for launcher, _ in zip(run.sized.built.launchers, run.events)):
                    self._latest |= dict.fromkeys(written, (run, list(run.events)))

    def forget(self, run: Run) -> None:
        with self._lock:
            self._latest = {root: entry for root, entry in self._latest.items() if entry[0] is not run}
