"""Tells the kinds of input apart, and turns those that are no arrays yet into arrays and `Frame`s."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from clflow.errors import InputError
from clflow.inputs import PICTURE_CHANNELS, Input
from clflow.ir.tensor import COLORS
from clflow.sources import boxes, clips, file_bytes, pictures
from clflow.sources.decoded import as_frame, is_video_frame
from clflow.sources.file_bytes import FileBytes
from clflow.sources.plain_jpegs import PlainJpeg, as_plain
from clflow.sources.videos import Video

# The types of an encoded picture that nobody can change.
ENCODED = frozenset({bytes, FileBytes})
PATH = file_bytes.PATH


def takes_pictures(spec: Input) -> bool:
    return spec.format in PICTURE_CHANNELS and not spec.image


def needs_decoding(value: object, spec: Input) -> bool:
    """To an input with no colour format, bytes and PIL images are plain arrays."""
    if clips.is_clip(value, spec):
        return True
    return (
        pictures.is_picture(value)
        if takes_pictures(spec) or spec.format == "hsv"
        else isinstance(value, os.PathLike | str | FileBytes)
    )


def is_file_or_buffer(value: object) -> bool:
    """Whether a value that needs decoding is first read with `read_bytes`."""
    return not (pictures.is_pil_image(value) or isinstance(value, clips.Clip | list | tuple))


def read_item(value: Any, spec: Input, box_format: str | None = None) -> Any:
    """One value, read on this thread. What needs no reading is given back as it is."""
    if box_format:
        return boxes.from_torchvision(value, spec.dtype, box_format) if boxes.states_its_form(value) else value
    if clips.is_clip(value, spec):
        return clips.for_input(value, spec)
    if needs_decoding(value, spec):
        return pictures.for_input(value, spec)
    if value is None or isinstance(value, dict | set | Iterator | Video):
        hint = "; pass it to `stream`, or take frames with `sources.clip`" * isinstance(value, Video)
        raise InputError(
            f"expected an array, a Frame, a picture, a clip or a list of those, not {type(value).__name__}{hint}"
        )
    return as_frame(value) if is_video_frame(value) else value


def measured(value: Any, spec: Input) -> tuple[Any, int]:
    """The value to give to `decoded`, and about how many bytes that will make. A clip's are not known until then."""
    if plain := as_plain(value, spec):
        # Should Pillow have to decode it, each pixel gets a fourth byte.
        return plain, plain.shape[0] * plain.shape[1] * 4
    return value, 0 if clips.is_clip(value, spec) else pictures.measure(value, spec).nbytes


def decoded(value: Any, spec: Input, memory: pictures.NewPixels) -> tuple[Any, int]:
    """A value that needs decoding, as an array or a `Frame`, and the EXIF orientation that is left to the device."""
    if type(value) is PlainJpeg and (pixels := value.decoded(memory)) is not None:
        return pixels, value.orientation
    if clips.is_clip(value, spec):
        return clips.for_input(value, spec), 1
    if spec.format in COLORS and set(spec.layout or "") <= set("NCHW"):
        return pictures.stored(value, spec, memory)
    return pictures.for_input(value, spec, memory), 1
