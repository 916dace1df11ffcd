"""The shared engine behind `clflow.run`, made on first use and again if its device is lost."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Literal

from clflow.engine import Engine, close_later
from clflow.pipeline import PipelineLike
from clflow.result import Result
from clflow.streaming import Stream

_lock = threading.Lock()
_engine: Engine | None = None


def default_engine() -> Engine:
    """The engine that `run`, `run_sync` and `stream` use."""
    global _engine
    with _lock:
        if _engine is None or _engine._closed:
            _engine = Engine()
        elif _engine._executors and _engine._executors[0].lost:
            close_later(_engine._executors)
            _engine = Engine()
        return _engine


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def run(
    pipeline: PipelineLike, inputs: Any, *, on_device: bool = False, out: Mapping[str, Any] | None = None
) -> Result:
    """`Engine.run` on the shared engine."""
    return await default_engine().run(pipeline, inputs, on_device=on_device, out=out)


def run_sync(
    pipeline: PipelineLike, inputs: Any, *, on_device: bool = False, out: Mapping[str, Any] | None = None
) -> Result:
    """`Engine.run_sync` on the shared engine."""
    return default_engine().run_sync(pipeline, inputs, on_device=on_device, out=out)


def stream(
    pipeline: PipelineLike,
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    overflow: Literal["wait", "drop_oldest"] = "wait",
    copy: bool = True,
    on_device: bool = False,
) -> Stream:
    """`Engine.stream` on the shared engine."""
    return default_engine().stream(pipeline, source, overflow=overflow, copy=copy, on_device=on_device)
