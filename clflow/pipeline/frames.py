"""Brings a frame to what its input declares: upright, and in that format, dtype and layout.

These are nodes like any stage's, so they fuse with the stages that follow.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clflow import stages
from clflow.errors import InputError
from clflow.frame import sample_dtypes
from clflow.inputs import Input, Source, arrangement, array_type, match_frame, match_shape, seen_as, takes_clips
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, Coding, FrameFacts
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.types import Type
from clflow.pipeline.orientation import upright
from clflow.stages.base import per_channel, retyped
from clflow.stages.depth import white, with_depth
from clflow.stages.layout import to_layout


def stays_yuv(spec: Input, facts: FrameFacts, readers: Iterable[stages.Stage]) -> bool:
    """Whether the pipeline converts the frame itself. An input with no format may leave that to the frame."""
    if facts.format not in YUV_FORMATS or spec.format:
        return facts.format in YUV_FORMATS and spec.format in YUV_FORMATS
    own = None if facts.format in BAYER_FORMATS else "uint16" if facts.coding.bits else sample_dtypes(facts.format)[0]
    as_declared = spec.dtype in (None, own) and (spec.shape is None or len(spec.shape) == 2)
    return as_declared and not takes_clips(spec) and all(isinstance(stage, stages.ConvertColor) for stage in readers)


def _over(x: Node, background: tuple[int, int, int]) -> Node:
    """RGBA or BGRA over an opaque colour. Bytes get the roundings of Pillow's `alpha_composite`."""
    type, dtype = replace(x.type, shape=(*x.type.shape[:-1], 3), color=(x.type.color or "")[:3]), x.type.dtype
    colour = np.array(background if type.color == "rgb" else background[::-1]) * white(dtype) / 255
    behind = per_channel(type, "background", colour.astype(dtype))

    def value(index: Indices, read: Reader) -> Expr:
        parts = read(index), read((*index[:-1], ix.fixed(3))), behind(index)
        front, alpha, back = (
            values.convert(part, Type.I32) if dtype == np.uint8 else numbers.to_float(part, dtype) for part in parts
        )
        gained = values.multiply(values.apply(Op.SUBTRACT, front, back), alpha)
        if dtype != np.uint8:
            return numbers.encode(values.add(back, values.multiply(gained, values.real(1 / white(dtype)))), dtype)
        mixed = values.multiply(values.add(values.multiply(back, 255), gained, 128), 128)
        return values.convert(values.shift_right(values.add(values.shift_right(mixed, 8), mixed), 15), Type.U8)

    return Node(type, (x,), value, x.origin, reads=2)


def _ids(x: Node, dtype: str | None) -> Node:
    """A grey frame's numbers, unscaled."""
    if x.type.color != "gray":
        raise InputError(f"format labels takes ids from grey frames, but this one is {x.type.color}")
    if dtype and not np.can_cast(x.type.dtype, dtype):
        raise InputError(f"the frame's {x.type.dtype} ids may not fit the input's dtype, {dtype}")
    return stages.Cast(dtype=dtype).build(x) if dtype else x


def _converted(x: Node, coding: Coding, spec: Input, format: str | None, dtype: str | None) -> Node:
    """A frame in a colour format and a dtype. Where one is None, it keeps its own."""
    is_decoded = coding.convention == "ffmpeg"
    background = None if spec.opaque_files and is_decoded else spec.background
    if x.yuv and x.yuv.format in BAYER_FORMATS:
        x = stages.ConvertColor.model_validate({"to": format or "rgb"}).build(x)
    elif x.yuv:
        convention = "opencv" if format == "gray" else coding.convention
        stage = stages.ConvertColor.model_validate({"to": format or "rgb", "convention": convention})
        x, coding = stage.build(seen_as(x, "uint8") if dtype == "uint8" else x), Coding()
    if (dtype or x.type.dtype.name) == "uint8":
        x, coding = with_depth(x, "uint8", coding), Coding()
    if background and x.type.color in ("rgba", "bgra"):
        x = _over(x, background)
    if format not in (None, x.type.color):
        x = stages.ConvertColor.model_validate({"to": format}).build(x)
    return with_depth(x, dtype, coding) if dtype else x


def fitted(source: Source, spec: Input, sizes: dict[str, int]) -> Node:
    """The frame, or the clip, as the stages would see an array of its upright pictures."""
    x, facts = source.node, source.signature.frame
    assert facts is not None
    if spec.format in YUV_FORMATS:
        # This frame is not YUV, which leaves the pipeline's `convert_color` less to do.
        match_frame(spec, source.signature, facts, sizes)
        return upright(_converted(x, facts.coding, spec, "rgb", sample_dtypes(spec.format)[0]), source)
    is_clip = x.type.find("N") is not None
    format, layout = arrangement(spec, is_clip or takes_clips(spec))
    x = _ids(x, spec.dtype) if format == "labels" else _converted(x, facts.coding, spec, format, spec.dtype)
    x = upright(x, source)
    if takes_clips(spec):
        x = to_layout(x, "NHWC")
        x = retyped(x, replace(x.type, layout="THWC"))
    elif is_clip and "N" not in layout:
        raise InputError(f"the input takes {layout}, which has no axis T or N for a clip's frames")
    x = to_layout(x, layout)
    try:
        match_shape(spec, x.type.stored_shape, sizes)
    except InputError as error:
        raise InputError(f"{error}: the frame is {x.type.size('H')} high and {x.type.size('W')} wide") from None
    type = array_type(spec, x.type.dtype, x.type.stored_shape)
    if type.rank > x.type.rank:
        x = to_layout(x, type.layout or layout)
    return x if source.node.yuv and not spec.format else retyped(x, type)
