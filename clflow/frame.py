"""Camera buffers, described plane by plane."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from clflow import limits
from clflow.errors import InputError
from clflow.fields import word
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, Coding, FrameFacts, plane_shapes
from clflow.ir.signature import Signature
from clflow.ir.tensor import COLORS, Array, Shape, ceil_div

MATRICES = ("bt601", "bt709", "bt2020")
RANGES = ("limited", "full")
TRANSFERS = ("sdr", "hlg", "pq")
# The formats whose samples may have more than 8 bits.
_DEEP_FORMATS = ("i420", "yv12", "i422", "i444", "p010", "gray", *BAYER_FORMATS)
_MOST_ASPECT = 256
_BYTE = np.dtype("uint8")
# By EXIF's code: whether a picture is first mirrored left to right, and how far it is then turned clockwise.
ORIENTATIONS = {
    1: (False, 0),
    2: (True, 0),
    3: (False, 180),
    4: (True, 180),
    5: (True, 270),
    6: (False, 90),
    7: (True, 90),
    8: (False, 270),
}


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture in a camera's or a decoder's buffer, used as it is.

    `data` is anything with the buffer protocol, or a tuple with one such object per plane. `pitches` and
    `offsets` are in bytes, one per plane; by default rows and planes follow each other with no gaps, but an
    array with rows gives its own pitch. A lone pitch is the first plane's, and implies the others.

    `format` is by default the input's. A frame of another format or depth is converted on the device, but a Bayer
    input takes only Bayer, which a YUV input does not take. `matrix` ("bt601", "bt709", "bt2020") and `range`
    ("limited", "full") are used for that, and by `convert_color` where it says "auto".

    `bits`, from 9 to 16, says that planar YUV, grey or Bayer samples are the low bits of a uint16; those of p010 are
    the high ones. Without it, RGB, grey and Bayer have the depth of `data` if that is an array of uint16, and else 8.
    With a `transfer` of "hlg" or "pq", the frame is tone-mapped for an 8-bit input. `aspect` is a stored pixel's width
    over its height. If it is `interlaced`, each row of 4:2:0 chroma belongs to one field.

    `orientation` is 1 to 8, as in EXIF: 6 is a picture that must be turned 90 degrees clockwise. The stages and
    the geometry see it upright, while `height` and `width` are those of the buffer.
    """

    data: Any
    _: KW_ONLY
    height: int
    width: int
    pitches: Sequence[int] | int | None = None
    offsets: Sequence[int] | int | None = None
    format: str | None = None
    matrix: str | None = None
    range: str | None = None
    orientation: int = 1
    bits: int | None = None
    transfer: str = "sdr"
    aspect: float = 1
    interlaced: bool = False
    # Whose arithmetic brings it to an RGB input.
    convention: ClassVar[str] = "opencv"


class Frames(Frame):
    """A clip that has been decoded: `data` holds its frames, which are laid end to end."""


class CudaPlane(NamedTuple):
    """A plane that a hardware decoder has left on a GPU, by work on the default stream of its primary context."""

    device: int
    address: int
    pitch: int
    rows: int
    row_bytes: int
    # It keeps the memory alive, and gives the plane as rows of bytes on the host.
    download: Callable[[], Array]


class _Dense(NamedTuple):
    """A frame whose planes follow each other with no gaps."""

    signature: Signature
    facts: FrameFacts
    shapes: list[Shape]
    row_bytes: list[int]


def is_sideways(orientation: int) -> bool:
    """Whether height and width swap on the way upright."""
    return orientation > 4


def frame_planes(format: str, height: int, width: int) -> list[Shape]:
    return [(height, width, len(COLORS[format]))] if format in COLORS else plane_shapes(format, height, width)


def sample_dtypes(format: str) -> tuple[str, ...]:
    """What a frame of this format may hold. Raw bytes hold the first."""
    return ("uint8", "uint16") if format in BAYER_FORMATS else ("uint16",) if format == "p010" else ("uint8",)


def _choice(field: str, value: Any, options: Sequence[str]) -> str | None:
    if value is None or (isinstance(value, str) and value in options):
        return value
    if not isinstance(value, str) or word(value) not in (*options, "auto"):
        raise InputError(f"the {field} is {value!r}; expected one of {', '.join(options)}")
    return None if word(value) == "auto" else str(word(value))


def matrix_and_range(matrix: Any, range: Any) -> tuple[str | None, str | None]:
    """Each in its one spelling, or None if it is left out or "auto"."""
    return _choice("colour matrix", matrix, MATRICES), _choice("colour range", range, RANGES)


