"""`sources.image`, the one reader of pictures."""

import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clflow import InputError
from clflow.sources import image
from tests.support.common import PHOTO, ROOT, assert_same, noise
from tests.support.picture_files import UPRIGHT, encoded, heic, png, png_claiming, tiff
from tests.support.pictures import PILLOW_13
from tests.support.pillow import EIGHT_BIT_MODES, FORMATS, in_mode, pillows

RGB, RGBA = noise((5, 7, 3), "uint8"), noise((5, 7, 4), "uint8")
DEEP = noise((5, 7, 4), "uint16")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", EIGHT_BIT_MODES)
def test_every_mode_into_every_format_equals_pillows_conversion(mode):
    for format in FORMATS:
        assert_same(image(in_mode(mode), format), pillows(in_mode(mode), format), format)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_plain_numbers_stay_unless_eight_bits_are_asked_for(mode):
    picture = Image.fromarray((noise((5, 7)) + 100).astype({"I": "int32", "F": "float32"}[mode]))
    assert_same(image(picture, "gray"), np.asarray(picture))
    for format in FORMATS:
        assert_same(image(picture, format, dtype="uint8"), pillows(picture, format), format)


def test_floats_from_0_to_1_are_not_turned_black():
    picture = Image.fromarray(np.float32([[0, 0.5, 1]]))
    for source in (picture, encoded(picture, "TIFF")):
        with pytest.raises(InputError, match=r"from 0 to 1, do not fit.*scale them"):
            image(source, dtype="uint8")


@pytest.mark.parametrize("mode", ["I;16", "I;16L", "I;16B", "I;16N", "PGM"])
def test_sixteen_bit_grey_keeps_its_scale(mode):
    grey = DEEP[..., 0]
    if mode == "PGM":
        picture = Image.open(io.BytesIO(b"P5 7 5 65535\n" + grey.astype(">u2").tobytes()))
    else:
        picture = Image.frombytes(mode, (7, 5), grey.astype({"B": ">u2", "N": "=u2"}.get(mode[-1], "<u2")).tobytes())
    assert_same(image(picture, "gray"), grey)
    assert_same(image(picture, "bgra"), np.dstack([grey, grey, grey, np.full_like(grey, 65535)]))
    assert_same(image(picture, dtype="uint8"), np.dstack([grey >> 8] * 3).astype("uint8"))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "JPEG") for mode in ("RGB", "L", "CMYK")],
        *[(mode, "PNG") for mode in ("1", "LA", "P", "RGB", "RGBA")],
        *[(mode, "TIFF") for mode in ("1", "RGBA", "CMYK", "YCbCr", "LAB")],
        *[("P", "GIF"), ("RGBA", "WEBP"), ("RGB", "BMP"), ("RGB", "PPM"), ("1", "PPM"), ("RGB", "TGA")],
    ],
)
def test_files_equal_pillows_conversion(mode, kind):
    if mode == "YCbCr" and not PILLOW_13:
        pytest.skip("an older Pillow cannot read the YCbCr TIFF that it writes")
    picture = in_mode(mode)
    picture.info |= {"transparency": 3} if kind == "GIF" else {}
    data = encoded(picture, kind)
    for format in FORMATS:
        assert_same(image(data, format), pillows(Image.open(io.BytesIO(data)), format), format)


def test_every_kind_of_source_gives_a_new_dense_array():
    data, expected = PHOTO.read_bytes(), np.asarray(Image.open(PHOTO))
    at_its_end = io.BytesIO(data)
    at_its_end.read()
    reader, writer = os.pipe()
    os.write(writer, small := encoded(RGB))
    os.close(writer)
    with PHOTO.open("rb") as file, open(reader, "rb") as pipe:
        for source in (PHOTO, data, bytearray(data), memoryview(data), file, at_its_end, Image.open(PHOTO)):
            found = image(source)
            assert_same(found, expected)
            assert (found.flags.c_contiguous, found.flags.writeable) == (True, True)
        assert not file.closed
        assert_same(image(pipe), image(small))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation(kind):
    stored = np.asarray(Image.open(io.BytesIO(encoded(RGB, kind))))
    for orientation, upright in {**UPRIGHT, 0: UPRIGHT[1], 9: UPRIGHT[1]}.items():
        data = encoded(RGB, kind, orientation)
        assert_same(image(data), upright(stored), orientation)
        assert_same(image(data, upright=False), stored, orientation)


