"""Brings a frame to what its input declares: upright, and in that format, dtype and layout.

These are nodes like any stage's, so they fuse with the stages that follow.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clflow import stages
from clflow.errors import InputError
from clflow.inputs import Input, Source, arrangement, array_type, match_shape
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, FrameFacts
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.types import Type
from clflow.pipeline.orientation import upright
from clflow.stages.base import per_channel, retyped
from clflow.stages.layout import to_layout


def stays_yuv(spec: Input, facts: FrameFacts, readers: Iterable[stages.Stage]) -> bool:
    """Whether the pipeline converts the frame itself. An input with no format may leave that to the frame."""
    if facts.format not in YUV_FORMATS or spec.format:
        return spec.format in YUV_FORMATS
    own = "uint16" if facts.format == "p010" else None if facts.format in BAYER_FORMATS else "uint8"
    as_declared = spec.dtype in (None, own) and (spec.shape is None or len(spec.shape) == 2)
    return as_declared and all(isinstance(stage, stages.ConvertColor) for stage in readers)


def _over(x: Node, background: tuple[int, int, int]) -> Node:
    """RGBA or BGRA over an opaque colour, with the roundings of Pillow's `alpha_composite`."""
    type = replace(x.type, shape=(*x.type.shape[:2], 3), color=(x.type.color or "")[:3])
    behind = per_channel(type, "background", np.array(background if type.color == "rgb" else background[::-1], "u1"))

    def value(index: Indices, read: Reader) -> Expr:
        parts = read(index), read((*index[:2], ix.fixed(3))), behind(index)
        front, alpha, back = (values.convert(part, Type.I32) for part in parts)
        gained = values.multiply(values.apply(Op.SUBTRACT, front, back), alpha)
        mixed = values.multiply(values.add(values.multiply(back, 255), gained, 128), 128)
        return values.convert(values.shift_right(values.add(values.shift_right(mixed, 8), mixed), 15), Type.U8)

    return Node(type, (x,), value, x.origin, reads=2)


def _with_dtype(x: Node, dtype: str | None) -> Node:
    """8 and 16 bits are scaled to each other. Any other dtype gets the same numbers."""
    if dtype is None or dtype == x.type.dtype.name:
        return x
    if dtype in ("uint8", "uint16"):
        x = stages.Normalize(scale=(257 if dtype == "uint16" else 1 / 257,)).build(x)
    return stages.Cast(dtype=dtype).build(x)


def _ids(x: Node, dtype: str | None) -> Node:
    """A grey frame's numbers, unscaled."""
    if x.type.color != "gray":
        raise InputError(f"format labels takes ids from grey frames, but this one is {x.type.color}")
    if dtype and not np.can_cast(x.type.dtype, dtype):
        raise InputError(f"the frame's {x.type.dtype} ids may not fit the input's dtype, {dtype}")
    return stages.Cast(dtype=dtype).build(x) if dtype else x


def fitted(source: Source, spec: Input, sizes: dict[str, int]) -> Node:
    """The frame as the stages would see an array of its upright picture."""
    x = source.node
    format, layout = arrangement(spec)
    if format == "labels":
        x, format = _ids(x, spec.dtype), "gray"
    if spec.background and x.type.color in ("rgba", "bgra"):
        x = _over(x, spec.background)
    if x.yuv or format not in (None, x.type.color):
        x = stages.ConvertColor.model_validate({"to": format or "rgb"}).build(x)
    x = to_layout(upright(_with_dtype(x, spec.dtype), source), layout)
    try:
        match_shape(spec, x.type.stored_shape, sizes)
    except InputError as error:
        raise InputError(f"{error}: the frame is {x.type.size('H')} high and {x.type.size('W')} wide") from None
    type = array_type(spec, x.type.dtype, x.type.stored_shape)
    if type.rank > x.type.rank:
        x = to_layout(x, type.layout or layout)
    return x if source.node.yuv and not spec.format else retyped(x, type)
