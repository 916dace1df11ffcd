"""Where a tensor's elements lie. Only this module knows of strides, channel blocks and image packings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clflow.ir import access, numbers, values
from clflow.ir import index as ix
from clflow.ir.access import Write
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices, Variable
from clflow.ir.memory import Memory
from clflow.ir.node import Box, Reader
from clflow.ir.ops import Op
from clflow.ir.sizes import roughly
from clflow.ir.tensor import PACKINGS, Shape, TensorType, ceil_div, dense_strides
from clflow.ir.types import Type

StoreGuard = Callable[[Indices], Expr]


def _or_zero(channel: Index, channels: int, value: Expr) -> Expr:
    return values.select(values.within(channel, channels), value, values.literal(0, value.type))


def _loops(box: Box, opaque: bool) -> tuple[list[Variable], Indices]:
    loops = [ix.variable(stop - start, opaque) for start, stop in box]
    return loops, tuple(ix.of(loop) + start for loop, (start, _) in zip(loops, box))


def _in_blocks(box: Box, axis: int, block: int) -> Box:
    return tuple((a // block, ceil_div(b, block)) if at == axis else (a, b) for at, (a, b) in enumerate(box))


@dataclass(frozen=True)
class BufferStorage:
    type: TensorType
    memory: Memory
    offset: int
    # One per stored axis, in elements.
    strides: Shape

    @classmethod
    def dense(cls, type: TensorType, memory: Memory, box: Box | None = None) -> BufferStorage:
        """In C order, holding just `box` of an unblocked tensor if one is given."""
        if box is None:
            return cls(type, memory, 0, dense_strides(type.stored_shape))
        strides = dense_strides([stop - start for start, stop in box])
        return cls(type, memory, -sum(start * stride for (start, _), stride in zip(box, strides)), strides)

    def read(self, index: Indices) -> Expr:
        if self.type.block:
            outer, lane = ix.divide(index[1], self.type.block, baked=True)
            index = (index[0], outer, index[2], index[3], lane)
        return access.load(self.memory, ix.dot(index, self.strides, self.offset))

    def fill(self, box: Box, value: Reader, guard: StoreGuard, opaque: bool) -> tuple[list[Variable], Write]:
        """The loops over `box`, fastest first, and the store that they repeat."""
        block = self.type.block
        loops, stored = _loops((*_in_blocks(box, 1, block), (0, block)) if block else box, opaque)
        index = (stored[0], stored[1] * block + stored[4], stored[2], stored[3]) if block else stored
        element = _or_zero(index[1], self.type.shape[1], value(index)) if block else value(index)
        order = sorted(reversed(range(len(loops))), key=lambda axis: abs(roughly(self.strides[axis])))
        offset = ix.dot(stored, self.strides, self.offset)
        return [loops[axis] for axis in order], access.store(self.memory, offset, element, guard(index))


@dataclass(frozen=True)
class ImageStorage:
    type: TensorType
    memory: Memory

    def _pixel(self, at: dict[str, Index]) -> tuple[Index, Index]:
        packing, sizes = PACKINGS[self.type.packing or ""], self.type.image_sizes()
        x, y = (
            ix.ravel([at.get(letter, ix.fixed(0)) for letter in axes], [sizes[letter] for letter in axes])
            for axes in (packing.across, packing.down)
        )
        return x, y

    def read(self, index: Indices) -> Expr:
        at, letter = dict(zip(self.type.image_letters(), index)), PACKINGS[self.type.packing or ""].lane
        at[letter], lane = ix.divide(at.get(letter, ix.fixed(0)), 4, baked=True)
        number = access.texel(self.memory, *self._pixel(at), lane)
        if self.type.dtype == np.uint8:
            return values.convert(values.add(values.multiply(number, 255), 0.5), Type.U8)
        if self.type.dtype == np.float16:
            return values.apply(Op.PIXEL_TO_HALF, number)
        return numbers.encode(number, self.type.dtype)

    def _number(self, bits: Expr) -> Expr:
        if self.type.dtype == np.float16:
            # Going through the bits rounds to the nearest even half, which write_imagef does not promise.
            return values.apply(Op.HALF_TO_PIXEL, bits)
        number = numbers.to_float(bits, self.type.dtype)
        return values.multiply(number, 1 / 255) if self.type.dtype == np.uint8 else number

    def fill(self, box: Box, value: Reader, guard: StoreGuard, opaque: bool) -> tuple[list[Variable], Write]:
        """The loops over the pixels that `box` touches, fastest first, and the write that they repeat."""
        packing, letters = PACKINGS[self.type.packing or ""], self.type.image_letters()
        axis = letters.find(packing.lane)
        loops, pixel = _loops(_in_blocks(box, axis, 4), opaque)
        if axis < 0:
            lanes = [value(pixel)]
        else:
            indices = [ix.replaced(pixel, {axis: pixel[axis] * 4 + lane}) for lane in range(4)]
            lanes = [_or_zero(index[axis], self.type.shape[axis], value(index)) for index in indices]
        lanes = [*map(self._number, lanes), *[values.literal(0, Type.F32)] * (4 - len(lanes))]
        order = [letters.index(letter) for letter in reversed(packing.down + packing.across) if letter in letters]
        x, y = self._pixel(dict(zip(letters, pixel)))
        return [loops[at] for at in order], access.write(self.memory, x, y, lanes, guard(pixel))


@dataclass(frozen=True)
class Computed:
    """In the place of storage: the one element that a hand-written kernel is about to store."""

    bits: Expr

    def read(self, index: Indices) -> Expr:
        return self.bits


Storage = BufferStorage | ImageStorage
