"""Stages that cut, extend, mirror or rotate a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from clflow import limits
from clflow.fields import Axis, Count, Fill, FrozenDict, Number, Side, Word, listed
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Fork, Node, Reader, whole
from clflow.ir.numbers import is_float
from clflow.ir.origin import Entry, Following, Origin
from clflow.ir.sizes import as_one, either, is_known, least, most, never_above, same
from clflow.ir.tensor import DTYPE, SIZES, Array, Misfit, TensorType, ceil_div
from clflow.stages.base import Draw, Stage, distinct_axes, guarded, moved, per_channel, retyped, shifted_origin
from clflow.stages.draws import Probability, applied
from clflow.stages.offsets import NAMES, OffsetField, by_axis, by_letter, names_in, read_offsets, region_at

T = TypeVar("T")
Align = Annotated[Literal["center", "top_left"], Word]
# The start and the size of a window, on some axes.
Spans = dict[int, tuple[int, int]]


class Stretch(NamedTuple):
    """A range whose start and length may be symbols."""

    start: int
    length: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    @property
    def span(self) -> int:
        """The elements from the first to the last, with those that are stepped over."""
        return most((self.length - 1) * abs(self.step) + 1, 0)


# Longer than any axis, and short enough for sums in 64 bits.
_ENDLESS = 1 << 60


def sliced(size: int, start: int | None, stop: int | None, step: int | None = None) -> Stretch:
    """What a Python slice takes from an axis."""
    step = max(min(step or 1, _ENDLESS), -_ENDLESS)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return most(size + max(bound, -_ENDLESS), low) if bound < 0 else least(min(bound, _ENDLESS), high)

    # A start past the end takes nothing, so it need not be cut.
    ahead = step > 0 and (start or 0) >= 0
    first = min(start or 0, _ENDLESS) if ahead else place(start, low if step > 0 else high)
    span = place(stop, high) - first if step > 0 else first - place(stop, low)
    return Stretch(first, as_one(ceil_div(most(span, 0), abs(step))), step)


def _moved_origin(
    x: Node, maps: dict[int, tuple[Entry, Entry]], given: dict[int, T], move: Callable[[Node, dict[int, T], Fill], Node]
) -> Origin:
    """As `shifted_origin`, where a mask follows by `move`, with what is `given` for those axes that it has too."""
    letters = by_letter(x, given)

    def replay(mask: Node, how: Following) -> Node:
        return move(mask, by_axis(mask, letters), how.fill)

    return shifted_origin(x, maps).repeated_by(x.type, replay) if letters else x.origin


def _color_after(color: str | None, channels: int, taken: Stretch) -> str | None:
    if color is None:
        return None
    kept = range(taken.start, taken.last + taken.step, taken.step)
    if kept == range(2, -1, -1):
        return {"rgb": "bgr", "bgr": "rgb"}.get(color)
    return color if kept == range(channels) else color[:3] if kept == range(3) else None


def take(x: Node, stretches: dict[int, Stretch]) -> Node:
    """The elements at `stretches` on some axes."""
    type = x.type.resized({axis: taken.length for axis, taken in stretches.items()})
    if (channels := x.type.find("C")) in stretches:
        if len(stretches) > 1:
            # A node either moves pixels or changes their values, so that `grey` can pass over the first kind.
            others = {axis: taken for axis, taken in stretches.items() if axis != channels}
            return take(take(x, {channels: stretches[channels]}), others)
        type = replace(type, color=_color_after(x.type.color, x.type.shape[channels], stretches[channels]))
    # A step past the whole axis takes one element, and would only inflate the index arithmetic.
    steps = {axis: 1 if never_above(taken.length, 1) else taken.step for axis, taken in stretches.items()}

    def source_index(index: Indices) -> Indices:
        return ix.replaced(index, {axis: index[axis] * steps[axis] + s.start for axis, s in stretches.items()})

    maps: dict[int, tuple[Entry, Entry]] = {a: (s.step, s.start + (s.step < 0)) for a, s in stretches.items()}
    return moved(x, type, source_index, _moved_origin(x, maps, stretches, lambda mask, own, _: take(mask, own)))


def fill_values(fill: Fill, dtype: np.dtype[Any]) -> Array:
    numbers = fill if isinstance(fill, tuple) else (fill,)
    if dtype.kind not in "biufc" and not is_float(dtype):
        if any(numbers):
            raise Misfit(f"{dtype} can only be filled with 0", DTYPE)
        return np.zeros(len(numbers), dtype)
    for number in numbers:
        if dtype.kind in "iu" and not (
            math.isfinite(number) and number == int(number) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
        ):
            raise Misfit(f"fill {number} is not a value of {dtype}", DTYPE)
    with np.errstate(over="ignore"):
        return np.array([int(n) if dtype.kind in "iu" else float(n) for n in numbers], dtype)


def filler(type: TensorType, fill: Fill) -> Reader:
    """The bits of a `fill` field, at any index."""
    return per_channel(type, "fill", fill_values(fill, type.dtype))


def _window_origin(x: Node, spans: Spans, mode: str) -> Origin:
    maps: dict[int, tuple[Entry, Entry]] = {axis: (1, start) for axis, (start, _) in spans.items()}
    return _moved_origin(x, maps, spans, lambda mask, own, fill: extended(mask, own, mode, fill))


def window(x: Node, spans: Spans, fill: Fill | Node = 0, always_test: bool = False) -> Node:
    """The (start, size) of `spans` on some axes, with `fill` wherever that reaches outside `x`.

    A `fill` that is a node has the type of `x`, but only one pixel.
    """
    type = x.type.resized({axis: size for axis, (_, size) in spans.items()})
    sources, constant = ((x, fill), None) if isinstance(fill, Node) else ((x,), filler(type, fill))

    def value(index: Indices, read: Reader, *read_fill: Reader) -> Expr:
        border = constant(index) if constant else read_fill[0](first_pixel(type, index))
        inner = ix.replaced(index, {axis: index[axis] + start for axis, (start, _) in spans.items()})
        inside = values.every(*(values.within(inner[a], x.type.shape[a], always_test) for a in spans))
        return border if inside is values.FALSE else values.select(inside, read(guarded(x, inner)), border)

    varies = list(whole(type.shape))
    for axis, (start, size) in spans.items():
        # Each channel may have a fill of its own.
        if axis != type.find("C"):
            varies[axis] = least(most(-start - 1, 0), size - 1), most(least(x.type.shape[axis] - start + 1, size), 1)
    return Node(type, sources, value, _window_origin(x, spans, "constant"), varies=tuple(varies))


def first_pixel(type: TensorType, index: Indices) -> Indices:
    """The same place, but at 0 along H and W."""
    return ix.replaced(index, {axis: ix.fixed(0) for letter in "HW" if (axis := type.find(letter)) is not None})


def _edge(index: Index, size: int) -> Index:
    return ix.fixed(0) if same(size, 1) else ix.clamp(index, size)


def reflect(index: Index, size: int) -> Index:
    last = size - 1
    return last - ix.magnitude(ix.divide(index, 2 * last)[1] - last) if last > 0 else ix.fixed(0)


def _symmetric(index: Index, size: int) -> Index:
    # In halves of an element, the mirror lies on a whole number.
    mirror = 2 * size - 1
    halves = mirror - ix.magnitude(ix.divide(index, 2 * size)[1] * 2 - mirror)
    return ix.clamp(ix.divide(halves, 2, baked=True)[0], size)


# By numpy's name for a mode of padding: the element of an axis that stands at any index.
INSIDE = {"edge": _edge, "reflect": reflect, "symmetric": _symmetric}
PadMode = Annotated[Literal["constant", "edge", "reflect", "symmetric"], Word]


def extended(x: Node, spans: Spans, mode: str, fill: Fill = 0) -> Node:
    """As `window`, in any of numpy's modes of padding."""
    if mode == "constant":
        return window(x, spans, fill)
    shape, inside = x.type.shape, INSIDE[mode]
    if any(shape[axis] == 0 for axis in spans):
        raise Misfit(f"mode {mode} cannot extend an empty axis of {x.type}", SIZES)

    def source_index(index: Indices) -> Indices:
        places = {axis: index[axis] + start for axis, (start, _) in spans.items()}
        return ix.replaced(index, {a: ix.bordered(at, shape[a], inside(at, shape[a])) for a, at in places.items()})

    type = x.type.resized({axis: size for axis, (_, size) in spans.items()})
    return moved(x, type, source_index, _window_origin(x, spans, mode))


