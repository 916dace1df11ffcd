"""Pictures, camera buffers, and what OpenCV, Pillow, torch and plain numpy make of them."""

import functools

import cv2
import numpy as np
import PIL
import pytest
from PIL import Image

from benchmarks.peers import OPENCV_SLACK, PILLOW, pillow_in_two_passes
from clflow import Frame
from tests.support.common import PHOTO, noise, pipeline

FILTERS = ("nearest", "linear", "cubic", "area")
YUV8 = ("nv12", "nv21", "i420", "yv12", "yuyv", "uyvy")
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
PILLOW_13 = int(PIL.__version__.split(".")[0]) >= 13
# What makes a random stage blend as the Pillow that is installed does.
BLENDS = {"pillow": "13.1" if Image.blend(*(Image.new("L", (1, 1), n) for n in (0, 1)), 0.75).getbbox() else "13.0"}

_OPENCV = dict(zip(FILTERS, (cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)))
_TORCH = {"linear": "bilinear", "cubic": "bicubic", "nearest_exact": "nearest-exact"}
# Every way in which torch resizes, as fields of the stage.
TORCH_METHODS = [
    *({"filter": filter} for filter in ("nearest", "nearest_exact", "lanczos")),
    *(
        {"filter": filter, **options}
        for filter in ("linear", "cubic")
        for options in ({}, {"antialias": False}, {"antialias": False, "align_corners": True}, {"align_corners": True})
    ),
]

# A 2x4 NV12 frame of black, white, grey and red.
F = np.array([[16, 235, 81, 81], [126, 126, 81, 81], [128, 128, 90, 240]], np.uint8)
F_RGB = np.array([[[0] * 3, [255] * 3, *[[254, 0, 0]] * 2], [[128] * 3, [128] * 3, *[[254, 0, 0]] * 2]], np.uint8)


@functools.cache
def _cat():
    return np.asarray(Image.open(PHOTO).convert("RGB"))


def photo(height=300, width=451):
    """The middle of the photo, mirrored outwards if more is asked for than it has."""
    cat = _cat()
    cat = np.pad(cat, [(0, max(height - 300, 0)), (0, max(width - 451, 0)), (0, 0)], "symmetric")
    top, left = (cat.shape[0] - height) // 2, (cat.shape[1] - width) // 2
    return cat[top : top + height, left : left + width].copy()


def centres(height, width):
    """Each pixel holds the x and y of its own centre, so a resampled copy shows where it was read."""
    return np.ascontiguousarray(np.indices((height, width))[::-1].transpose(1, 2, 0) + 0.5, np.float32)


