"""What the picture presets must give, by OpenCV and Pillow, for the tests of examples and integrations."""

import platform

import cv2
import numpy as np
from PIL import Image

from tests.support import PHOTO

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# One level of 255 where OpenCV rounds another way.
LEVEL = 0 if platform.machine().lower() in ("x86_64", "amd64") else 1 / 255


def photo():
    return np.asarray(Image.open(PHOTO))


def normalized(rgb):
    return (rgb.astype(np.float32) * np.float32(1 / 255) - MEAN) / STD


def letterboxed(rgb):
    ratio = 640 / max(rgb.shape[:2])
    height, width = (round(side * ratio) for side in rgb.shape[:2])
    top, left = (640 - height) // 2, (640 - width) // 2
    canvas = np.full((640, 640, 3), 114, np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(rgb, (width, height))
    return canvas.transpose(2, 0, 1).astype(np.float32) * np.float32(1 / 255)


def imagenet(rgb):
    height, width = (int(256 * side / min(rgb.shape[:2])) for side in rgb.shape[:2])
    resized = np.asarray(Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR))
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    return normalized(resized[top : top + 224, left : left + 224]).transpose(2, 0, 1)
