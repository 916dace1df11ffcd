"""Brings a frame's samples to 8 or 16 bits. HDR is tone-mapped on its way to 8."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import Coding
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.tables import Constants, position
from clflow.ir.tensor import COLORS, Array
from clflow.ir.types import Type
from clflow.stages.numeric import Cast, Normalize

# In nits: diffuse white by ITU-R BT.2408, and the peak of the display that HLG is rendered for.
_WHITE, _HLG_PEAK = 203, 1000
_BT2020_LUMA = (0.2627, 0.6780, 0.0593)
_BT2020_TO_BT709 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
# Light up to this share of white is kept as it is. All that is brighter is squeezed into the rest.
_KNEE = 0.8
# The curves are looked up, as a power is slow on a CPU and differs among drivers. These are their points.
_LAST = 4095
_POINTS = np.arange(_LAST + 1) / _LAST


def white(dtype: np.dtype[np.generic], bits: int | None = None) -> int:
    """The value of a sample at full intensity."""
    return 1 if dtype.kind == "f" else (1 << (bits or 8 * dtype.itemsize)) - 1


@cache
def _light(transfer: str) -> Array:
    """BT.2100's curves. PQ gives the display's light, with white at 1, and HLG the scene's, with its peak at 1."""
    if transfer == "hlg":
        bright = (np.exp((_POINTS - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(_POINTS <= 0.5, _POINTS**2 / 3, bright)
    power = _POINTS ** (32 / 2523)
    nits = 10_000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return np.asarray(nits / _WHITE)


@cache
def _steep_curves() -> tuple[Array, Array]:
    """HLG's gain for a scene's luminance, and sRGB's level for a light. Both are indexed by the square root."""
    light = _POINTS**2
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return _HLG_PEAK / _WHITE * light**0.2, np.rint(255 * srgb)


def _looked_up(table: Constants, place: Expr) -> Expr:
    """The bits of the entry nearest to a float."""
    nearest = values.apply(Op.MIN, values.apply(Op.MAX, values.add(place, 0.5), 0), _LAST)
    return table.bits(position(values.convert(nearest, Type.I32), 0, _LAST))


def _by_root(table: Constants, share: Expr) -> Expr:
    return _looked_up(table, values.multiply(values.apply(Op.SQRT, share), _LAST))


def _weighted(light: list[Expr], weights: tuple[float, ...]) -> Expr:
    return values.add(*(values.multiply(each, values.real(weight)) for each, weight in zip(light, weights)))


def _tone_mapped(x: Node, transfer: str, top: int) -> Node:
    """BT.2020 HDR as sRGB bytes. One factor dims all three channels of a highlight, which keeps its hue."""
    letters, dtype = COLORS[x.type.color or ""], x.type.dtype
    curve, gains = Constants(_light(transfer).astype(np.float32)), Constants(_steep_curves()[0].astype(np.float32))
    levels = Constants(_steep_curves()[1].astype(np.int32))

    def value(index: Indices, read: Reader) -> Expr:
        samples = {c: numbers.to_float(read((*index[:-1], ix.fixed(at))), dtype) for at, c in enumerate(letters)}
        places = (values.multiply(samples[letter], values.real(_LAST / top)) for letter in "RGB")
        light = [values.reinterpret(_looked_up(curve, place), Type.F32) for place in places]
        if transfer == "hlg":
            gain = values.reinterpret(_by_root(gains, _weighted(light, _BT2020_LUMA)), Type.F32)
            light = [values.multiply(each, gain) for each in light]
        light = [values.apply(Op.MAX, _weighted(light, row), 0) for row in _BT2020_TO_BT709]
        knee, room = values.real(_KNEE), values.real(1 - _KNEE)
        peak = values.apply(Op.MAX, values.apply(Op.MAX, *light[:2]), values.apply(Op.MAX, light[2], knee))
        excess = values.apply(Op.SUBTRACT, peak, knee)
        # The peak becomes knee + room * excess / (excess + room), which is excess + knee * room over that same sum.
        dimming = values.apply(
            Op.DIVIDE, values.add(excess, values.multiply(knee, room)), values.multiply(values.add(excess, room), peak)
        )
        found = {
            letter: values.convert(_by_root(levels, values.multiply(each, dimming)), Type.U8)
            for letter, each in zip("RGB", light)
        }
        if "A" in samples:
            found["A"] = numbers.encode(values.multiply(samples["A"], values.real(255 / top)), np.dtype("uint8"))
        return values.choose(index[-1], [found[letter] for letter in letters])

    return Node(replace(x.type, dtype=np.dtype("uint8")), (x,), value, x.origin, cost=6)


def with_depth(x: Node, dtype: str, coding: Coding) -> Node:
    """A picture, with its channels last, in another dtype.

    White stays white on the way to uint8, and from bytes or floats to uint16. Otherwise the numbers stay.
    """
    top = white(x.type.dtype, coding.bits)
    if dtype == "uint8" and coding.transfer != "sdr" and x.type.color != "gray":
        return _tone_mapped(x, coding.transfer, top)
    if dtype == x.type.dtype.name:
        return x
    if dtype in ("uint8", "uint16"):
        x = Normalize(scale=(white(np.dtype(dtype)) / top,)).build(x)
    return Cast(dtype=dtype).build(x)
