"""The description of a pipeline input, and its check against the data that arrives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.errors import InputError, MismatchError
from clflow.fields import Colour, DType, Layout, Model, NumberOrName, PackingName, Positive, Size, Word
from clflow.frame import frame_planes, is_sideways, sample_dtypes
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, FrameFacts, array_shape, plane_shapes
from clflow.ir.node import Node, Yuv
from clflow.ir.origin import Origin
from clflow.ir.signature import Signature, reach
from clflow.ir.tensor import COLORS, PACKINGS, Shape, TensorType, ceil_div, dense_strides, split_layout
from clflow.sampling import FrameSampling

Format = Literal[
    "rgb", "bgr", "rgba", "bgra", "gray", "hsv", "labels",
    "nv12", "nv21", "i420", "yv12", "p010", "yuyv", "uyvy", "i422", "i444", "nv16",
    "bayer_rggb", "bayer_bggr", "bayer_grbg", "bayer_gbrg",
]  # fmt: skip
# The formats in which an input takes picture files, and their channel counts.
PICTURE_CHANNELS = {format: len(letters) for format, letters in COLORS.items()} | {"labels": 1}
CHANNELS = PICTURE_CHANNELS | {"hsv": 3}
FORMAT_BY_CHANNELS = {1: "gray", 3: "rgb", 4: "rgba"}
# An array with two sides this long, and a last one of 3 or 4, is more likely a colour picture than a thin batch.
_PICTURE_SIDE = 16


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
    format: Annotated[Format, Word] | None = Field(
        None, description="The pixel format. `labels` is a mask of ids, which arrive unchanged or are refused."
    )
    image: PackingName | None = Field(
        None,
        description="The data is an image in this packing, or its (height, width, 4); `shape` is the logical one.",
    )
    background: Colour | None = Field(
        None, description="Red, green and blue, from 0 to 255, to lay transparent pictures and frames over."
    )
    sampling: FrameSampling | None = Field(None, description="Chooses the frames of a clip that names none itself.")
    opaque_files: bool | Literal["unless_keyed"] = Field(
        False,
        description="Drop the alpha of picture and video files, so that `background` is only for PIL images. "
        "With `unless_keyed`, a picture file that marks one colour as transparent is still laid over it.",
    )
    channels_first: bool = Field(
        False,
        description="Also take an array whose channels come first, as torch holds a picture. "
        "Where both would fit, they come last.",
    )
    initial: NumberOrName | None = Field(
        None, description="For an input in the pipeline's `state`, its first value: a number, or the name of a stage."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        letters, block = split_layout(self.layout or "")
        if self.channels is not None and not block:
            raise ValueError("`channels` goes with a blocked layout such as NC4HW4")
        if self.image and (block or self.shape is None):
            raise ValueError("an image needs its logical `shape`, and a layout that is not blocked")
        if self.channels_first and (self.format not in COLORS or self.layout or self.image or self.shape):
            raise ValueError("`channels_first` goes with a `format` such as rgb, and no `layout`, `shape` or `image`")
        if self.format == "labels" and (self.background or self.image or block):
            raise ValueError("format labels holds plain ids; leave out `background`, `image` and any blocked layout")
        if self.format in YUV_FORMATS:
            if self.layout or self.image:
                raise ValueError(f"format {self.format} has its own layout; leave out `layout` and `image`")
            if self.dtype not in (None, *sample_dtypes(self.format)):
                raise ValueError(f"format {self.format} is {' or '.join(sample_dtypes(self.format))}, not {self.dtype}")
            form, rank = _yuv_form(self.format)
            if self.shape is not None and len(self.shape) not in (rank, rank + 1):
                raise ValueError(f"format {self.format} has shape {form}, with an optional batch axis")
        elif self.layout and self.shape is not None and len(self.shape) != len(letters) + bool(block):
            raise ValueError(
                f"layout {self.layout} has {len(letters) + bool(block)} axes, but shape has {len(self.shape)}"
            )
        return self

    def default_dtype(self) -> np.dtype[Any]:
        """The dtype to assume where none is declared and there is no data to look at."""
        return np.dtype(sample_dtypes(self.format)[0] if self.format else "float32")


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
        raise InputError(f"expected dtype {spec.dtype}, but got {dtype}{_advice(spec, dtype, shape)}")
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
    match_shape(spec, shape, sizes)
    _check_one_reading(spec, shape)
    strides = signature.strides or dense_strides(shape)
    node = Node(array_type(spec, dtype, shape), input=name)
    spare = len(node.type.stored_shape) - len(shape)
    return Source(node, (Plane(node, reach(shape, strides)[0], (*strides, *[1] * spare)),), signature)


def _advice(spec: Input, dtype: np.dtype[Any], shape: Shape) -> str:
    """What to write instead, for the forms in which other libraries hold a picture."""
    if spec.format in BAYER_FORMATS and dtype == np.uint8:
        return "; for bytes that hold 16-bit samples, pass `numpy.frombuffer(data, 'uint16')`"
    if spec.format not in COLORS or spec.image:
        return ""
    hints, channels = [], len(COLORS[spec.format or ""])
    if spec.dtype == "uint8" and dtype.kind == "f":
        hints.append("for values from 0 to 1, pass `(x * 255).round().astype('uint8')`")
    elif spec.dtype == "uint8" and dtype == np.uint16:
        hints.append("for 16 bits, pass `(x >> 8).astype('uint8')`, or the picture's file")
    if spec.layout in (None, "HWC", "NHWC") and channels > 1:
        if len(shape) in (3, 4) and shape[-1] != channels and shape[-3] == channels:
            hints.append("for channels first, pass `numpy.moveaxis(x, -3, -1)`, which copies nothing")
        elif len(shape) == 2 or (len(shape) == 3 and shape[2] != channels and shape[2] <= 4):
            hints.append("to have its channels converted, pass `PIL.Image.fromarray(x)`")
    return "".join(f"; {hint}" for hint in hints)


def _check_one_reading(spec: Input, shape: Shape) -> None:
    is_open = spec.layout is None and not any(spec.shape or ()) and len(shape) == 3
    if (
        spec.format in ("gray", "labels")
        and is_open
        and 3 <= shape[2] <= 4
        and shape[0] >= _PICTURE_SIDE
        and shape[1] >= _PICTURE_SIDE
    ):
        raise InputError(
            f"{list(shape)} may be one colour picture, or a batch of {shape[0]} grey ones that are {shape[2]} pixels "
            "wide; for the picture, pass `PIL.Image.fromarray(x)`, and for the batch, `x[..., None]`"
        )


def takes_clips(spec: Input) -> bool:
    """Whether it has an axis for time, and axes for a picture."""
    return set("THW") <= set(spec.layout or "")


def arrangement(spec: Input, clip: bool = False) -> tuple[str | None, str]:
    """The colour format in which an input takes a picture or a clip, or None for its own, and the layout."""
    rank = len(spec.shape) if spec.shape is not None else 4 if clip else 2 if spec.format == "labels" else 3
    layout = spec.layout or {2: "HW", 4: "NHWC"}.get(rank, "HWC")
    last = spec.shape[-1] if spec.shape else None
    if spec.format in ("gray", "labels") and layout in ("HWC", "NHWC") and isinstance(last, int) and last != 1:
        layout = "HW" if rank == 2 else "NHW"
    letters, block = split_layout(layout)
    if spec.image or not set("HW") <= set(letters) <= set("NCHW" + "T" * clip):
        form = f"a packed {spec.image} image" if spec.image else layout
        others = ", a list of pictures, or a clip of a video" * (takes_clips(spec) and not clip)
        raise InputError(
            f"the input takes {form}, which a {'clip' if clip else 'picture'} is not; give it an array{others}"
        )
    count: int | str | None = 1 if "C" not in letters else spec.channels
    if count is None and not block and spec.shape is not None and rank == len(letters):
        count = spec.shape[letters.index("C")]
    if spec.format or not isinstance(count, int):
        return spec.format, layout
    if count not in FORMAT_BY_CHANNELS:
        raise InputError(f"the input takes {count} channels, but a picture has 1, 3 or 4")
    return FORMAT_BY_CHANNELS[count], layout


def match_shape(spec: Input, shape: Shape, sizes: dict[str, int]) -> None:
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
    if spec.channels_first and len(shape) in (3, 4):
        channels = CHANNELS[spec.format or ""]
        layout = "NCHW"[-len(shape) :] if shape[-1] != channels and shape[-3] == channels else None
    if spec.format == "gray" and layout in (None, "HWC", "NHWC") and not block:
        lacks_channel = (
            len(shape) == len(layout) - 1 if layout else len(shape) == 2 or (len(shape) == 3 and shape[2] != 1)
        )
        shape = (*shape, 1) if lacks_channel else shape
    if spec.format == "labels" and layout is None and len(shape) < 4:
        layout = "HW" if len(shape) < 3 else "HWC" if shape[2] == 1 else "NHW"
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
        raise InputError(
            f"layout {layout} has {len(layout)} axes, but got shape {list(shape)}{_advice(spec, dtype, shape)}"
        )
    type = TensorType(dtype, shape, layout, block, color=None if spec.format == "labels" else spec.format)
    channels = 1 if type.find("C") is None else type.size("C")
    if spec.format and channels != CHANNELS[spec.format]:
        raise InputError(
            f"format {spec.format} has {CHANNELS[spec.format]} channels, but {type} has {channels}"
            f"{_advice(spec, dtype, shape)}"
        )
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
    match_shape(spec, type.shape[: len(spec.shape)], sizes)
    return type


def _yuv_form(format: str) -> tuple[str, int]:
    """The shape, in words, and the rank of one YUV frame as a plain array."""
    forms = {"yuyv": "(H, W, 2)", "uyvy": "(H, W, 2)", "i422": "(H*2, W)", "nv16": "(H*2, W)", "i444": "(3, H, W)"}
    form = "(H, W)" if format in BAYER_FORMATS else forms.get(format, "(H*3/2, W)")
    return form, form.count(",") + 1


def _array_facts(format: str, shape: Shape) -> tuple[Shape, FrameFacts]:
    """The batch axis, if any, and the planes of a YUV frame that came as a plain array."""
    packed, (form, rank) = format in ("yuyv", "uyvy"), _yuv_form(format)
    if len(shape) not in (rank, rank + 1) or (packed and shape[-1] != 2) or (format == "i444" and shape[-3] != 3):
        raise InputError(f"format {format} has shape {form}, with an optional batch axis, but got {list(shape)}")
    height, width = shape[-3:-1] if packed else shape[-2:]
    if format != "i444" and format not in BAYER_FORMATS:
        # So many of the array's rows hold so many of the picture's.
        rows, held = (1, 1) if packed else (2, 1) if format in ("i422", "nv16") else (3, 2)
        if width % 2 or height % rows:
            raise InputError(f"{list(shape)} is no {form} with even sides; describe odd sizes with clflow.Frame")
        height = height * held // rows
    planes = plane_shapes(format, height, width)
    offsets = tuple(sum(map(math.prod, planes[:k])) for k in range(len(planes)))
    return shape[:-rank], FrameFacts(format, height, width, offsets, tuple(math.prod(p[1:]) for p in planes))


def _yuv(name: str, spec: Input, signature: Signature, sizes: dict[str, int]) -> Source:
    batch: Shape = ()
    facts = signature.frame
    if facts is None:
        if signature.dtype.name not in (dtypes := sample_dtypes(spec.format or "")):
            raise InputError(f"format {spec.format} is {' or '.join(dtypes)}, but got {signature.dtype}")
        if signature.strides is not None:
            raise InputError(f"a {spec.format} array on the device must be contiguous")
        batch, facts = _array_facts(spec.format or "", signature.shape)
        match_shape(spec, signature.shape, sizes)
    else:
        match_frame(spec, signature, facts, sizes)
    source = frame_source(name, signature, facts, batch)
    if spec.format is None or spec.format in BAYER_FORMATS:
        return source
    return replace(source, node=seen_as(source.node, sample_dtypes(spec.format)[0]))


def match_frame(spec: Input, signature: Signature, facts: FrameFacts, sizes: dict[str, int]) -> None:
    """Check a frame, once upright, against the shape that a YUV input declares for its arrays."""
    if spec.shape is not None:
        height, width = (facts.width, facts.height) if is_sideways(facts.orientation) else (facts.height, facts.width)
        declared = spec.format or (facts.format if facts.format in BAYER_FORMATS else "nv12")
        match_shape(spec, (*signature.shape[:-1], *array_shape(declared, height, width)), sizes)


def seen_as(frame: Node, dtype: str) -> Node:
    """A YUV frame that `convert_color` is to bring to this depth, whatever its planes hold."""
    return replace(frame, type=replace(frame.type, dtype=np.dtype(dtype)))


def frame_source(name: str, signature: Signature, facts: FrameFacts, batch: Shape = ()) -> Source:
    """A frame, or a clip's frames along N, as stored, whatever the input declares. `batch` is a plain array's."""
    batch = signature.shape[:-1] if signature.frame else batch
    if facts.height > limits.IMAGE_SIDE or facts.width > limits.IMAGE_SIDE:
        raise MismatchError(
            f"a frame of {facts.height}x{facts.width} is past the limit of {limits.IMAGE_SIDE:,} a side"
        )
    shapes = frame_planes(facts.format, facts.height, facts.width)
    step = (math.prod(signature.shape[1:]),) if batch else ()
    layout, origin = "NHWC" if batch else "HWC", Origin(aspect=facts.aspect)
    if facts.format in COLORS:
        type = TensorType(signature.dtype, (*batch, *shapes[0]), layout, color=facts.format)
        node = Node(type, origin=origin, input=name)
        return Source(node, (Plane(node, facts.offsets[0], (*step, facts.pitches[0], shapes[0][2], 1)),), signature)
    planes = tuple(
        Plane(
            Node(TensorType(signature.dtype, (*batch, *shape)), input=name),
            offset,
            (*step, pitch, *dense_strides(shape[1:])),
        )
        for shape, offset, pitch in zip(shapes, facts.offsets, facts.pitches)
    )
    type = TensorType(signature.dtype, (*batch, facts.height, facts.width, 3), layout, color=facts.format)
    yuv = Yuv(facts.format, tuple(plane.node for plane in planes), facts.matrix, facts.range, facts.coding)
    return Source(Node(type, origin=origin, input=name, yuv=yuv), planes, signature)
