"""Takes a batch from its items to its results. A batch is one list, or the single items of several jobs.

    items ──► chunks, decoded ──► pieces, planned ──► runs, launched ──► each job's rows

Whatever goes wrong without being an item's fault is mended in one way: the job starts again, knowing more. So it is
after memory ran out, after the device found a JPEG irregular, and after a failure in a run that jobs shared.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from clflow import jpeg
from clflow.errors import ClflowError, InputError
from clflow.result import ListEntries, Member, Members, Result, Trail
from clflow.runtime.cuda.foreign import by_way_of_host
from clflow.runtime.execution import arguments, decoding, state
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.joining import JoinedOutput
from clflow.runtime.execution.pieces import Piece, Planner
from clflow.runtime.execution.placement import Placement
from clflow.runtime.execution.run import Run
from clflow.runtime.execution.sharing import SharingRun
from clflow.runtime.memory.binding import Bound
from clflow.runtime.opencl.handles import is_out_of_memory
from clflow.runtime.tracebacks import without_traceback
from clflow.util.workers import WouldBlock, before_slow_work, hand_over

_log = logging.getLogger("clflow")
# JAX takes only arrays that start on such a boundary.
_CUDA_ALIGNMENT = 16


def perform(jobs: Sequence[Job], submit: Callable[[Job], None]) -> None:
    """Launch a batch. Its jobs end, or go to `submit` again, on the threads that see its runs end."""
    job = jobs[0]
    items = job.items or [] if len(jobs) == 1 else [item for each in jobs for item in each.items or ()]
    try:
        placement = Placement(jobs, items)
    except Exception as error:
        if len(jobs) > 1 or not through_host(job, error, submit):
            _recover(jobs, error, submit)
    else:
        (_List if job.is_list else _Singles)(jobs, placement, submit).launch(items)


def launch_alone(job: Job, piece: Piece, submit: Callable[[Job], None]) -> None:
    """As `perform`, for one item on the host that has its plan."""
    job.started = True
    try:
        run = (SharingRun if job.on_device == "cuda" else Run)(
            job.executor.resources, piece, partial(_alone_ended, submit)
        )
        if type(run) is SharingRun:
            run.share()
        job.executor.launch(run)
    except WouldBlock:
        job.started = False
        raise
    except Exception as error:
        _recover([job], error, submit)


def _alone_ended(
    submit: Callable[[Job], None], piece: Piece, outputs: Sequence[Any], error: BaseException | None
) -> None:
    sized, (item,) = piece
    job, executor, values = item.job, item.job.executor, {}
    if len(outputs) != len(job.traits.outputs) or 0 in sized.output_bytes:
        _Singles([job], Placement([job], ()), submit).ended(piece, outputs, error)
        return
    for memory, output in zip(outputs, sized.first.outputs):
        values[output.name] = executor.resources.view(memory, 0, output.type, job.on_device == "cuda")
    executor.scheduler.count("runs", job.counted)
    job.deliver(Result(values, Trail([(sized.built.binder.share, sized.rows[0], item.boxes)])))


def through_host(job: Job, error: BaseException, submit: Callable[[Job], None]) -> bool:
    """Start again with host copies of CUDA inputs that could not be used, if their library offers such."""
    if not isinstance(error, ClflowError) or (inputs := by_way_of_host(job.inputs)) is None:
        return False
    _log.info("CUDA inputs go through the host: %s", error)
    job.inputs, job.items, job.reads_device, job.borrows = inputs, None, False, False
    submit(job)
    return True


def _recover(jobs: Sequence[Job], error: BaseException, submit: Callable[[Job], None]) -> None:
    """After an error of a whole batch or run. Each of several jobs is tried alone, so each gets its own outcome."""
    job = jobs[0]
    job.executor.check_after(error)
    without_traceback(error)
    # Drivers allocate lazily, so a lack of memory may show only once a run is enqueued. Pools retry by themselves.
    is_late = is_out_of_memory(error) and not is_out_of_memory(error.__context__)
    if len(jobs) == 1 and is_late and not job.retried and job.out is None:
        _log.info("the device ran out of memory, so the pools are emptied and the run is tried again")
        job.retried = True
        job.executor.resources.trim()
    elif len(jobs) == 1:
        job.fail(error)
    for job in jobs:
        job.alone = True
        submit(job)


class _Batch:
    def __init__(self, jobs: Sequence[Job], placement: Placement, submit: Callable[[Job], None]) -> None:
        self.jobs, self.job, self.placement, self.submit = jobs, jobs[0], placement, submit
        self.executor, self.resources = placement.executor, placement.executor.resources

    def chunks(self, items: Sequence[Item]) -> Iterator[tuple[list[Item], int]]:
        """With each, how many items are yet to come."""
        if self.job.has_pictures or (len(self.jobs) > 1 and any(job.has_pictures for job in self.jobs)):
            return decoding.chunks(items, self.executor)
        return iter([(arguments.finish(items), 0)])

    def refuse(self, item: Item, error: ClflowError) -> None:
        """A JPEG that cannot be planned for the device may suit the host, or have another error there."""
        if item.headers:
            item.on_host, item.data = True, None
            self.again(item.job)
        else:
            self.executor.check_after(error)
            item.job.reject(item, error)

    def again(self, job: Job) -> None:
        raise NotImplementedError

    def take_extras(self, piece: Piece, outputs: Sequence[Any]) -> bool:
        """Read the outputs that are no results. Gives whether any item must now be decoded on the host."""
        (sized, items), traits, irregular = piece, self.job.traits, False
        for at in range(len(traits.outputs), len(outputs)):
            name, block = sized.plan.outputs[at].name, outputs[at]
            if name in traits.state:
                if any(item.job.keeps_state for item in items):
                    state.keep(sized, items, at, block)
                continue
            if name in traits.place_of and items[0].signatures[traits.place_of[name]].jpeg:
                for row in np.flatnonzero(block[: sized.output_bytes[at]].reshape(len(items), -1).any(axis=1)).tolist():
                    items[row].on_host = irregular = True
                continue
            start = 0
            for item, own in zip(items, sized.listed_rows()):
                type = sized.built.binder.share(own).outputs[at].type
                item.boxes[name] = np.ndarray(type.shape, type.dtype, b"" if block is None else block, start).copy()
                start += type.nbytes
        return irregular

    def rows(self, piece: Piece, outputs: Sequence[Any], apart: bool) -> list[dict[str, Any]]:
        """Each item's outputs. If they are to be `apart`, each gives its memory back by itself, where it can."""
        (sized, items), job, resources = piece, self.job, self.resources
        binder, cuda, found = sized.built.binder, job.on_device == "cuda", [dict[str, Any]() for _ in items]
        for at, name in enumerate(job.traits.outputs):
            memory, type, offsets = outputs[at], sized.first.outputs[at].type, [0] * len(items)
            types, memories = [type] * len(items), [memory] * len(items)
            if len(items) > 1:
                shapes, sizes = binder.output_shapes[at](sized.table), binder.output_bytes(sized.table)[:, at]
                if (shapes != shapes[0]).any():
                    types = [binder.share(row).outputs[at].type for row in sized.listed_rows()]
                if apart and isinstance(memory, np.ndarray):
                    memories = resources.host.split(memory, sizes.tolist())
                else:
                    offsets = (sizes.cumsum() - sizes).tolist()
                    if apart and memory is not None:
                        resources.shared_blocks().note_joined(memory)
            for values, own, offset, type in zip(found, memories, offsets, types):
                if name in self.placement.targets:
                    values[name] = self.placement.targets[name].owner
                elif own is None:
                    values[name] = resources.empty_result(name, type, job.on_device)
                else:
                    values[name] = resources.view(own, offset, type, cuda)
        return found

    def count(self, items: Sequence[Item]) -> None:
        """Before the jobs hear of their results."""
        count = self.executor.scheduler.count
        count("runs", len(items) * self.job.counted)
        if items and items[0].job.has_pictures and self.job.counted:
            device = sum([len(item.headers) for item in items]) // jpeg.ROW.size
            pictures = sum([type(value) is not Bound for item in items for value in item.values or ()])
            count("decoded_on_device", device)
            count("decoded_on_host", max(pictures - device, 0))

    def deliver(self, job: Job, values: dict[str, Any], trail: Trail, members: Sequence[Member] = ()) -> None:
        if self.placement.held or self.placement.foreign:
            hand_over(self._deliver_slowly, job, values, trail, members)
        else:
            job.deliver(Result(values, trail, members, job.errors))

    def _deliver_slowly(self, job: Job, values: dict[str, Any], trail: Trail, members: Sequence[Member]) -> None:
        try:
            self.placement.let_go()
            if self.placement.foreign:
                self.placement.foreign.fill(values, lambda: job.done)
        except Exception as error:
            job.fail(error)
        else:
            job.deliver(Result(values, trail, members, job.errors))


