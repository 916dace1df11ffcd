"""The host's short way through libjpeg-turbo gives what `Image.open` and `load` give."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from clflow import Engine, InputError
from clflow.sources import image, picture_files
from tests.support import jpeg_files
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import UPRIGHT, encoded
from tests.support.pillow import FORMATS, pillows

RGB = noise((19, 27, 3), "uint8")
FILES = [
    *(encoded(RGB, "JPEG", subsampling=sampling) for sampling in range(3)),
    encoded(RGB, "JPEG", progressive=True),
    encoded(RGB, "JPEG", keep_rgb=True, restart_marker_blocks=2),
    encoded(RGB[..., 0], "JPEG", optimize=True),
    encoded(RGB, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
]


def with_frame(marker=0xC0, bits=8, height=19):
    at = FILES[0].index(b"\xff\xc0")
    return FILES[0][:at] + bytes([0xFF, marker, 0, 17, bits, 0, height]) + FILES[0][at + 7 :]


def test_ordinary_files_are_not_parsed_by_pillow(monkeypatch):
    pytest.importorskip("simplejpeg")
    expected = [pillows(Image.open(io.BytesIO(data)), "rgb") for data in FILES]
    monkeypatch.delattr(picture_files, "_open")
    for data, pixels in zip(FILES, expected):
        assert_same(image(data), pixels)


def test_every_format():
    for data in FILES:
        for format in FORMATS:
            assert_same(image(data, format), pillows(Image.open(io.BytesIO(data)), format), format)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pillows_pixels_or_an_error_where_pillow_has_one(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    rng, refused = np.random.default_rng(0), 0
    for number in range(700):
        data = bytearray(FILES[number % len(FILES)])
        at = rng.integers(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 5, 9999])] = rng.choice([rng.bytes(1), b"\xff"])
        try:
            # `Image.open` also reads the index of further pictures, whose damage some releases do not survive.
            opened = JpegImageFile(io.BytesIO(data))
            Image._decompression_bomb_check(opened.size)
            expected = pillows(opened, "rgb")
        except Exception:
            refused += 1
            with pytest.raises(InputError):
                image(data)
        else:
            assert_same(image(data), expected, number)
    assert 100 < refused < 600


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("field", [b"\x01\xb0", b"\x02\xb0"], ids=["count", "entries"])
def test_a_photo_whose_index_of_further_pictures_is_damaged_is_read_whole(field):
    whole = FILES[-1]
    at = whole.index(field, whole.index(b"MPF\0"))
    files = [whole[:place] + bytes([byte]) + whole[place + 1 :] for place in range(at, at + 12) for byte in (1, 107)]
    for format in FORMATS:
        expected = pillows(Image.open(io.BytesIO(whole)), format)
        for number, data in enumerate(files):
            assert_same(image(data, format), expected, (format, number))


@pytest.mark.filterwarnings("ignore")
def test_a_lists_short_way_gives_what_the_reader_does(monkeypatch):
    files = [*FILES, *map(jpeg_files.mutated, range(400))]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with Engine(decode="host") as engine:
        whole = pipeline([{"op": "cast", "dtype": "uint8"}], x={"format": "rgb"})
        result = engine.run_sync(whole, files, join=False, errors="skip")
    for member, pixels in zip(result.members, result["output"], strict=True):
        assert_same(pixels, image(files[member.index]), member.index)
    for index, error in result.errors.items():
        with pytest.raises(InputError) as caught:
            image(files[index])
        assert str(error).endswith(str(caught.value))
    assert 50 < len(result.errors) < 350


def test_pillows_setting_for_files_that_are_cut_short_holds(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_same(image(FILES[0][:-200]), np.asarray(Image.open(io.BytesIO(FILES[0][:-200]))))


def test_an_orientation_in_xmp_alone():
    data = encoded(RGB, "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert_same(image(data), UPRIGHT[6](np.asarray(Image.open(io.BytesIO(data)))))


@pytest.mark.parametrize(
    ("frame", "kind"),
    [
        ({"marker": 0xC1, "bits": 12}, "a 12-bit JPEG"),
        ({"marker": 0xC3, "bits": 16}, "a lossless 16-bit JPEG"),
        ({"marker": 0xC5}, "a hierarchical JPEG"),
        ({"marker": 0xF7}, "JPEG-LS"),
        ({"height": 0}, r"a JPEG .*\(DNL\)"),
    ],
)
def test_a_kind_that_pillow_lacks_is_named_and_not_called_damaged(frame, kind):
    with pytest.raises(InputError, match=f"^it is {kind}, which Pillow cannot read"):
        image(with_frame(**frame))
