"""Does ahead of time what would otherwise make a first run slow: planning, a first launch, and filling the pools."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

from clflow.errors import ClflowError, InputError
from clflow.runtime.execution import arguments
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.loaded import SizedPlan
from clflow.runtime.execution.pieces import JOINED_BYTES, Piece, request_of
from clflow.runtime.execution.placement import Placement
from clflow.runtime.execution.plan_cache import input_bytes
from clflow.runtime.memory import staging
from clflow.runtime.memory.device_pool import SHARE_A_MARKER, Allocation
from clflow.util.event_loop import Flag
from clflow.util.workers import before_slow_work, long_wait

# Beside those of its runs, a stream has blocks for the frame that waits its turn and the results that change hands.
_SPARES = 3
# The frames outside a multiplex's batches that memory is pinned for. Each takes a millisecond or two.
_MOST_WAITING = 96


def first_launch(job: Job, item: Item, sized: SizedPlan) -> None:
    """Launch a plan once, unless it has been, as some runtimes finish compiling only then. No counter sees it.

    The item must be ready for a run.
    """
    if sized.built.launched:
        return
    trial, done, errors = Job(job.executors, job.pipeline, None, job.on_device), Flag(), []
    trial.executor, trial.counted, trial.reads_device = job.executor, False, job.reads_device
    own = Item(trial, 0, item.values or [])
    own.signatures, own.data, own.boxes, own.headers = item.signatures, item.data, item.boxes, item.headers

    def ended(piece: Piece, outputs: Sequence[Any], error: BaseException | None) -> None:
        errors.extend([error] if error else [])
        done.set()

    with long_wait():
        if Placement([trial], [own]).launch(Piece(sized, [own]), ended):
            done.block()
    if errors:
        raise errors.pop()


def for_batches(job: Job, item: Item) -> None:
    """Launch the general plan of a batch of such items once."""
    if found := job.executor.plans.general(job.pipeline, request_of(item)._replace(snapshot=1)):
        first_launch(job, item, found[0].for_one(found[1]))


def fill_pools(executor: Executor, sized: SizedPlan, runs: int, host_sizes: Sequence[int], cuda: bool) -> None:
    """Allocate now, as far as the limits allow, what `runs` runs like this one need at once, and those host blocks."""
    pool, own = executor.resources.pool, sized.allocation
    keys = [*own.keys]
    for at in own.lent if cuda else ():
        keys[at] = executor.resources.shared_blocks().key(keys[at].nbytes)
    spare = (pool.limit - executor.scheduler.reserved) // max(sum(key.nbytes for key in keys) + own.extra, 1)
    everything = Allocation(keys * min(runs, spare), 0)
    pool.give(everything, pool.take(everything))
    pool.add_spares([keys[at] for at in own.lent] * (_SPARES + SHARE_A_MARKER * (own.nbytes <= JOINED_BYTES // 2)))
    executor.resources.host.reserve(host_sizes)


def host_blocks(sized: SizedPlan) -> list[int]:
    """The sizes of the blocks that a run takes for its results and its tables."""
    built = sized.built
    results = [
        *(sized.output_bytes[at] for at in built.downloads),
        *(sized.slot_bytes[s] for s in built.in_host_memory.values()),
    ]
    return [*results, *(sized.feed_bytes[at] for at in built.host_feeds if built.plan.feeds[at].made)]


def for_stream(job: Job, drops: bool, copies: bool) -> tuple[int, bool]:
    """Get ready for frames like a stream's first, so that none allocates later.

    Gives how many may be under way, and whether their runs are short.
    """
    before_slow_work()
    executor: Executor = job.executor
    scheduler, across_bus = executor.scheduler, executor.resources.across_bus
    if job.is_list or job.has_pictures or not (items := arguments.finish(job.items or ())):
        return scheduler.depth if drops or job.is_list else scheduler.depth_for(JOINED_BYTES // 4), False
    (item,) = items
    try:
        sized = executor.plans.expect(job.pipeline, request_of(item))
        # A longer queue would only make the frames that survive it staler.
        depth = scheduler.depth if drops else scheduler.depth_for(sized.nbytes)
        copies = (copies or across_bus) and not all(map(staging.is_left_alone, item.data or ()))
        blocks = host_blocks(sized) + [input_bytes(item.signatures)] * copies
        fill_pools(executor, sized, depth, blocks * (depth + _SPARES), job.on_device == "cuda")
        return depth, executor.is_short(sized)
    except ClflowError:
        # The frame's own run reports it.
        return scheduler.depth, False
    finally:
        item.data = None


def for_multiplex(job: Job, capacity: int, sources: int, join: bool) -> Hashable:
    """Check that a frame fits, and get ready for batches with such. Gives what frames must share to be joined."""
    before_slow_work()
    executor: Executor = job.executor
    (item,) = arguments.finish(job.items or ())
    try:
        Placement([job], [item])
        request = request_of(item)
        found = executor.plans.general(job.pipeline, request._replace(snapshot=1))
        one = found[0].for_one(found[1]) if found else executor.plans.find(job.pipeline, request)
        types = {output.name: output.type for output in one.first.outputs if not output.boxes}
        for name, type in types.items() if join else ():
            if type.find("N") is not None and type.size("N") != 1:
                raise InputError(
                    f"output {name!r}: one frame gives {type.size('N')} rows, so a batch's rows would not match its "
                    "members; pass join=False"
                )
        first_launch(job, item, one)
        if executor.resources.across_bus and one.built.binder.takes_lists and sources > one.built.warmed:
            # Pinning holds up every camera, so memory that is pinned later makes a backlog, which needs yet more.
            one.built.warmed, count, depth = sources, min(capacity, sources), executor.scheduler.depth
            blocks = [size * count for size in host_blocks(one)] * (depth + 2)
            blocks += [input_bytes(item.signatures)] * (min(2 * sources, _MOST_WAITING) + depth * count)
            with contextlib.suppress(ClflowError):
                fill_pools(executor, one.built.for_many(one.table, count), depth, blocks, job.on_device == "cuda")
    finally:
        item.data = None
    if join and job.traits.pads:
        return tuple((type.dtype, type.rank, type.find("C") is not None and type.size("C")) for type in types.values())
    return tuple((type.dtype, type.shape) for type in types.values()) if join else None
