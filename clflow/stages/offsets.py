"""Offsets of `slice` and `blit` that a run supplies, so that one plan serves every position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field

from clflow import limits
from clflow.fields import Size, listed
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.origin import Following
from clflow.ir.sizes import same
from clflow.ir.tables import position
from clflow.ir.tensor import DTYPE, SIZES, Misfit
from clflow.ir.types import Type

T = TypeVar("T")
OffsetField = Annotated[
    tuple[Size, ...],
    Field(max_length=limits.RANK, fail_fast=True),
    BeforeValidator(listed, json_schema_input_type=str | list[int | str]),
]
NAMES = "An entry may name a tensor that holds it, or one name stand for them all; the region is then kept inside."


def names_in(field: Sequence[int | str] | None) -> list[str]:
    return [entry for entry in field or () if isinstance(entry, str)]


class Offset(NamedTuple):
    """The element `at` of a tensor, plus `start`."""

    tensor: Node
    at: Indices
    start: int = 0

    def place(self, read: Reader, highest: int) -> Index:
        """The nearest position from 0 to `highest`."""
        if same(highest, 0):
            return ix.fixed(0)
        bits = numbers.encode(numbers.decode(read(self.at), self.tensor.type.dtype), Type.I32.dtype)
        ends = -self.start, highest - self.start
        low, high = (values.of_index(ix.fixed(end), Type.I32) for end in ends)
        inside = values.apply(Op.MIN, values.apply(Op.MAX, values.reinterpret(bits, Type.I32), low), high)
        return position(inside, *ends) + self.start


def read_offsets(field: str, given: Sequence[int | str], count: int, named: Iterator[Node]) -> list[int | Offset]:
    """The `count` offsets of a field. `named` gives the tensor of each name in turn."""
    offsets: list[int | Offset] = []
    for entry in given:
        if isinstance(entry, int):
            offsets.append(entry)
            continue
        x, length = next(named), count if len(given) == 1 else 1
        if x.type.dtype.kind not in "iu":
            raise Misfit(f"{field}: {entry!r} must hold whole numbers, not {x.type.dtype}; cast first", DTYPE)
        if x.type.shape != (length,) and (x.type.rank, length) != (0, 1):
            raise Misfit(f"{field}: {entry!r} must hold {length} number{'s' * (length != 1)}, but is {x.type}", SIZES)
        offsets += [Offset(x, (ix.fixed(at),) * x.type.rank) for at in range(length)]
    if len(offsets) != count:
        raise Misfit(f"{field} has {len(offsets)} entries, but there are {count} axes")
    return offsets


class Shift(NamedTuple):
    """On some axes: an offset, and the highest at which the region still fits."""

    axes: Mapping[int, tuple[Offset, int]]

    @classmethod
    def of(cls, x: Node, regions: Mapping[int, tuple[Offset, int]]) -> Shift:
        """For an offset and a length on some axes of `x`."""
        if any(x.type.shape[axis] >= 1 << 31 for axis in regions):
            raise Misfit(f"an offset that is data works on axes of less than 2**31 elements, not on {x.type}", SIZES)
        return cls({axis: (offset, x.type.shape[axis] - length) for axis, (offset, length) in regions.items()})

    @property
    def tensors(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(offset.tensor for offset, _ in self.axes.values()))

    def places(self, rank: int, *readers: Reader) -> Indices:
        """How far the region lies along each axis, from a reader for each of `tensors`."""
        read = dict(zip(self.tensors, readers))
        found = {axis: offset.place(read[offset.tensor], highest) for axis, (offset, highest) in self.axes.items()}
        return ix.replaced((ix.fixed(0),) * rank, found)


def by_letter(x: Node, given: Mapping[int, T]) -> dict[str, T]:
    """What is given for the axes along which a mask moves with its picture."""
    return {letter: given[at] for at, letter in enumerate(x.type.layout or "") if at in given and letter in "NTHW"}


def by_axis(mask: Node, given: Mapping[str, T]) -> dict[int, T]:
    return {axis: given[letter] for axis, letter in enumerate(mask.type.layout or "") if letter in given}


def region_at(x: Node, regions: Mapping[int, tuple[Offset, int]]) -> Node:
    """The part of `x` that has these offsets and lengths on some axes."""
    if not regions:
        return x
    shift = Shift.of(x, regions)
    letters = by_letter(x, regions)

    def value(index: Indices, read: Reader, *readers: Reader) -> Expr:
        return read(tuple(at + by for at, by in zip(index, shift.places(x.type.rank, *readers))))

    def replay(mask: Node, how: Following) -> Node:
        return region_at(mask, by_axis(mask, letters))

    origin = x.origin
    if letters.keys() & {"H", "W"} or ("N" in letters and origin.through_boxes):
        origin = origin.unmapped("it was sliced at an offset that is data").repeated_by(x.type, replay)
    type = x.type.resized({axis: length for axis, (_, length) in regions.items()})
    return Node(type, (x, *shift.tensors), value, origin)
