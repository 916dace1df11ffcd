"""The description of a pipeline input, and its check against the data that arrives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.errors import InputError, MismatchError
from clflow.fields import DType, Layout, Model, PackingName, Positive, Size, Word
from clflow.ir.node import Node, Yuv
from clflow.signature import YUV_FORMATS, FrameFacts, Signature, plane_shapes, reach
from clflow.tensor import COLORS, PACKINGS, Shape, TensorType, ceil_div, dense_strides, split_layout

Format = Literal["rgb", "bgr", "rgba", "bgra", "gray", "nv12", "nv21", "i420", "yv12", "p010", "yuyv", "uyvy"]


class Input(Model):
    """What a pipeline takes under one name. Whatever is left out is taken from the data."""

    dtype: DType | None = Field(None, description="numpy's name for the element type.")
    shape: tuple[Size | None, ...] | None = Field(
        None,
        max_length=limits.RANK,
        fail_fast=True,
        description="Per axis: a number, a name (equal names must agree, across inputs too), or null for any.",
    )
    layout: Layout | None = Field(None, description="One letter per axis, such as NCHW, or NC4HW4, NC8HW8, NC16HW16.")
    channels: Positive | None = Field(None, description="The true channel count of a blocked layout.")
    format: Annotated[Format, Word] | None = Field(None, description="The pixel format.")
    image: PackingName | None = Field(
        None,
        description="The data is an image in this packing, or its (height, width, 4); `shape` is the logical one.",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        letters, block = split_layout(self.layout or "")
        if self.channels is not None and not block:
            raise ValueError("`channels` goes with a blocked layout such as NC4HW4")
        if self.image and (block or self.shape is None):
            raise ValueError("an image needs its logical `shape`, and a layout that is not blocked")
        if self.format in YUV_FORMATS:
            if self.layout or self.image:
                raise ValueError(f"format {self.format} has its own layout; leave out `layout` and `image`")
            if self.dtype not in (None, self.default_dtype().name):
                raise ValueError(f"format {self.format} is {self.default_dtype()}, not {self.dtype}")
            form, rank = yuv_form(self.format)
            if self.shape is not None and len(self.shape) not in (rank, rank + 1):
                raise ValueError(f"format {self.format} has shape {form}, with an optional batch axis")
        elif self.layout and self.shape is not None and len(self.shape) != len(letters) + bool(block):
            raise ValueError(
                f"layout {self.layout} has {len(letters) + bool(block)} axes, but shape has {len(self.shape)}"
            )
        return self

    def default_dtype(self) -> np.dtype[Any]:
        """The dtype to assume where none is declared and there is no data to look at."""
        return np.dtype("uint16" if self.format == "p010" else "uint8" if self.format else "float32")


class Plane(NamedTuple):
    """Where a tensor lies in an input's memory: in elements, with one stride per stored axis."""

    node: Node
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Source:
    """An input as the stages see it, and the planes that kernels read it from."""

    node: Node
    planes: tuple[Plane, ...]
    signature: Signature


def resolve(name: str, spec: Input, signature: Signature, sizes: dict[str, int]) -> Source:
    """Check data against its description. Named sizes are looked up in `sizes`, or added to it."""
    dtype, shape = signature.dtype, signature.shape
    if dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8):
        raise InputError(f"dtype {dtype} is not supported: elements must be plain data of 1, 2, 4 or 8 bytes")
    if spec.dtype is not None and dtype != spec.dtype:
        raise InputError(f"expected dtype {spec.dtype}, but got {dtype}")
    TensorType(dtype, shape).check_limits()
    if signature.place == "image" and not spec.image:
        raise InputError("got an OpenCL image; declare its `image` packing and logical `shape` on the input")
    if signature.frame or spec.format in YUV_FORMATS:
        return _yuv(name, spec, signature, sizes)
    if spec.image:
        if signature.place == "buffer":
            raise InputError("expected an OpenCL image or a host array, but got a device array")
        node = Node(_image_type(spec, signature, sizes), input=name)
        return Source(node, (Plane(node, 0, ()),), signature)
    _match(spec, shape, sizes)
    strides = signature.strides or dense_strides(shape)
    node = Node(array_type(spec, dtype, shape), input=name)
    spare = len(node.type.stored_shape) - len(shape)
    return Source(node, (Plane(node, reach(shape, strides)[0], (*strides, *[1] * spare)),), signature)


def _match(spec: Input, shape: Shape, sizes: dict[str, int]) -> None:
    if spec.shape is None:
        return
    if len(spec.shape) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape)):
        raise InputError(f"expected shape {list(spec.shape)}, but got {list(shape)}")
    for symbol, size in zip(spec.shape, shape):
        if isinstance(symbol, str) and sizes.setdefault(symbol, size) != size:
            raise InputError(f"size {symbol!r} is {size} in {list(shape)}, but {sizes[symbol]} elsewhere")