def known_transfer(transfer: Any) -> str | None:
    """In its one spelling, or None if it is left out or "auto"."""
    return _choice("transfer", transfer, TRANSFERS)


def _numbers(field: str, given: Any, low: int, high: int) -> list[int]:
    try:
        found = [operator.index(number) for number in (given if np.ndim(given) else [given])]
    except (TypeError, ValueError):
        raise InputError(f"the frame's {field} must be whole numbers, not {given!r}") from None
    if not all(low <= number <= high for number in found):
        raise InputError(f"the frame's {field} must be from {low} to {high:,}, not {given!r}")
    return found


def _format(given: Any, declared: str | None) -> str:
    format = _choice("frame's format", given, (*YUV_FORMATS, *COLORS)) or ("gray" if declared == "labels" else declared)
    if format is None:
        raise InputError("neither the frame nor the input has a `format`")
    if format not in (*YUV_FORMATS, *COLORS):
        raise InputError(f"a frame cannot be {format}; give it its own `format`, or pass an array")
    if declared in YUV_FORMATS and (format in BAYER_FORMATS) != (declared in BAYER_FORMATS):
        raise InputError(f"the frame is {format}, but the input takes {declared}")
    return format


def _depth(format: str, bits: Any, held: np.dtype[Any]) -> tuple[np.dtype[Any], int | None]:
    """The dtype of the samples in an array of `held`, and their bits, unless those are the format's own."""
    bits = 8 if bits is None else _numbers("bits", [bits], 8, 16)[0]
    if bits > 8 and format not in _DEEP_FORMATS:
        raise InputError(f"a {format} frame cannot have `bits`; that is for p010, planar YUV, gray and Bayer")
    dtypes = ("uint8", "uint16", "float32") if format in COLORS else sample_dtypes(format)
    dtypes = ("uint16",) if bits > 8 else dtypes
    dtype = np.dtype(held.name if held.name in dtypes else dtypes[0])
    if held.name != dtype.name and (held.kind == "f" or (held.kind in "ui" and held.itemsize > dtype.itemsize)):
        hint = "; say how many `bits` it has" * (held.name == "uint16" and format in _DEEP_FORMATS)
        raise InputError(f"a {format} frame holds {' or '.join(dtypes)}, not {held}{hint}")
    return dtype, bits if bits > 8 else None


_fields = operator.attrgetter(
    "height", "width", "format", "matrix", "range", "orientation", "bits", "transfer", "aspect", "interlaced"
)


@functools.lru_cache(1024, typed=True)
def _checked(declared: str | None, held: np.dtype[Any], convention: str, *fields: Any) -> _Dense:
    height, width, format, matrix, range, orientation, bits, transfer, aspect, interlaced = fields
    format, colours = _format(format, declared), matrix_and_range(matrix, range)
    (height,) = _numbers("height", [height], 1, limits.IMAGE_SIDE)
    (width,) = _numbers("width", [width], 1, limits.IMAGE_SIDE)
    (orientation,) = _numbers("orientation", [orientation], 1, len(ORIENTATIONS))
    if not (isinstance(aspect, numbers.Real) and 1 / _MOST_ASPECT <= float(aspect) <= _MOST_ASPECT):
        raise InputError(f"the frame's aspect must be a number from 1/{_MOST_ASPECT} to {_MOST_ASPECT}, not {aspect!r}")
    if not isinstance(interlaced, int | np.bool_):
        raise InputError(f"the frame's `interlaced` must be true or false, not {interlaced!r}")
    dtype, bits = _depth(format, bits, held)
    coding = Coding(bits, known_transfer(transfer) or "sdr", bool(interlaced), convention)
    aspect = 1 / float(aspect) if is_sideways(orientation) else float(aspect)
    shapes = frame_planes(format, height, width)
    *offsets, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    pitches = tuple(math.prod(shape[1:]) for shape in shapes)
    facts = FrameFacts(format, height, width, tuple(offsets), pitches, *colours, orientation, coding, aspect)
    signature = Signature((size,), dtype, None, "parts", facts)
    return _Dense(signature, facts, shapes, [pitch * dtype.itemsize for pitch in pitches])


def _dense(frame: Frame, declared: str | None, held: np.dtype[Any]) -> _Dense:
    """A source's frames are alike, so their fields are checked once."""
    try:
        return _checked(declared, held, frame.convention, *_fields(frame))
    except TypeError:
        # A field cannot be hashed.
        return _checked.__wrapped__(declared, held, frame.convention, *_fields(frame))


