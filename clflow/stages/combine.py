"""Stages that make one tensor from several."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Axis, Count, Name, Names, Positive
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Patch, Reader
from clflow.ir.origin import Origin
from clflow.ir.sizes import most, never_above
from clflow.ir.tensor import DTYPE, SIZES, Misfit, TensorType, ceil_div
from clflow.ir.types import BITS
from clflow.stages.base import Stage, guarded
from clflow.stages.layout import to_layout
from clflow.stages.offsets import NAMES, Offset, OffsetField, Shift, names_in, read_offsets, region_at
from clflow.stages.region import Stretch

# Longer lists are joined in rounds, which keeps every kernel within a device's limit on arguments.
_FAN_IN = 8


def _mixed(x: Node, reason: str) -> Origin:
    """No way back, but pixels of the same shape as those of `x`."""
    return Origin(lost=reason, aspect=x.origin.aspect)


def _concat(parts: list[Node], axis: int) -> Node:
    while len(parts) > _FAN_IN:
        parts = [_concat(parts[at : at + _FAN_IN], axis) for at in range(0, len(parts), _FAN_IN)]
    sizes = [part.type.shape[axis] for part in parts]

    def value(index: Indices, *readers: Reader) -> Expr:
        result, stop = None, sum(sizes)
        for x, size, read in reversed(list(zip(parts, sizes, readers))):
            stop -= size
            inner = index[axis] - stop
            inside = values.within(inner, size)
            if inside is not values.FALSE:
                part = read(guarded(x, ix.replaced(index, {axis: inner})))
                result = part if result is None else values.select(inside, part, result)
        return result or values.literal(0, BITS[parts[0].type.dtype.itemsize])

    type = parts[0].type.resized({axis: sum(sizes)})
    if any(part.type.color != type.color for part in parts):
        type = replace(type, color=None)
    return Node(type, tuple(parts), value, _mixed(parts[0], "several tensors were concatenated"))


class Concat(Stage):
    """Join tensors along an axis. Those with the first one's letters in another order are reordered to match."""

    op: Literal["concat"] = "concat"
    inputs: Names = Field(description="The inputs or stages to join, in order.")
    axis: Axis = Field(description="The axis to join along.")

    @model_validator(mode="after")
    def _no_input(self) -> Self:
        if self.input is not None:
            raise ValueError("concat takes `inputs`, not `input`")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.inputs

    def build(self, *tensors: Node) -> Node:
        first = tensors[0].type
        axis = first.axis(self.axis)
        parts = []
        for name, x in zip(self.inputs, tensors):
            if first.layout and x.type.layout and first.layout != x.type.layout:
                if set(first.layout) != set(x.type.layout):
                    raise Misfit(f"{name!r} has layout {x.type.layout}, but the first has {first.layout}")
                x = to_layout(x, first.layout)
            if x.type.dtype != first.dtype:
                raise Misfit(f"{name!r} is {x.type.dtype}, but the first is {first.dtype}; cast one", DTYPE)
            if x.type.rank != first.rank or x.type.resized({axis: 0}).shape != first.resized({axis: 0}).shape:
                raise Misfit(f"{name!r} is {x.type} and the first {first}: only axis {self.axis} may differ", SIZES)
            parts.append(x)
        return _concat(parts, axis)


_Counts = Annotated[tuple[Count, ...], Field(max_length=limits.RANK, fail_fast=True)]
_Steps = Annotated[tuple[Positive, ...], Field(max_length=limits.RANK, fail_fast=True)]


def _matching_axes(source: TensorType, target: TensorType) -> list[int | None]:
    """The source's axis for each of the target's: by letter where both have letters, else by position."""
    if source.layout and target.layout:
        return [source.find(letter) for letter in target.layout]
    if source.rank != target.rank:
        raise Misfit(f"{source} and {target} differ in rank, so both need a layout")
    return list(range(source.rank))