def array_type(spec: Input, dtype: np.dtype[Any], shape: Shape) -> TensorType:
    """The type of an array of `shape` that `spec` describes."""
    layout, block = split_layout(spec.layout) if spec.layout else (None, 0)
    if spec.image and not (layout or spec.format):
        layout = PACKINGS[spec.image].layout
    if spec.format == "gray" and layout in (None, "HWC", "NHWC") and not block:
        lacks_channel = (
            len(shape) == len(layout) - 1 if layout else len(shape) == 2 or (len(shape) == 3 and shape[2] != 1)
        )
        shape = (*shape, 1) if lacks_channel else shape
    if spec.format and layout is None:
        layout = "NHWC" if len(shape) == 4 else "HWC"
    if block:
        if len(shape) != 5 or shape[4] != block:
            raise InputError(f"layout {spec.layout} has shape (N, C/{block}, H, W, {block}), but got {list(shape)}")
        channels = spec.channels or shape[1] * block
        if ceil_div(channels, block) != shape[1]:
            raise InputError(f"{channels} channels fill {ceil_div(channels, block)} blocks, but got {shape[1]}")
        shape = (shape[0], channels, shape[2], shape[3])
    if layout and len(layout) != len(shape):
        raise InputError(f"layout {layout} has {len(layout)} axes, but got shape {list(shape)}")
    type = TensorType(dtype, shape, layout, block, color=spec.format)
    channels = 1 if type.find("C") is None else type.size("C")
    if spec.format and channels != len(COLORS[spec.format]):
        raise InputError(f"format {spec.format} has {len(COLORS[spec.format])} channels, but {type} has {channels}")
    return type


def image_type(spec: Input, dtype: np.dtype[Any], shape: Shape) -> TensorType:
    """The type of an image of the logical `shape` that `spec` describes."""
    assert spec.image is not None
    return array_type(spec, dtype, shape).packed(spec.image)


def _image_type(spec: Input, signature: Signature, sizes: dict[str, int]) -> TensorType:
    """Sizes that the description leaves open are worked out from the image's sides, where that is possible."""
    assert spec.image is not None and spec.shape is not None
    if len(signature.shape) != 3 or signature.shape[2] != 4:
        raise InputError(f"an image has shape (height, width, 4), but got {list(signature.shape)}")
    known = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape]
    guess = image_type(
        spec,
        signature.dtype,
        tuple(len(COLORS.get(spec.format or "", "1")) if s is None else s for s in known),
    )
    letters, packing = guess.image_letters(), PACKINGS[spec.image]
    if spec.format and "C" in letters:
        known = [guess.size("C") if letter == "C" else size for letter, size in zip(letters, [*known, 1])]
    for side, axes in zip(signature.shape, (packing.down, packing.across)):
        unknown = [letter for letter, size in zip(letters, known) if size is None and letter in axes]
        if len(unknown) > 1 or packing.lane in unknown:
            raise InputError(f"the image's sides do not settle axis {' and '.join(unknown)}; give a number in `shape`")
        for letter in unknown:
            others = math.prod(guess.image_sizes()[axis] for axis in axes if axis != letter)
            known[letters.index(letter)] = side // max(others, 1)
    type = replace(guess, shape=tuple(size or 0 for size in known))
    if type.stored_shape != signature.shape:
        raise InputError(f"{type} packs as {list(type.stored_shape)}, but got {list(signature.shape)}")
    _match(spec, type.shape[: len(spec.shape)], sizes)
    return type


def yuv_form(format: str) -> tuple[str, int]:
    """The shape, in words, and the rank of one YUV frame as a plain array."""
    return ("(H, W, 2)", 3) if format in ("yuyv", "uyvy") else ("(H*3/2, W)", 2)


def _array_facts(format: str, shape: Shape) -> tuple[Shape, FrameFacts]:
    """The batch axis, if any, and the planes of a YUV frame that came as a plain array."""
    packed = format in ("yuyv", "uyvy")
    form, rank = yuv_form(format)
    if len(shape) not in (rank, rank + 1) or (packed and shape[-1] != 2):
        raise InputError(f"format {format} has shape {form}, with an optional batch axis, but got {list(shape)}")
    rows, width = shape[-rank:][:2]
    if width % 2 or (rows % 3 and not packed):
        raise InputError(f"{list(shape)} is no {form} with even sides; describe odd sizes with clflow.Frame")
    height = rows if packed else rows * 2 // 3
    planes = plane_shapes(format, height, width)
    offsets = tuple(sum(map(math.prod, planes[:k])) for k in range(len(planes)))
    return shape[:-rank], FrameFacts(format, height, width, offsets, tuple(math.prod(p[1:]) for p in planes))


def _yuv(name: str, spec: Input, signature: Signature, sizes: dict[str, int]) -> Source:
    batch: Shape = ()
    facts = signature.frame
    if facts is None:
        if signature.dtype != spec.default_dtype():
            raise InputError(f"format {spec.format} is {spec.default_dtype()}, but got {signature.dtype}")
        if signature.strides is not None:
            raise InputError(f"a {spec.format} array on the device must be contiguous")
        batch, facts = _array_facts(spec.format or "", signature.shape)
        _match(spec, signature.shape, sizes)
    elif spec.format in ("yuyv", "uyvy"):
        _match(spec, (facts.height, facts.width, 2), sizes)
    else:
        _match(spec, (facts.height + ceil_div(facts.height, 2), facts.width), sizes)
    if max(facts.height, facts.width) > limits.IMAGE_SIDE:
        raise MismatchError(
            f"a frame of {facts.height}x{facts.width} is past the limit of {limits.IMAGE_SIDE:,} a side"
        )
    step = (math.prod(signature.shape[1:]),) if batch else ()
    planes = tuple(
        Plane(
            Node(TensorType(signature.dtype, (*batch, *shape)), input=name),
            offset,
            (*step, pitch, *dense_strides(shape[1:])),
        )
        for shape, offset, pitch in zip(
            plane_shapes(facts.format, facts.height, facts.width), facts.offsets, facts.pitches
        )
    )
    type = TensorType(
        signature.dtype,
        (*batch, facts.height, facts.width, 3),
        "NHWC" if batch else "HWC",
        color=facts.format,
    )
    yuv = Yuv(facts.format, tuple(plane.node for plane in planes), facts.matrix, facts.range)
    return Source(Node(type, input=name, yuv=yuv), planes, signature)
