"""The `convert_color` stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.fields import Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import BAYER_FORMATS
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader, Yuv
from clflow.ir.ops import Op
from clflow.ir.tensor import COLORS, DTYPE, Misfit, TensorType
from clflow.ir.types import Type
from clflow.stages import hsv
from clflow.stages.base import Stage
from clflow.stages.bayer import demosaiced
from clflow.stages.depth import white, with_depth
from clflow.stages.encoding import ENCODED, LUMA, encoded, from_rgb, from_yuv
from clflow.stages.layout import to_layout

# OpenCV rounds BT.601 to three decimals before it scales by 2**20, so these cannot be derived.
_OPENCV_601 = (1220542, 1673527, -852492, -409993, 2116026)
# FFmpeg's gains for V in red, V and U in green, and U in blue: for the limited range, in 16 fractional bits.
_FFMPEG = {
    "bt601": (104597, -53279, -25675, 132201),
    "bt709": (117489, -34925, -13975, 138438),
    "bt2020": (110013, -42626, -12277, 140363),
}
_FFMPEG_LUMA = 76309
# The grey weights of red, green and blue, and their fractional bits.
_GRAY = {"opencv": ((9798, 19235, 3735), 15), "pillow": ((19595, 38470, 7471), 16)}
_LETTERS = COLORS | {"hsv": "HSV"}

Channels = dict[str, Expr]


def _gains(matrix: str, luma_gain: float, chroma_gain: float) -> tuple[float, ...]:
    """What multiplies Y; V in red; V and U in green; and U in blue."""
    red, blue = LUMA[matrix]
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
    y, u, v = (values.convert(sample, Type.I32) for sample in samples)
    u, v = (values.add(chroma, -128) for chroma in (u, v))
    if not full:
        y = values.apply(Op.MAX, values.add(y, -16), 0)
    exact = _gains(matrix, 1, 1) if full else _gains(matrix, 255 / 219, 255 / 224)
    gains = _OPENCV_601 if matrix == "bt601" and not full else [round(gain * 2**20) for gain in exact]
    mixed = _mix(y, u, v, [values.literal(gain) for gain in gains], values.literal(1 << 19))
    return {name: numbers.fixed_to_byte(sum_) for name, sum_ in mixed.items()}


def _as_ffmpeg(samples: Sequence[Expr], matrix: str, full: bool) -> Channels:
    """As FFmpeg's scaler does on x86: the gains keep 13 fractional bits, and each product is truncated by itself."""

    def term(sample: Expr, zero: int, gain: int) -> Expr:
        product = values.multiply(values.add(values.convert(sample, Type.I32), -zero), (gain + 4) >> 3)
        return values.shift_right(product, 13)

    y, u, v = samples
    luma = values.convert(y, Type.I32) if full else term(y, 16, _FFMPEG_LUMA)
    gains = [int(gain * 224 / 255) if full else gain for gain in _FFMPEG[matrix]]
    red_v, green_v, green_u, blue_u = (term(chroma, 128, gain) for chroma, gain in zip((v, v, u, u), gains))
    chromas = {"R": red_v, "G": values.add(green_v, green_u), "B": blue_u}
    # A CPU's resize has a quick way to clamp this form of number.
    return {
        name: numbers.fixed_to_byte(values.apply(Op.SHIFT_LEFT, values.add(luma, chroma), 20))
        for name, chroma in chromas.items()
    }


def _from_deep_yuv(samples: Sequence[Expr], matrix: str, full: bool, bits: int) -> Channels:
    """From samples whose `bits` are at the top of 16."""
    y, u, v = (values.shift_right(values.convert(sample, Type.I32), 16 - bits) for sample in samples)
    step, top = 1 << bits - 8, (1 << bits) - 1
    u, v = (values.add(chroma, -128 * step) for chroma in (u, v))
    if not full:
        y = values.apply(Op.MAX, values.add(y, -16 * step), 0)
    gains = _gains(matrix, *(65535 / (top if full else span * step) for span in (219, 224)))
    y, u, v = (values.convert(sample, Type.F32) for sample in (y, u, v))
    mixed = _mix(y, u, v, [values.real(gain) for gain in gains], values.literal(0, Type.F32))
    return {name: numbers.encode(sum_, np.dtype("uint16")) for name, sum_ in mixed.items()}