def _step_is_not_zero(bounds: tuple[int | None, ...]) -> tuple[int | None, ...]:
    if bounds[2:] == (0,):
        raise ValueError("the step cannot be 0")
    return bounds


def _each_axis_once(axes: Any, handler: Any) -> Any:
    checked = handler(axes)
    if len(checked) != len(axes):
        raise ValueError("an axis is named twice")
    return FrozenDict(checked)


# Python clips slice bounds, and exporters write the largest int64 for "to the end".
_Bound = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63), Number]
_Bounds = Annotated[
    tuple[_Bound | None, ...], Field(min_length=2, max_length=3, fail_fast=True), AfterValidator(_step_is_not_zero)
]


class Slice(Stage):
    """Keep part of some axes, by Python's rules: null, negative values and bounds past the end all work."""

    op: Literal["slice"] = "slice"
    axes: dict[Axis, _Bounds] = Field(
        max_length=limits.RANK, description="[start, stop] or [start, stop, step] for each axis."
    )
    offset: OffsetField | None = Field(None, description=f"How far to move the part along each of `axes`. {NAMES}")

    _once = field_validator("axes", mode="wrap")(_each_axis_once)

    def operands(self) -> tuple[str | None, ...]:
        return self.input, *names_in(self.offset)

    def build(self, *tensors: Node) -> Node:
        x, *named = tensors
        pairs = zip(distinct_axes(x.type, self.axes), self.axes.values())
        stretches = {axis: sliced(x.type.shape[axis], *bounds) for axis, bounds in pairs}
        offsets = read_offsets("offset", self.offset, len(stretches), iter(named)) if self.offset is not None else []
        regions = {}
        for (axis, taken), offset in zip(list(stretches.items()), offsets):
            if not taken.length:
                continue
            lowest = taken.start if taken.step > 0 else taken.last
            if isinstance(offset, int):
                moved_by = least(offset, x.type.shape[axis] - taken.span - lowest)
            else:
                regions[axis], moved_by = (offset._replace(start=lowest), taken.span), -lowest
            stretches[axis] = taken._replace(start=taken.start + moved_by)
        return take(region_at(x, regions), stretches)


