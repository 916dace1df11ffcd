"""The same jobs in other libraries, each written for speed."""

import functools

import cv2
import numpy as np
from PIL import Image

from benchmarks.harness import peer

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_UNIT_HALVES = (np.arange(256, dtype="float32") * np.float32(1 / 255)).astype("float16")
torch = peer("torch")


def _fit(height, width):
    ratio = min(640 / height, 640 / width)
    return round(height * ratio), round(width * ratio)


def _opencv_letterbox(frame):
    rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    height, width = _fit(*rgb.shape[:2])
    top, left = (640 - height) // 2, (640 - width) // 2
    small = cv2.resize(rgb, (width, height))
    return cv2.copyMakeBorder(
        small, top, 640 - height - top, left, 640 - width - left, cv2.BORDER_CONSTANT, value=(114,) * 3
    )


def opencv_camera(frame):
    """Scaling and rounding to float16 as one table look-up per plane, which is OpenCV's quickest way."""
    tensor = np.empty((1, 3, 640, 640), "uint16")
    for plane, target in zip(cv2.split(_opencv_letterbox(frame)), tensor[0]):
        cv2.LUT(plane, _UNIT_HALVES.view("uint16"), target)
    return tensor.view("float16")


def opencv_camera_blob(frame):
    """The usual way to write it."""
    blob = cv2.dnn.blobFromImage(_opencv_letterbox(frame), 1 / 255)
    return torch.from_numpy(blob).half().numpy() if torch else blob.astype("float16")


def torch_camera(frames):
    """(N, H * 3 / 2, W) NV12 in float arithmetic, so it is close to OpenCV's values but not equal."""
    count, height, width = frames.shape[0], frames.shape[1] * 2 // 3, frames.shape[2]
    y = (frames[:, :height].float() - 16).clamp(min=0) * 1.164
    chroma = frames[:, height:].reshape(count, height // 2, 1, width // 2, 1, 2).float() - 128
    u, v = chroma.expand(-1, -1, 2, -1, 2, -1).reshape(count, height, width, 2).unbind(-1)
    rgb = torch.stack([y + 1.596 * v, y - 0.813 * v - 0.391 * u, y + 2.018 * u], 1).clamp(0, 255)
    rows, columns = _fit(height, width)
    top, left = (640 - rows) // 2, (640 - columns) // 2
    small = torch.nn.functional.interpolate(rgb, (rows, columns), mode="bilinear")
    return (torch.nn.functional.pad(small, (left, 640 - columns - left, top, 640 - rows - top), value=114) / 255).half()


def pillow_imagenet(rgb):
    height, width = rgb.shape[:2]
    rows, columns = (256, int(256 * width / height)) if height <= width else (int(256 * height / width), 256)
    top, left = round((rows - 224) / 2), round((columns - 224) / 2)
    small = Image.fromarray(rgb).resize((columns, rows), Image.BILINEAR).crop((left, top, left + 224, top + 224))
    planes = np.ascontiguousarray(np.asarray(small).transpose(2, 0, 1), "float32")
    return ((planes / 255 - MEAN[:, None, None]) / STD[:, None, None])[None]


@functools.cache
def torchvision_imagenet():
    """On uint8 in channels-last order, which is its fastest path on a CPU; None if it is not installed."""
    v2 = peer("torchvision.transforms.v2")
    steps = v2 and [v2.Resize(256, antialias=True), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True)]
    return v2 and v2.Compose([*steps, v2.Normalize(MEAN.tolist(), STD.tolist())])
