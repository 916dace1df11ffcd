"""Pictures as the YUV frames that encoders take: the arithmetic, and where each sample lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import array_shape
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.tensor import Misfit, TensorType
from clflow.ir.types import Type

ENCODED = ("nv12", "i420", "yuyv")
# The share of red and of blue in luma.
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


class Mixing(NamedTuple):
    """For each of Y, U and V: what multiplies the picture's three channels, and what is added. U and V take the sums
    over the pixels that they are made from."""

    gains: Sequence[Sequence[int]]
    bits: int
    offsets: tuple[int, int, int] = (16, 128, 128)


# OpenCV's BT.601, by the number of pixels that chroma is made from. It rounds before it scales.
_OPENCV_601 = {
    1: Mixing(((269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)), 20),
    2: Mixing(((4211, 8258, 1606), (-1212, -2384, 3596), (3596, -3015, -582)), 14),
}


def _chroma_pixels(format: str) -> int:
    """As in OpenCV, 4:2:0 takes its chroma from the top left pixel of four, and 4:2:2 from both of a pair."""
    return 2 if format == "yuyv" else 1


def from_rgb(format: str, matrix: str, full: bool) -> Mixing:
    count = _chroma_pixels(format)
    if matrix == "bt601" and not full:
        return _OPENCV_601[count]
    red, blue = LUMA[matrix]
    green, (luma, chroma) = 1 - red - blue, (1, 1 / count) if full else (219 / 255, 224 / 255 / count)
    rows = [
        ((red, green, blue), luma),
        ((-red, -green, 1 - blue), chroma / (2 - 2 * blue)),
        ((1 - red, -green, -blue), chroma / (2 - 2 * red)),
    ]
    return Mixing([[round(w * span * 2**20) for w in row] for row, span in rows], 20, (0 if full else 16, 128, 128))


def from_yuv(format: str) -> Mixing:
    """For a picture whose channels are Y, U and V already."""
    share = 2 // _chroma_pixels(format)
    return Mixing(((2, 0, 0), (0, share, 0), (0, 0, share)), 1, (0, 0, 0))


def _sample(mixing: Mixing, which: int, pixels: Sequence[Indices], read: Reader) -> Expr:
    terms = []
    for channel, gain in enumerate(mixing.gains[which]):
        if gain:
            parts = (values.convert(read((*pixel, ix.fixed(channel))), Type.I32) for pixel in pixels)
            terms.append(values.multiply(values.add(*parts), gain))
    bias = (2 * mixing.offsets[which] + 1) << (mixing.bits - 1)
    level = values.shift_right(values.add(*terms, bias), mixing.bits)
    # In the full range, pure blue and pure red come to 255.5.
    return values.convert(level if mixing.offsets[0] else values.apply(Op.MIN, level, 255), Type.U8)


@dataclass(eq=False, kw_only=True)
class Encoded(Node):
    """A frame as one array. It can be made again from another picture, such as its own turned upright."""

    format: str
    mixing: Mixing


def encoded(x: Node, format: str, mixing: Mixing) -> Encoded:
    """`x` is HWC or NHWC, with three channels of uint8."""
    *batch, height, width, _ = x.type.shape
    for letter, side, size in [("W", "width", width), ("H", "height", height)][: 1 if format == "yuyv" else 2]:
        if size % 2:
            raise Misfit(f"{format} needs an even {side}, unlike that of {x.type}; resize, pad or slice first", letter)
    rows, pairs = height // 2, width // 2

    def packed(index: Indices, read: Reader) -> Expr:
        *outer, column, place = index
        pair, odd = ix.divide(column, 2, baked=True)
        both = [(*outer, pair * 2), (*outer, pair * 2 + 1)]
        chroma = values.choose(odd, [_sample(mixing, which, both, read) for which in (1, 2)])
        return values.choose(place, [_sample(mixing, 0, [index[:-1]], read), chroma])

    def planar(index: Indices, read: Reader) -> Expr:
        *outer, y, column = index
        below = ix.clamp(y - height, rows)

        def chroma(which: Index, row: Index, pair: Index) -> Expr:
            pixel = (*outer, row * 2, pair * 2)
            return values.choose(which, [_sample(mixing, plane, [pixel], read) for plane in (1, 2)])

        if format == "nv12":
            pair, odd = ix.divide(column, 2, baked=True)
            shared = chroma(odd, below, pair)
        else:
            # Each row of the array holds two of chroma, and V may start in the middle of one.
            left, right = (chroma(*ix.divide(below * 2 + half, rows), column - half * pairs) for half in (0, 1))
            shared = values.select(values.within(column, pairs), left, right)
        luma = _sample(mixing, 0, [(*outer, ix.clamp(y, height), column)], read)
        return values.select(values.within(y, height), luma, shared)

    # A width that is seen to be even lets the loop over it split into pairs with no test.
    shape = (*batch, *array_shape(format, height, pairs * 2))
    type = TensorType(x.type.dtype, shape, (x.type.layout or "")[: len(shape)])
    return Encoded(type, (x,), packed if format == "yuyv" else planar, x.origin, reads=6, format=format, mixing=mixing)
