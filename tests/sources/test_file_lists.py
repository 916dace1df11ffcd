"""Lists of paths, which a device across a bus has read straight into the memory that it uploads from."""

import os
import threading

import numpy as np
import pytest

from clflow import Loader
from clflow.runtime.memory import staging
from clflow.sources.file_bytes import FileBytes
from clflow.sources.file_lists import read_many
from tests.support import jpeg_files
from tests.support.common import assert_same, pipeline
from tests.support.engines import assert_balanced, engine_in
from tests.support.jpeg_files import by_pillow, pillows_pixels

WHOLE = pipeline([{"op": "cast", "dtype": "uint8"}], x={"format": "rgb"})
FILES = [jpeg_files.ordinary(seed, 40) for seed in range(20)]
PIXELS = jpeg_files.photo(np.random.default_rng(0), 40, 50)


@pytest.fixture(scope="module")
def across_bus():
    with engine_in("device", decode="device") as engine:
        yield engine


def saved(folder, files):
    paths = [folder / f"{number}.jpg" for number in range(len(files))]
    for path, data in zip(paths, files):
        path.write_bytes(data)
    return paths


def test_jpegs_are_uploaded_from_where_they_were_read(across_bus, tmp_path, monkeypatch):
    monkeypatch.delattr(staging, "gathered")
    # Metadata puts this one's frame past the bytes that are looked at first.
    files = [*FILES, jpeg_files.with_segments(FILES[0], jpeg_files.segment(0xFE, bytes(5000)))]
    before = across_bus.stats().decoded_on_device
    for got, data in zip(across_bus.run_sync(WHOLE, saved(tmp_path, files), join=False)["output"], files, strict=True):
        assert_same(got, pillows_pixels(data))
    assert across_bus.stats().decoded_on_device == before + len(files)


def test_files_of_every_other_kind_may_lie_between_them(across_bus, tmp_path):
    plain = by_pillow(PIXELS)
    others = [by_pillow(PIXELS, progressive=True), by_pillow(PIXELS, "PNG"), plain + b"junk", plain[:-200] + plain[-2:]]
    # The last but one is too long for the room that the first few suggest.
    files = [*FILES[:10], *others, *FILES[10:], by_pillow(jpeg_files.photo(np.random.default_rng(0), 900, 900)), plain]
    paths = [*saved(tmp_path, [*files, b"", plain[:-200], b"\xff\xd8\xff\xd9"]), tmp_path / "missing.jpg", tmp_path]
    (batch,) = Loader(paths, WHOLE, errors="skip", join=False, engine=across_bus)
    for got, data in zip(batch["output"], files, strict=True):
        assert_same(got, pillows_pixels(data))
    assert [index for index, error in batch.errors.items() if str(paths[index]) in str(error)] == [*range(26, 31)]
    del batch, got
    assert_balanced(across_bus)


def test_a_pipe_among_the_paths_is_read_to_its_end(tmp_path):
    """Its first write ends as a JPEG does."""

    def write():
        with open(paths[5], "wb", buffering=0) as pipe:
            pipe.write(FILES[0])
            pipe.write(FILES[1])

    paths = saved(tmp_path, FILES)
    paths[5].unlink()
    os.mkfifo(paths[5])
    threading.Thread(target=write).start()
    found = read_many(paths, 1 << 20, lambda nbytes: np.empty(nbytes, np.uint8))
    assert found[5] == FileBytes(FILES[0] + FILES[1], str(paths[5]))
    assert [bytes(file) for file in found[:2]] == FILES[:2]
