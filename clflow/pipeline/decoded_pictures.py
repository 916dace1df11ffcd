"""Inputs that came as picture files, and that the device finishes: it decodes a JPEG, or rotates pixels upright."""

from __future__ import annotations

from dataclasses import replace

from clflow import jpeg
from clflow.inputs import Input, Plane, Source, arrangement, resolve
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import FrameFacts
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.signature import Signature
from clflow.ir.tensor import COLORS, TensorType
from clflow.ir.types import Type
from clflow.pipeline import frames
from clflow.stages.layout import to_layout

# Pillow's shares of red, green and blue in grey, out of 65,536.
_GREY_WEIGHTS = 19595, 38470, 7471


def takes_jpeg(spec: Input) -> bool:
    """Whether the device can give this input the very values that the host's decoder would."""
    return spec.format in COLORS and spec.dtype in (None, "uint8") and "T" not in (spec.layout or "") and not spec.image


def _grey(x: Node) -> Node:
    def value(index: Indices, read: Reader) -> Expr:
        channels = (values.convert(read((*index[:2], ix.fixed(at))), Type.I32) for at in range(3))
        total = values.add(*map(values.multiply, channels, _GREY_WEIGHTS), 1 << 15)
        return values.convert(values.shift_right(total, 16), Type.U8)

    return Node(replace(x.type, shape=(*x.type.shape[:2], 1), color="gray"), (x,), value, x.origin, reads=3)


def _fitted(x: Node, orientation: int, spec: Input, signature: Signature, sizes: dict[str, int]) -> Node:
    """HWC pixels become what the input declares as a frame's do. Any transparency has been dealt with."""
    facts = FrameFacts(x.type.color or "", x.type.shape[0], x.type.shape[1], (), (), orientation=orientation)
    return frames.fitted(
        Source(x, (), signature._replace(frame=facts)), spec.model_copy(update={"background": None}), sizes
    )


def rotated(name: str, spec: Input, signature: Signature, sizes: dict[str, int]) -> tuple[Source, Node]:
    """Pixels that the host decoded, as they are stored and as the stages see them."""
    source = resolve(name, Input.model_validate({"format": spec.format, "layout": arrangement(spec)[1]}), signature, {})
    return source, _fitted(to_layout(source.node, "HWC"), signature.orientation, spec, signature, sizes)


def from_jpeg(name: str, spec: Input, signature: Signature, sizes: dict[str, int]) -> tuple[Source, Node, Node]:
    """The file's bytes, its picture as the stages see it, and a tensor that is not zero if the file was irregular."""
    assert signature.jpeg is not None
    data = Node(TensorType(signature.dtype, signature.shape), input=name)
    picture, irregular = jpeg.decode(data, signature.jpeg)
    picture = _fitted(_grey(picture) if spec.format == "gray" else picture, 1, spec, signature, sizes)
    return Source(data, (Plane(data, 0, (1,)),), signature), picture, irregular
