"""Takes in a source's item as it comes, so that the source may reuse its buffers for the next."""

from __future__ import annotations

from collections.abc import Sequence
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


def take_in(job: Job, copy: bool, for_batch: bool = False, crowded: bool = False) -> None:
    """Read a job's items, and with `copy` make them its own.

    If it is `for_batch`, no picture is left encoded, and its copy follows the last such in memory.
    It is `crowded` if other threads copy frames too. On an event loop it may raise WouldBlock, and be called again.
    """
    job.executor = job.executor or least_loaded(job.executors)
    if job.items is None:
        arguments.read(job)
    if job.has_files:
        arguments.load_files(job, paths_too=copy or for_batch)
    for item in (job.items or ()) if job.has_pictures and (copy or for_batch) else ():
        _decode(job, item, for_batch)
    if copy and not (len(items := job.items or []) == 1 and _is_left_alone(items[0].values or [])):
        _copy(job, for_batch, crowded)


def _is_left_alone(values: Sequence[Any]) -> bool:
    return len(values) == 1 and type(values[0]) is Bound and staging.is_left_alone(values[0][1])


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
        return {} if job.traits.pads else {feed.name: feed for feed in sized.plan.feeds if feed.made is None}
    plans.count_repeat(job.pipeline, request)
    return {}


def _copy(job: Job, for_batch: bool, crowded: bool) -> None:
    host, pending, changes, nbytes = job.executor.resources.host, list[copies.Copy](), [], 0
    for item in job.items or ():
        for at, value in enumerate(values := item.values or []):
            # Boxes are a copy already.
            if type(value) is Bound and type(value.data) in (np.ndarray, list):
                name = job.traits.names[at]
                if name not in item.boxes and not staging.is_left_alone(value.data):
                    size = value.data.size if type(value.data) is np.ndarray else 0
                    if size >= copies.QUICK_BYTES:
                        before_slow_work()
                    feed = _feeds(job, item).get(name) if size >= _ROWS_FROM_BYTES else None
                    changes.append((values, at, own := staging.snapshot(value, feed, host, pending, for_batch)))
                    nbytes += own.data.size
    if pending:
        copies.make(pending, nbytes, crowded=crowded)
        job.was_copied = nbytes >= copies.QUICK_BYTES
    for values, at, own in changes:
        values[at] = own
