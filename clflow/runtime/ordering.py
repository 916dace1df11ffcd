"""Orders a run after the other commands that touch the caller's device memory."""

from __future__ import annotations

import threading

import pyopencl as cl

from clflow.errors import DeviceError
from clflow.runtime.binding import root_of
from clflow.runtime.run import Run


def _callers_events(run: Run) -> list[cl.Event]:
    """Those that are not over yet. Runtimes may hang on a failed event, so one is never passed on."""
    events = [*run.job.wait_for, *(event for place in run.on_device() for event in getattr(place.owner, "events", ()))]
    pending = []
    for event in events:
        status = event.command_execution_status
        if status < 0:
            raise DeviceError(f"an event that the run waits for has failed, with status {status}")
        if status != cl.command_execution_status.COMPLETE:
            pending.append(event)
    for queue in {event.command_queue for event in pending if event.command_type != cl.command_type.USER}:
        queue.flush()
    return pending


class Writers:
    """The runs in flight that write to a caller's memory. A cancelled one must not undo a later one's work."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[Run, list[cl.Event]]] = {}
        self._lock = threading.Lock()

    def enqueue(self, run: Run) -> None:
        before = _callers_events(run)
        read = {root_of(place.memory)[0] for place in run.on_device() if place.memory is not None}
        written = {root_of(place.memory)[0] for place in run.targets.values() if place.memory is not None}
        with self._lock:
            if run.job.done:
                raise DeviceError("the run was cancelled")
            for root in read & self._latest.keys():
                before += self._latest[root][1]
            try:
                run.enqueue(before)
            finally:
                # Each of a run's kernels follows `before`, so its own events stand for those too.
                if any(launcher for launcher, _ in zip(run.loaded.launchers, run.events)):
                    self._latest |= dict.fromkeys(written, (run, list(run.events)))

    def forget(self, run: Run) -> None:
        with self._lock:
            self._latest = {root: entry for root, entry in self._latest.items() if entry[0] is not run}
