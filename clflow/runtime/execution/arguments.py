"""Turns what a caller passed into a job's items. Nothing is decoded or copied here, but for boxes."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clflow.errors import ClflowError, DeviceError, InputError
from clflow.inputs import Input
from clflow.ir.tensor import Array
from clflow.runtime.cuda import layout
from clflow.runtime.cuda.foreign import Borrowed
from clflow.runtime.execution import state
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound
from clflow.runtime.opencl.memory import DeviceArray
from clflow.runtime.tracebacks import without_traceback
from clflow.sources import file_bytes, intake
from clflow.util.hashing import mixed
from clflow.util.workers import before_slow_work, long_wait

_ON_DEVICE = frozenset({"buffer", "image", "cuda"})


def read(job: Job) -> None:
    """Give the job its items. One that does not fit is rejected."""
    traits, inputs = job.traits, job.inputs
    if type(inputs) is np.ndarray and traits.takes_one_array and inputs.dtype.kind in "uifb":
        items = [Item(job, 0, [binding.bind(inputs, traits.specs[0])])]
    else:
        is_alone = type(inputs) in (np.ndarray, bytes) and len(traits.names) == 1
        items = [Item(job, place, [*row]) for place, row in enumerate([[inputs]] if is_alone else _rows(job, inputs))]
        for at, name in enumerate(traits.names):
            _bind_column(job, items, at, name, traits.specs[at])
        if traits.is_random:
            _give_keys(job, items)
    job.items = items
    if job.done:
        job.items = []
    # CUDA arrays may yet have to go by way of the host.
    if not job.borrows:
        job.inputs = None


def _give_keys(job: Job, items: Sequence[Item]) -> None:
    """An item's draws follow from the seed, the epoch and its number alone."""
    seed = secrets.randbits(62) if job.seed is None else job.seed % (1 << 63)
    key = mixed(mixed(seed, 0), job.epoch)
    if job.is_list and job.index is not None:
        key = mixed(key, job.index)
    numbers = [job.index or 0] if not job.is_list else np.arange(len(items)) if job.numbers is None else job.numbers
    for item, own in zip(items, mixed(key, numbers).tolist()):
        item.key = own


def _rows(job: Job, inputs: Any) -> Any:
    """Each item's values, in the order of the pipeline's inputs."""
    specs, boxes = job.pipeline.inputs, job.traits.box_inputs
    if type(inputs) is not dict and isinstance(inputs, Mapping):
        # Such a mapping may load its values.
        before_slow_work()
    named = state.named(inputs, specs, job.traits.state) if job.traits.state else binding.named(inputs, specs)
    given = {name: named[name] for name in specs}
    lists = [name for name in given if job.numbers or binding.is_batch(given[name], specs[name], name in boxes)]
    if not lists:
        return [given.values()]
    before_slow_work()
    job.is_list, count = True, len(given[lists[0]])
    for name, value in given.items():
        if isinstance(value, list | tuple) and len(value) != count:
            hint = "" if name in lists else "; to share it among them all, write numpy.array(...)"
            raise InputError(
                f"input {name!r}: the lists of a batch differ in length: it has {len(value)}, "
                f"but {lists[0]!r} has {count} items{hint}"
            )
        # As in an array of them. A data set's items must not depend on which others share their batch.
        if isinstance(value, list | tuple) and job.numbers is None and _mixes_numbers({*map(type, value)}):
            given[name] = [*map(float, value)]
    return zip(*[own if isinstance(own, list | tuple) else itertools.repeat(own) for own in given.values()])


def _mixes_numbers(types: set[type]) -> bool:
    return int in types and len(types) > 1 and all(issubclass(each, float | np.floating) for each in types - {int})


def _bind_column(job: Job, items: Sequence[Item], at: int, name: str, spec: Input) -> None:
    boxes, pictures = job.traits.box_inputs.get(name), job.traits.takes_pictures[at]
    # What can wait for its chunk. A data set's paths are taken for files, which saves a system call each.
    later = intake.ENCODED | {intake.PATH} if job.numbers else intake.ENCODED
    for item in items:
        if (values := item.values) is None:
            continue
        value = values[at]
        try:
            if value is state.LEFT_OUT:
                values[at] = state.INITIAL
                continue
            if type(value) is InputError:
                raise value
            if boxes:
                value = _boxes(item, name, value, spec, boxes)
            elif type(value) is not np.ndarray:
                if (pictures and type(value) in later) or intake.needs_decoding(value, spec):
                    job.has_pictures = True
                    job.has_files = job.has_files or type(value) not in later
                    continue
                value = intake.read_item(value, spec)
            job.borrows = job.borrows or type(value) is Borrowed
            bound = values[at] = binding.bind(value, spec)
        except InputError as error:
            if type(value) is Borrowed and not job.skips:
                raise job.blame(item, named(error, name)) from error.__cause__
            job.reject(item, named(error, name))
        else:
            if bound.signature.place in _ON_DEVICE:
                if type(bound.data) is list:
                    values[at] = hardware_frame(job, bound, job.executors)
                else:
                    job.reads_device = job.borrows = True


def hardware_frame(job: Job, bound: Bound, executors: Sequence[Any]) -> Bound:
    """A decoder's frame stays on its GPU if one of these devices is that, and else comes to the host."""
    signature, planes = bound
    for executor in executors:
        with contextlib.suppress(DeviceError):
            if (gpu := executor.resources.shared_blocks().gpu).index == planes[0].device:
                job.reads_device = True
                return Bound(signature, layout.decoded_planes(gpu, planes))
    before_slow_work()
    return Bound(signature._replace(place="parts"), [plane.download() for plane in planes])


def named(error: InputError, name: str) -> InputError:
    # An error that came through a context manager is in a cycle, which would keep its whole batch's frames.
    without_traceback(error)
    renamed = type(error)(f"input {name!r}: {error}")
    renamed.__cause__ = error.__cause__
    return renamed


def _boxes(item: Item, name: str, value: Any, spec: Input, kind: str) -> Any:
    """On the host they become a private copy, from which the way back is worked out."""
    if type(value) is Bound or isinstance(value, DeviceArray | Borrowed):
        return value
    boxes: Array = binding.boxes_array(intake.read_item(value, spec, kind), spec)
    if item.job.is_list and kind != "matrices" and boxes.shape == (4,):
        boxes = boxes[None]
    item.boxes[name] = boxes
    return boxes


def load_files(job: Job, paths_too: bool = False) -> None:
    """Read, in order, the pictures whose reading may stall or cannot be repeated: open files, and pipes by path.

    With `paths_too`, every encoded picture becomes bytes that the caller cannot change.
    """
    for item in job.items or ():
        for at, value in enumerate(values := item.values or []):
            if type(value) is Bound or type(value) in intake.ENCODED or not intake.is_file_or_buffer(value):
                continue
            if file_bytes.is_in_memory(value):
                wanted = paths_too
            else:
                before_slow_work()
                wanted = paths_too or not (isinstance(value, os.PathLike) and os.path.isfile(value))
            if wanted and not job.done:
                try:
                    with long_wait(external=True):
                        values[at] = file_bytes.read_bytes(value)
                except ClflowError as error:
                    job.reject(item, named(error, job.traits.names[at]) if isinstance(error, InputError) else error)
                    break
    job.has_files = False


def finish(items: Sequence[Item]) -> list[Item]:
    """Those that are still wanted, ready for a run. Their values must all be bound."""
    ready = []
    for item in items:
        if values := item.values:
            item.signatures, item.data = zip(*values)
            ready.append(item)
    return ready