def test_a_pil_image_is_not_turned():
    assert_same(image(Image.open(io.BytesIO(encoded(RGB, "PNG", 6)))), RGB)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "PA", "P", "RGBa", "RGB", "L"])
def test_a_background_is_pillows_composite(mode):
    picture = in_mode(mode)
    if mode in ("RGB", "L"):
        picture.info["transparency"] = picture.getpixel((0, 0))
    over = Image.alpha_composite(Image.new("RGBA", picture.size, (250, 128, 3)), picture.convert("RGBA"))
    assert not np.array_equal(pillows(over, "rgb"), image(picture))
    for format in FORMATS:
        assert_same(image(picture, format, [250, 128, 3]), pillows(over, format), format)


@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_trns_colour_is_transparent(depth, channels):
    white = 2**depth - 1
    samples = np.array([[[1] * channels, [0] * channels, [white] * channels]])
    clear = (samples == 1).all(axis=2, keepdims=True)
    levels = np.broadcast_to(samples * 255 // white, (1, 3, 3))
    data = png(samples, depth, transparent=[1] * channels)
    assert_same(image(data, "rgba", dtype="uint8"), np.dstack([levels, ~clear * 255]).astype("uint8"))
    assert_same(image(data, background=[9, 8, 7], dtype="uint8"), np.where(clear, [9, 8, 7], levels).astype("uint8"))


def test_sixteen_bits_over_a_background():
    share = DEEP[..., 3:] / 65535
    expected = np.rint(DEEP[..., :3] * share + np.array([255, 128, 0]) * 257 * (1 - share))
    assert_same(image(png(DEEP, 16), background=[255, 128, 0]), expected.astype("uint16"))


DEEP_FILES = {
    "png": (png(DEEP[..., :3], 16), DEEP[..., :3]),
    "png with alpha": (png(DEEP, 16), DEEP),
    "grey png with alpha": (png(DEEP[..., :2], 16), DEEP[..., [0, 0, 0, 1]]),
    "ppm": (b"P6\n# a comment\n7 5\n65535\n" + DEEP[..., :3].astype(">u2").tobytes(), DEEP[..., :3]),
    "plain ppm": (b"P3 7 5 65535\n" + " ".join(map(str, DEEP[..., :3].ravel())).encode(), DEEP[..., :3]),
    "deflated tiff": (tiff(DEEP, ">", deflate=True), DEEP),
    **{
        f"tiff {order} {channels} {planar}": (tiff(DEEP[..., :channels], order, planar), DEEP[..., :channels])
        for order in "<>"
        for channels in (1, 3, 4)
        for planar in (False, True)
    },
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_sixteen_bits_are_all_kept(name):
    data, expected = DEEP_FILES[name]
    format = {1: "gray", 3: "rgb", 4: "rgba"}[expected.shape[2]]
    assert_same(image(data, format), expected.squeeze())
    assert_same(image(data, format, dtype="uint8"), (expected.squeeze() >> 8).astype("uint8"))


def test_twelve_bits_come_down_to_eight_by_their_own_scale():
    grey = DEEP[:, :6, :1] >> 4
    assert_same(image(tiff(grey, twelve_bits=True), "gray"), grey[..., 0])
    assert_same(image(tiff(grey, twelve_bits=True), "gray", dtype="uint8"), (grey[..., 0] >> 4).astype("uint8"))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float32"])
def test_a_tiff_of_plain_numbers_keeps_them(dtype):
    counts = np.arange(20).reshape(4, 5, 1)
    assert_same(image(tiff(counts.astype(dtype)), "rgb", dtype="uint8"), np.dstack([counts] * 3).astype("uint8"))
    extremes = np.array([[[0], [-1], [-100]]]).astype(dtype)
    assert image(tiff(extremes), "gray").tolist() == extremes[..., 0].tolist()
    with pytest.raises(InputError, match="do not fit the input's dtype, uint8"):
        image(tiff(extremes), dtype="uint8")


def test_planar_tiffs_that_pillow_would_misread_are_refused():
    deflated = tiff(DEEP[..., :3], planar=True, deflate=True)
    assert_same(image(deflated, dtype="uint8"), (DEEP[..., :3] >> 8).astype("uint8"))
    for data in (deflated, tiff(DEEP, planar=True, cmyk=True)):
        with pytest.raises(InputError, match="planar"):
            image(data)


def test_one_plane_is_read_in_either_byte_order():
    floats = noise((2, 2, 1))
    assert_same(image(tiff(floats, ">", planar=True), "gray"), floats[..., 0])


@pytest.mark.parametrize("options", [{}, {"order": ">"}, {"deflate": True}, {"planar": True}], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_white_is_zero_at_every_depth(dtype, options):
    stored = noise((5, 7, 1), dtype)
    data, shown = tiff(stored, white_is_zero=True, **options), ~stored[..., 0]
    assert_same(image(data, "gray"), shown)
    assert_same(image(data, dtype="uint8"), np.dstack([shown >> 8 * (stored.itemsize - 1)] * 3).astype("uint8"))
    assert_same(image(data, "labels"), stored[..., 0])


def test_white_is_zero_in_twelve_bits():
    stored = DEEP[:, :6, :1] >> 4
    assert_same(image(tiff(stored, twelve_bits=True, white_is_zero=True), "gray"), 4095 - stored[..., 0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [bytes(28), b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09\1\x12", b"I"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_picture_with_broken_exif_is_read_as_stored(kind, exif):
    expected = np.asarray(Image.open(io.BytesIO(encoded(RGB, kind))))
    assert_same(image(encoded(RGB, kind, exif=b"Exif\0\0" + exif)), expected)


def test_an_avif_whose_exif_libavif_refuses():
    if not PILLOW_13:
        pytest.skip("an older Pillow may lack AVIF")
    (exif := Image.Exif())[0x010F] = "a maker"
    data = encoded(RGB, "AVIF", exif=exif)
    assert_same(image(data.replace(b"MM\0*", bytes(4))), np.asarray(Image.open(io.BytesIO(data))))


def test_a_heic_picture(monkeypatch):
    pytest.importorskip("pi_heif")
    pytest.importorskip("av")
    grey = np.kron(np.uint8([[30, 220], [120, 70]]), np.ones((32, 48), "uint8"))
    data = heic(grey)
    np.testing.assert_allclose(image(data), np.dstack([grey] * 3), atol=2)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(InputError, match=r"HEIC.*clflow\[heic\]"):
        image(data)


class AsyncFile:
    async def read(self):
        return b""


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (str(PHOTO), {}, r"never opened.*pathlib\.Path"),
        (Path("absent.png"), {}, "^absent.png: No such file"),
        (ROOT / "LICENSE", {}, "LICENSE: it is no picture.*JPEG, PNG"),
        (ROOT, {}, "directory|denied"),
        (b"", {}, "no picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", {}, "no picture"),
        (PHOTO.read_bytes()[:3000], {}, "cut short"),
        (encoded(RGB, "TIFF", tiffinfo={254: 1, 330: (8,)}), {}, "raw file.*only the thumbnail"),
        (png_claiming(60000, 60000), {}, "too large"),
        (png_claiming(1, 70000), {}, "past the limit"),
        (io.StringIO("text"), {}, "'rb'"),
        (AsyncFile(), {}, "await"),
        (RGB, {}, "not ndarray"),
        (PHOTO, {"format": "nv12"}, "format: expected one of rgb"),
        (PHOTO, {"format": "cmyk"}, "^format: "),
        (PHOTO, {"background": [0, 0, 256]}, "^background: "),
        (PHOTO, {"background": "white"}, "^background: a colour is"),
    ],
    ids=range(17),
)
def test_refusals(source, options, cause):
    with pytest.raises(InputError, match=cause):
        image(source, **options)


def test_an_image_whose_file_was_closed():
    with Image.open(PHOTO) as picture:
        pass
    with pytest.raises(InputError, match="may be closed"):
        image(picture)


def test_pillows_pixel_limit_is_the_callers_to_set(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 17)
    with pytest.raises(InputError, match="too large"):
        image(encoded(RGB))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 34)
    with warnings.catch_warnings(action="error"), pytest.raises(InputError, match="too large"):
        image(encoded(RGB))


def test_importing_clflow_imports_neither_pillow_nor_pyav():
    program = "import sys, clflow; clflow.Pipeline.preset('imagenet').infer((9, 9, 3)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert {"PIL", "av", "clflow.sources.pictures"} & set(loaded.stdout.split()) == {"clflow.sources.pictures"}
