"""The `top_k` and `nms` stages, which both find the greatest of many keys."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Axis, Number, Real, Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program, Scratch
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.sizes import as_one, is_known, most
from clflow.ir.tables import position
from clflow.ir.tensor import SIZES, Misfit, TensorType, ceil_div
from clflow.ir.types import BITS, FLOATS, SIGNED, Type
from clflow.stages.base import Stage, buffer_type, handwritten, lost
from clflow.stages.plain_nodes import cast, zeros

_Best = Annotated[int, Field(ge=1, le=limits.BEST), Number]
_FLOAT32 = np.dtype("float32")
# A row that is longer is shared among work-groups.
_PIECE = 1 << 15
# How many boxes `nms` sorts at a time.
_BOXES_AT_ONCE = 256


def _key(number: Expr) -> Expr:
    """An unsigned number in the same order. Both zeros are equal, and so are all NaNs, which are the greatest."""
    size = max(number.type.dtype.itemsize, 4)
    bits, top = BITS[size], 1 << (8 * size - 1)
    if number.type in FLOATS:
        number = values.apply(Op.IF_EQUAL, number, 0, 0, number)
        is_nan = values.convert(values.apply(Op.IF_EQUAL, number, number, 0, -1), SIGNED[size])
        sign = values.shift_right(values.reinterpret(number, SIGNED[size]), 8 * size - 1)
        flips = values.apply(Op.BIT_OR, values.reinterpret(sign, bits), top)
        ordered = values.apply(Op.BIT_XOR, values.reinterpret(number, bits), flips)
        return values.apply(Op.BIT_OR, ordered, values.reinterpret(is_nan, bits))
    if number.type in BITS.values():
        return values.convert(number, bits)
    return values.apply(Op.BIT_XOR, values.reinterpret(values.convert(number, SIGNED[size]), bits), top)


def _group(device: DeviceFacts, length: int) -> int:
    if device.kind == "cpu":
        return 1
    return min(device.group, 32 if is_known(length) and length <= 256 else 256)


def _room_for(count: int) -> int:
    """Rounded up, so that near counts share a build."""
    return 1 << max(count - 1, 7).bit_length()


def _check_length(length: int, what: str) -> None:
    if length > limits.RANKED:
        raise MismatchError(f"there are {length:,} {what}; the limit is {limits.RANKED:,}")


def _places(keys: Node, k: int) -> Node:
    """Where the `k` greatest of each row are."""
    (rows, length), size = keys.type.shape, keys.type.dtype.itemsize

    def program(device: DeviceFacts, needed: Boxes) -> Program:
        group = _group(device, length)
        defines = {"GROUP": group, "KEY_BYTES": size, "MOST_WANTED": _room_for(k)}
        files, sizes = ["teamwork", "best", "top_k"], {"LENGTH": length, "WANTED": k}
        last = Launch("top_k", rows, group)
        if length <= _PIECE:
            return Program(files, [last], defines, sizes)
        piece = as_one(most(_PIECE // 2, ceil_div(length, 128)))
        pieces = as_one(ceil_div(length, piece))
        return Program(
            files,
            [Launch("best_of_pieces", rows * pieces, group), last],
            defines | {"IN_PIECES": 1},
            sizes | {"PIECES": pieces, "PIECE_LENGTH": piece},
            {"PIECES_BEST": Scratch("uint64", rows * pieces * k * size // 4)},
        )

    type = TensorType(np.dtype("int32"), (rows, k))
    return handwritten({"KEYS": keys}, {"PLACES": type}, program, fused=["KEYS"])[0]


class TopK(Stage):
    """The `k` greatest elements along an axis, the greatest first. Equal ones keep their order, and NaN comes first."""

    op: Literal["top_k"] = "top_k"
    k: _Best = Field(description="How many to keep.")
    axis: Axis = Field(-1, description="The axis to choose along.")
    give: Annotated[Literal["values", "indices"], Word] = Field(
        "values", description="The elements, or their positions as int64."
    )

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        axis = x.type.axis(self.axis)
        length, others = x.type.shape[axis], x.type.shape[:axis] + x.type.shape[axis + 1 :]
        if length < self.k:
            raise Misfit(f"k is {self.k}, but axis {self.axis} of {x.type} has only {length}", SIZES)
        _check_length(length, "elements on the axis")

        def key(index: Indices, read: Reader) -> Expr:
            row = ix.unravel(index[0], others)
            return _key(numbers.decode(read((*row[:axis], index[1], *row[axis:])), x.type.dtype))

        def value(index: Indices, read_place: Reader, *read: Reader) -> Expr:
            place = read_place((ix.ravel(index[:axis] + index[axis + 1 :], others), index[axis]))
            if not read:
                return values.convert(place, Type.U64)
            return read[0](ix.replaced(index, {axis: position(place, 0, length - 1)}))

        key_dtype = np.dtype(f"u{max(x.type.dtype.itemsize, 4)}")
        places = _places(Node(TensorType(key_dtype, (math.prod(others), length)), (x,), key), self.k)
        changes: dict[str, Any] = {"shape": (*others[:axis], self.k, *others[axis:]), "color": None, "block": 0}
        origin = lost("its elements were sorted") if (x.type.layout or "H" * 8)[axis] in "NHW" else x.origin
        if self.give == "indices":
            return Node(buffer_type(x, dtype=np.dtype("int64"), **changes), (places,), value, origin)
        return Node(buffer_type(x, **changes), (places, x), value, origin, resamples=True)


def _ranked(x: Node, least_score: float) -> Node:
    """For each row, the key of its best score, or 0 if that is too low; and the first class that has that score."""
    classes = x.type.shape[-1] - 4
    tap = ix.variable(classes)

    def value(index: Indices, read: Reader) -> Expr:
        score = numbers.decode(read((*index, ix.of(tap) + 4)), _FLOAT32)
        score = values.apply(Op.IF_EQUAL, score, score, score, values.real(-math.inf))
        best, label = (values.extreme(op, tap, ix.fixed(classes), score) for op in (Op.MAXIMUM, Op.ARGMAX))
        passes = values.convert(values.apply(Op.IF_LESS, values.real(least_score), best, 1, 0), Type.U32)
        return values.apply(Op.JOIN_WORDS, values.multiply(_key(best), passes), values.reinterpret(label, Type.U32))

    return Node(TensorType(np.dtype("uint64"), x.type.shape[:-1]), (x,), value, folds=True)


class Nms(Stage):
    """Non-maximum suppression, as torchvision's `batched_nms`, of (K, 4 + classes) rows of a box and its scores.

    Each box has the class of its best score. The result is float32, (`max_boxes`, 6): x1, y1, x2, y2, score and class,
    the best first, and then rows of zeros. A batch, (N, K, 4 + classes), gives a batch. A NaN score never counts.
    """

    op: Literal["nms"] = "nms"
    iou: Annotated[Real, Field(ge=0, le=1)] = Field(
        0.45, description="Drop a box whose intersection over union with a better one is above this."
    )
    score: Real = Field(0.25, description="Keep only boxes whose best score is above this.")
    max_boxes: _Best = Field(300, description="The rows of the result.")
    box_format: Annotated[Literal["xyxy", "xywh", "cxcywh"], Word] = Field(
        "xyxy", description="Of the rows: two corners, the top left corner and the size, or the centre and the size."
    )
    by_class: bool = Field(True, description="Whether a box can suppress only those of its own class.")

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        if x.type.rank not in (2, 3):
            raise Misfit(f"takes (K, 4 + classes) or a batch of those, not {x.type}")
        *batch, count, columns = x.type.shape
        if columns < 5:
            raise Misfit(f"a row is a box and at least one score, but those of {x.type} have {columns} numbers", SIZES)
        _check_length(count, "boxes")
        type = TensorType(_FLOAT32, (*batch, self.max_boxes, 6))
        if count == 0:
            return zeros(type)
        # torchvision compares float32 with a float64, which is to compare it with the float32 at or below that.
        near = np.float32(self.iou)
        iou = values.real(float(np.nextafter(near, np.float32(0)) if float(near) > self.iou else near))

        def program(device: DeviceFacts, needed: Boxes) -> Program:
            group = _group(device, limits.RANKED)
            defines: dict[str, int | str] = {
                "GROUP": group,
                "KEY_BYTES": 4,
                "MOST_WANTED": _BOXES_AT_ONCE,
                "MOST_KEPT": _room_for(self.max_boxes),
                "BY_CLASS": self.by_class,
                "BOX_FORMAT": self.box_format,
                "ROW(picture, place, column)": f"X({'picture, ' * len(batch)}place, column)",
            }
            sizes: dict[str, int | Expr] = {"BOXES": count, "MAX_BOXES": self.max_boxes, "IOU": iou}
            launch = Launch("nms", math.prod(batch), group)
            return Program(["teamwork", "best", "nms"], [launch], defines, sizes, divides=True)

        x = cast(x, _FLOAT32)
        (result,) = handwritten({"X": x, "RANKED": _ranked(x, self.score)}, {"RESULT": type}, program, fused=["X"])
        result.origin = lost("it holds boxes")
        return result
