"""The `reduce` stage.

One work-item takes in at most `_CHUNK` elements. More go in rounds, in each of which neighbouring items take
neighbouring elements, and leave a tensor of partial results for the next:

    elements   a b c d  a b c d  a b c d  a b
    partials   a b c d

The rounds follow from the tensor's shape alone, so a sum has the same bits on every device and in every plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from clflow.fields import Axes, Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.tensor import SIZES, Misfit, TensorType, ceil_div
from clflow.ir.types import BITS, Type
from clflow.ir.values import apply, convert, reinterpret
from clflow.stages import elementwise
from clflow.stages.base import Stage, distinct_axes, lost, moved
from clflow.stages.elementwise import DType

_CHUNK = 64
# Along the fastest axis an item's elements lie side by side, and items 64 apart would crowd a few sets of a cache.
_FASTEST_CHUNK = 63
# Partials come in multiples of this, so that the reads of a turn fill vectors and memory sectors.
_LANES = 16
_OPS = {"sum": Op.SUM, "min": Op.MINIMUM, "max": Op.MAXIMUM, "argmin": Op.ARGMIN, "argmax": Op.ARGMAX}
_PAIRWISE = {"sum": "add", "min": "minimum", "max": "maximum"}
_INT64, _UINT64, _FLOAT32 = map(np.dtype, ("int64", "uint64", "float32"))

# From the elements by their place among the reduced ones, the first that is this item's, and the distance to its next.
_Share = Callable[[Callable[[Index], Expr], Index, int], Expr]


def _count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.type.shape[axis] for axis in axes)


def _partials(x: Node, axes: Sequence[int]) -> int | None:
    """How many results the next round leaves for each of the stage's, or None if it is the last."""
    count = _count(x, axes)
    if count <= (_FASTEST_CHUNK if axes and axes[-1] == x.type.rank - 1 else _CHUNK):
        return None
    return ceil_div(count, _CHUNK * _LANES) * _LANES


def _round(x: Node, axes: Sequence[int], partials: int | None, dtype: DType, share: _Share) -> Node:
    """The reduced axes stay, with size 1, but for the last, which holds the partial results."""
    sizes = [x.type.shape[axis] for axis in axes]
    shape = x.type.resized(dict.fromkeys(axes, 1) | ({axes[-1]: partials} if partials else {})).shape

    def value(index: Indices, read: Reader) -> Expr:
        def element(place: Index) -> Expr:
            return read(ix.replaced(index, dict(zip(axes, ix.unravel(place, sizes)))))

        return share(element, index[axes[-1]], partials) if partials else share(element, ix.fixed(0), 1)

    return Node(TensorType(dtype, shape), (x,), value, folds=True, stored=partials is not None)


def _elementwise(x: Node, dtype: DType, change: Callable[[Expr], Expr]) -> Node:
    return Node(TensorType(dtype, x.type.shape), (x,), lambda index, read: change(read(index)))


def _cast(x: Node, dtype: DType) -> Node:
    return _elementwise(x, dtype, lambda bits: elementwise.astype(bits, x.type.dtype, dtype))


