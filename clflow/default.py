"""The shared engine behind `clflow.run`, made on first use and again if its device is lost."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Literal

from clflow.engine import Engine, retire_if_spent
from clflow.pipeline.model import PipelineLike
from clflow.result import Result
from clflow.runtime.settings import Errors
from clflow.streaming.multiplex import Multiplex, Overflow
from clflow.streaming.stream import Stream

_lock = threading.Lock()
# Under the lock.
_engine: Engine | None = None


def default_engine() -> Engine:
    """The engine that `run`, `run_sync`, `stream` and `multiplex` use."""
    global _engine
    with _lock:
        if _engine is None or retire_if_spent(_engine):
            _engine = Engine()
        return _engine


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def run(
    pipeline: PipelineLike,
    inputs: Any,
    *,
    on_device: bool | Literal["cuda"] = False,
    out: Mapping[str, Any] | None = None,
    join: bool = True,
    errors: Errors = "raise",
    seed: int | None = None,
) -> Result:
    """`Engine.run` on the shared engine."""
    running = default_engine().run(pipeline, inputs, on_device=on_device, out=out, join=join, errors=errors, seed=seed)
    # A traceback would hold this frame, and so the caller's buffers, long after a cancel.
    del inputs
    return await running


def run_sync(
    pipeline: PipelineLike,
    inputs: Any,
    *,
    on_device: bool | Literal["cuda"] = False,
    out: Mapping[str, Any] | None = None,
    join: bool = True,
    errors: Errors = "raise",
    seed: int | None = None,
) -> Result:
    """`Engine.run_sync` on the shared engine."""
    try:
        return default_engine().run_sync(
            pipeline, inputs, on_device=on_device, out=out, join=join, errors=errors, seed=seed
        )
    finally:
        del inputs


def stream(
    pipeline: PipelineLike,
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    overflow: Literal["wait", "drop_oldest"] = "wait",
    copy: bool = True,
    on_device: bool | Literal["cuda"] = False,
    keep_source: bool = False,
    seed: int | None = None,
) -> Stream:
    """`Engine.stream` on the shared engine."""
    engine = default_engine()
    return engine.stream(
        pipeline, source, overflow=overflow, copy=copy, on_device=on_device, keep_source=keep_source, seed=seed
    )


def multiplex(
    pipeline: PipelineLike,
    sources: Mapping[str, Iterable[Any] | AsyncIterable[Any]],
    *,
    batch: int = 16,
    max_wait: float = 0.01,
    overflow: Overflow | Mapping[str, Overflow] = "wait",
    copy: bool = True,
    on_device: bool | Literal["cuda"] = False,
    join: bool = True,
    keep_source: bool = False,
    keep_open: bool = False,
    seed: int | None = None,
) -> Multiplex:
    """`Engine.multiplex` on the shared engine."""
    return default_engine().multiplex(
        pipeline,
        sources,
        batch=batch,
        max_wait=max_wait,
        overflow=overflow,
        copy=copy,
        on_device=on_device,
        join=join,
        keep_source=keep_source,
        keep_open=keep_open,
        seed=seed,
    )
