"""The device's JPEG decoder gives Pillow's bytes, or leaves the file to Pillow."""

import itertools

import numpy as np
import pytest

import clflow
from clflow.compiler.target import Target
from clflow.jpeg import is_faster_on_device, read_headers
from tests.support import jpeg_files
from tests.support.common import assert_same, pipeline
from tests.support.jpeg_files import by_pillow, exif_of, handmade, pillows_pixels, segment, with_segments, without
from tests.support.oclgrind import run_under_oclgrind

WHOLE = pipeline([{"op": "cast", "dtype": "uint8"}], x={"format": "rgb"})
CROP = pipeline([{"op": "center_crop", "height": 16, "width": 16}], x={"format": "rgb"})
HALVED = [(2, 2), (1, 1), (1, 1)]


@pytest.fixture(scope="module")
def on_device():
    with clflow.Engine(decode="device") as engine:
        yield engine


def count_on_device(engine, files):
    """How many of the files the device decodes. All must give Pillow's pixels."""
    before = engine.stats()
    for at, (picture, data) in enumerate(zip(engine.run_sync(WHOLE, files, join=False)["output"], files, strict=True)):
        assert_same(picture, pillows_pixels(data), f"file {at}")
    after = engine.stats()
    count = after.decoded_on_device - before.decoded_on_device
    assert count + after.decoded_on_host - before.decoded_on_host == len(files)
    return count


@pytest.mark.pocl
def test_ordinary_files_give_pillows_bytes(on_device):
    assert count_on_device(on_device, [jpeg_files.ordinary(seed, 100) for seed in range(200)]) == 200


@pytest.mark.heavy
def test_thousands_of_ordinary_files_give_pillows_bytes(on_device):
    lists = ([jpeg_files.ordinary(seed, 500) for seed in range(first, first + 200)] for first in range(0, 2000, 200))
    assert sum(count_on_device(on_device, files) for files in lists) >= 1980


def test_a_mixed_list_is_one_set_of_launches_and_no_new_build(on_device):
    counts = []
    for seeds in (range(2), range(2, 60)):
        before = on_device.stats()
        count_on_device(on_device, [jpeg_files.ordinary(seed, 50) for seed in seeds])
        counts.append(on_device.stats().kernel_launches - before.kernel_launches)
    assert counts[0] == counts[1] and on_device.stats().builds == before.builds


def test_every_whole_sampling_at_the_narrowest_widths_and_others(on_device):
    factors = list(itertools.product(range(1, 5), repeat=2))
    samplings = [
        each
        for each in itertools.product(factors, repeat=3)
        if np.prod(each, axis=1).sum() <= 10 and not (np.max(each, axis=0) % each).any()
    ]
    files = [handmade(n, 1 + n * 7 % 40, 1 + n * 5 % 37, each, interval=n % 3) for n, each in enumerate(samplings)]
    files += [handmade(0, 5, width, [luma, (1, 1), (1, 1)]) for width in range(1, 8) for luma in factors[:6]]
    assert count_on_device(on_device, files) == len(files)


def test_files_as_cameras_write_them(on_device):
    rng = np.random.default_rng(0)
    plain, restarts = by_pillow(jpeg_files.noise(rng, 64, 80), quality=100), handmade(0, 40, 50, HALVED, interval=2)
    adobe = [segment(0xEE, b"Adobe\0d\0\0\0\0" + bytes([transform])) for transform in range(3)]
    files = [
        without(plain, 0xC4),
        jpeg_files.stereo_pair(rng),
        plain + rng.bytes(10_000),
        restarts[:-2] + b"\xff\xd5\xff\xd9",
        handmade(1, 40, 50, HALVED, interval=2, padding="0"),
        handmade(2, 40, 50, HALVED, interval=2, before_marker=b"\xff" * 20),
        handmade(3, 40, 50, HALVED, interval=2, before_marker=b"spare\xff\0"),
        handmade(4, 20, 30, [(2, 2)]),
        # The colour space follows from a JFIF segment, or else from Adobe's, or else from the components' names.
        handmade(5, 20, 30, HALVED, names=b"RGB"),
        with_segments(handmade(5, 20, 30, HALVED, names=b"RGB"), jpeg_files.split(plain)[0][0]),
        *(with_segments(data, each) for data in (plain, restarts) for each in adobe),
    ]
    assert count_on_device(on_device, files) == len(files)


def test_files_that_span_many_work_groups_and_whose_codes_repeat(on_device):
    rng = np.random.default_rng(0)
    pictures = [jpeg_files.photo(rng, 700, 900), jpeg_files.page(rng, 1400, 1000), jpeg_files.stripes(rng, 300, 1500)]
    choices = [{}, {"optimize": True}, {"keep_rgb": True}, {"restart_marker_rows": 9}]
    files = [by_pillow(pixels, quality=90, **options) for pixels in pictures for options in choices]
    assert count_on_device(on_device, files) == len(files)


def test_a_blank_picture_falls_into_step_at_once_and_noise_is_given_up_on(on_device):
    """The budget is too small for the truth to pass through any of these files segment by segment."""
    rng = np.random.default_rng(0)
    blank = np.full((2400, 2400, 3), 255, np.uint8)
    assert count_on_device(on_device, [by_pillow(blank), by_pillow(blank, optimize=True)]) == 2
    assert count_on_device(on_device, [by_pillow(jpeg_files.noise(rng, 500, 500), quality=100)]) == 0