def _samples(format: str, pixel: Indices, readers: Sequence[Reader], field_rows: int | None = None) -> list[Expr]:
    """Y, U and V at a pixel. Chroma is repeated, not interpolated. `field_rows` is its height, if it is interlaced."""
    if format == "i444":
        return [read(pixel) for read in readers]
    *batch, y, x = pixel
    pair, odd = ix.divide(x, 2, baked=True)
    if format in ("yuyv", "uyvy"):
        luma, chroma = (0, 1) if format == "yuyv" else (1, 0)
        places = (odd * 2 + luma, ix.fixed(chroma), ix.fixed(chroma + 2))
        return [readers[0]((*batch, y, pair, place)) for place in places]
    if format in ("i422", "nv16"):
        row = y
    elif field_rows is None:
        row = ix.divide(y, 2, baked=True)[0]
    else:
        # The fields take turns in the chroma's rows too, so rows 0 and 2 share one, and rows 1 and 3 the next.
        row = ix.clamp(ix.divide(y, 4, baked=True)[0] * 2 + ix.divide(y, 2, baked=True)[1], field_rows)
    shared = (*batch, row, pair)
    if len(readers) == 2:
        first, second = (readers[1]((*shared, ix.fixed(place))) for place in (0, 1))
    else:
        first, second = readers[1](shared), readers[2](shared)
    return [readers[0](pixel), *((second, first) if format in ("nv21", "yv12") else (first, second))]


def _is_direct(x: Node, yuv: Yuv) -> bool:
    """Whether a frame has the depth that its input takes, and needs no tone mapping."""
    return yuv.planes[0].type.dtype == x.type.dtype and (yuv.coding.transfer == "sdr" or x.type.dtype != np.uint8)


def _gray(channels: Channels, dtype: np.dtype[np.generic], convention: str) -> Expr:
    if dtype.kind == "f":
        weights = zip("RGB", (0.299, 0.587, 0.114))
        terms = [values.multiply(numbers.to_float(channels[c], dtype), values.real(w)) for c, w in weights]
        return numbers.encode(values.add(*terms), dtype)
    gains, bits = _GRAY[convention]
    terms = [values.multiply(values.convert(channels[c], Type.I32), w) for c, w in zip("RGB", gains)]
    return numbers.encode(values.shift_right(values.add(*terms, 1 << (bits - 1)), bits), dtype)


