"""Input files as people have them."""

import io
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from clflow import InputError
from clflow.cli.reading.inputs import read_file, read_inputs
from clflow.sources import pictures
from clflow.sources.file_bytes import FileBytes
from tests.support.common import PHOTO, assert_same, noise, pipeline
from tests.support.picture_files import png, png_claiming, tiff

RGB = noise((5, 7, 3), "uint8")
FLIP = {"op": "flip", "input": "x", "axes": [0]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **spec):
    found = read_file(str(path), flip := pipeline([FLIP], x=spec), "x")
    return pictures.for_input(found, flip.inputs["x"]) if isinstance(found, FileBytes) else found


def saved(content, name="file"):
    with open(name, "wb") as file:
        file.write(content)
    return name


def npy(array=None, **header):
    file = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False} | header)
    else:
        np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("1", "a.png"),
        ("L", "a.jpg"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("RGBA", "a.webp"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
    ],
)
def test_pictures_equal_pillows_conversion(mode, name):
    image = Image.fromarray(noise((5, 7, 4), "uint8"))
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(name)
    with Image.open(name) as image:
        rgb, rgba, gray = (np.asarray(image.convert(to)) for to in ("RGB", "RGBA", "L"))
    assert_same(read(name, format="rgb"), rgb)
    assert_same(read(name, format="bgra"), rgba[..., [2, 1, 0, 3]])
    assert_same(read(name, format="gray"), gray[..., None])