def test_irregular_files_go_to_pillow_beside_the_others(on_device):
    good, restarts = (
        by_pillow(jpeg_files.photo(np.random.default_rng(0), 60, 70)),
        handmade(0, 40, 50, HALVED, interval=1),
    )
    irregular = [
        handmade(0, 16, 16, HALVED, largest=2000),
        good[:-200] + b"\xff\xd9",
        good[:-200] + b"\xff\0" * 8 + good[-200:],
        restarts.replace(b"\xff\xd3", b"\xff\xd5"),
        restarts.replace(b"\xff\xd3", b""),
        by_pillow(pillows_pixels(good), progressive=True),
        by_pillow(pillows_pixels(good), "PNG"),
    ]
    assert count_on_device(on_device, [each for data in irregular for each in (data, good)]) == len(irregular)


def test_a_file_that_is_cut_short_gives_the_hosts_error(on_device):
    good = by_pillow(jpeg_files.photo(np.random.default_rng(0), 60, 70))
    with pytest.raises(clflow.InputError, match="cut short") as caught:
        on_device.run_sync(WHOLE, [good, good[:-300], good])
    assert caught.value.item == 1


def test_a_crop_has_the_pixels_of_the_whole_picture(on_device):
    """Sides of 30 to 62 put the crop's edges at every place in an MCU, whose neighbours lend it chroma."""
    rng, files = np.random.default_rng(0), []
    for number, (height, width) in enumerate(rng.integers(15, 50, (160, 2)) * 2):
        data = by_pillow(jpeg_files.noise(rng, height, width), subsampling=2 - number // 8 % 3)
        files.append(with_segments(data, segment(0xE1, exif_of(1 + number % 8))))
    before = on_device.stats().decoded_on_device
    for got, whole in zip(
        on_device.run_sync(CROP, files, join=False)["output"], map(pillows_pixels, files), strict=True
    ):
        top, left = (np.array(whole.shape[:2]) - 16) // 2
        assert_same(got, whole[top : top + 16, left : left + 16])
    assert on_device.stats().decoded_on_device - before == len(files)


def test_blocks_outside_a_crop_are_not_transformed(on_device):
    """The first row of MCUs overflows the transform, which sends the file to the host only if that row is needed."""
    wild, tame = (handmade(0, 96, 96, HALVED, interval=6, largest=largest) for largest in (2000, 20))
    data = wild[: wild.rindex(b"\xff\xd0")] + tame[tame.rindex(b"\xff\xd0") :]
    assert count_on_device(on_device, [data]) == 0
    before = on_device.stats().decoded_on_device
    assert_same(on_device.run_sync(CROP, data)["output"], pillows_pixels(data)[40:56, 40:56])
    assert on_device.stats().decoded_on_device == before + 1


def test_a_cpu_decodes_on_the_host_unless_told_otherwise(engine):
    files = [jpeg_files.ordinary(seed) for seed in range(2, 40, 4)]
    assert count_on_device(engine, files) == (0 if engine.device.kind == "cpu" else len(files))


def test_a_gpu_takes_all_but_a_lone_small_picture():
    rng = np.random.default_rng(0)
    rows = read_headers([by_pillow(jpeg_files.flat(rng, side, side)) for side in (30, 40, 400)])
    taken = [is_faster_on_device(Target("gpu"), some) for some in (rows[:1], rows[:2], rows[2:])]
    assert taken == [False, True, True]


def check_mutations(on_device, on_host, seeds):
    """Every tenth file is whole. Gives how many of the others the device decoded, and how many were refused."""
    files = [jpeg_files.mutated(seed) if seed % 10 else jpeg_files.ordinary(seed, 30) for seed in seeds]
    before = on_device.stats().decoded_on_device
    got, wanted = (engine.run_sync(WHOLE, files, join=False, errors="skip") for engine in (on_device, on_host))
    assert {at: repr(error) for at, error in got.errors.items()} == {
        at: repr(error) for at, error in wanted.errors.items()
    }
    for member, actual, expected in zip(wanted.members, got["output"], wanted["output"], strict=True):
        assert np.array_equal(actual, expected), f"seed {seeds[member.index]}"
    return on_device.stats().decoded_on_device - before - len(seeds) // 10, len(got.errors)


# Eight parts of 14,000 seeds hold over 100,000 mutated files.
_SWEEP = [range(first, first + 14_000) for first in range(1000, 113_000, 14_000)]


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize(
    "seeds",
    [range(1000), *(pytest.param(part, marks=[pytest.mark.heavy, pytest.mark.exhaustive]) for part in _SWEEP)],
    ids=str,
)
def test_mutated_files_give_the_hosts_result_or_error(on_device, seeds):
    with clflow.Engine(decode="host") as on_host:
        counts = [check_mutations(on_device, on_host, seeds[at : at + 500]) for at in range(0, len(seeds), 500)]
    assert (np.sum(counts, axis=0) > len(seeds) // 10).all()


@pytest.mark.heavy
def test_the_kernels_run_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_jpeg")