class Pad(Stage):
    """Extend some axes, as `numpy.pad` does."""

    op: Literal["pad"] = "pad"
    axes: dict[Axis, tuple[Count, Count]] = Field(max_length=limits.RANK, description="[before, after] for each axis.")
    mode: PadMode = Field("constant", description="What the new elements hold.")
    fill: Fill = Field(0, description="The constant: a number, or one per channel.")

    _once = field_validator("axes", mode="wrap")(_each_axis_once)

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        shape = x.type.shape
        margins = zip(distinct_axes(x.type, self.axes), self.axes.values())
        spans = {axis: (-pair[0], shape[axis] + sum(pair)) for axis, pair in margins if any(pair)}
        return extended(x, spans, self.mode, self.fill)


def flip(x: Node, axes: list[int], flag: int = 1) -> Node:
    """`flag` may be a symbol that is 0 or 1; where it is 0, nothing is reversed."""
    flipped = take(x, {axis: sliced(x.type.shape[axis], None, None, -1) for axis in axes})
    if is_known(flag):
        return flipped if flag else retyped(x, x.type.resized({}))
    lasts = {axis: x.type.shape[axis] - 1 for axis in axes}

    def reversed_value(index: Indices, read: Reader) -> Expr:
        return read(ix.replaced(index, {axis: last - index[axis] for axis, last in lasts.items()}))

    fork = Fork(flag, reversed_value, lambda index, read: read(index))
    maps: dict[int, tuple[Entry, Entry]] = {axis: (1 - 2 * flag, flag * (last + 1)) for axis, last in lasts.items()}
    origin = _moved_origin(x, maps, lasts, lambda mask, own, _: flip(mask, list(own), flag))
    type = replace(flipped.type, color=None) if x.type.find("C") in axes else flipped.type
    return Node(type, (x,), fork.value, origin, reads=2, fork=fork)


