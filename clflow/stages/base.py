"""What every stage has, and the building blocks that several share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field

from clflow.fields import Model, Name
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Handwritten, Program, UserKernel
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.origin import Entry, Origin
from clflow.ir.sizes import is_known, most, same
from clflow.ir.tables import Constants
from clflow.ir.tensor import Misfit, TensorType
from clflow.ir.types import BITS


class Draw(NamedTuple):
    """A parameter that a stage drew for an item. Its numbers may be symbols, and a float64 is given as its bits."""

    name: str
    dtype: str
    numbers: int | tuple[int, ...]


class Stage(Model):
    """One step of a pipeline."""

    op: str
    name: Name | None = Field(None, description="What later stages and `outputs` call the result.")
    input: Name | None = Field(None, description="The input or stage to read; by default, the stage before.")
    materialize: bool = Field(False, description="Write the result to memory, which ends fusion here.")

    def operands(self) -> tuple[str | None, ...]:
        """The names of the tensors that `build` takes. None stands for the stage before."""
        return (self.input,)

    def measured(self) -> tuple[int, ...]:
        """The places, among the operands, of the tensors that are used only for their height and width."""
        return ()

    def placed_by(self) -> str | None:
        """The name of the second operand, if that holds boxes or matrices, whose values the way back needs."""
        return None

    def sized(self, sizes: Mapping[str, int]) -> Self:
        """The stage with any size names in its fields replaced by their numbers."""
        return self

    def build(self, *tensors: Node) -> Node:
        """The result, as a new node. Raises MismatchError if the tensors do not suit the stage."""
        raise NotImplementedError

    def is_random(self) -> bool:
        """Whether it is built by `build_random`, in place of `build`."""
        return False

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        """The result, and what was drawn. `key` is 62 random bits, which belong to this item and this stage."""
        raise NotImplementedError


def lost(reason: str) -> Origin:
    return Origin(lost=reason)


def _is_idle(atom: Expr, factor: int) -> bool:
    return same(atom.low, 0) and same(atom.high, 0) and is_known(factor) and abs(factor) >= 1 << 20


def _without_idle_terms(index: Index) -> Index:
    """An axis of one element takes any step, so a chain of stages could grow its factor past 64 bits."""
    terms = [(atom, factor) for atom, factor in index.terms if not _is_idle(atom, factor)]
    return index if len(terms) == len(index.args) else ix.linear(terms, index.constant)


def moved(x: Node, type: TensorType, source_index: Callable[[Indices], Indices], origin: Origin) -> Node:
    """A tensor whose every element is one of `x`'s."""

    def value(index: Indices, read: Reader) -> Expr:
        return read(tuple(map(_without_idle_terms, source_index(index))))

    return Node(type, (x,), value, origin)


def guarded(x: Node, index: Indices) -> Indices:
    """An index to read `x` at, under a test that discards the value wherever the index lies outside `x`.

    One that strays very far is clamped, as each stage before might multiply it until it passed 64 bits.
    """
    pairs = zip(map(_without_idle_terms, index), (most(size, 1) for size in x.type.shape))
    return tuple(ix.clamp(at, size) if -at.low > size << 16 or at.high > size << 16 else at for at, size in pairs)


def retyped(x: Node, type: TensorType) -> Node:
    """The same elements, labelled or stored another way."""
    return moved(x, type, lambda index: index, x.origin)


def handwritten(
    inputs: Mapping[str, Node],
    outputs: Mapping[str, TensorType],
    program: Callable[[DeviceFacts, Boxes], Program] | UserKernel,
    *,
    fused: Collection[str] = (),
    merged: Collection[str] = (),
    needs: Callable[[Boxes], Boxes] | None = None,
    rereads: bool = False,
) -> list[Node]:
    """The outputs of hand-written kernels, in order. Their `origin` is for the caller to set.

    `program` is called as a plan is made, with the box of each output that is needed; the rest may stay unwritten.
    Inputs and outputs are dense buffers, but for the `fused` ones, which the kernels reach through generated functions.
    Those that are also `merged` have one index for their last two axes, as for the bytes of a row of pixels.
    From the outputs' boxes, `needs` gives those of fused inputs, by default all of each. If the kernels read an element
    several times (`rereads`), costly stages are not fused into them.
    """
    work = Handwritten(tuple(inputs), outputs, program, fused, merged, needs)
    node = Node(TensorType(np.dtype("uint8"), ()), tuple(inputs.values()), handwritten=work)
    node.filters = node.resamples = rereads
    return [Node(type, (node,), output=name) for name, type in outputs.items()]


def shifted_origin(x: Node, maps: dict[int, tuple[Entry, Entry]]) -> Origin:
    """The origin after each axis in `maps` is read at scale * coordinate + offset."""
    if x.type.find("N") in maps and x.origin.through_boxes:
        return lost("the crops of a batch were rearranged")
    by_letter = {(x.type.layout or "")[axis : axis + 1]: pair for axis, pair in maps.items()}
    (scale_x, left), (scale_y, top) = by_letter.get("W", (1, 0)), by_letter.get("H", (1, 0))
    return x.origin.then([(scale_x, 0, left), (0, scale_y, top)])


def distinct_axes(type: TensorType, axes: Iterable[str | int]) -> list[int]:
    positions = [type.axis(axis) for axis in axes]
    for position in positions:
        if positions.count(position) > 1:
            raise Misfit(f"axis {position} of {type} is named twice")
    return positions


def per_channel(
    type: TensorType, field: str, numbers: Sequence[Any] | np.ndarray[Any, Any]
) -> Callable[[Indices], Expr]:
    """The bits of a constant that has one value, or one per channel. `numbers` have their final dtype."""
    array = np.asarray(numbers)
    if len(array) == 1:
        return lambda index: values.parameter(array[0])
    axis = type.axis("C")
    if len(array) != type.shape[axis]:
        raise Misfit(f"{field} has {len(array)} values, but axis C of {type} has {type.shape[axis]}", "C")
    entry = constants(array)
    return lambda index: entry(index[axis])


def constants(array: np.ndarray[Any, Any]) -> Callable[[Index], Expr]:
    """The bits of the entries of a list that the pipeline holds."""
    if len(array) <= 4:
        return lambda at: values.choose(at, [values.parameter(number) for number in array])
    bits = array.view(f"u{array.itemsize}").astype(np.uint64)
    low, high = Constants(bits.astype(np.uint32)), Constants((bits >> 32).astype(np.uint32))
    if array.itemsize == 8:
        return lambda at: values.apply(Op.JOIN_WORDS, high.bits(at), low.bits(at))
    return lambda at: values.convert(low.bits(at), BITS[array.itemsize])


def buffer_type(x: Node, **changes: Any) -> TensorType:
    return replace(x.type, packing=None, **changes)
