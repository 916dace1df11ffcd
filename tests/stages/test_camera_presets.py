import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import exactness, pictures
from tests.support.common import engine_with, noise, pipeline
from tests.support.oclgrind import run_under_oclgrind
from tests.support.pictures import OPENCV_SLACK, assert_close

# On Arm, OpenCV may be one level off in the colour conversion, and another in the resize.
_ARM = OPENCV_SLACK * 3 / 255
SLACK = {"camera_nv12": _ARM, "letterbox": 1e-6 + _ARM, "imagenet": 1e-6, "clip": 1e-6}
TINY_AND_THIN = [(1, 1), (2, 2), (3, 3), (4, 5), (7, 9), (1, 2000), (2000, 1), (3, 500), (500, 3), (8, 900), (900, 20)]


@pytest.mark.parametrize("preset", SLACK)
def test_a_preset_equals_its_recipe(engine, preset):
    assert exactness.preset_difference(engine, preset) <= SLACK[preset]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_camera_nv12_is_one_launch_with_nothing_in_between(kind):
    frames = np.stack([pictures.nv12_photo(972, 1296), pictures.nv12_photo(972, 1296)[:, ::-1]])
    with engine_with({"kind": kind, "memory": "device"}) as engine:
        plan = engine.prepare_sync("camera_nv12", frames)
        actual = engine.run_sync("camera_nv12", frames)["tensor"]
        assert engine.stats().kernel_launches == 1
        assert plan.nbytes < 1.01 * (frames.nbytes + actual.nbytes)
    assert_close(actual, np.concatenate([exactness.RECIPES["camera_nv12"](frame) for frame in frames]), _ARM)


@pytest.mark.pocl
@pytest.mark.parametrize("format", ["nv12", "rgb"])
@pytest.mark.parametrize("specialise_after", [0, 16])
def test_linear_resizes_hold_at_the_ends_of_the_range(format, specialise_after):
    """Random YUV is mostly outside RGB's range, and white gives the largest sums that 16 bits must hold."""
    stages = [{"op": "convert_color", "to": "rgb"}, {"op": "resize", "height": 113, "width": 151}]
    with engine_with({"specialise_after": specialise_after}) as engine:
        for height, width in [(46, 58), (230, 304)]:
            frame = noise((height * 3 // 2, width) if format == "nv12" else (height, width, 3), "uint8")
            frame[: height // 4], frame[height // 4 : height // 2, ::2] = 255, 0
            rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12) if format == "nv12" else frame
            actual = engine.run_sync(pipeline(stages, x={"format": format}), frame)["output"]
            assert_close(actual, pictures.opencv_resize(rgb, 113, 151), 2 * OPENCV_SLACK)


def test_pyramid(engine):
    frame = pictures.nv12_photo(486, 648)
    rgb, result = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), engine.run_sync("pyramid", frame)
    for name, side in [("large", 640), ("medium", 320), ("small", 160)]:
        assert_close(result[name], pictures.as_tensor(pictures.letterboxed(rgb, side, side)).astype(np.float16), _ARM)
    assert_close(result["preview"], pictures.opencv_resize(rgb, 180, 240, "area"), 1 + OPENCV_SLACK)


@pytest.mark.parametrize("facts", [{}, pytest.param({"kind": "gpu"}, marks=pytest.mark.heavy)], ids=["own", "gpu"])
@pytest.mark.parametrize("preset", ["letterbox", "imagenet"])
def test_100_frame_sizes_cost_at_most_8_builds_in_bounded_memory(preset, facts):
    drawn = np.random.default_rng(5).integers(1, 1200, (86, 2)).tolist()
    sizes = [(1080, 1920), (1920, 1080), (640, 640), *TINY_AND_THIN, *drawn]
    large, limit = pictures.photo(2000, 2000), 32 << 20
    with engine_with({**facts, "memory": "device"}, memory_limit=limit, pinned_limit=limit) as engine:
        for at, (height, width) in enumerate(sizes):
            picture = large[:height, :width].copy()
            actual = engine.run_sync(preset, picture)["tensor"]
            # Pillow would stretch the thinnest pictures to hundreds of megabytes.
            if at % 4 == 0 and (preset == "letterbox" or max(height, width) < 200 * min(height, width)):
                assert_close(actual, exactness.RECIPES[preset](picture), SLACK[preset], (height, width))
        stats = engine.stats()
    assert stats.builds <= 8
    assert max(stats.peak_device_bytes, stats.pinned_bytes) <= limit


@pytest.mark.heavy
@pytest.mark.parametrize("size", [(300, 451), (451, 300), (1080, 1920), (225, 224), (5, 3), (1, 300), (2000, 7)])
def test_imagenet_and_clip_equal_torchvision(engine, size):
    transforms = pytest.importorskip("torchvision.transforms")
    if not pictures.PILLOW_13:
        pytest.skip("older Pillows order their passes otherwise")
    picture = pictures.photo(*size)
    for preset, side, filter, statistics in [
        ("imagenet", 256, transforms.InterpolationMode.BILINEAR, pictures.IMAGENET),
        ("clip", 224, transforms.InterpolationMode.BICUBIC, pictures.CLIP),
    ]:
        steps = [transforms.Resize(side, filter), transforms.CenterCrop(224), transforms.ToTensor()]
        expected = transforms.Compose([*steps, transforms.Normalize(*statistics)])(Image.fromarray(picture))
        assert_close(engine.run_sync(preset, picture)["tensor"], expected.numpy()[None], 1e-6, preset)


@pytest.mark.heavy
def test_the_camera_kernels_run_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_camera")
