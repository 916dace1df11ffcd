"""The same jobs in OpenCV and Pillow, each written for speed."""

import platform

import cv2
import numpy as np
from PIL import Image

from benchmarks.harness import peer

# OpenCV's Arm code rounds otherwise than its x86 code, which is what clflow matches.
OPENCV_SLACK = 0 if platform.machine().lower() in ("x86_64", "amd64") else 1
PILLOW = {"nearest": Image.NEAREST, "linear": Image.BILINEAR, "cubic": Image.BICUBIC, "area": Image.BOX}
PILLOW |= {"lanczos": Image.LANCZOS, "hamming": Image.HAMMING}
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_UNITS = np.arange(256, dtype="float32") * np.float32(1 / 255)
_UNIT_HALVES = _UNITS.astype("float16").view("uint16")


def letterbox_fit(height, width):
    """The picture's size in a letterbox of 640x640, and the margins above, below, left and right of it."""
    ratio = min(640 / height, 640 / width)
    rows, columns = round(height * ratio), round(width * ratio)
    top, left = (640 - rows) // 2, (640 - columns) // 2
    return (rows, columns), (top, 640 - rows - top, left, 640 - columns - left)


def _letterboxed(rgb):
    size, margins = letterbox_fit(*rgb.shape[:2])
    return cv2.copyMakeBorder(cv2.resize(rgb, size[::-1]), *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)


def _by_table(rgb, table):
    """Scaling and rounding as one table look-up per plane, which is OpenCV's quickest way."""
    tensor = np.empty((1, 3, 640, 640), table.dtype)
    for plane, target in zip(cv2.split(_letterboxed(rgb)), tensor[0]):
        cv2.LUT(plane, table, target)
    return tensor


def opencv_letterbox(rgb):
    return _by_table(rgb, _UNITS)


def opencv_letterbox_blob(rgb):
    """The usual way to write it."""
    return cv2.dnn.blobFromImage(_letterboxed(rgb), 1 / 255)


def opencv_camera(frame):
    return _by_table(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), _UNIT_HALVES).view("float16")


def opencv_camera_blob(frame):
    blob, torch = opencv_letterbox_blob(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)), peer("torch")
    return torch.from_numpy(blob).half().numpy() if torch else blob.astype("float16")


def normalized(image):
    planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), "float32")
    planes /= 255
    planes -= MEAN[:, None, None]
    planes /= STD[:, None, None]
    return planes[None]


def pillow_in_two_passes(image, height, width, filter, version=13):
    """That version's order of passes, spelled out, so that any Pillow gives its result."""
    shrinks_by = image.height - height
    much = shrinks_by > 2 * (image.width - width) if version == 13 else image.height > 100 * image.width
    vertical_first = shrinks_by > 0 and much
    halfway = image.resize((image.width, height) if vertical_first else (width, image.height), PILLOW[filter])
    return halfway.resize((width, height), PILLOW[filter])


def _pillow_resize(image, height, width, filter):
    return image.resize((width, height), PILLOW[filter])


def pillow_imagenet(rgb, resize=_pillow_resize):
    height, width = rgb.shape[:2]
    rows, columns = (256, int(256 * width / height)) if height <= width else (int(256 * height / width), 256)
    top, left = round((rows - 224) / 2), round((columns - 224) / 2)
    small = resize(Image.fromarray(rgb), rows, columns, "linear")
    return normalized(small.crop((left, top, left + 224, top + 224)))


def detr_size(height, width):
    """The shorter side goes to 800, or less if the longer would pass 1,333, with transformers' roundings."""
    shorter, longer = sorted((height, width))
    exact = 1333 * shorter / longer if longer / shorter * 800 > 1333 else 800
    sides = (shorter, longer) if round(exact) == shorter else (round(exact), int(exact * longer / shorter))
    return sides if height <= width else sides[::-1]


def pillow_detr(rgb, resize=_pillow_resize):
    return normalized(resize(Image.fromarray(rgb), *detr_size(*rgb.shape[:2]), "linear"))
