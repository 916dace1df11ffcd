"""The JPEGs of the soak, whole and damaged, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image, ImageOps

import clflow
from benchmarks.harness import PHOTO, jpeg_files
from benchmarks.peers import pillow_in_two_passes

SIDE = 16
_PICTURE, _SIZE = {"image": {"format": "rgb", "dtype": "uint8"}}, {"height": SIDE, "width": SIDE}
SHRINK = clflow.Pipeline.load(
    {"inputs": _PICTURE, "stages": [{"op": "resize", **_SIZE, "filter": "linear", "convention": "pillow"}]}
)
CROP_AND_FLIP = clflow.Pipeline.load(
    {
        "inputs": _PICTURE,
        "stages": [{"op": "random_resized_crop", **_SIZE, "scale": [0.3, 1]}, {"op": "flip", "axes": ["W"], "p": 0.5}],
    }
)


def _file(rng, number):
    """Of every 16, one is progressive, one is cut short, one has lost part of its scan, and one is no picture."""
    exif, kind = Image.Exif(), number % 16
    exif[0x0112] = int(rng.integers(1, 9))
    source, (width, height) = Image.open(PHOTO), rng.integers(48, 96, 2).tolist()
    left, top = rng.integers(200, size=2).tolist()
    image = source.crop((left, top, left + width, top + height)).convert("L" if kind == 4 else "RGB")
    options = {"subsampling": number % 3, "optimize": number % 2 == 0, "progressive": kind == 5}
    data = jpeg_files.encoded(
        image, int(rng.integers(75, 96)), **options, **({"exif": exif} if number % 5 == 0 else {})
    )
    return {6: data[:-100], 7: data[:-100] + data[-2:], 8: rng.bytes(100)}.get(kind, data)


def _opened(data):
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except OSError:
        return None


def _shrunk(image):
    return np.asarray(pillow_in_two_passes(image, SIDE, SIDE, "linear"))


class Pictures:
    """The same files as bytes and as paths. `images` has None for one that Pillow refuses."""

    def __init__(self, folder, count=96):
        rng = np.random.default_rng(0)
        self.files = [_file(rng, number) for number in range(count)]
        self.paths = [folder / f"{number}.jpg" for number in range(count)]
        for path, data in zip(self.paths, self.files):
            path.write_bytes(data)
        self.images = [*map(_opened, self.files)]
        self.shrunk = [image and _shrunk(image) for image in self.images]

    def are_skipped_rightly(self, numbers, kept, errors):
        """`numbers` are the files of some places in a list or a data set, by place."""
        good = [place for place, number in numbers.items() if self.images[number]]
        return good == kept and errors.keys() == numbers.keys() - good

    def cropped_and_flipped(self, number, draws, row):
        box, flip = ({name: int(column[row]) for name, column in stage.items()} for stage in draws.values())
        left, top = box["left"], box["top"]
        pixels = _shrunk(self.images[number].crop((left, top, left + box["width"], top + box["height"])))
        return pixels[:, ::-1] if flip["applied"] else pixels