def _array(data: Any) -> Array:
    try:
        has_array = hasattr(data, "__array__") or hasattr(data, "__array_interface__")
        array = np.asarray(data if has_array else memoryview(data))
    except (TypeError, ValueError, RuntimeError, BufferError):
        raise InputError(f"a frame's data must be an array or a buffer, not {type(data).__name__}") from None
    if array.dtype.kind not in "uifSV" or array.dtype.hasobject:
        raise InputError(f"a frame's data must be raw bytes or numbers, not {array.dtype}")
    # Capture libraries hand out a whole buffer as one long row.
    while array.ndim > 1 and len(array) == 1:
        array = array[0]
    return array


def _bytes(array: Array, pitch: int | None, least_row: float) -> tuple[Array, int]:
    """The bytes that an array spans, and the pitch of its rows, or 0 if it has none.

    A view means what a copy of it would. The gaps between its rows are kept, which saves that copy, where
    they are the `pitch` that was given, or where none was and its rows hold the `least_row` bytes of a plane's.
    """
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.ndim < 2 or not array.size:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8), 0
    row = array[0]
    as_it_lies = row.nbytes >= least_row if pitch is None else pitch == array.strides[0]
    if not (as_it_lies and row.flags.c_contiguous and array.strides[0] >= row.nbytes):
        array = np.ascontiguousarray(array)
    span = (len(array) - 1) * array.strides[0] + row.nbytes
    return np.lib.stride_tricks.as_strided(array[0].reshape(-1).view(np.uint8), (span,), (1,)), array.strides[0]


def _implied(format: str, pitches: list[int], rows: list[int]) -> list[int]:
    """Every plane's pitch, if only the first is known. `rows` are the bytes that the planes' rows need."""
    if len(pitches) != 1:
        return pitches
    chroma = ceil_div(pitches[0], 2) if len(rows) == 3 and format != "i444" else pitches[0]
    return pitches + [max(chroma, row) for row in rows[1:]]


def _check_rows(arrays: list[Array], shapes: Sequence[Shape], itemsize: int) -> None:
    """An array with its sides swapped has the right number of bytes. One that lists single pixels is just flat."""
    for number, (array, shape) in enumerate(zip(arrays, shapes)):
        pixel = math.prod(shape[2:]) * itemsize
        if array.ndim > 1 and array.size and pixel < array[0].nbytes < shape[1] * pixel:
            raise InputError(
                f"the rows of plane {number} are shorter than its width: it takes {shape[1] * pixel:,} bytes a row, "
                f"but the array of shape {list(array.shape)} has {array[0].nbytes:,}; are height and width swapped?"
            )


def _buffers(frame: Frame, format: str, arrays: list[Array], rows: list[int]) -> tuple[list[Array], list[int]]:
    """The bytes of each array, and the pitch of each plane."""
    if frame.pitches is not None:
        pitches = _implied(format, _numbers("pitches", frame.pitches, 1, limits.EXTENT), rows)
        return [_bytes(array, pitch, 0)[0] for array, pitch in zip(arrays, pitches)], pitches
    # In one array, planar chroma has two rows to each of the array's, so no pitch could step over a gap.
    least = [math.inf if len(rows) == 3 else max(rows)] if len(arrays) < len(rows) else rows
    found = [_bytes(array, None, row) for array, row in zip(arrays, least)]
    pitches = [max(own, row) for (_, own), row in zip(found, rows)]
    return [buffer for buffer, _ in found], _implied(format, pitches, rows)


def _whole_planes(frame: Frame, declared: str | None) -> tuple[Signature, list[Any]] | None:
    """The quick way for planes as decoders give them: one 2-D array each, or on a GPU. None for any other frame."""
    planes = frame.data
    if type(planes) is not tuple or len(planes) < 2 or frame.pitches is not None or frame.offsets is not None:
        return None
    if type(planes[0]) is CudaPlane:
        return _dense(frame, declared, _BYTE).signature._replace(place="cuda"), list(planes)
    if not all(type(plane) is np.ndarray and plane.dtype is _BYTE and plane.ndim == 2 for plane in planes):
        return None
    signature, _, shapes, row_bytes = _dense(frame, declared, _BYTE)
    parts = [
        plane[: shape[0], :row]
        for plane, shape, row in zip(planes, shapes, row_bytes)
        if len(plane) >= shape[0] and plane.strides[0] >= plane.shape[1] >= row and plane.strides[1] == 1
    ]
    return (signature, parts) if len(parts) == len(shapes) == len(planes) else None