def difference(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return float(np.abs(actual.astype(np.float64) - expected).max(initial=0))


def assert_close(actual, expected, within=0, note=""):
    assert difference(actual, expected) <= within, note


def opencv_slack(filter):
    """Enough for `crop_resize` too, whose `area` is not exact."""
    return 1 if filter in ("cubic", "area") else OPENCV_SLACK


def opencv_resize(picture, height, width, filter="linear"):
    if picture.dtype == np.float16:
        return opencv_resize(picture.astype(np.float32), height, width, filter).astype(np.float16)
    # Some builds hand wider types to Intel's IPP, whose arithmetic is not OpenCV's own.
    used = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(used and picture.dtype == np.uint8)
    try:
        resized = cv2.resize(picture, (width, height), interpolation=_OPENCV[filter])
    finally:
        cv2.ipp.setUseIPP(used)
    return resized.reshape(height, width, *picture.shape[2:])


def pillow_resize(picture, height, width, filter="linear"):
    if picture.dtype == np.float16:
        return pillow_resize(picture.astype(np.float32), height, width, filter).astype(np.float16)
    if picture.ndim == 3 and (picture.dtype, picture.shape[2]) != (np.uint8, 3):
        return np.stack([pillow_resize(plane, height, width, filter) for plane in picture.transpose(2, 0, 1)], 2)
    image = Image.fromarray(np.ascontiguousarray(picture))
    if PILLOW_13:
        return np.asarray(image.resize((width, height), PILLOW[filter]))
    return np.asarray(pillow_in_two_passes(image, height, width, filter))


def pillow12_resize(picture, height, width, filter="linear"):
    image = Image.fromarray(picture)
    if PIL.__version__.startswith("12."):
        return np.asarray(image.resize((width, height), PILLOW[filter]))
    return np.asarray(pillow_in_two_passes(image, height, width, filter, 12))


def torch_has_lanczos():
    """2.14 has, and 2.11 has not."""
    import torch

    return "lanczos" in torch.nn.functional.interpolate.__doc__


def torch_resize(picture, height, width, filter="linear", antialias=True, align_corners=False):
    """On the CPU, from HWC. As in torchvision, float16 goes through float32."""
    import torch

    if filter == "lanczos" and not torch_has_lanczos():
        pytest.skip(f"torch {torch.__version__} has no lanczos to compare with")
    options = {} if filter.startswith("nearest") else {"antialias": antialias, "align_corners": align_corners}
    # Each channel is a picture of its own, since torch fails an assertion on some tiny ones of several channels.
    planes = torch.tensor(picture.transpose(2, 0, 1).copy())[:, None]
    planes = planes.float() if picture.dtype == np.float16 else planes
    resize = functools.partial(torch.nn.functional.interpolate, mode=_TORCH.get(filter, filter), **options)
    if width == 1 and options.get("antialias") and planes.is_floating_point():
        # It gives every row of a lone column of floats the first row's value, but not of two.
        resized = resize(resize(planes, (len(picture), 1)).repeat(1, 1, 1, 2), (height, 2))[..., :1]
    else:
        resized = resize(planes, (height, width))
    return resized[:, 0].permute(1, 2, 0).numpy().astype(picture.dtype)


RESIZE = {"opencv": opencv_resize, "pillow": pillow_resize}


def resizing(height, width, filter="linear", convention="opencv", **spec):
    stage = {"op": "resize", "height": height, "width": width, "filter": filter, "convention": convention}
    return pipeline([stage], x=spec or {"layout": "HWC"})


def resizing_with(height, width, **fields):
    return pipeline([{"op": "resize", "height": height, "width": width, **fields}], x={"layout": "HWC"})


def converting(format, to="rgb", **fields):
    return pipeline([{"op": "convert_color", "to": to, **fields}], x={"format": format})


def cropping(height, width, filter="linear", **spec):
    stage = {"op": "crop_resize", "input": "x", "boxes": "boxes", "height": height, "width": width, "filter": filter}
    return pipeline([stage], x=spec or {"format": "rgb"}, boxes={})


def letterboxed(picture, height=640, width=640, fill=114):
    ratio = min(height / picture.shape[0], width / picture.shape[1])
    rows, columns = (max(1, round(side * ratio)) for side in picture.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    margins = top, height - rows - top, left, width - columns - left
    return cv2.copyMakeBorder(opencv_resize(picture, rows, columns), *margins, cv2.BORDER_CONSTANT, value=[fill] * 3)


def as_tensor(picture, mean=0.0, std=1.0):
    """NCHW float32, by torchvision's arithmetic."""
    values = (picture.astype(np.float32) / 255 - np.float32(mean)) / np.float32(std)
    return values.transpose(2, 0, 1)[None]


def classifier_crop(picture, side, filter):
    """Resize the shorter side, and keep the middle 224x224."""
    height, width = (int(side * each / min(picture.shape[:2])) for each in picture.shape[:2])
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    return pillow_resize(picture, height, width, filter)[top : top + 224, left : left + 224]


def classifier_input(picture, side, filter, statistics):
    return as_tensor(classifier_crop(picture, side, filter), *statistics)


def samples(format, height, width, seed=0):
    """Random Y, U and V planes."""
    chroma = (height if format in ("yuyv", "uyvy") else (height + 1) // 2, (width + 1) // 2)
    dtype = "uint16" if format == "p010" else "uint8"
    return [noise(shape, dtype, seed * 3 + k) for k, shape in enumerate([(height, width), chroma, chroma])]


def planes(format, y, u, v):
    """The samples as the format stores them: a two-dimensional array for each plane."""
    if format in ("yuyv", "uyvy"):
        y = np.pad(y, [(0, 0), (0, y.shape[1] % 2)])
        even, odd = y[:, ::2], y[:, 1::2]
        return [np.stack([even, u, odd, v] if format == "yuyv" else [u, even, v, odd], 2).reshape(len(y), -1)]
    chroma = [v, u] if format in ("nv21", "yv12") else [u, v]
    return [y, *chroma] if format in ("i420", "yv12") else [y, np.stack(chroma, 2).reshape(len(u), -1)]


def plain_array(format, y, u, v):
    """A frame with even sides, in the shape that OpenCV uses."""
    flat = np.concatenate([plane.ravel() for plane in planes(format, y, u, v)])
    return flat.reshape((*y.shape, 2) if format in ("yuyv", "uyvy") else (-1, y.shape[1]))


def padded_frame(format, y, u, v, gaps=(6, 10, 2), leads=(4, 18, 8)):
    """A Frame with junk before each plane and between its rows, in a buffer that ends with the last sample."""
    data, pitches, offsets = bytearray(), [], []
    for plane, gap, lead in zip(planes(format, y, u, v), gaps, leads):
        data += b"\xaa" * lead
        offsets.append(len(data))
        pitches.append(plane[0].nbytes + gap)
        data += (b"\xaa" * gap).join(row.tobytes() for row in plane)
    return Frame(bytes(data), height=y.shape[0], width=y.shape[1], pitches=pitches, offsets=offsets, format=format)


def opencv_rgb(format, y, u, v, to="rgb"):
    """OpenCV takes only even sides, so an odd frame is extended and then cut back."""
    height, width = y.shape
    y = np.pad(y, [(0, 0 if format in ("yuyv", "uyvy") else height % 2), (0, width % 2)])
    code = getattr(cv2, f"COLOR_YUV2{to.upper()}_{format.upper()}")
    return np.atleast_3d(cv2.cvtColor(plain_array(format, y, u, v), code))[:height, :width]


def textbook_rgb(y, u, v, matrix="bt601", range="limited"):
    """The standards' equations in float64, rounded once. 16-bit samples hold their 10 bits at the top."""
    dtype, step = y.dtype, 4 if y.dtype == np.uint16 else 1
    y, u, v = ((plane >> 6 if step == 4 else plane).astype(np.float64) for plane in (y, u, v))
    u, v = (np.repeat(np.repeat(c, 1 + (len(c) < len(y)), 0), 2, 1)[: len(y), : y.shape[1]] for c in (u, v))
    if range == "limited":
        y, span = np.maximum(y - 16 * step, 0) / (219 * step), 224 * step
    else:
        y, span = y / (256 * step - 1), 256 * step - 1
    kr, kb = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}[matrix]
    red, blue = y + 2 * (1 - kr) * (v - 128 * step) / span, y + 2 * (1 - kb) * (u - 128 * step) / span
    green = (y - kr * red - kb * blue) / (1 - kr - kb)
    return np.rint(np.stack([red, green, blue], 2).clip(0, 1) * np.iinfo(dtype).max).astype(dtype)


def nv12_photo(height, width):
    i420 = cv2.cvtColor(photo(height, width), cv2.COLOR_RGB2YUV_I420)
    return plain_array("nv12", i420[:height], *i420[height:].reshape(2, height // 2, -1))
