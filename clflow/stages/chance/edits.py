"""Edits: changes to an 8-bit picture with Pillow's arithmetic, of which each item of a batch may get another.

Stages describe their edits as steps, whose numbers are symbols. All the steps in a row, even of several stages, are one
launch of kernels/edits.cl.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from clflow.fields import Fill
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program, Scratch
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.origin import FloatBits, Following, Origin
from clflow.ir.sizes import either, most
from clflow.ir.tensor import COLORS, DTYPE, Array, Misfit, TensorType
from clflow.ir.types import BITS, Type
from clflow.stages.base import Draw, handwritten, retyped
from clflow.stages.chance.base import RandomStage
from clflow.stages.region import fill_values
from clflow.stages.resampling import picture_size


class Edit(IntEnum):
    """The comments say what a step's `value` is."""

    NONE = 0
    # The factor of a blend, as `single_bits` gives it.
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    SHARPNESS = 4
    # The shift, in 256ths of the circle.
    HUE = 5
    # The bits to keep; the lowest level to invert; what to add to the levels below 128.
    POSTERIZE = 6
    SOLARIZE = 7
    SOLARIZE_ADD = 8
    AUTOCONTRAST = 9
    EQUALIZE = 10
    # torchvision's blur: the weight beside the centre over the centre's, as `single_bits` gives it.
    GAUSSIAN = 11
    # Pillow's blur: a box's whole radius, above 32 bits for the weight of a pixel in it.
    BOX_BLURS = 12
    # Warps, by filter.
    NEAREST = 13
    LINEAR = 14
    CUBIC = 15


BLENDS = (Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION, Edit.SHARPNESS)
WARPS = {"nearest": Edit.NEAREST, "linear": Edit.LINEAR, "cubic": Edit.CUBIC}
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
LONGEST_RADIUS = 255
# In one launch. This bounds the kernel's local memory and its arguments.
_MOST_STEPS = 16
_FILES = ("teamwork", "edit_colors", "edit_filters", "edit_warps", "edits")


def single_bits(numbers: Array) -> Array:
    bits: Array = numbers.astype(np.float32).view(np.uint32)
    return bits


@dataclass(frozen=True, eq=False)
class Step:
    # The Edit that an item gets, and all that any item may get. NONE is always possible.
    kind: int
    kinds: Collection[Edit]
    value: int = 0
    # For a warp: the bits of Pillow's six doubles, from the result to the source. The identity in an item with no warp.
    matrix: tuple[int, ...] = ()
    fill: Fill = 0
    # For GAUSSIAN: how far it may reach down and across.
    radii: tuple[int, int] | None = None
    # Whether a blend or an autocontrast cuts the fraction off a float, as Pillow did before 13.1.
    truncates: bool = False

    def only_where(self, flag: int) -> Step:
        matrix = tuple(either(flag, own, other) for own, other in zip(self.matrix, IDENTITY.view(np.int64).tolist()))
        return replace(self, kind=either(flag, self.kind, Edit.NONE.value), matrix=matrix)


Size = tuple[int, int]


