"""The `convert_color` stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from clflow.fields import Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader, Yuv
from clflow.stages.base import Stage
from clflow.stages.layout import to_layout
from clflow.tensor import COLORS, DTYPE, Misfit, TensorType

# The share of red and of blue in luma.
_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
# OpenCV rounds BT.601 to three decimals before it scales by 2**20, so these cannot be derived.
_OPENCV_601 = (1220542, 1673527, -852492, -409993, 2116026)
# OpenCV's grey weights for red, green and blue, out of 2**15.
_GRAY = (9798, 19235, 3735)

Channels = dict[str, Expr]


def _gains(matrix: str, luma_gain: float, chroma_gain: float) -> tuple[float, ...]:
    """What multiplies Y; V in red; V and U in green; and U in blue."""
    red, blue = _LUMA[matrix]
    green = 1 - red - blue
    chroma = (2 * (1 - red), -2 * red * (1 - red) / green, -2 * blue * (1 - blue) / green, 2 * (1 - blue))
    return (luma_gain, *(gain * chroma_gain for gain in chroma))


def _mix(y: Expr, u: Expr, v: Expr, gains: Sequence[Expr], bias: Expr) -> Channels:
    luma, red_v, green_v, green_u, blue_u = (values.multiply(*pair) for pair in zip((y, v, v, u, u), gains))
    luma = values.add(luma, bias)
    return {
        "R": values.add(luma, red_v),
        "G": values.add(luma, green_v, green_u),
        "B": values.add(luma, blue_u),
    }


def _from_yuv8(samples: Sequence[Expr], matrix: str, full: bool) -> Channels:
    y, u, v = (values.convert(sample, "int") for sample in samples)
    u, v = (values.add(chroma, values.literal(-128)) for chroma in (u, v))
    if not full:
        y = values.apply("MAX({0} - {1}, {2})", "int", y, values.literal(16), values.literal(0))
    exact = _gains(matrix, 1, 1) if full else _gains(matrix, 255 / 219, 255 / 224)
    gains = _OPENCV_601 if matrix == "bt601" and not full else [round(gain * 2**20) for gain in exact]
    mixed = _mix(y, u, v, [values.literal(gain) for gain in gains], values.literal(1 << 19))
    return {name: _to_byte(sum_) for name, sum_ in mixed.items()}


def _to_byte(fixed: Expr) -> Expr:
    """Clamping before the shift, and as unsigned, takes a CPU three instructions rather than five."""
    positive = values.reinterpret(values.apply("MAX({0}, {1})", "int", fixed, values.literal(0)), "uint")
    clamped = values.apply("MIN({0}, {1})", "uint", positive, values.literal((256 << 20) - 1, "uint"))
    return values.convert(values.shift_right(clamped, 20), "uchar")


def _from_yuv10(samples: Sequence[Expr], matrix: str, full: bool) -> Channels:
    y, u, v = (values.shift_right(values.convert(sample, "int"), 6) for sample in samples)
    u, v = (values.add(chroma, values.literal(-512)) for chroma in (u, v))
    if not full:
        y = values.apply("MAX({0} - {1}, {2})", "int", y, values.literal(64), values.literal(0))
    gains = _gains(matrix, 65535 / 1023, 65535 / 1023) if full else _gains(matrix, 65535 / 876, 65535 / 896)
    y, u, v = (values.convert(sample, "float") for sample in (y, u, v))
    mixed = _mix(y, u, v, [values.real(gain) for gain in gains], values.literal(0, "float"))
    return {name: numbers.encode(sum_, np.dtype("uint16")) for name, sum_ in mixed.items()}


def _samples(format: str, pixel: Indices, readers: Sequence[Reader]) -> list[Expr]:
    """Y, U and V at a pixel. Chroma is repeated, not interpolated."""
    *batch, y, x = pixel
    pair, odd = ix.divide(x, 2, baked=True)
    if format in ("yuyv", "uyvy"):
        luma, chroma = (0, 1) if format == "yuyv" else (1, 0)
        places = (odd * 2 + luma, ix.fixed(chroma), ix.fixed(chroma + 2))
        return [readers[0]((*batch, y, pair, place)) for place in places]
    shared = (*batch, ix.divide(y, 2, baked=True)[0], pair)
    if len(readers) == 2:
        first, second = (readers[1]((*shared, ix.fixed(place))) for place in (0, 1))
    else:
        first, second = readers[1](shared), readers[2](shared)
    return [readers[0](pixel), *((second, first) if format in ("nv21", "yv12") else (first, second))]


def _gray(channels: Channels, dtype: np.dtype[np.generic]) -> Expr:
    if dtype.kind == "f":
        weights = zip("RGB", (0.299, 0.587, 0.114))
        terms = [values.multiply(numbers.to_float(channels[c], dtype), values.real(w)) for c, w in weights]
        return numbers.encode(values.add(*terms), dtype)
    terms = [values.multiply(values.convert(channels[c], "int"), values.literal(w)) for c, w in zip("RGB", _GRAY)]
    return numbers.encode(values.shift_right(values.add(*terms, values.literal(1 << 14)), 15), dtype)


class ConvertColor(Stage):
    """Convert YUV to RGB, or between RGB, BGR and grey, with OpenCV's arithmetic. The result is HWC or NHWC.

    Grey from YUV is the Y plane as it is. `p010` gives uint16 from 0 to 65535. New alpha is opaque.
    """

    op: Literal["convert_color"] = "convert_color"
    to: Annotated[Literal["rgb", "bgr", "rgba", "bgra", "gray"], Word] = Field(description="The result's channels.")
    matrix: Annotated[Literal["auto", "bt601", "bt709", "bt2020"], Word] = Field(
        "auto", description="For YUV; `auto` is the Frame's, or else `bt601`."
    )
    range: Annotated[Literal["auto", "limited", "full"], Word] = Field(
        "auto", description="For YUV; `auto` is the Frame's, or else `limited`."
    )

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        if x.yuv:
            return self._from_yuv(x, x.yuv)
        if x.type.color is None:
            raise Misfit(f"the colours of {x.type} are unknown; declare a `format` on the input")
        if x.type.dtype.name not in ("uint8", "uint16", "float16", "float32"):
            raise Misfit(f"works on uint8, uint16, float16 and float32, not {x.type.dtype}", DTYPE)
        letters = COLORS[x.type.color]
        x = to_layout(x, "HWC" if x.type.find("N") is None else "NHWC")

        def channels(pixel: Indices, readers: Sequence[Reader]) -> Channels:
            found = {letter: readers[0]((*pixel, ix.fixed(at))) for at, letter in enumerate(letters)}
            return dict.fromkeys("YRGB", found["Y"]) if letters == "Y" else found

        return self._node(x, (x,), channels)

    def _from_yuv(self, x: Node, yuv: Yuv) -> Node:
        matrix = yuv.matrix or "bt601" if self.matrix == "auto" else self.matrix
        full = (yuv.range if self.range == "auto" else self.range) == "full"
        decode = _from_yuv10 if yuv.format == "p010" else _from_yuv8

        def channels(pixel: Indices, readers: Sequence[Reader]) -> Channels:
            samples = _samples(yuv.format, pixel, readers)
            return {"Y": samples[0], **decode(samples, matrix, full)}

        return self._node(x, yuv.planes, channels)

    def _node(
        self, x: Node, sources: tuple[Node, ...], channels: Callable[[Indices, Sequence[Reader]], Channels]
    ) -> Node:
        letters, dtype = COLORS[self.to], x.type.dtype
        opaque = values.parameter(np.array(1 if dtype.kind == "f" else np.iinfo(dtype).max, dtype))

        def value(index: Indices, *readers: Reader) -> Expr:
            found = {"A": opaque, **channels(index[:-1], readers)}
            if letters == "Y" and "Y" not in found:
                return _gray(found, dtype)
            return values.choose(index[-1], [found[letter] for letter in letters])

        type: TensorType = replace(x.type, shape=(*x.type.shape[:-1], len(letters)), color=self.to)
        return Node(type, sources, value, x.origin, reads=3)
