"""Reading a picture's bytes, apart from decoding them, and what its header tells."""

import io
import os
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from clflow import Input, InputError
from clflow.sources import file_bytes, image, pictures
from clflow.sources.file_bytes import FileBytes, read_bytes
from tests.support.common import assert_same, noise
from tests.support.picture_files import UPRIGHT, encoded, png, png_claiming, tar_of, tiff

RGB = noise((5, 7, 3), "uint8")
DATA = encoded(RGB)
MEMBERS = {f"{at}.png": encoded(noise((5, 7, 3), "uint8", at)) for at in range(8)}


def test_the_bytes_outlive_what_the_caller_does_next(tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    buffer = bytearray(DATA)
    with path.open("rb") as file:
        found = [read_bytes(source) for source in (path, file, buffer, memoryview(buffer))]
    buffer[:] = bytes(len(buffer))
    path.unlink()
    assert found == [FileBytes(DATA, str(path))] * 2 + [FileBytes(DATA)] * 2
    assert_same(image(found[0]), RGB)


def test_only_the_bytes_of_a_hugging_face_cell_are_read(tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    assert_same(image({"bytes": DATA, "path": None}), RGB)
    with pytest.raises(InputError, match=r"a\.png: the cell has no bytes"):
        image({"bytes": None, "path": str(path)})
    with pytest.raises(InputError, match=r"a\.png: it is no picture"):
        image({"bytes": b"text", "path": str(path)})


def test_arrow_scalars():
    pa = pytest.importorskip("pyarrow")
    for column in (pa.array([DATA]), pa.array([DATA], pa.large_binary()), pa.array([{"bytes": DATA, "path": "a"}])):
        assert_same(image(column[0]), RGB)
    for column, cause in [(pa.array([None], pa.binary()), "not NoneType"), (pa.array(["a.png"]), "never opened")]:
        with pytest.raises(InputError, match=cause):
            image(column[0])


def test_the_members_of_one_tar_are_read_from_many_threads():
    class Slow(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0.001)
            return super().read(size)

    with tarfile.open(fileobj=Slow(tar_of(MEMBERS))) as tar, ThreadPoolExecutor(8) as threads:
        found = list(threads.map(read_bytes, [tar.extractfile(member) for member in tar.getmembers()]))
    assert [file.data for file in found] == list(MEMBERS.values())


def test_the_members_of_a_streamed_tar():
    with tarfile.open(fileobj=io.BytesIO(tar_of(MEMBERS, "gz")), mode="r|*") as tar:
        assert [read_bytes(tar.extractfile(member)).data for member in tar] == list(MEMBERS.values())
        with pytest.raises(InputError, match="has gone past it"):
            read_bytes(tar.extractfile("0.png"))


def test_a_damaged_member_of_a_zip_is_an_input_error():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", DATA)
    damaged = zipfile.ZipFile(io.BytesIO(file.getvalue().replace(b"IDAT", b"IDAX")))
    with pytest.raises(InputError, match=r"^a\.png: Bad CRC"):
        read_bytes(damaged.open("a.png"))


def test_a_pipe_is_read_to_its_end_however_it_trickles():
    def trickle():
        for at in range(0, len(DATA), 50):
            os.write(writer, DATA[at : at + 50])
            time.sleep(0.001)
        os.close(writer)

    reader, writer = os.pipe()
    threading.Thread(target=trickle).start()
    with open(reader, "rb", buffering=0) as pipe:
        assert read_bytes(pipe).data == DATA


def test_a_long_file_is_given_up_once_it_is_seen_to_be_no_picture_or_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(file_bytes, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(file_bytes, "_SHORT_BYTES", 100)
    monkeypatch.setattr(file_bytes, "MOST_BYTES", 1000)
    assert read_bytes(io.BytesIO(DATA)).data == DATA
    with pytest.raises(InputError, match="no picture"):
        read_bytes(zeros := io.BytesIO(bytes(900)))
    assert zeros.tell() == 100
    (path := tmp_path / "a.png").write_bytes(DATA + bytes(1000))
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(InputError, match="past the limit"):
            read_bytes(source)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_stored_pixels_come_with_the_orientation_that_is_left_to_apply(kind):
    expected = np.asarray(Image.open(io.BytesIO(encoded(RGB, kind))))
    for orientation, upright in UPRIGHT.items():
        data, spec = encoded(RGB, kind, orientation), Input(format="bgr", layout="CHW")
        pixels, left = pictures.stored(data, spec)
        assert left == orientation
        assert_same(pixels, expected[..., ::-1].transpose(2, 0, 1))
        assert_same(pictures.for_input(data, spec), upright(expected)[..., ::-1].transpose(2, 0, 1))
        assert pictures.measure(data, spec)[:2] == (5, 7)


@pytest.mark.parametrize("spec", [{}, {"format": "gray"}, {"format": "rgb", "dtype": "float32"}], ids=str)
def test_the_header_bounds_the_memory_of_the_pixels(spec):
    deep = noise((5, 7, 4), "uint16")
    files = [DATA, encoded(RGB, "JPEG"), png(deep, 16), tiff(deep, planar=True), tiff(noise((5, 7, 1)))]
    for source in (*files, b"P6 7 5 999\n" + bytes(210), Image.fromarray(deep[..., 0])):
        pixels = pictures.stored(source, Input(**spec)).pixels
        assert pixels.nbytes <= pictures.measure(source, Input(**spec)).nbytes <= 4 * pixels.nbytes


def test_opaque_files_keeps_the_background_for_pil_images():
    clear, spec = Image.new("RGBA", (1, 1), (1, 2, 3, 0)), Input(format="rgb", background=(9, 9, 9), opaque_files=True)
    assert [pictures.for_input(each, spec).ravel().tolist() for each in (encoded(clear), clear)] == [[1, 2, 3], [9] * 3]
    indexed = Image.new("P", (1, 1))
    indexed.putpalette([1, 2, 3, 0], "RGBA")
    assert pictures.for_input(indexed, spec).ravel().tolist() == [1, 2, 3]


def test_a_size_is_told_without_decoding():
    assert pictures.measure(png_claiming(9000, 8000), Input(format="rgb")) == (9000, 8000, 4)
    with pytest.raises(InputError, match=r"^big: the picture is too large"):
        pictures.measure(FileBytes(png_claiming(60000, 60000), "big"), Input(format="rgb"))
