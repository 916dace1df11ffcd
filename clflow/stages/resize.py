"""Stages that change the size of the whole picture."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Fill, Name, Positive, Side, Word
from clflow.ir.columns import clip, truncate
from clflow.ir.node import Node
from clflow.ir.sizes import column_rule, most
from clflow.ir.tensor import Misfit
from clflow.stages import size_rules
from clflow.stages.base import Stage
from clflow.stages.grey import grey
from clflow.stages.region import Align, Stretch, take, window
from clflow.stages.resampling import Convention, Filter, check_method, display_size, picture_size, resize

_FILTER = (
    "How source pixels are mixed. `lanczos` is Pillow's and torch's, `hamming` Pillow's, and `nearest_exact` torch's. "
    "Pillow's `area` is its box filter; `torch` has none."
)
_CONVENTION = (
    "Whose arithmetic to match: OpenCV's, which does not antialias; Pillow 13's or 12's, which do; "
    "or that of torch and torchvision on a CPU."
)
_ANTIALIAS = "For `torch`: whether the filter widens as the picture shrinks. The nearest filters ignore it."
_ALIGN_CORNERS = "For `torch`: as in `interpolate`, where it usually goes with no `antialias`."
_LIKE = "The name of an input or earlier stage whose height and width the result gets. Its values are not read."
_RuleName = Literal[
    "torchvision", "detr", "yolos", "vilt", "paddleclas", "sam", "janus", "tvp", "idefics2", "idefics3",
    "idefics3_tiles", "donut", "pixtral", "dpt", "glpn", "qwen", "glm", "paddleocr", "ovis", "glm_image", "siglip2",
    "gemma4", "muse", "kimi", "nemotron", "paddledet", "timm",
]  # fmt: skip


def _whole_side(side: Any) -> Any:
    # Adding and taking away this much rounds a float to the even number.
    return truncate(clip(side, 1, math.inf) + 2.0**52 - 2.0**52)


@column_rule(1, limits.IMAGE_SIDE, takes_ints=True)
def _letterboxed(height: Any, width: Any, room_down: Any, room_across: Any, upscale: bool) -> tuple[Any, Any]:
    """In floats, as Ultralytics does it: their errors settle the ties."""
    ratio = clip(room_down / height, 0, clip(room_across / width, 0, math.inf if upscale else 1.0))
    return _whole_side(height * ratio), _whole_side(width * ratio)


def _resized_like(x: Node, name: str, like: Node, filter: str, convention: str, *options: bool) -> Node:
    result = resize(x, *size_of_like(name, like), filter, convention, *options)
    result.origin = result.origin.aligned_with(like.origin)
    return result


def size_of_like(name: str, like: Node) -> tuple[int, int]:
    if like.type.find("H") is None or like.type.find("W") is None:
        raise Misfit(f"like: {name!r} is {like.type}, with no axes H and W; declare a format or a layout on the input")
    return picture_size(like.type, "nearest")


class Resize(Stage):
    """Scale the picture to `height` and `width`, by its `shorter_side`, by a `size_rule`, or to be `like` another.

    The dtype is kept.
    """

    op: Literal["resize"] = "resize"
    height: Side | None = Field(None, description="The result's height. With no `width`, the aspect ratio is kept.")
    width: Side | None = Field(None, description="The result's width. With no `height`, the aspect ratio is kept.")
    fit: bool = Field(
        False, description="Keep the aspect ratio, and fit within `height` and `width`; sizes are truncated."
    )
    shorter_side: Side | None = Field(None, description="Keep the aspect ratio, and give the shorter side this.")
    max_side: Side | None = Field(None, description="A cap on the longer side.")
    size_rule: Annotated[_RuleName, Word] = Field("torchvision", description="Whose arithmetic settles the size.")
    longer_side: Side | None = Field(None, description="Keep the aspect ratio, and give the longer side this.")
    min_side: Side | None = Field(None, description="The least that either side may be.")
    multiple: Side | None = Field(None, description="Round both sides to a multiple of this; by default, up.")
    min_pixels: Positive | None = Field(None, description="Enlarge a picture that has fewer pixels.")
    max_pixels: Positive | None = Field(None, description="Shrink a picture that has more pixels.")
    frames: Side | None = Field(None, description="Count the pixels of all frames along T, in groups of this many.")
    patch: Side | None = Field(None, description="The side of a patch.")
    max_patches: Positive | None = Field(None, description="The most patches that the result may have.")
    filter: Filter = Field("linear", description=_FILTER)
    convention: Convention = Field("opencv", description=_CONVENTION)
    antialias: bool = Field(True, description=_ANTIALIAS)
    align_corners: bool = Field(False, description=_ALIGN_CORNERS)
    premultiply: bool = Field(
        False, description="Weigh uint8 colours by the last channel, as Pillow does for RGBA and LA."
    )
    like: Name | None = Field(None, description=_LIKE)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention, self.antialias, self.align_corners, self.premultiply)
        rule, given = size_rules.rule_for(dict(self)), {name for name in size_rules.FIELDS if getattr(self, name)}
        if self.like is not None:
            for name in sorted(given | ({"size_rule"} if self.size_rule != "torchvision" else set())):
                raise ValueError(f"{name} does not go with like, which settles the size")
            return self
        if self.size_rule in size_rules.BY_SHORTER_SIDE:
            sides = given & {"height", "width"}
            if bool(sides) == ("shorter_side" in given):
                raise ValueError("give either height and width, or one of them, or shorter_side, or like")
            if self.max_side is not None and self.shorter_side is None:
                raise ValueError("max_side goes with shorter_side")
            if self.fit and len(sides) < 2:
                raise ValueError("fit goes with height and width")
            given -= {"fit"}
        for name in sorted(given - {*rule.needed, *rule.optional}):
            raise ValueError(f"{name} does not go with size_rule {self.size_rule}")
        if missing := [name for name in rule.needed if name not in given]:
            raise ValueError(f"size_rule {self.size_rule} needs {' and '.join(missing)}")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return (self.input,) if self.like is None else (self.input, self.like)

    def measured(self) -> tuple[int, ...]:
        return () if self.like is None else (1,)

    def _size(self, x: Node) -> tuple[int, int]:
        given, (height, width) = dict(self), display_size(x, self.filter)
        if self.size_rule == "torchvision":
            # Only the ratio counts here, and a side that was rounded to whole pixels would cost the result one.
            height, width = (side * own for side, own in zip(picture_size(x.type, self.filter), x.origin.pixel))
        frames = 1 if x.type.find("T") is None else most(x.type.size("T"), 1)
        size = size_rules.rule_for(given).size(height, width, given, frames)
        if not all(size):
            raise MismatchError(f"{height}x{width} is too thin or too small for size_rule {self.size_rule}")
        return size

    def build(self, *tensors: Node) -> Node:
        x, options = tensors[0], (self.antialias, self.align_corners, self.premultiply)
        if self.like is not None:
            return _resized_like(x, self.like, tensors[1], self.filter, self.convention, *options)
        return resize(x, *self._size(x), self.filter, self.convention, *options)


class Letterbox(Stage):
    """Scale the picture to fit, keeping its aspect ratio, and pad the rest, as Ultralytics does."""

    op: Literal["letterbox"] = "letterbox"
    height: Side = Field(description="The result's height.")
    width: Side = Field(description="The result's width.")
    fill: Fill | None = Field(
        None,
        description="The padding: a number, or one per channel. By default a grey of 114, which goes through any "
        "`normalize` or other arithmetic before this stage. 16-bit data and `labels` have no default.",
    )
    align: Align = Field("center", description="Where the picture goes.")
    stride: Side | None = Field(None, description="Take the padding modulo this, for the smallest such result.")
    upscale: bool = Field(True, description="Whether a small picture is enlarged.")
    filter: Filter = Field("linear", description=_FILTER)
    convention: Convention = Field("opencv", description=_CONVENTION)
    antialias: bool = Field(True, description=_ANTIALIAS)
    align_corners: bool = Field(False, description=_ALIGN_CORNERS)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention, self.antialias, self.align_corners)
        return self

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        height, width = _letterboxed(*display_size(x, self.filter), self.height, self.width, self.upscale)
        spans = {}
        for letter, size, room in (("H", height, self.height), ("W", width, self.width)):
            padding = (room - size) % self.stride if self.stride else room - size
            spans[x.type.axis(letter)] = (-(padding // 2) if self.align == "center" else 0, size + padding)
        resized = resize(x, height, width, self.filter, self.convention, self.antialias, self.align_corners)
        return window(resized, spans, grey(x) if self.fill is None else self.fill, always_test=True)


class Unletterbox(Stage):
    """The inverse of `letterbox`, for a mask, logits or depths: cut the padding off, and scale the rest to `like`.

    The map may have any scale, such as a quarter of the model's input; the padding is cut at the nearest of its own
    pixels. With no `upscale`, the padding depends on that scale, so a map of another size than the letterbox needs
    `height` and `width`.
    """

    op: Literal["unletterbox"] = "unletterbox"
    like: Name = Field(description=_LIKE)
    align: Align = Field("center", description="Where the picture was put.")
    upscale: bool = Field(True, description="Whether a small picture was enlarged.")
    height: Side | None = Field(None, description="The letterbox's height; by default, the map's.")
    width: Side | None = Field(None, description="The letterbox's width; by default, the map's.")
    filter: Filter = Field("linear", description=_FILTER)
    convention: Convention = Field("opencv", description=_CONVENTION)
    antialias: bool = Field(True, description=_ANTIALIAS)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention, self.antialias)
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.like

    def measured(self) -> tuple[int, ...]:
        return (1,)

    def build(self, *tensors: Node) -> Node:
        x, like = tensors
        size_of_like(self.like, like)
        rooms = picture_size(x.type, self.filter)
        box = self.height or rooms[0], self.width or rooms[1]
        sides = _letterboxed(*display_size(like, "nearest"), *box, self.upscale)
        kept = {}
        for letter, room, side, whole in zip("HW", rooms, sides, box):
            length = most((2 * side * room + whole) // (2 * whole), 1) if self.height else side
            kept[x.type.axis(letter)] = Stretch((room - length) // 2 if self.align == "center" else 0, length)
        return _resized_like(take(x, kept), self.like, like, self.filter, self.convention, self.antialias)
