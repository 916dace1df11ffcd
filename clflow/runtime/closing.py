"""Closes an engine's devices: when it is asked to, or once it has been dropped."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clflow.runtime.opencl import process
from clflow.util.workers import hand_over, long_wait

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor


def close_all(executors: Sequence[Executor], timeout: float | None = None) -> None:
    with long_wait():
        for executor in executors:
            executor.close(timeout)


def close_later(executors: Sequence[Executor]) -> None:
    """On a worker: the caller may be an event loop, or one of the very threads that closing joins."""
    hand_over(close_all, executors, process.DRAIN_SECONDS)


def abandoned(executors: Sequence[Executor]) -> None:
    if process.forked or process.open_devices.isdisjoint(executors):
        return
    unclosed = any(executor.scheduler.refusal is None for executor in executors)
    close_later(executors)
    if unclosed:
        warnings.warn("a clflow.Engine was never closed", ResourceWarning, stacklevel=1)