def _program(
    shape: tuple[int, ...], size: Size, steps: Sequence[Step], fills: Sequence[int], device: DeviceFacts, _: Boxes
) -> Program:
    (frames, source_height, source_width), (height, width) = shape, size
    used, group = {kind for step in steps for kind in step.kinds}, device.group if device.kind == "gpu" else 1
    lines = 2 * max(group // 32, 1) * (width + LONGEST_RADIUS)
    needs = {Edit.GAUSSIAN: lines, Edit.BOX_BLURS: height * width, Edit.NEAREST: height + width}
    spare, work = height * width if len(steps) > 1 else 1, most(1, *(needs[kind] for kind in needs if kind in used))
    numbers: dict[str, int | Expr] = {"HEIGHT": height, "WIDTH": width, "SPARE_LENGTH": spare, "WORK_LENGTH": work}
    numbers |= {"SOURCE_HEIGHT": source_height, "SOURCE_WIDTH": source_width}
    writes = []
    for at, (step, fill) in enumerate(zip(steps, fills)):
        constant = step.radii[0] << 16 | step.radii[1] if step.radii else fill
        for place, word in enumerate((step.kind, step.value, constant, *step.matrix)):
            numbers[f"WORD_{at}_{place}"] = values.from_bits(word, Type.I64)
            writes.append(f"steps[{at}][{place}] = WORD_{at}_{place}")
    defines: dict[str, int | str] = {kind.name: kind.value for kind in Edit}
    defines |= {"USED": sum(1 << kind for kind in used), "GROUP": group, "STEPS": len(steps)}
    truncating = defines["TRUNCATING_STEPS"] = sum(step.truncates << at for at, step in enumerate(steps))
    return Program(
        _FILES,
        [Launch("edit", frames, group)],
        defines | {"WRITE_STEPS(steps)": ", ".join(writes)},
        numbers,
        {"SPARE": Scratch("uint32", frames * spare), "WORK": Scratch("uint32", frames * work)},
        doubles=not used.isdisjoint(WARPS.values()) or (truncating > 0 and Edit.AUTOCONTRAST in used),
        divides=True,
    )


class _Frames:
    """A tensor as a stack of planes of words, which is what the kernel takes. With `colors`, a word is a pixel."""

    def __init__(self, type: TensorType, colors: bool) -> None:
        self._plane = type.axis("H"), type.axis("W")
        self._others = [at for at, letter in enumerate(type.layout or "") if letter not in "HW" + "C" * colors]
        self._sizes, self._rank = [type.shape[axis] for axis in self._others], type.rank

    def place(self, index: Indices) -> Indices:
        return ix.ravel([index[axis] for axis in self._others], self._sizes), *(index[axis] for axis in self._plane)

    def index(self, place: Indices) -> Indices:
        """With 0 for the channel."""
        found = dict(zip([*self._others, *self._plane], [*ix.unravel(place[0], self._sizes), *place[1:]]))
        return tuple(found.get(axis, ix.fixed(0)) for axis in range(self._rank))

    def type(self, height: int, width: int) -> TensorType:
        return TensorType(np.dtype("uint32"), (math.prod(self._sizes), height, width))


def _launched(words: Node, size: Size, steps: Sequence[Step], fills: Sequence[int]) -> Node:
    type = replace(words.type, shape=(words.type.shape[0], *size))
    return handwritten({"SOURCE": words}, {"RESULT": type}, partial(_program, words.type.shape, size, steps, fills))[0]


def _sized(type: TensorType, size: Size) -> TensorType:
    return type.resized({type.axis("H"): size[0], type.axis("W"): size[1]})


def _follow(matrix: tuple[int, ...], size: Size, mask: Node, how: Following) -> Node:
    """Warps a mask by nearest samples. Each element travels as a word, or as two."""
    if isinstance(how.fill, tuple) and len(how.fill) > 1:
        raise Misfit("through a random warp, `fill` must be one number")
    frames, itemsize = _Frames(mask.type, colors=False), mask.type.dtype.itemsize
    step, fill = Step(Edit.NEAREST.value, [Edit.NEAREST], matrix=matrix), fill_values(how.fill, mask.type.dtype)

    def warped(shift: int) -> Node:
        def word(place: Indices, read: Reader) -> Expr:
            return values.convert(values.shift_right(read(frames.index(place)), shift), Type.U32)

        words = Node(frames.type(*picture_size(mask.type, "nearest")), (mask,), word)
        return _launched(words, size, [step], [fill.view(f"u{itemsize}").item() >> shift & 0xFFFFFFFF])

    def value(index: Indices, *readers: Reader) -> Expr:
        words = [read(frames.place(index)) for read in readers]
        return values.apply(Op.JOIN_WORDS, *words) if itemsize == 8 else values.convert(words[0], BITS[itemsize])

    halves = tuple(map(warped, (32, 0) if itemsize == 8 else (0,)))
    return Node(_sized(mask.type, size), halves, value, _warped_origin(mask.origin, mask.type, matrix, size))


def _warped_origin(origin: Origin, before: TensorType, matrix: tuple[int, ...], size: Size) -> Origin:
    entries = [FloatBits(entry) for entry in matrix]
    return origin.then([entries[:3], entries[3:]]).repeated_by(before, partial(_follow, matrix, size))


def _channel_order(type: TensorType) -> tuple[int, ...]:
    """The channels that hold red, green and blue. A grey is all three, and no edit makes those differ."""
    if type.dtype != np.uint8:
        raise Misfit(f"works on uint8, not {type.dtype}; put it before any normalize or cast", DTYPE)
    count = 1 if type.find("C") is None else type.size("C")
    if count == 1:
        return 0, 0, 0
    if count == 3:
        return tuple(COLORS[type.color or "rgb"].index(letter) for letter in "RGB")
    raise Misfit(f"works on 1 or 3 channels, but {type} has {count}", "C")


def _fill_word(fill: Fill, order: tuple[int, ...]) -> int:
    levels = fill_values(fill, np.dtype("uint8")).tolist()
    if len(levels) not in (1, max(order) + 1):
        raise Misfit(f"fill has {len(levels)} values, but the picture has {max(order) + 1} channels", "C")
    return sum(levels[channel % len(levels)] << 8 * byte for byte, channel in enumerate(order))


@dataclass(eq=False)
class _Edited(Node):
    """Remembers what it was made from, so that further steps can join the same launch."""

    history: tuple[Node, tuple[Step, ...]] | None = None


def history(x: Node) -> tuple[Node, tuple[Step, ...]]:
    """A picture, and the steps that make `x` of it. There may be none."""
    return x.history if isinstance(x, _Edited) and x.history and not x.stored else (x, ())


def edited(x: Node, steps: Sequence[Step], size: Size | None = None) -> Node:
    """Only a lone warp may give its result another `size`."""
    if not steps:
        return retyped(x, x.type.resized({}))
    if len(steps) > _MOST_STEPS:
        return edited(edited(x, steps[:_MOST_STEPS]), steps[_MOST_STEPS:])
    old, order, origin = picture_size(x.type, "nearest"), _channel_order(x.type), x.origin
    frames, channels, resized, size = _Frames(x.type, colors=True), x.type.find("C"), size is not None, size or old
    for step in steps:
        origin = _warped_origin(origin, x.type, step.matrix, size) if step.matrix else origin
    if not resized and len(history(x)[1]) + len(steps) <= _MOST_STEPS:
        x, steps = history(x)[0], (*history(x)[1], *steps)

    def word(place: Indices, read: Reader) -> Expr:
        index = frames.index(place)
        levels = [read(index if channels is None else ix.replaced(index, {channels: ix.fixed(at)})) for at in order]
        shifted = [values.apply(Op.SHIFT_LEFT, values.convert(own, Type.U32), 8 * at) for at, own in enumerate(levels)]
        return values.add(*shifted)

    def value(index: Indices, read: Reader) -> Expr:
        pixel = read(frames.place(index))
        levels = [values.convert(values.shift_right(pixel, 8 * order.index(at)), Type.U8) for at in sorted(set(order))]
        return levels[0] if channels is None else values.choose(index[channels], levels)

    words = Node(frames.type(*old), (x,), word, reads=len(set(order)))
    result = _launched(words, size, steps, [_fill_word(step.fill, order) for step in steps])
    return _Edited(_sized(x.type, size), (result,), value, origin, history=None if resized else (x, tuple(steps)))


Steps = tuple[Sequence[Step], tuple[Draw, ...]]


class EditStage(RandomStage):
    """A stage that is no more than its steps."""

    def steps(self, key: int, height: int, width: int) -> Steps:
        raise NotImplementedError

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        steps, draws = self.steps(key, *picture_size(tensors[0].type, "nearest"))
        return edited(tensors[0], steps), draws


class BlendingStage(EditStage):
    """A stage with blends or an autocontrast, whose arithmetic changed in Pillow 13.1."""

    pillow: Literal["13.1", "13.0"] = Field(
        "13.1", description="Whose values to match: Pillow's from 13.1, which rounds blends, or up to 13.0."
    )

    @property
    def truncates(self) -> bool:
        return self.pillow == "13.0"