def _transposed(x: Node) -> Node:
    """Rows become columns, and the layout stays as it is."""
    h, w = x.type.axis("H"), x.type.axis("W")
    type = x.type.resized({h: x.type.shape[w], w: x.type.shape[h]})
    origin = x.origin.then([(0, 1, 0), (1, 0, 0)]).repeated_by(x.type, lambda mask, _: _transposed(mask))
    origin = replace(origin, aspect=1 / origin.aspect)
    return moved(x, type, lambda index: ix.replaced(index, {h: index[w], w: index[h]}), origin)


class Flip(Stage):
    """Reverse some axes."""

    op: Literal["flip"] = "flip"
    axes: Annotated[tuple[Axis, ...], BeforeValidator(listed, json_schema_input_type=int | str | list[int | str])] = (
        Field(max_length=limits.RANK, fail_fast=True, description="The axes to reverse.")
    )
    p: Probability = Field(1.0, description="The share of items that are reversed. Below 1, it draws `applied`.")

    def build(self, *tensors: Node) -> Node:
        return flip(tensors[0], distinct_axes(tensors[0].type, self.axes))

    def is_random(self) -> bool:
        return self.p < 1

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        flag, draws = applied(key, self.p)
        return flip(tensors[0], distinct_axes(tensors[0].type, self.axes), flag), draws


class Rotate(Stage):
    """Rotate the picture clockwise. The layout stays as it is, so 90 degrees swap the sizes of H and W."""

    op: Literal["rotate"] = "rotate"
    degrees: Annotated[int, Field(ge=-limits.EXTENT, le=limits.EXTENT, multiple_of=90), Number] = Field(
        description="A multiple of 90."
    )
    only: Annotated[Literal["landscape", "portrait"], Word] | None = Field(
        None, description="Rotate only a picture that is wider than high, or higher than wide, and leave others alone."
    )

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        h, w = x.type.axis("H"), x.type.axis("W")
        wider = x.type.shape[w] * x.origin.pixel[1] - x.type.shape[h] * x.origin.pixel[0]
        if self.only and (wider if self.only == "landscape" else -wider) <= 0:
            return retyped(x, x.type.resized({}))
        turns = self.degrees // 90 % 4
        x = flip(x, [[], [h], [h, w], [w]][turns])
        return _transposed(x) if turns % 2 else x


def _half_to_even(margin: int) -> int:
    """Half of a margin, as torchvision rounds it: to the even number, or towards 0 where it is padding."""
    return as_one((margin + either(-margin, 1, margin // 2 % 2)) // 2)


class CenterCrop(Stage):
    """Keep the middle of the picture. One that is too small is padded."""

    op: Literal["center_crop"] = "center_crop"
    height: Side = Field(description="The result's height.")
    width: Side = Field(description="The result's width.")
    rounding: Annotated[Literal["even", "floor"], Word] = Field(
        "even", description="How an odd margin is halved: `even` as torchvision, `floor` as Hugging Face."
    )
    mode: PadMode = Field("constant", description="What the padding holds, as in `pad`.")
    fill: Fill = Field(0, description="The constant: a number, or one per channel.")

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        sizes = {x.type.axis("H"): self.height, x.type.axis("W"): self.width}
        spans = {axis: (self._start(x.type.shape[axis] - size), size) for axis, size in sizes.items()}
        return extended(x, spans, self.mode, self.fill)

    def _start(self, margin: int) -> int:
        return margin // 2 if self.rounding == "floor" else _half_to_even(margin)
