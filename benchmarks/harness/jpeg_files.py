"""JPEGs as people have them: photographs, pages of text and screenshots."""

import functools
import io
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.harness import PHOTO, peer

# The photographs that these libraries install, by their folder within the package.
_BUNDLED = {
    "skimage": ("data", ["astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]),
    "sklearn": ("datasets/images", ["china.jpg", "flower.jpg"]),
}


@functools.cache
def photographs():
    paths = [PHOTO]
    for package, (folder, names) in _BUNDLED.items():
        paths += [Path(peer(package).__file__).parent / folder / name for name in names if peer(package)]
    return [Image.open(path).convert("RGB") for path in paths if path.exists()]


def encoded(image, quality=90, **options):
    image.save(file := io.BytesIO(), "JPEG", quality=quality, **options)
    return file.getvalue()


def photo(rng, height, width):
    """A collage of photographs at about their own scale, so that a large picture is as detailed as a small one."""
    image, top = Image.new("RGB", (width, height)), 0
    while top < height:
        left, side = 0, int(rng.integers(400, 700))
        while left < width:
            source = photographs()[rng.integers(len(photographs()))]
            tile = source.resize((side * source.width // source.height, side), Image.Resampling.BICUBIC)
            image.paste(tile, (left - int(rng.integers(32)), top))
            left += tile.width - 32
        top += side
    return image


def _write(rng, draw, box, size, color):
    left, top, right, bottom = box
    font, letters = ImageFont.load_default(size), list(string.ascii_lowercase + " " * 6)
    for y in range(top, bottom - size, size * 3 // 2):
        if rng.random() < 0.85:
            count = int((right - left) / (0.5 * size) * rng.choice([1, 1, 1, rng.random()]))
            draw.text((left, y), "".join(rng.choice(letters, count)), color, font)


def page(rng):
    """A4 at 200 dots an inch, whose text ends somewhere in its lower half."""
    image = Image.new("RGB", (1654, 2339), "white")
    _write(rng, ImageDraw.Draw(image), (200, 240, 1454, int(rng.integers(1200, 2100))), 28, "black")
    return image


def screenshot(rng):
    """1080p, with a title bar that has a gradient, a sidebar, some text and a photograph."""
    image = Image.new("RGB", (1920, 1080), (250, 250, 252))
    draw = ImageDraw.Draw(image)
    for y in range(90):
        draw.line((0, y, 1920, y), (40 + y, 70 + y, 150 + y))
    draw.rectangle((0, 90, 300, 1080), (36, 40, 48))
    _write(rng, draw, (20, 110, 260, 500), 16, "white")
    _write(rng, draw, (360, 130, 1200, int(rng.integers(500, 900))), 16, "black")
    image.paste(photo(rng, 300, 450), (1350, 150))
    return image
