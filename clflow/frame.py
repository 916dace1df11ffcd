"""Camera buffers, described plane by plane."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from clflow import limits
from clflow.errors import InputError
from clflow.fields import word
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, FrameFacts, plane_shapes
from clflow.ir.signature import Signature
from clflow.ir.tensor import COLORS, Array, Shape, ceil_div

MATRICES = ("bt601", "bt709", "bt2020")
RANGES = ("limited", "full")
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

    `format` is by default the input's. An RGB, BGR or grey input takes any, and converts it on the device; a YUV
    input takes those of its bit depth, and a Bayer input any pattern. `matrix` ("bt601", "bt709", "bt2020") and `range`
    ("limited", "full") are used for that, and by `convert_color` where it says "auto". A Bayer frame has 16 bits if
    `data` is an array of uint16, and else 8.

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


def _numbers(field: str, given: Any, low: int, high: int) -> list[int]:
    try:
        found = [operator.index(number) for number in (given if np.ndim(given) else [given])]
    except (TypeError, ValueError):
        raise InputError(f"the frame's {field} must be whole numbers, not {given!r}") from None
    if not all(low <= number <= high for number in found):
        raise InputError(f"the frame's {field} must be from {low} to {high:,}, not {given!r}")
    return found


def _format(frame: Frame, declared: str | None) -> str:
    own = _choice("frame's format", frame.format, (*YUV_FORMATS, *COLORS))
    format = own or declared
    if format is None:
        raise InputError("neither the frame nor the input has a `format`")
    kinds = set(YUV_FORMATS) - {"p010", *BAYER_FORMATS}, set(BAYER_FORMATS)
    swappable = any({own, declared} <= kind for kind in kinds)
    if own and declared in YUV_FORMATS and own != declared and not swappable:
        raise InputError(f"the frame is {own}, but the input takes {declared}")
    return format


def _array(data: Any) -> Array:
    try:
        has_array = hasattr(data, "__array__") or hasattr(data, "__array_interface__")
        array = np.asarray(data if has_array else memoryview(data))
    except (TypeError, ValueError, RuntimeError, BufferError):
        raise InputError(f"a frame's data must be an array or a buffer, not {type(data).__name__}") from None
    if array.dtype.kind not in "uiSV" or array.dtype.hasobject:
        raise InputError(f"a frame's data must be raw bytes or integers, not {array.dtype}")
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


def unpack(frame: Frame, declared: str | None) -> tuple[Signature, list[Array]]:
    """Check a frame against its buffers. Gives its signature, and its bytes or, to be laid end to end, its planes."""
    format, colours = _format(frame, declared), matrix_and_range(frame.matrix, frame.range)
    height, width = (_numbers(side, [getattr(frame, side)], 1, limits.IMAGE_SIDE)[0] for side in ("height", "width"))
    (orientation,) = _numbers("orientation", [frame.orientation], 1, len(ORIENTATIONS))
    shapes = frame_planes(format, height, width)
    separate = isinstance(frame.data, tuple | list)
    arrays = [_array(data) for data in (frame.data if separate else [frame.data])]
    if separate and len(arrays) != len(shapes):
        raise InputError(f"{format} has {len(shapes)} planes, but the frame has {len(arrays)}")
    if format == "i444" and not separate and arrays[0].ndim == 3:
        if len(arrays[0]) != 3:
            raise InputError(f"an i444 frame's planes come first, as in (3, H, W), but got {list(arrays[0].shape)}")
        arrays = [arrays[0].reshape(3 * arrays[0].shape[1], arrays[0].shape[2])]
    dtypes = sample_dtypes(format)
    dtype = np.dtype(arrays[0].dtype.name if arrays[0].dtype.name in dtypes else dtypes[0])
    for array in arrays:
        if array.itemsize > dtype.itemsize and array.dtype.kind in "ui":
            raise InputError(f"a {format} frame holds {' or '.join(dtypes)}, not {array.dtype}")
    rows = [math.prod(shape[1:]) * dtype.itemsize for shape in shapes]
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
    repack = len(arrays) > 1 or any(number % dtype.itemsize for number in (*pitches, *offsets, buffers[0].ctypes.data))
    if repack:
        pitches, offsets = rows, [sum(plane.size for plane in planes[:k]) for k in range(len(planes))]
    end = max(
        offset + (shape[0] - 1) * pitch + row for offset, shape, pitch, row in zip(offsets, shapes, pitches, rows)
    )
    in_elements = (tuple(number // dtype.itemsize for number in numbers) for numbers in (offsets, pitches))
    facts = FrameFacts(format, height, width, next(in_elements), next(in_elements), *colours, orientation)
    signature = Signature((end // dtype.itemsize,), dtype, None, "parts" if repack else "host", facts)
    return signature, planes if repack else [buffers[0][:end].view(dtype)]


def _plane(number: int, buffer: Array, shape: Shape, row: int, pitch: int, offset: int) -> Array:
    if pitch < row:
        raise InputError(f"plane {number} has a pitch of {pitch} bytes, but its rows take {row}")
    end = offset + (shape[0] - 1) * pitch + row
    if end > buffer.size:
        raise InputError(f"plane {number} ends at byte {end:,}, but its buffer has only {buffer.size:,}")
    return np.ndarray((shape[0], row), np.uint8, buffer, offset, (pitch, 1))