def _any_planes(frame: Frame, declared: str | None, dense: bool) -> tuple[Signature, list[Array]]:
    separate = isinstance(frame.data, tuple | list)
    arrays = [_array(data) for data in (frame.data if separate else [frame.data])]
    signature, facts, shapes, rows = _dense(frame, declared, arrays[0].dtype if arrays else _BYTE)
    format, dtype = facts.format, signature.dtype
    if separate and len(arrays) != len(shapes):
        raise InputError(f"{format} has {len(shapes)} planes, but the frame has {len(arrays)}")
    for array in arrays[1:]:
        _depth(format, frame.bits, array.dtype)
    if format == "i444" and not separate and arrays[0].ndim == 3:
        if len(arrays[0]) != 3:
            raise InputError(f"an i444 frame's planes come first, as in (3, H, W), but got {list(arrays[0].shape)}")
        arrays = [arrays[0].reshape(3 * arrays[0].shape[1], arrays[0].shape[2])]
    if frame.pitches is None:
        _check_rows(arrays, shapes, dtype.itemsize)
    buffers, pitches = _buffers(frame, format, arrays, rows)
    offsets = _numbers("offsets", 0 if frame.offsets is None else frame.offsets, 0, limits.EXTENT)
    if len(offsets) == 1:
        for shape, pitch in zip(shapes[:-1], pitches):
            offsets.append(offsets[0] if separate else offsets[-1] + shape[0] * pitch)
    if not len(pitches) == len(offsets) == len(shapes):
        raise InputError(f"{format} has {len(shapes)} planes, so give that many pitches and offsets")
    planes = [
        _plane(number, buffers[number if separate else 0], shape, *place)
        for number, (shape, *place) in enumerate(zip(shapes, rows, pitches, offsets))
    ]
    # A lone row has no use for its pitch, which may be any size, and would otherwise reach the kernel's indices.
    pitches = [pitch if shape[0] > 1 else row for pitch, shape, row in zip(pitches, shapes, rows)]
    misaligned = any(number % dtype.itemsize for number in (*pitches, *offsets, buffers[0].ctypes.data))
    if dense or misaligned or len(arrays) > 1:
        return signature, planes
    end = max(
        offset + (shape[0] - 1) * pitch + row for offset, shape, pitch, row in zip(offsets, shapes, pitches, rows)
    )
    facts = facts._replace(
        offsets=tuple(offset // dtype.itemsize for offset in offsets),
        pitches=tuple(pitch // dtype.itemsize for pitch in pitches),
    )
    return Signature((end // dtype.itemsize,), dtype, None, "host", facts), [buffers[0][:end].view(dtype)]


def _clip(frames: Sequence[Frame], declared: str | None) -> tuple[Signature, list[Any]]:
    found = [_whole_planes(frame, declared) or _any_planes(frame, declared, True) for frame in frames]
    first = found[0][0]
    for number, (own, _) in enumerate(found):
        if own != first:
            ours, firsts = _summary(own), _summary(first)
            name = next(name for name in ours if ours[name] != firsts[name])
            raise InputError(f"frame {number} of the clip has the {name} {ours[name]}, but frame 0 has {firsts[name]}")
    return first._replace(shape=(len(found), *first.shape)), [part for _, parts in found for part in parts]


def _summary(signature: Signature) -> dict[str, Any]:
    """All in which two frames with no gaps may differ."""
    assert signature.frame is not None
    facts = signature.frame._asdict()
    memory = "cuda" if signature.place == "cuda" else "host"
    return {"dtype": signature.dtype, "memory": memory, **facts.pop("coding")._asdict(), **facts}


def unpack(frame: Frame, declared: str | None) -> tuple[Signature, list[Any]]:
    """Check a frame against its buffers. Gives its signature, and by that signature's place:

    "host": its bytes; "parts": its planes, to be laid end to end; "cuda": the same, as `CudaPlane`s.
    """
    if type(frame) is Frames:
        return _clip(frame.data, declared)
    return _whole_planes(frame, declared) or _any_planes(frame, declared, False)


def _plane(number: int, buffer: Array, shape: Shape, row: int, pitch: int, offset: int) -> Array:
    if pitch < row:
        raise InputError(f"plane {number} has a pitch of {pitch} bytes, but its rows take {row}")
    end = offset + (shape[0] - 1) * pitch + row
    if end > buffer.size:
        raise InputError(f"plane {number} ends at byte {end:,}, but its buffer has only {buffer.size:,}")
    return np.ndarray((shape[0], row), np.uint8, buffer, offset, (pitch, 1))