class _Singles(_Batch):
    """Jobs of one item each. Each gets its result as soon as its own run ends."""

    def launch(self, items: Sequence[Item]) -> None:
        # The jobs that neither a run nor an error has taken yet.
        self._left = dict.fromkeys(self.jobs)
        planner = Planner(self.executor.plans, self.job, self.refuse)
        try:
            for chunk, _ in self.chunks(items):
                if len(chunk) == 1:
                    self._launch(planner, planner.alone(chunk[0], self.placement.destinations))
                for piece in planner.pieces(chunk) if len(chunk) > 1 else ():
                    self._launch(planner, piece)
        except Exception as error:
            if self._left:
                _recover([*self._left], error, self.submit)

    def _launch(self, planner: Planner, piece: Piece | None) -> None:
        if piece is None:
            return
        if len(piece.items) > 1 and self.job.on_device and not self._may_share_block(piece):
            for item in piece.items:
                self._launch(planner, planner.alone(item))
        elif self.placement.launch(piece, self.ended):
            for item in piece.items:
                item.data = None
                del self._left[item.job]
        else:
            for rest in planner.pieces(wanted) if (wanted := [item for item in piece.items if item.data]) else ():
                self._launch(planner, rest)

    def _may_share_block(self, piece: Piece) -> bool:
        sizes = piece.sized.built.binder.output_bytes(piece.sized.table)[:, : len(self.job.traits.outputs)]
        return not (sizes % _CUDA_ALIGNMENT).any() and self.resources.shared_blocks().may_join()

    def again(self, job: Job) -> None:
        self._left.pop(job, None)
        self.submit(job)

    def ended(self, piece: Piece, outputs: Sequence[Any], error: BaseException | None) -> None:
        sized, items = piece
        try:
            if error is not None:
                _recover([item.job for item in items], error, self.submit)
                return
            if not outputs:
                return
            redo = len(outputs) > len(self.job.traits.outputs) and self.take_extras(piece, outputs)
            rows = self.rows(piece, outputs, apart=True)
        except Exception as failure:
            _recover([item.job for item in items], failure, self.submit)
            return
        irregular = {item for item in items if item.on_host} if redo else ()
        self.count([item for item in items if item not in irregular] if irregular else items)
        for number, item in enumerate(items):
            if item in irregular:
                self.submit(item.job)
            else:
                self.deliver(
                    item.job, rows[number], Trail([(sized.built.binder.share, sized.rows[number], item.boxes)])
                )


