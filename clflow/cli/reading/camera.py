"""Makes of a picture the frame that a camera would give, so that a YUV pipeline can be tried on a photo."""

from __future__ import annotations

import numpy as np

from clflow.frame import Frame
from clflow.ir.frame_formats import BAYER_FORMATS
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline
from clflow.sources import pictures
from clflow.sources.file_bytes import FileBytes
from clflow.stages import ConvertColor
from clflow.stages.encoding import LUMA


def _as_mosaic(rgb: Array, format: str) -> Frame:
    mosaic = np.empty(rgb.shape[:2], rgb.dtype)
    for site, colour in enumerate(format.removeprefix("bayer_")):
        mosaic[site // 2 :: 2, site % 2 :: 2] = rgb[site // 2 :: 2, site % 2 :: 2, "rgb".index(colour)]
    return Frame(mosaic, height=len(mosaic), width=mosaic.shape[1], format=format)


def _as_yuv(rgb: Array, format: str, matrix: str, range: str) -> Frame:
    """What a camera would have made of the picture. Chroma is the mean of the pixels that share it."""
    (height, width, _), (red, blue) = rgb.shape, LUMA[matrix]
    packed, deep = format in ("yuyv", "uyvy"), format == "p010"
    down, across = (1, 1) if format == "i444" else (1, 2) if packed or format in ("i422", "nv16") else (2, 2)
    rgb = np.pad(rgb, [(0, height % down), (0, width % across), (0, 0)], "edge")
    unit = rgb.astype(np.float32) / np.iinfo(rgb.dtype).max
    weights = np.array([red, 1 - red - blue, blue], np.float32)
    shared = unit.reshape(-1, down, unit.shape[1] // across, across, 3).mean(axis=(1, 3))
    chroma = (shared[..., [2, 0]] - (shared @ weights)[..., None]) / [2 - 2 * blue, 2 - 2 * red]
    step, top = (4, 1023) if deep else (1, 255)
    black, luma_span, chroma_span = (0, top, top) if range == "full" else (16 * step, 219 * step, 224 * step)
    y, uv = (
        (np.rint(values).clip(0, top) * (64 if deep else 1)).astype("uint16" if deep else "uint8")
        for values in (unit @ weights * luma_span + black, chroma * chroma_span + 128 * step)
    )
    planes: tuple[Array, ...] = (y, uv)
    if packed:
        pairs = (y, uv.reshape(y.shape))
        planes = (np.stack(pairs if format == "yuyv" else pairs[::-1], axis=2),)
    elif format == "i444":
        planes = (y, uv[..., 0], uv[..., 1])
    elif not deep:
        # Any 8-bit YUV input takes these frames.
        format = "nv12" if down == 2 else "nv16"
    return Frame(planes, height=height, width=width, format=format, matrix=matrix, range=range)


def pinned(pipeline: Pipeline) -> tuple[str, str]:
    """The matrix and the range that the pipeline will decode with, whatever the frame says, or else the defaults."""
    stages = [stage for stage in pipeline.stages if isinstance(stage, ConvertColor)]
    matrix = next((stage.matrix for stage in stages if stage.matrix != "auto"), "bt601")
    return matrix, next((stage.range for stage in stages if stage.range != "auto"), "limited")


def photographed(picture: bytes | FileBytes, pipeline: Pipeline, name: str) -> Frame:
    """An encoded picture, as the YUV input `name` takes it."""
    spec = pipeline.inputs[name]
    dtype = spec.dtype or spec.default_dtype().name
    rgb = pictures.image(picture, "rgb", None if spec.opaque_files else spec.background, dtype=dtype)
    if spec.format in BAYER_FORMATS:
        return _as_mosaic(rgb, str(spec.format))
    return _as_yuv(rgb, str(spec.format), *pinned(pipeline))