class Blit(Stage):
    """Copy a region of the input into another tensor, in any mix of layouts, buffers and images.

    The result has the layout and storage of `into`, which itself is left unchanged unless it is also
    given as the run's `out=` target. Offsets and steps follow each tensor's own logical axes.
    """

    op: Literal["blit"] = "blit"
    into: Name = Field(description="The input or stage that supplies everything outside the region.")
    source_offset: OffsetField | None = Field(
        None, description=f"Where the region starts in the input; zeros by default. {NAMES}"
    )
    target_offset: OffsetField | None = Field(None, description="Where it starts in `into`, in the same forms.")
    size: _Counts | None = Field(None, description="Its elements along the input's axes; by default, to the end.")
    source_step: _Steps | None = Field(None, description="The stride in the input; ones by default.")
    target_step: _Steps | None = Field(None, description="The stride in `into`; ones by default.")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if names_in(self.source_offset) and self.size is None:
            raise ValueError("a source_offset that names a tensor needs size")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.into, *names_in(self.source_offset), *names_in(self.target_offset)

    def _per_axis(self, field: str, type: TensorType, default: int) -> tuple[int, ...]:
        given: tuple[int, ...] | None = getattr(self, field)
        if given is not None and len(given) != type.rank:
            raise Misfit(f"{field} has {len(given)} entries, but {type} has {type.rank} axes")
        return (default,) * type.rank if given is None else given

    def _ranges(
        self, side: str, type: TensorType, counts: list[int] | None, named: Iterator[Node]
    ) -> tuple[list[Stretch], dict[int, tuple[Offset, int]]]:
        """The region along each axis. Where its offset is data it starts at 0, and the dict has that and its span."""
        field, steps = f"{side}_offset", self._per_axis(f"{side}_step", type, 1)
        given = getattr(self, field)
        offsets = read_offsets(field, given, type.rank, named) if names_in(given) else self._per_axis(field, type, 0)
        starts = [0 if isinstance(offset, Offset) else offset for offset in offsets]
        ranges = []
        for axis, (start, step, size) in enumerate(zip(starts, steps, type.shape)):
            taken = Stretch(start, most(ceil_div(size - start, step), 0) if counts is None else counts[axis], step)
            if taken.length and taken.last >= size:
                raise Misfit(
                    f"the region reaches index {taken.last} on axis {type.layout[axis] if type.layout else axis} "
                    f"of the {side}, {type}, which has only {size}",
                    SIZES,
                )
            ranges.append(Stretch(start, taken.length) if never_above(taken.length, 1) else taken)
        pairs = enumerate(zip(offsets, ranges))
        return ranges, {axis: (offset, taken.span) for axis, (offset, taken) in pairs if isinstance(offset, Offset)}

    def build(self, *tensors: Node) -> Node:
        x, into, named = *tensors[:2], iter(tensors[2:])
        if x.type.dtype != into.type.dtype:
            raise Misfit(f"the input is {x.type.dtype}, but {self.into!r} is {into.type.dtype}; cast one", DTYPE)
        counts = None if self.size is None else list(self._per_axis("size", x.type, 0))
        source, regions = self._ranges("source", x.type, counts, named)
        x = region_at(x, regions)
        axes = _matching_axes(x.type, into.type)
        for axis, taken in enumerate(source):
            if axis not in axes and taken.length != 1:
                raise Misfit(f"{self.into!r} has no axis {(x.type.layout or '')[axis]}, so its size must be 1", SIZES)
        counts = [1 if axis is None else source[axis].length for axis in axes]
        target, regions = self._ranges("target", into.type, counts, named)
        shift = Shift.of(into, regions)
        places = partial(shift.places, into.type.rank)

        def covers(index: Indices) -> Expr:
            tests = []
            for at, taken in zip(index, target):
                tests.append(values.within(at - taken.start, taken.last - taken.start + 1))
                if taken.step > 1:
                    tests.append(values.within(ix.divide(at - taken.start, taken.step, baked=True)[1], 1))
            return values.every(*tests)

        def copied(index: Indices, read: Reader) -> Expr:
            counts = {
                axis: ix.divide(at - taken.start, taken.step, baked=True)[0]
                for axis, at, taken in zip(axes, index, target)
            }
            inner = tuple(counts.get(a, ix.fixed(0)) * r.step + r.start for a, r in enumerate(source))
            return read(guarded(x, inner))

        def value(index: Indices, read_into: Reader, *readers: Reader) -> Expr:
            unshifted = tuple(at - by for at, by in zip(index, places(*readers[:-1])))
            inside = covers(unshifted) if all(taken.length for taken in target) else values.FALSE
            if inside is values.FALSE:
                return read_into(index)
            return values.select(inside, copied(unshifted, readers[-1]), read_into(index))

        box = tuple((taken.start, taken.last + 1) if taken.length else (0, 0) for taken in target)
        patch = Patch(box, covers, copied, all(r.step == 1 for r in target), places if regions else None)
        # In blocks and images a shift is no constant distance in memory, so the whole tensor is written.
        in_place = not (regions and (into.type.block or into.type.packing))
        origin = _mixed(into, "a blit mixed two tensors")
        return Node(into.type, (into, *shift.tensors, x), value, origin, patch=patch if in_place else None)