def test_a_palettes_transparency_becomes_alpha():
    image = Image.fromarray(np.array([[0, 1]], "uint8"))
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.save("a.png", transparency=1)
    assert read("a.png").tolist() == [[[10, 20, 30, 255], [40, 50, 60, 0]]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bit_grey_is_scaled_not_clipped(name):
    deep = noise((5, 7), "uint16")
    Image.fromarray(deep).save(name)
    assert_same(read(name, layout="HW"), deep)
    assert_same(read(name, format="rgb", dtype="uint8"), np.dstack([deep // 256] * 3).astype("uint8"))


@pytest.mark.parametrize(("name", "format"), [("a.png", "bgr"), ("a.png", "bgra"), ("a.tif", "bgr")])
def test_sixteen_bit_colour_keeps_every_bit(name, format):
    deep = noise((5, 7, len(format)), "uint16")
    pytest.importorskip("cv2").imwrite(name, deep)
    assert_same(read(name, format=format), deep)
    assert_same(read(name, format=format, dtype="uint8"), (deep // 256).astype("uint8"))


def test_files_that_pillow_alone_misreads():
    counts, deep = np.arange(20, dtype="int32").reshape(4, 5, 1), noise((5, 7, 3), "uint16")
    assert_same(read(saved(tiff(counts))), counts)
    assert_same(read(saved(tiff(counts)), format="gray", dtype="uint8"), counts.astype("uint8"))
    assert_same(read(saved(tiff(deep, planar=True))), deep)
    assert_same(read(saved(b"P6 7 5 65535\n" + deep.astype(">u2").tobytes())), deep)
    assert_same(read(saved(png(deep[..., :2], 16))), deep[..., [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, RGB),
        ({"layout": "NCHW", "dtype": "float32"}, RGB.transpose(2, 0, 1)[None].astype("float32")),
        ({"format": "bgr", "layout": "CWH"}, RGB[..., ::-1].T),
        ({"format": "rgb", "dtype": "uint16"}, RGB.astype("uint16") * 257),
        ({"shape": [1, "h", "w", 4]}, np.dstack([RGB, np.full((5, 7), 255, "uint8")])[None]),
        ({"layout": "NC4HW4", "channels": 3}, np.dstack([RGB, np.zeros((5, 7), "uint8")])[None, None]),
    ],
)
def test_a_picture_suits_the_declared_input(spec, expected):
    Image.fromarray(RGB).save("misnamed.jpg", "PNG")
    assert_same(read("misnamed.jpg", **spec), expected)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [({"layout": "OIHW"}, "takes OIHW"), ({"shape": ["h", "w", 6]}, "6 channels"), ({"dtype": "int8"}, "do not fit")],
)
def test_inputs_that_no_picture_suits(spec, cause):
    with pytest.raises(InputError, match=cause):
        read(PHOTO, **spec)


@pytest.mark.parametrize(
    ("format", "colours"), [("i420", {}), ("uyvy", {}), ("p010", {}), ("nv12", {"matrix": "bt709", "range": "full"})]
)
def test_a_picture_comes_back_out_of_a_yuv_pipeline(engine, format, colours):
    blocks = RGB.repeat(2, 0).repeat(2, 1)[:-1, :-1]
    Image.fromarray(blocks).save("a.png")
    to_rgb = pipeline([{"op": "convert_color", "to": "rgb", **colours}], x={"format": format})
    found = engine.run_sync(to_rgb, read_file("a.png", to_rgb, "x"))["output"]
    assert abs(found / (257 if format == "p010" else 1) - blocks).max() <= 2


@pytest.mark.parametrize("array", [np.asfortranarray(noise((3, 4, 5))), noise((3, 4)).astype(">f4"), np.ones((0, 3))])
def test_npy_in_any_order(engine, array):
    np.savez_compressed("a.npz", array)
    for path in (saved(npy(array)), "a.npz"):
        found = engine.run_sync(pipeline([FLIP]), read(path))["output"]
        assert_same(found, array[::-1].astype(array.dtype.newbyteorder("=")))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickles_are_never_loaded():
    objects = np.array([Trap()])
    np.savez("a.npz", objects)
    for path in (saved(npy(objects), "a.npy"), saved(pickle.dumps(Trap()), "b.npy"), "a.npz"):
        with pytest.raises(InputError, match="pickle"):
            read(path)
    assert not os.path.exists("sprung")


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
        archive.filelist[0].file_size = 1 << 40
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy(shape=(1 << 20, 1 << 20)), "past the limit"),
        (npy(shape=(1 << 15, 1 << 15)), "cut short"),
        (npy(shape=(0, 1 << 62, 1 << 62)), "past the limit"),
        (npy(shape=(-1, 4)), "at most 8 axes"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "header"),
        (zipped(npy(shape=(1 << 15, 1 << 15))), "cut short"),
        (png_claiming(60000, 60000), "too large"),
        (png_claiming(1, 70000), "past the limit"),
    ],
    ids=range(8),
)
def test_oversize_headers_are_refused_before_allocating(content, cause):
    path = saved(content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["npy", "npz", "png", "jpeg", "tiff", "webp", "bmp", "gif"])
def test_damaged_files_give_an_error_that_names_them(kind):
    file, rng = io.BytesIO(), np.random.default_rng(0)
    if kind.startswith("np"):
        (np.save if kind == "npy" else np.savez_compressed)(file, RGB)
    else:
        Image.fromarray(RGB).save(file, kind)
    whole = file.getvalue()
    for length in np.linspace(0, len(whole) - 30, 40).astype(int):
        with pytest.raises(InputError, match=r"^cut: "):
            read(saved(whole[:length], "cut"))
    for at in rng.integers(0, len(whole), 100):
        try:
            assert read(saved(whole[:at] + rng.bytes(1) + whole[at + 1 :], "bad")).size
        except InputError as error:
            assert str(error).startswith("bad: ")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"[[1, 2, 3.5, 4]]", [[1, 2, 3.5, 4]]),
        ("[ // the cat\r\n[1, 2, 3, 4],\r\n]".encode("utf-16"), [[1, 2, 3, 4]]),
        (b"[1, 2, 3, 4]", [[1, 2, 3, 4]]),
        (b"[]", np.empty((0, 4))),
        (b"[[1, 2, 3, 4], [1]]", "differ in length"),
        (b'{"boxes": []}', "lists of numbers"),
        (b"[[1, 2,\n 3 4]]", "b.json:2"),
    ],
)
def test_boxes_as_json(content, expected):
    crops = pipeline([{"op": "crop_resize", "boxes": "b", "height": 2, "width": 2}], x={"format": "rgb"}, b={})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_file(saved(content, "b.json"), crops, "b")
    else:
        assert_same(read_file(saved(content, "b.json"), crops, "b"), np.array(expected, "float32"))


def test_files_find_their_inputs():
    two = pipeline([FLIP], x={}, y={})
    for value, name in enumerate(["a", "b", "lr=1"]):
        np.save(name, [value])
    np.savez("both.npz", y=[4], x=[3])

    def values(*files):
        return {name: np.array(value).tolist() for name, value in read_inputs(two, files).items()}

    assert values("a.npy", "lr=1.npy") == {"x": [0], "y": [2]}
    assert values("a.npy", "x=b.npy") == {"x": [1], "y": [0]}
    assert values("a.npy", "b.npy", "y=a.npy") == {"x": [[0], [1]], "y": [0]}
    assert values("both.npz") == {"x": [3], "y": [4]}
    assert values("x=both.npz:y", "y=.") == {"x": [4], "y": [[0], [1], [2]]}
    for files, cause in [
        (["a.npy"] * 3, "NAME=FILE"),
        (["z=a.npy"], "no input 'z'"),
        (["x=both.npz:z"], "it has y, x"),
    ]:
        with pytest.raises(InputError, match=cause):
            values(*files)