class ConvertColor(Stage):
    """Convert YUV or Bayer to RGB, between RGB, BGR, grey and HSV, or any of them to YUV, with OpenCV's arithmetic.

    The result is HWC, after any N and T, but for `nv12` and `i420`, which are (H·3/2, W). YUV results need uint8 and
    even sides. Grey from YUV is the Y plane as it is. `p010` gives uint16 from 0 to 65535. New alpha is opaque.
    Hue runs to 180 in uint8, and to 360 in float32.
    """

    op: Literal["convert_color"] = "convert_color"
    to: Annotated[Literal["rgb", "bgr", "rgba", "bgra", "gray", "hsv", "nv12", "i420", "yuyv"], Word] = Field(
        description="The result's format."
    )
    matrix: Annotated[Literal["auto", "bt601", "bt709", "bt2020"], Word] = Field(
        "auto", description="Of a YUV result, or else a YUV source; `auto` is the Frame's, or else `bt601`."
    )
    range: Annotated[Literal["auto", "limited", "full"], Word] = Field(
        "auto", description="Of a YUV result, or else a YUV source; `auto` is the Frame's, or else `limited`."
    )
    convention: Annotated[Literal["opencv", "pillow", "ffmpeg"], Word] = Field(
        "opencv",
        description="Whose rounding to use: `pillow` is for grey from uint8, and `ffmpeg` for colour from 8-bit YUV.",
    )

    @model_validator(mode="after")
    def _check_convention(self) -> Self:
        if self.convention == "pillow" and self.to != "gray":
            raise ValueError(f"convention pillow goes with gray, not {self.to}")
        if self.convention == "ffmpeg" and self.to in ("gray", *ENCODED):
            raise ValueError(f"convention ffmpeg goes with colour from YUV, not with {self.to}")
        return self

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        if x.type.color is None:
            raise Misfit(f"the colours of {x.type} are unknown; declare a `format` on the input")
        if self.to in ENCODED:
            return self._to_yuv(x)
        if x.yuv and x.yuv.format not in BAYER_FORMATS:
            return self._from_yuv(x, x.yuv)
        if x.type.dtype.name not in ("uint8", "uint16", "float16", "float32"):
            raise Misfit(f"works on uint8, uint16, float16 and float32, not {x.type.dtype}", DTYPE)
        if self.convention == "pillow" and x.type.dtype != np.uint8:
            raise Misfit(f"Pillow's grey works on uint8, not {x.type.dtype}", DTYPE)
        if x.yuv:
            return self._from_bayer(x, x.yuv)
        letters = _LETTERS[x.type.color]
        x = to_layout(x, "".join(letter for letter in "NT" if x.type.find(letter) is not None) + "HWC")

        def channels(pixel: Indices, readers: Sequence[Reader]) -> Channels:
            found = {letter: readers[0]((*pixel, ix.fixed(at))) for at, letter in enumerate(letters)}
            if letters == "HSV":
                found |= hsv.from_hsv(found, x.type.dtype, pixel[-1], x.type.size("W"))
            return dict.fromkeys("YRGB", found["Y"]) if letters == "Y" else found

        return self._node(x, (x,), channels)

    def _colours(self, yuv: Yuv | None) -> tuple[str, str]:
        """The matrix and the range: the stage's, or else the frame's."""
        matrix, range = (yuv.matrix, yuv.range) if yuv else (None, None)
        return (
            matrix or "bt601" if self.matrix == "auto" else self.matrix,
            range or "limited" if self.range == "auto" else self.range,
        )

    def _from_yuv(self, x: Node, yuv: Yuv) -> Node:
        matrix, range = self._colours(yuv)
        stored, coding = yuv.planes[0].type.dtype, yuv.coding
        field_rows = yuv.planes[-1].type.shape[x.type.rank - 3] if coding.interlaced else None

        def channels(pixel: Indices, readers: Sequence[Reader]) -> Channels:
            samples = _samples(yuv.format, pixel, readers, field_rows)
            if stored == np.uint8:
                # FFmpeg takes its quick way only where chroma is shared, and otherwise rounds properly.
                decode = _as_ffmpeg if self.convention == "ffmpeg" and yuv.format != "i444" else _from_yuv8
                return {"Y": samples[0], **decode(samples, matrix, range == "full")}
            bits = coding.bits or 10
            if yuv.format != "p010":
                samples = [values.apply(Op.SHIFT_LEFT, sample, 16 - bits) for sample in samples]
            return {"Y": samples[0], **_from_deep_yuv(samples, matrix, range == "full", bits)}

        if _is_direct(x, yuv):
            return self._node(x, yuv.planes, channels)
        first = ConvertColor(to="gray" if self.to == "gray" and coding.transfer == "sdr" else "rgb")
        decoded = first._node(replace(x, type=replace(x.type, dtype=stored)), yuv.planes, channels)
        picture = with_depth(decoded, x.type.dtype.name, coding._replace(bits=None))
        return picture if self.to == first.to else self.build(picture)

    def _from_bayer(self, x: Node, mosaic: Yuv) -> Node:
        height, width = x.type.size("H"), x.type.size("W")
        if height < 3 or width < 3:
            raise Misfit(f"a Bayer frame needs 3 pixels a side, but this is {height} high and {width} wide", "HW")

        def channels(pixel: Indices, readers: Sequence[Reader]) -> Channels:
            return dict(zip("RGB", demosaiced(mosaic.format, height, width, pixel, readers[0])))

        return replace(self._node(x, mosaic.planes, channels), reads=18, filters=True)

    def _to_yuv(self, x: Node) -> Node:
        if x.type.dtype != np.uint8:
            raise Misfit(f"{self.to} is made from uint8, not {x.type.dtype}; scale and cast RGB to that first", DTYPE)
        yuv = None if x.type.color in BAYER_FORMATS else x.yuv
        matrix, range = self._colours(yuv)
        # A frame that does not say what its colours are is taken to have the result's.
        own = {"matrix": yuv.matrix or matrix, "range": yuv.range or range} if yuv else {}
        if yuv and _is_direct(x, yuv) and own == {"matrix": matrix, "range": range}:

            def value(index: Indices, *readers: Reader) -> Expr:
                return values.choose(index[-1], _samples(yuv.format, index[:-1], readers))

            return encoded(Node(replace(x.type, color=None), yuv.planes, value, x.origin), self.to, from_yuv(self.to))
        rgb = ConvertColor.model_validate({"to": "rgb", **own}).build(x)
        # Each channel is read by its number, so the others cost nothing.
        rgb.reads = rgb.reads if x.yuv else 1
        return encoded(rgb, self.to, from_rgb(self.to, matrix, range == "full"))

    def _node(
        self, x: Node, sources: tuple[Node, ...], channels: Callable[[Indices, Sequence[Reader]], Channels]
    ) -> Node:
        letters, dtype = _LETTERS[self.to], x.type.dtype
        if through_hsv := "hsv" in (self.to, x.type.color):
            hsv.check_dtype(dtype)
        opaque = values.parameter(np.array(white(dtype), dtype))

        def value(index: Indices, *readers: Reader) -> Expr:
            found = {"A": opaque, **channels(index[:-1], readers)}
            if letters == "HSV" and "H" not in found:
                found |= hsv.to_hsv(found, dtype)
            if letters == "Y" and "Y" not in found:
                return _gray(found, dtype, self.convention)
            return values.choose(index[-1], [found[letter] for letter in letters])

        type: TensorType = replace(x.type, shape=(*x.type.shape[:-1], len(letters)), color=self.to)
        return Node(type, sources, value, x.origin, reads=3, cost=3 if through_hsv else 1)
