"""The one way in: every job is read, put in a lane, and taken from there in a batch."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import partial
from time import perf_counter
from typing import Any

from clflow.result import Result
from clflow.runtime.execution import arguments, batches
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Job
from clflow.runtime.execution.pieces import Piece, alone_bytes, request_of
from clflow.runtime.execution.placement import least_loaded
from clflow.runtime.execution.scheduler import Turn
from clflow.runtime.memory import staging
from clflow.runtime.memory.binding import Bound
from clflow.runtime.memory.copies import QUICK_BYTES
from clflow.runtime.memory.shared_blocks import SharedBlocks
from clflow.util.event_loop import Flag, if_quick, next_turn
from clflow.util.workers import WouldBlock, before_slow_work, current, hand_over, long_wait

# Waking a thread can take longer than a short run, so a coroutine polls one for this long before it goes to sleep.
_POLL_SECONDS = 300e-6
_new = tuple.__new__


def submit(job: Job, inline: bool = True, polls: bool = False) -> None:
    """Start a job. If it would gain nothing by waiting, and may go `inline`, it is launched on this thread.

    A caller that `polls` must then see a short run end, which it finds in `job.polled`.
    """
    job.may_poll = polls
    try:
        if job.items is None:
            arguments.read(job)
        if job.has_files:
            arguments.load_files(job)
        if not job.done:
            _enter(job, inline)
    except Exception as error:
        if not batches.through_host(job, error, _resubmit):
            job.fail(error)


def submit_soon(job: Job, polls: bool = False) -> None:
    """As `submit`, for an event loop or a source's reader: whatever is slow is left to a worker."""
    if not if_quick(submit, job, True, polls):
        hand_over(_see_through if polls else submit, job)


async def poll(job: Job) -> None:
    """Watch a job's polled run for a moment, letting other tasks run, and then leave it to a waiter."""
    deadline = perf_counter() + _POLL_SECONDS
    try:
        while (polled := job.polled) and polled[0].poll(polled[1]) and perf_counter() < deadline:
            await next_turn()
    finally:
        if polled := job.polled:
            polled[0].stop_polling(polled[1])


def _see_through(job: Job) -> None:
    """Submit a job, and end its run on this thread if that is short, which saves waking a waiter."""
    submit(job, polls=True)
    if polled := job.polled:
        polled[0].finish_polled(polled[1])


def run_blocking(job: Job) -> Result:
    done = Flag()
    job.notify = done.set
    try:
        _see_through(job)
        if not done.is_set:
            done.block()
    except BaseException:
        job.cancel()
        raise
    return job.outcome()


def _resubmit(job: Job) -> None:
    """Waiters call this, so it does nothing slow."""
    if job.items is None:
        hand_over(submit, job)
    elif not job.done:
        submit(job, inline=False)


def _lane_of(job: Job, executor: Executor) -> tuple[Hashable, bool]:
    """The lane's key, and whether its jobs may share a run.

    Inputs that need other plans get other lanes, so that compiling for one does not hold up the rest. A result in
    OpenCL's memory needs a buffer of its own, and what is padded to its list's largest must not see others' sizes.
    """
    kinds: tuple[Any, ...] = ()
    nbytes = 0
    for value in job.items[0].values or () if job.items else ():
        if type(value) is Bound:
            shape, dtype, _, place = value[0][:4]
            kinds, nbytes = (*kinds, dtype, len(shape), place), nbytes + math.prod(shape) * dtype.itemsize
    joins = (
        not (job.is_list or job.alone or job.traits.pads or job.wait_for != () or not job.counted)
        and job.out is None
        and (not job.on_device or job.on_device == "cuda")
        and not (job.reads_device and {"buffer", "image"}.intersection(kinds))
        and nbytes < alone_bytes(executor.plans)
    )
    return (job.traits.key, job.on_device, kinds, joins), joins


def _ready_piece(job: Job, executor: Executor) -> Piece | None:
    """A lone item on the host needs no lane if its plan is compiled, and it has nothing to wait for or to join."""
    scheduler, resources = executor.scheduler, executor.resources
    if job.is_list or job.has_pictures or job.reads_device or job.out is not None or job.wait_for != ():
        return None
    if job.on_device == "cuda" and type(resources.cuda) is not SharedBlocks:
        return None
    if not (
        (job.capacity or scheduler.is_free(True)) and (items := job.items) and (values := (item := items[0]).values)
    ):
        return None
    item.signatures, item.data = zip(*values)
    sized, first = executor.plans.own(job.traits.key, request := request_of(item)), values[0][1]
    # Too few of a stream's frames wait together to repay binding a general plan.
    if job.capacity:
        job.alone = sized is not None
        if not scheduler.is_free(not job.alone):
            return None
    if sized is None:
        # A loop would otherwise find the copy too slow only once it had bound the plan.
        is_large = resources.across_bus and getattr(first, "size", 0) >= QUICK_BYTES
        if is_large and not staging.is_pinned(first, resources.host):
            before_slow_work()
        sized = executor.plans.ready(job.pipeline, request)
    return None if sized is None or sized.plan.number_checks else _new(Piece, (sized, items))


def _enter(job: Job, inline: bool) -> None:
    executor = job.executor = job.executor or least_loaded(job.executors)
    if inline and (piece := _ready_piece(job, executor)):
        batches.launch_alone(job, piece, _resubmit)
        return
    key, joins = _lane_of(job, executor)
    if inline and executor.scheduler.is_free(joins):
        job.started = True
        try:
            batches.perform([job], _resubmit)
            return
        except WouldBlock:
            job.started = False
    # A worker will launch it, after its caller has looked for a run to poll.
    job.may_poll = False
    executor.stop_polling()
    _start(executor, executor.scheduler.enter(job, key, joins))


def _start(executor: Executor, turn: Turn | None) -> None:
    if turn:
        hand_over(_serve, executor, turn)


def _serve(executor: Executor, turn: Turn | None) -> None:
    """A worker's time in a lane."""
    scheduler = executor.scheduler
    while turn:
        try:
            if (jobs := scheduler.take(turn, wait=False)) is None:
                with long_wait():
                    executor.stop_polling()
                    jobs = scheduler.take(turn, wait=True)
            if jobs:
                current.on_wait = partial(_pass_turn, executor, turn)
                # Requests that meet are served sooner in few large batches than in small ones that overlap.
                current.waits_on_copies = len(jobs) == 1 or bool(jobs[0].capacity)
                batches.perform(jobs, _resubmit)
            del jobs
        finally:
            current.on_wait, turn = None, scheduler.give_up(turn, leaves=True)


def _pass_turn(executor: Executor, turn: Turn) -> None:
    _start(executor, executor.scheduler.give_up(turn, leaves=False))
