"""What must happen to OpenCL state when the process forks or exits."""

from __future__ import annotations

import atexit
import os
from typing import Protocol

from clflow.errors import DeviceError
from clflow.util.workers import POOLS


class Closable(Protocol):
    def close(self, timeout: float | None = None) -> None: ...


# How long a device that nobody closed may take to finish its work, so that a hung one cannot hold up the exit.
DRAIN_SECONDS = 30
# The devices that have threads. A forked child keeps them too: freeing their objects there could hang it.
open_devices: set[Closable] = set()
forked = False
_claimed = False


def claim() -> None:
    """Note that this process uses OpenCL, or refuse if it inherited a driver whose threads are gone."""
    global _claimed
    if forked:
        raise DeviceError(
            "OpenCL was in use before this process was forked, and drivers do not survive that. Start workers "
            "with spawn (multiprocessing.get_context('spawn')), or fork before the first run"
        )
    _claimed = True


def _after_fork() -> None:
    global forked
    forked = _claimed


@atexit.register
def _drain() -> None:
    """A thread that is still inside the driver when the interpreter ends would abort the process."""
    if not forked:
        for device in list(open_devices):
            device.close(DRAIN_SECONDS)
        for pool in POOLS:
            pool.drain(DRAIN_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