def _with_rest(found: Expr, count: int, first: Index, step: int, joined: Callable[[Index], Expr]) -> Expr:
    """The loop takes whole turns, which need no test. The first items then have one element left."""
    last = ix.clamp(first + count // step * step, count)
    inside = values.within(first, count % step)
    return found if inside is values.FALSE else values.pick(inside, joined(last), found)


def _fold(x: Node, axes: Sequence[int], kind: str, dtype: DType) -> Node:
    """A sum, minimum or maximum, in `dtype`."""
    count, partials = _count(x, axes), _partials(x, axes)
    own = dtype
    if kind == "sum" and x.type.dtype.itemsize <= 2 and not numbers.is_float(dtype):
        # One round cannot overflow 32 bits, which vectors hold twice as many of.
        own = np.dtype(f"{dtype.kind}4")

    def share(element: Callable[[Index], Expr], first: Index, step: int) -> Expr:
        def term(place: Index) -> Expr:
            return elementwise.astype(element(place), x.type.dtype, own)

        tap, turns = ix.variable(count // step), ix.fixed(count // step)
        bits = term(first + ix.of(tap) * step)
        if kind != "sum":
            found = numbers.encode(values.extreme(_OPS[kind], tap, turns, numbers.decode(bits, own)), own)
        elif numbers.is_float(own):
            found = numbers.encode(values.total(tap, turns, numbers.decode(bits, own)), own)
        else:
            found = values.total(tap, turns, bits)
        return _with_rest(
            found, count, first, step, lambda at: elementwise.compute(_PAIRWISE[kind], own, found, term(at))
        )

    result = _round(x, axes, partials, own, share)
    return _fold(result, axes[-1:], kind, dtype) if partials else _cast(result, dtype)


def _rank_of(number: Expr, least: bool) -> Expr:
    """An unsigned word that grows with the number, or with `least` shrinks. A NaN has the largest."""
    if number.type is Type.F32:
        # Adding 0 makes the two zeros one.
        bits = reinterpret(values.add(number, 0), Type.U32)
        word = apply(Op.BIT_XOR, bits, apply(Op.IF_LESS, bits, 1 << 31, 1 << 31, (1 << 32) - 1))
        word = apply(Op.BIT_XOR, word, (1 << 32) - 1) if least else word
        return apply(Op.IF_LESS, apply(Op.BIT_AND, bits, (1 << 31) - 1), 0x7F800001, word, (1 << 32) - 1)
    flip = (1 << 31 if number.type.dtype.kind == "i" else 0) ^ ((1 << 32) - 1 if least else 0)
    return apply(Op.BIT_XOR, convert(number, Type.U32), flip)


def _place_by_keys(x: Node, axes: Sequence[int], kind: str, partials: int) -> Node:
    """A value and its place make one 64-bit key, of which the largest is sought."""
    count, dtype, least = _count(x, axes), x.type.dtype, kind == "argmin"

    def key(number: Expr, place: Expr) -> Expr:
        return apply(Op.JOIN_WORDS, _rank_of(number, least), apply(Op.BIT_XOR, place, (1 << 32) - 1))

    def share(element: Callable[[Index], Expr], first: Index, step: int) -> Expr:
        tap, turns = ix.variable(count // step), ix.fixed(count // step)
        term = numbers.decode(element(first + ix.of(tap) * step), dtype)
        turn = convert(values.extreme(_OPS[kind], tap, turns, term), Type.U32)
        place = values.multiply(turn, values.of_index(ix.fixed(step), Type.U32))
        best = values.extreme(_OPS[kind[3:]], tap, turns, term)
        found = key(best, values.add(place, values.of_index(first, Type.U32)))

        def joined(at: Index) -> Expr:
            return apply(Op.MAX, found, key(numbers.decode(element(at), dtype), values.of_index(at, Type.U32)))

        return _with_rest(found, count, first, step, joined)

    best = _fold(_round(x, axes, partials, _UINT64, share), axes[-1:], "max", _UINT64)
    return _elementwise(
        best, _INT64, lambda bits: convert(apply(Op.BIT_XOR, convert(bits, Type.U32), (1 << 32) - 1), Type.U64)
    )


def _place_in_two_passes(x: Node, axes: Sequence[int], kind: str) -> Node:
    """Where a key would not fit: the extreme, and then the first place that holds it."""
    dtype, sizes = x.type.dtype, [x.type.shape[axis] for axis in axes]

    def value(index: Indices, read: Reader, read_best: Reader) -> Expr:
        bits, best = read(index), read_best(ix.replaced(index, dict.fromkeys(axes, ix.fixed(0))))
        equal = elementwise.compare("equal", (dtype, dtype), bits, best)
        holds = apply(Op.BIT_OR, equal, elementwise.compare("not_equal", (dtype, dtype), bits, bits))
        place = values.of_index(ix.ravel([index[axis] for axis in axes], sizes), Type.U64)
        return elementwise.where(holds, place, values.literal(1 << 62, Type.U64))

    places = Node(TensorType(_INT64, x.type.shape), (x, _fold(x, axes, kind[3:], dtype)), value)
    return _fold(places, axes, "min", _INT64)


def _place(x: Node, axes: Sequence[int], kind: str) -> Node:
    count, partials = _count(x, axes), _partials(x, axes)
    if partials and (x.type.dtype.itemsize == 8 or count >= 1 << 32):
        return _place_in_two_passes(x, axes, kind)
    if partials:
        return _place_by_keys(x, axes, kind, partials)

    def share(element: Callable[[Index], Expr], first: Index, step: int) -> Expr:
        tap = ix.variable(count)
        term = numbers.decode(element(ix.of(tap)), x.type.dtype)
        return convert(values.extreme(_OPS[kind], tap, ix.fixed(count), term), Type.U8)

    # If these have to be stored, it is as bytes.
    return _cast(_round(x, axes, None, np.dtype("uint8"), share), _INT64)


def _sum_dtype(dtype: DType) -> DType:
    if numbers.is_float(dtype):
        return dtype if dtype.itemsize == 8 else _FLOAT32
    return _UINT64 if dtype.kind == "u" else _INT64


def _mean(x: Node, axes: Sequence[int]) -> Node:
    given = x.type.dtype
    dtype = np.dtype("float64") if given.itemsize == 8 else _FLOAT32
    # Narrow whole numbers are summed exactly. Those of 64 bits might overflow.
    total = _fold(x, axes, "sum", dtype if given.itemsize == 8 else _sum_dtype(given))
    type = Type.F64 if dtype.itemsize == 8 else Type.F32

    def divided(bits: Expr) -> Expr:
        count = convert(values.of_index(ix.fixed(_count(x, axes)), Type.I64), type)
        return reinterpret(
            apply(Op.DIVIDE, convert(numbers.decode(bits, total.type.dtype), type), count), BITS[dtype.itemsize]
        )

    return _elementwise(total, dtype, divided)


class Reduce(Stage):
    """Combine the elements along some axes, as numpy's function of that name does.

    The first of equal values wins, and a NaN beats any number. Over several axes, `argmin` and `argmax` count through
    them in C order. The mean of whole numbers is float32, unless they have 64 bits. Narrow floats are summed as
    float32.
    """

    op: Literal["reduce"] = "reduce"
    kind: Annotated[Literal["sum", "mean", "min", "max", "argmin", "argmax"], Word] = Field(description="What to find.")
    axes: Axes | None = Field(None, description="The axes to combine; by default, all.")
    keep: bool = Field(False, description="Keep those axes, with size 1.")

    def _combined(self, x: Node, axes: Sequence[int]) -> Node:
        dtype = x.type.dtype
        if self.kind in ("argmin", "argmax"):
            return _place(x, axes, self.kind)
        if self.kind in ("min", "max"):
            return _fold(x, axes, self.kind, dtype)
        result = _mean(x, axes) if self.kind == "mean" else _fold(x, axes, "sum", _sum_dtype(dtype))
        return _cast(result, dtype) if numbers.is_float(dtype) else result

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        axes = sorted(distinct_axes(x.type, range(x.type.rank) if self.axes is None else self.axes))
        if self.kind not in ("sum", "mean") and _count(x, axes) == 0:
            raise Misfit(f"{x.type} has no elements on those axes, and so no {self.kind}", SIZES)
        combined = self._combined(x, axes)
        kept = [axis for axis in range(x.type.rank) if self.keep or axis not in axes]
        letters = x.type.layout or ""
        gone = {letters[axis] for axis in axes if letters}
        changes: dict[str, Any] = {
            "shape": tuple(combined.type.shape[axis] for axis in kept),
            "layout": "".join(letters[axis] for axis in kept if letters) or None,
            "color": x.type.color if letters and "C" not in gone else None,
        }
        in_place = letters and not gone & set("HW") and not ("N" in gone and x.origin.through_boxes)

        def source_index(index: Indices) -> Indices:
            return tuple(ix.fixed(0) if axis in axes else index[kept.index(axis)] for axis in range(x.type.rank))

        return moved(
            combined, replace(combined.type, **changes), source_index, x.origin if in_place else lost("it was reduced")
        )
