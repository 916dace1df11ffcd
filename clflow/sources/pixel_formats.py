"""FFmpeg's pixel formats and colour tags: those that kernels read, and the conversion of the others on the CPU."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from clflow.errors import InputError
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS
from clflow.ir.tensor import Array

if TYPE_CHECKING:
    import av

_DEPTHS = (9, 10, 12, 14, 16)
# Those whose samples take two bytes, with their format here and the bits in use.
_DEEP = {
    **{f"yuv{kind}p{bits}le": (f"i{kind}", bits) for kind in (420, 422, 444) for bits in _DEPTHS},
    **{f"gray{bits}le": ("gray", bits) for bits in _DEPTHS},
    **{f"p0{bits}le": ("p010", bits) for bits in (10, 12, 16)},
}
# The pixel formats that a kernel reads as they are. The "j" means full range.
PIXEL_FORMATS = {
    **{f"yuv{range}{kind}p": f"i{kind}" for kind in (420, 422, 444) for range in ("", "j")},
    **{name: name for name in ("nv12", "nv21", "nv16", "rgba", "bgra", "gray")},
    **{name: name[:4] for name in ("yuyv422", "uyvy422", "rgba64le", "bgra64le")},
    **{name: name[:3] for name in ("rgb24", "bgr24", "rgb48le", "bgr48le")},
    **{format + depth: format for format in BAYER_FORMATS for depth in ("8", "16le", "16be")},
    **{name: format for name, (format, _) in _DEEP.items()},
}
# By the matrix codes of H.273, which FFmpeg uses. Codes 0, 2 and 3 say nothing about a YUV frame.
_MATRICES = {0: None, 1: "bt709", 2: None, 3: None, 5: "bt601", 6: "bt601", 9: "bt2020"}
_CODES = {matrix: code for code, matrix in _MATRICES.items() if matrix}
# FCC and SMPTE 240M, which FFmpeg's scaler knows and no kernel does, and what it turns each into.
SCALER_MATRICES = {4: "bt601", 7: "bt709"}
TRANSFERS = {16: "pq", 18: "hlg"}
_LIMITED, _FULL = 1, 2
_RANGES = {_LIMITED: "limited", _FULL: "full"}
# The scaler's flags for bilinear chroma, rounded properly. By default it truncates, which darkens by about 2.
_EXACT_SCALING = 0x2 | 0x2000 | 0x40000
_FLOATS = re.compile(r"f(16|32)(le|be)$")


def sample_bits(name: str) -> int | None:
    """A `Frame`'s `bits` for one of `PIXEL_FORMATS`."""
    return _DEEP[name][1] if name in _DEEP else None


def sample_dtype(name: str) -> np.dtype[Any]:
    """What the planes of one of `PIXEL_FORMATS` hold."""
    return np.dtype({"le": "<u2", "be": ">u2"}.get(name[-2:], "u1"))


def is_yuv(name: str) -> bool:
    """Whether one of `PIXEL_FORMATS` has a matrix and a range."""
    return PIXEL_FORMATS[name] in YUV_FORMATS and PIXEL_FORMATS[name] not in BAYER_FORMATS


def tagged_matrix(frame: av.VideoFrame) -> str | None:
    if frame.colorspace not in _MATRICES:
        raise InputError(
            f"the video's colour matrix (code {frame.colorspace}) is none of bt601, bt709 and bt2020; "
            "name the nearest with matrix= or --matrix"
        )
    return _MATRICES[frame.colorspace]


def tagged_range(frame: av.VideoFrame, name: str) -> str | None:
    return "full" if name.startswith("yuvj") else _RANGES.get(frame.color_range)


def rows(plane: Any) -> Array:
    """A view of a plane's bytes, padding included. The last row's padding may not exist, so it must not be read."""
    pitch = abs(plane.line_size)
    if plane.buffer_size == plane.height * pitch:
        found = np.ndarray((plane.height, pitch), np.uint8, plane)
    else:
        found = as_strided(np.frombuffer(plane, np.uint8), (plane.height, pitch), (pitch, 1), writeable=False)
    # The buffer starts at the lowest address, also where the rows run down through memory.
    return found if plane.line_size > 0 else found[::-1]


def float_pixels(frame: av.VideoFrame) -> Array | None:
    """Grey, RGB or RGBA as (H, W, C) float32, if the frame holds floats. FFmpeg's scaler would clip those."""
    if not (found := _FLOATS.search(frame.format.name)):
        return None
    dtype, count = f"{'<' if found[2] == 'le' else '>'}f{int(found[1]) // 8}", len(frame.format.components)
    shape = frame.height, frame.width, count // len(frame.planes)
    pixels = np.dstack([rows(plane).view(dtype)[:, : shape[1] * shape[2]].reshape(shape) for plane in frame.planes])
    order = [0, 0, 0, 1] if count == 2 else ([2, 0, 1, 3] if len(frame.planes) > 1 else [0, 1, 2, 3])[:count]
    return np.ascontiguousarray(pixels[..., order], np.float32)


@cache
def nearest_readable(name: str) -> str:
    """The one of `PIXEL_FORMATS` that holds all of a format's depth, colour and alpha."""
    import av

    if name in PIXEL_FORMATS:
        return name
    format = av.VideoFormat(name, 4, 4)
    parts = format.components
    bits = next((bits for bits in (8, *_DEPTHS) if all(part.bits <= bits for part in parts)), 16)
    if format.has_palette or any(part.is_alpha for part in parts):
        return "rgba" if bits == 8 else "rgba64le"
    if format.is_rgb or name.startswith("xyz"):
        return "rgb24" if bits == 8 else "rgb48le"
    kind = {(2, 2): 420, (4, 2): 422}.get((parts[-1].height, parts[-1].width), 444)
    return ("gray" if len(parts) == 1 else f"yuv{kind}p") + f"{bits}le" * (bits > 8)


def converted(
    frame: av.VideoFrame, name: str, matrix: str | None, range: str | None, exact: bool
) -> tuple[av.VideoFrame, str | None, str | None]:
    """The frame in one of `PIXEL_FORMATS`, by FFmpeg's scaler, and the matrix and the range that it then has."""
    own = frame.format
    if PIXEL_FORMATS[name] in BAYER_FORMATS:
        raise InputError(f"the video's pixel format is {own.name}, and nothing can be converted to {name}")
    remixed = None if matrix else SCALER_MATRICES.get(frame.colorspace)
    if own.is_rgb or own.has_palette:
        matrix, range, full = "bt601", "limited", True
    else:
        matrix, range = matrix or remixed or tagged_matrix(frame) or "bt601", range or tagged_range(frame, own.name)
        full = range == "full"
    if not is_yuv(name) or name.startswith("yuvj"):
        range = "full"
    # The scaler goes by the frame's tag, and not every release of PyAV passes on a `src_colorspace` of BT.2020.
    tagged, frame.colorspace = frame.colorspace, frame.colorspace if remixed else _CODES[matrix]
    try:
        scaled = frame.reformat(
            format=name,
            interpolation=_EXACT_SCALING if exact else None,
            dst_colorspace={"bt601": "itu601", "bt709": "itu709"}.get(matrix),
            src_color_range=_FULL if full else _LIMITED,
            dst_color_range=_FULL if range == "full" else _LIMITED,
        )
    except OSError as error:
        raise InputError(f"FFmpeg cannot convert the pixel format {own.name} to {name}: {error.strerror}") from None
    finally:
        frame.colorspace = tagged
    return scaled, matrix, range
