"""What the engine, streams, loaders and batchers use of the runtime. They import it only once a device is open."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from clflow.errors import InputError
from clflow.runtime.cuda.foreign import borrow
from clflow.runtime.execution.dispatch import poll, run_blocking, submit, submit_soon
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.snapshots import can_wait, plan_snapshot, take_in
from clflow.runtime.execution.state import set_state
from clflow.runtime.execution.warm_up import for_multiplex as warm_up_multiplex
from clflow.runtime.execution.warm_up import for_stream as warm_up_stream
from clflow.runtime.opencl.handles import as_clflow_error

__all__ = [
    "Job",
    "as_list",
    "borrow",
    "can_wait",
    "error_of",
    "plan_snapshot",
    "poll",
    "run_blocking",
    "set_state",
    "signatures_of",
    "submit",
    "submit_soon",
    "take_in",
    "warm_up_multiplex",
    "warm_up_stream",
]


def signatures_of(job: Job) -> Hashable:
    """Of a job whose one item is all bound."""
    assert job.items and job.items[0].values
    return tuple([value[0] for value in job.items[0].values])


def error_of(job: Job, error: BaseException) -> BaseException:
    """For an error that came while a job was taken in: what its caller is to see."""
    if job.executor:
        job.executor.check_after(error)
    if isinstance(error, InputError) and error.item is None and not job.is_list:
        error.item = job.index
    return as_clflow_error(error)


def as_list(jobs: Sequence[Job], executors: Sequence[Executor], notify: Callable[[Job], None]) -> Job:
    """One job with copies of the items of several that have been read. An item's place is that of its job."""
    first = jobs[0]
    whole = Job(executors, first.pipeline, None, first.on_device, notify)
    whole.is_list, whole.items, whole.keeps_state = True, (items := list[Item]()), first.keeps_state
    for place, job in enumerate(jobs):
        for item in job.items or ():
            if values := item.values:
                items.append(own := Item(whole, place, [*values]))
                own.key, own.boxes = item.key, item.boxes
        whole.has_pictures |= job.has_pictures
        whole.has_files |= job.has_files
        whole.reads_device |= job.reads_device
    return whole