class _List(_Batch):
    """One job of many items, which gets its result when the last of its runs ends."""

    def launch(self, items: Sequence[Item]) -> None:
        before_slow_work()
        job = self.job
        self._joined = [JoinedOutput(job, self.placement, at) for at in range(len(job.traits.outputs) * job.join)]
        self._pieces: list[Piece] = []
        self._apart: dict[int, dict[str, Any]] = {}
        # The thread that launches counts as one more run, so that the last to finish is sure that no other follows.
        self._lock, self._running, self._restarts = threading.Lock(), 1, False
        self._error: BaseException | None = None
        try:
            for name in self.placement.targets.keys() - job.traits.outputs:
                raise InputError(f"out: the pipeline has no output {name!r}")
            self._launch_all(items)
        except Exception as error:
            _recover([job], error, self.submit)
        self._count_down()

    def _launch_all(self, items: Sequence[Item]) -> None:
        job, planner, fits = self.job, Planner(self.executor.plans, self.job, self.refuse), True
        kept = self._find_largest(planner, items) if job.join and job.traits.pads and len(items) > 1 else None
        for chunk, to_come in kept or self.chunks(items):
            chunk = [item for item in chunk if item.data]
            pieces = sorted(planner.pieces(chunk), key=lambda piece: piece.items[0].place) if chunk else []
            if job.done or self._error:
                return
            counts = [output.count(pieces) for output in self._joined]
            # The only run of a list has its items' outputs end to end already.
            in_place = len(pieces) == 1 and not (to_come or self._pieces or self.placement.targets or job.rows)
            fits = fits and (in_place or all(output.fits(to_come) for output in self._joined))
            if fits and pieces and not self._restarts:
                sinks = [] if in_place else [output.sinks(pieces, own) for output, own in zip(self._joined, counts)]
                for number, piece in enumerate(pieces):
                    self._launch(piece, {at: own[number] for at, own in enumerate(sinks)})
            for item in chunk:
                item.data = None
        if not fits:
            for output in self._joined:
                output.fits(0)
            job.rows, self._restarts = None if self._restarts else [output.rows for output in self._joined], True

    def _find_largest(self, planner: Planner, items: Sequence[Item]) -> list[tuple[list[Item], int]] | None:
        """Settle the sizes that the list is padded to. Gives its chunk if it has only one, to save a second decode."""
        kept, least = None, (1,) * sum(len(stage.axes) for stage in self.job.traits.pads)
        planner.largest = least
        # A stage may read what an earlier one has padded, so each round settles at least one more.
        for _ in self.job.traits.pads:
            largest = least
            for number, (chunk, to_come) in enumerate(kept or self.chunks(items)):
                largest = planner.largest_of([item for item in chunk if item.data], largest)
                kept = None if number or to_come else [(chunk, 0)]
                for item in () if kept else chunk:
                    item.data = None
            planner.largest = largest
        return kept

    def _launch(self, piece: Piece, sinks: Any) -> None:
        self._pieces.append(piece)
        with self._lock:
            self._running += 1
        launched = False
        try:
            launched = not self._error and self.placement.launch(piece, partial(self._ended, bool(sinks)), sinks)
        finally:
            if not launched:
                with self._lock:
                    self._running -= 1

    def again(self, job: Job) -> None:
        self._restarts = True

    def _ended(self, copied: bool, piece: Piece, outputs: Sequence[Any], error: BaseException | None) -> None:
        try:
            if outputs and self.take_extras(piece, outputs):
                self._restarts, self.job.rows = True, None
            elif outputs and not self.job.join:
                self._apart.update(zip([item.place for item in piece.items], self.rows(piece, outputs, apart=False)))
            elif not copied:
                for output, memory in zip(self._joined, outputs):
                    output.memory = memory
        except Exception as failure:
            error = failure
        self._error = self._error or error
        self._count_down()

    def _count_down(self) -> None:
        with self._lock:
            self._running -= 1
            if self._running:
                return
        job, error, self._error = self.job, self._error, None
        try:
            if error is not None:
                _recover([job], error, self.submit)
            elif self._restarts:
                self.submit(job)
            elif not job.done:
                self._deliver()
        except Exception as failure:
            job.fail(failure)

    def _deliver(self) -> None:
        job = self.job
        items = [item for piece in self._pieces for item in piece.items]
        places = [item.place for item in items]
        order = sorted(range(len(places)), key=places.__getitem__)
        places = job.kept = sorted(places)
        values = {output.name: output.value() for output in self._joined}
        if not job.join:
            values = {name: [self._apart[place][name] for place in places] for name in job.traits.outputs}
        self.count(items)
        runs = [(sized.built.binder.share, sized.rows) for sized, _ in self._pieces]
        trail = Trail(ListEntries(runs, [item.boxes for item in items], order))
        numbers = places if job.numbers is None else [int(job.numbers[place]) for place in places]
        self.deliver(job, values, trail, Members(numbers))
