"""Lists of paths, which a device across a bus has read straight into the memory that it uploads from."""

import os
import resource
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
    monkeypatch.delattr(staging, "of_files")
    # Metadata puts this one's frame past the bytes that are looked at first.
    files = [*FILES, jpeg_files.with_segments(FILES[0], jpeg_files.segment(0xFE, bytes(5000)))]
    # These two leave gaps in the block.
    files[3:3], files[9:9] = [by_pillow(PIXELS, "PNG")], [by_pillow(PIXELS, progressive=True)]
    before = across_bus.stats().decoded_on_device
    for got, data in zip(across_bus.run_sync(WHOLE, saved(tmp_path, files), join=False)["output"], files, strict=True):
        assert_same(got, pillows_pixels(data))
    assert across_bus.stats().decoded_on_device == before + len(files) - 2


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


@pytest.mark.parametrize("as_paths", [False, True])
def test_a_long_list_is_staged_on_several_threads(across_bus, tmp_path, as_paths):
    """Comments make the files long and their lengths uneven, while they stay quick to decode."""
    files = [jpeg_files.with_segments(FILES[n % 20], jpeg_files.segment(0xFE, bytes(30_000 + n))) for n in range(200)]
    result = across_bus.run_sync(WHOLE, saved(tmp_path, files) if as_paths else files, join=False)
    for got, data in zip(result["output"], files, strict=True):
        assert_same(got, pillows_pixels(data))


def test_a_process_that_is_short_of_descriptors_reads_every_file(tmp_path):
    paths, limits = saved(tmp_path, FILES), resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = [os.open(tmp_path, os.O_RDONLY) for _ in range(3)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare[-1] + 1, limits[1]))
    try:
        for descriptor in spare:
            os.close(descriptor)
        found = read_many(paths, 1 << 20, lambda nbytes: np.empty(nbytes, np.uint8))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [bytes(file) for file in found] == FILES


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
