"""Takes in a source's item as it comes, so that the source may reuse its buffers for the next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.planner.parts import Feed
from clflow.runtime.execution import arguments, decoding
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.pieces import request_of
from clflow.runtime.execution.placement import least_loaded
from clflow.runtime.memory import copies, staging
from clflow.runtime.memory.binding import Bound
from clflow.sources import intake
from clflow.util.workers import before_slow_work, long_wait

# Finding the rows that are read takes a specialised plan, which a smaller frame is not worth.
_ROWS_FROM_BYTES = 256 << 10


def take_in(job: Job, copy: bool, for_batch: bool = False) -> None:
    """Read a job's items, and with `copy` make them its own.

    If it is `for_batch`, no picture is left encoded, and its copy follows the last such in memory.
    On an event loop it may raise WouldBlock, and be called again.
    """
    job.executor = job.executor or least_loaded(job.executors)
    if job.items is None:
        arguments.read(job)
    if job.has_files:
        arguments.load_files(job, paths_too=copy or for_batch)
    for item in (job.items or ()) if job.has_pictures and (copy or for_batch) else ():
        _decode(job, item, for_batch)
    if copy and (snapshot := plan_snapshot(job, for_batch, at_once=True)):
        snapshot(for_batch)


def can_wait(job: Job) -> bool:
    """Whether `take_in` would do nothing that must be done before the source goes on."""
    return bool(job.executor) and job.traits.takes_one_array and staging.is_left_alone(job.inputs)


def _decode(job: Job, item: Item, encoded_too: bool) -> None:
    """A PIL image may be drawn on again, so its pixels are taken now."""
    for at, value in enumerate(values := item.values or []):
        if type(value) is not Bound and (encoded_too or type(value) not in intake.ENCODED):
            try:
                with long_wait():
                    values[at] = decoding.decode(job, value, job.traits.specs[at], job.executor)
            except InputError as error:
                job.reject(item, arguments.named(error, job.traits.names[at]))
                return
            job.executor.scheduler.count("decoded_on_host", 1)


def _feeds(job: Job, item: Item) -> dict[str, Feed]:
    """By input, what the shape's specialised plan reads of it. A general plan gives the same result from those."""
    if job.has_pictures or not arguments.finish([item]):
        return {}
    plans, request = job.executor.plans, request_of(item)
    item.data = None
    if sized := plans.own(job.traits.key, request):
        return {} if job.traits.pads else sized.built.input_feeds
    plans.count_repeat(job.pipeline, request)
    return {}


def plan_snapshot(job: Job, in_order: bool = False, at_once: bool = False) -> Callable[[bool], None] | None:
    """What makes a job's inputs its own, unless they are. It is told whether other threads copy frames too.

    A large copy empties its core's caches, and Python then runs several times slower there. So all that can be is done
    here, and a thread that only copies hardly needs the GIL.
    """
    pending: list[copies.Copy] = []
    changes, nbytes = [], 0
    for item in job.items or ():
        for at, value in enumerate(values := item.values or []):
            if type(value) is not Bound or staging.is_left_alone(data := value[1]):
                continue
            # Boxes are a copy already.
            if type(data) in (np.ndarray, list) and (name := job.traits.names[at]) not in item.boxes:
                size = data.size if type(data) is np.ndarray else 0
                if at_once and size >= copies.QUICK_BYTES:
                    before_slow_work()
                feed = _feeds(job, item).get(name) if size >= _ROWS_FROM_BYTES else None
                own = staging.snapshot(value, feed, job.executor.resources.host, pending, in_order)
                changes.append((values, at, own))
                nbytes += own[1].size
    job.has_large_copy = nbytes >= copies.QUICK_BYTES
    return partial(_take, pending, nbytes, changes) if changes else None


def _take(pending: list[copies.Copy], nbytes: int, changes: list[tuple[list[Any], int, Bound]], crowded: bool) -> None:
    copies.make(pending, nbytes, crowded=crowded)
    for values, at, own in changes:
        values[at] = own
