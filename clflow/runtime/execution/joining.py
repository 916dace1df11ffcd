"""Joins the outputs of a list's items along N, however many runs those take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clflow.errors import ClflowError, DeviceError, InputError
from clflow.inputs import PICTURE_CHANNELS, arrangement
from clflow.ir.tensor import Array, TensorType, ceil_div
from clflow.pipeline.inference import signatures
from clflow.pipeline.model import graph_for
from clflow.planner.build import image_shape
from clflow.planner.destinations import check_destination
from clflow.runtime.execution.job import Job
from clflow.runtime.execution.pieces import Piece
from clflow.runtime.execution.placement import Placement
from clflow.runtime.execution.run import Sink
from clflow.runtime.memory.device_pool import Key, coarse_class

# Most patches divide it.
_USUAL_SIDE = 672


def _with_batch_axis(name: str, type: TensorType) -> TensorType:
    """An item that has an axis N is joined along it; another gets a new one."""
    axis = type.find("N")
    # Items lie end to end, which axes of one element before N do not disturb.
    if math.prod(type.shape[: axis or 0]) != 1 or (type.packing and (axis or type.packing != "activation")):
        raise InputError(
            f"output {name!r}: a list cannot be joined as {type.describe()}, where N is not the first axis"
        )
    return replace(type, shape=(1, *type.shape), layout=type.layout and f"N{type.layout}") if axis is None else type


def _usual_type(job: Job, name: str) -> TensorType | None:
    """For a list whose items were all skipped: the type that a photo would have given, if that can be told."""
    specs = {key: spec for key, spec in job.pipeline.inputs.items() if spec.initial is None}
    try:
        photos = {
            key: tuple({"N": 1, "C": channels}.get(letter, _USUAL_SIDE) for letter in arrangement(spec)[1])
            for key, spec in specs.items()
            if (channels := PICTURE_CHANNELS.get(spec.format or "")) and not spec.shape
        }
        type = _with_batch_axis(name, graph_for(job.pipeline, signatures(specs, photos)).outputs[name].type)
    except ClflowError:
        return None
    return None if type.packing else type


class JoinedOutput:
    """One output of a list. Its rows are placed a chunk of the list at a time, in the list's order.

    Its memory is made for the first chunk, on the guess that later items give as many rows. If they overflow, the list
    starts again, with the true number known.
    """

    def __init__(self, job: Job, placement: Placement, at: int) -> None:
        self._job, self._placement, self._at, self.name = job, placement, at, job.traits.outputs[at]
        # The first item's type and place; and the rows so far, and those that the memory has room for.
        self._first: TensorType | None = None
        self._first_place = self.rows = self._items = 0
        self._capacity: int | None = None
        self.memory: Any = None
        self._offset = 0

    def type(self, rows: int) -> TensorType:
        assert self._first is not None
        return (
            self._first.resized({self._first.find("N") or 0: rows})
            if not self._first.packing
            else replace(self._first, shape=(rows, *self._first.shape[1:]))
        )

    def count(self, pieces: Sequence[Piece]) -> list[Array]:
        """Check that the items can be joined. Gives, for each piece, the rows of each of its items."""
        counts = []
        for sized, items in pieces:
            own = sized.first.outputs[self._at].type
            type, shapes = _with_batch_axis(self.name, own), sized.built.binder.output_shapes[self._at](sized.table)
            if self._first is None:
                self._first, self._first_place = type, self._job.number_of(items[0]) or 0
            if type is not own:
                shapes = np.hstack([np.ones((len(shapes), 1), np.int64), shapes])
            first, axis = self._first, type.find("N") or 0
            alike = (type.dtype, type.rank, axis) == (first.dtype, first.rank, first.find("N") or 0)
            differs = (shapes != first.shape) & (np.arange(type.rank) != axis) if alike else np.ones((1, 1), bool)
            for row in np.flatnonzero(differs.any(axis=1))[:1]:
                number, odd_type = self._job.number_of(items[row]), replace(type, shape=tuple(shapes[row].tolist()))
                advice = "declare the input's dtype"
                if type.dtype == first.dtype:
                    advice = "the pipeline must bring a list to one size, or pass join=False"
                raise InputError(
                    f"output {self.name!r}: item {number} gives {odd_type}, but item {self._first_place} gives "
                    f"{first}; {advice}"
                )
            counts.append(shapes[:, axis])
            if self._job.one_row_each and (odd := counts[-1][counts[-1] != 1]).size:
                raise InputError(
                    f"output {self.name!r}: an item gives {odd[0]} rows, so a batch's rows would not match its "
                    "items; pass join=False"
                )
            self.rows += int(counts[-1].sum())
            self._items += len(items)
        if self._first is not None:
            self.type(self.rows).check_limits()
        return counts

    def fits(self, items_to_come: int) -> bool:
        """Whether the memory, which this makes if need be, suits the rows so far."""
        if self._first is None:
            return True
        if self._capacity is None:
            guess = self.rows + ceil_div(self.rows * items_to_come, self._items)
            self._capacity = self._make(self._job.rows[self._at] if self._job.rows else guess)
        if self.name in self._placement.targets and not items_to_come:
            (destination,) = (each for each in self._placement.destinations if each.name == self.name)
            check_destination(destination, self.type(self.rows))
        # An array may be the first part of its memory, but an image may not.
        is_image = self._first.packing and not isinstance(self.memory, np.ndarray)
        return self.rows == self._capacity if is_image and not items_to_come else self.rows <= self._capacity

    def _make(self, rows: int) -> int:
        """Gives the rows that the memory has room for."""
        placement, type = self._placement, self.type(rows)
        resources = placement.executor.resources
        for name, signature, overlaps, _ in placement.destinations:
            if name == self.name:
                if signature.strides or overlaps:
                    raise InputError(
                        f"out {name!r}: the target of a list must be contiguous, and apart from the inputs"
                    )
                self.memory, self._offset, *_ = placement.targets[name]
                rows = math.prod(signature.shape) // max(math.prod(self.type(1).stored_shape), 1)
                suits = (signature.dtype, signature.shape) == (type.dtype, self.type(rows).stored_shape)
                return rows if suits and (signature.place == "image") == bool(type.packing) else -1
        if type.nbytes and not self._job.on_device:
            self.memory = resources.host.take(type.nbytes)
        elif type.nbytes:
            largest = resources.target.max_allocation
            image = image_shape(type, resources.target, f"output {self.name!r}") if type.packing else None
            if type.nbytes > largest and not image:
                raise DeviceError(
                    f"output {self.name!r}: the joined list needs a buffer of {type.nbytes:,} bytes, but the device's "
                    f"largest is {largest:,}"
                )
            key = Key(type.nbytes if image else coarse_class(type.nbytes, largest), image)
            is_shared = self._job.on_device == "cuda"
            self.memory = resources.new_lent(resources.shared_blocks().key(key.nbytes) if is_shared else key)
            placement.hold([self.memory] * is_shared)
        return rows

    def sinks(self, pieces: Sequence[Piece], counts: Sequence[Array]) -> list[list[Sink]]:
        """For each piece of the latest chunk, where its items go. Neighbours there are copied together."""
        rows = np.concatenate(counts)
        order = np.argsort([item.place for _, items in pieces for item in items])
        starts = np.empty_like(rows)
        starts[order] = self.rows - rows.sum() + rows[order].cumsum() - rows[order]
        row_type, found, at = self.type(1), [], 0
        on_host = isinstance(self.memory, np.ndarray)
        step = row_type.stored_shape[0] if row_type.packing and not on_host else row_type.nbytes
        for own in counts:
            begins, at = starts[at : at + len(own)], at + len(own)
            edges = [0, *(np.flatnonzero(begins[1:] != (begins + own)[:-1]) + 1).tolist(), len(own)]
            before, sinks = [0, *(own.cumsum() * row_type.nbytes).tolist()], []
            for first, stop in itertools.pairwise(edges):
                if nbytes := before[stop] - before[first]:
                    offset = self._offset + int(begins[first]) * step
                    memory = self.memory[offset : offset + nbytes] if on_host else self.memory
                    sinks.append(Sink(before[first], nbytes, memory, offset))
            found.append(sinks)
        return found

    def value(self) -> Any:
        """Once every run is over."""
        job, resources = self._job, self._placement.executor.resources
        if self.name in self._placement.targets:
            return self._placement.targets[self.name].owner
        self._first = self._first or _usual_type(job, self.name)
        if self._first is None:
            return np.empty(0, np.float32)
        type = self.type(self.rows)
        if not type.nbytes:
            return resources.empty_result(self.name, type, job.on_device)
        return resources.view(self.memory, 0, type, job.on_device == "cuda")
