"""The random stages against Pillow, given their draws. tests/importers holds them to torchvision and timm."""

from statistics import NormalDist

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import clflow
from benchmarks.peers import PILLOW
from benchmarks.peers.training import item_draws
from clflow.errors import MismatchError, PipelineError
from tests.support import pictures
from tests.support.chance import varied_photos
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.oclgrind import run_under_oclgrind

PHOTOS = varied_photos(120, 1, 60)
RGB, FILL = {"format": "rgb"}, (10, 200, 90)
CROP = [
    {"op": "random_resized_crop", "height": 20, "width": 24, "filter": ["linear", "cubic"]},
    {"op": "flip", "axes": "W", "p": 0.5},
]
JITTER = {"op": "color_jitter", "brightness": [0, 2], "contrast": [0, 2], "saturation": [0, 3], "hue": [-0.5, 0.5]}
JITTER |= pictures.BLENDS


def turned_hue(picture, share):
    hue, *others = picture.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda level: (level + int(share * 255)) % 256), *others]).convert("RGB")


def warped(picture, filter, **entries):
    matrix = {"a": 1, "b": 0, "c": 0, "d": 0, "e": 1, "f": 0} | entries
    return picture.transform(picture.size, Image.AFFINE, list(matrix.values()), filter, fillcolor=FILL)


JITTERS = {
    "brightness": lambda picture, factor: ImageEnhance.Brightness(picture).enhance(factor),
    "contrast": lambda picture, factor: ImageEnhance.Contrast(picture).enhance(factor),
    "saturation": lambda picture, factor: ImageEnhance.Color(picture).enhance(factor),
    "hue": turned_hue,
}
# From a picture, a magnitude and a filter.
OPS = {
    "AutoContrast": lambda picture, *_: ImageOps.autocontrast(picture),
    "Equalize": lambda picture, *_: ImageOps.equalize(picture),
    "PosterizeOriginal": lambda picture, bits, _: ImageOps.posterize(picture, int(bits)),
    "Solarize": lambda picture, threshold, _: ImageOps.solarize(picture, threshold),
    "SolarizeAdd": lambda picture, added, _: picture.point(lambda level: level + int(added) * (level < 128)),
    "Contrast": lambda picture, factor, _: JITTERS["contrast"](picture, factor),
    "Sharpness": lambda picture, factor, _: ImageEnhance.Sharpness(picture).enhance(factor),
    "GaussianBlur": lambda picture, radius, _: picture.filter(ImageFilter.GaussianBlur(radius)),
    "Rotate": lambda picture, angle, filter: picture.rotate(angle, filter, fillcolor=FILL),
    "ShearX": lambda picture, shear, filter: warped(picture, filter, b=shear),
    "ShearY": lambda picture, shear, filter: warped(picture, filter, d=shear),
    "TranslateXRel": lambda picture, share, filter: warped(picture, filter, c=share * picture.width),
    "TranslateYRel": lambda picture, share, filter: warped(picture, filter, f=share * picture.height),
}
POLICY = {
    "op": "timm_rand_augment",
    "ops": [[name, 0.8, 10] for name in OPS],
    "num_layers": 3,
    "magnitude_std": "uniform",
    "filter": ["nearest", "linear", "cubic"],
    "fill": FILL,
    **pictures.BLENDS,
}
RECIPE = pipeline([*CROP, JITTER, POLICY], x=RGB)


def jittered(picture, drawn):
    for name in np.array(list(JITTERS))[drawn["fn_idx"]]:
        picture = JITTERS[name](picture, drawn[f"{name}_factor"])
    return picture


def augmented(picture, drawn):
    for op, applied, magnitude, filter in zip(*drawn.values()):
        if applied:
            picture = list(OPS.values())[op](picture, magnitude, PILLOW[POLICY["filter"][filter]])
    return picture


def cropped(array, box, flip, filter=None):
    part = array[box["top"] :, box["left"] :][: box["height"], : box["width"]]
    part = pictures.pillow_resize(part, 20, 24, filter or CROP[0]["filter"][box["interpolation"]])
    return part[:, ::-1] if flip["applied"] else part


@pytest.fixture(scope="module")
def in_groups():
    with engine_with({"kind": "gpu"}) as engine:
        yield engine


@pytest.fixture(params=["engine", "in_groups"])
def any_engine(request):
    return request.getfixturevalue(request.param)


def items(engine, described, inputs=PHOTOS):
    """Each input, its output, and its draws for each stage."""
    result = engine.run_sync(described, inputs, join=False, seed=0)
    return [(*pair, *item_draws(result.draws, row)) for row, pair in enumerate(zip(inputs, result["output"]))]


@pytest.mark.pocl
def test_a_recipe_is_pillows(engine):
    for photo, actual, box, flip, jitter, policy in items(engine, RECIPE):
        assert_same(actual, augmented(jittered(Image.fromarray(cropped(photo, box, flip)), jitter), policy), policy)


def test_edits_at_any_size_are_pillows(any_engine, photos=PHOTOS):
    for photo, actual, jitter, policy in items(any_engine, pipeline([JITTER, POLICY], x=RGB), photos):
        assert_same(actual, augmented(jittered(Image.fromarray(photo), jitter), policy), (photo.shape, policy))


def test_each_stage_has_the_blends_of_its_own_pillow(engine):
    """Both releases' arithmetic is written out, as only one can be installed."""
    stages = [{"op": "color_jitter", "brightness": [0.3, 1.2], "pillow": release} for release in ("13.0", "13.1")]
    for photo, actual, cut, rounded in items(engine, pipeline(stages, x=RGB), PHOTOS[:20]):
        between = np.floor(photo * np.float32(cut["brightness_factor"])).clip(0, 255)
        assert_same(actual, (between * np.float32(rounded["brightness_factor"]) + 0.5).clip(0, 255).astype("uint8"))
    rows = [np.arange(7, high + 1, dtype="uint8")[None] for high in range(8, 256)]
    stretches = {
        "13.0": lambda row: row * (255 / np.ptp(row)) - 7 * (255 / np.ptp(row)),
        "13.1": lambda row: (row - 7) * 255 // np.ptp(row),
    }
    for release, stretch in stretches.items():
        stage = {"op": "random_autocontrast", "p": 1, "pillow": release}
        for row, actual, _ in items(engine, pipeline([stage], x={"layout": "HW"}), rows):
            assert_same(actual, stretch(row.astype(int)).astype("uint8"), release)


def test_the_hue_of_every_colour(engine):
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3].copy()
    ((_, actual, drawn),) = items(engine, pipeline([{"op": "color_jitter", "hue": [0.1, 0.4]}], x=RGB), [colours])
    assert np.array_equal(actual, turned_hue(Image.fromarray(colours), drawn["hue_factor"]))


def test_a_blur_is_nearly_always_the_rounded_gaussian(any_engine, count=30):
    blur, errors = pipeline([{"op": "gaussian_blur", "size": [23, 5], "sigma": [0.05, 5]}], x=RGB), []
    for photo, actual, drawn in items(any_engine, blur, varied_photos(count, 12, 50)):
        errors.append(abs(actual - cv2.GaussianBlur(np.float64(photo), (5, 23), drawn["sigma"])).max())
    assert max(errors) < 0.502


def test_nearest_samples_past_the_range_of_fixed_point(any_engine):
    turn = pipeline([{"op": "random_rotation", "degrees": [0.001, 0.005]}], x=RGB)
    ((photo, actual, drawn),) = items(any_engine, turn, [noise((5, 40_000, 3), "uint8")])
    assert_same(actual, Image.fromarray(photo).rotate(drawn["angle"]))


def test_a_seed_gives_the_same_items_in_any_batch_and_on_any_device(engine, in_groups):
    whole = engine.run_sync(RECIPE, PHOTOS[:40], join=False, seed=5)["output"]
    assert np.array_equal(in_groups.run_sync(RECIPE, PHOTOS[:40], join=False, seed=5)["output"], whole)
    assert np.array_equal(engine.run_sync(RECIPE, PHOTOS[:7], join=False, seed=5)["output"], whole[:7])
    assert_same(engine.run_sync(RECIPE, PHOTOS[0], seed=5)["output"], whole[0])
    assert not np.array_equal(engine.run_sync(RECIPE, PHOTOS[:40], join=False, seed=6)["output"], whole)


def test_no_draw_compiles_anything_and_launches_do_not_follow_the_batch():
    photos, launches = varied_photos(64, 300, 500), set()
    recipe = pipeline([CROP[0] | {"height": 224, "width": 224}, CROP[1], JITTER, POLICY], x=RGB)
    with clflow.Engine() as engine:
        engine.run_sync(recipe, photos[:2], join=False, seed=0)
        before = engine.stats()
        for seed, count in enumerate([64, 3, 64, 17, *[2] * 20]):
            so_far = engine.stats().kernel_launches
            engine.run_sync(recipe, photos[:count], join=False, seed=seed)
            launches.add(engine.stats().kernel_launches - so_far)
        assert (engine.stats().plans, engine.stats().builds) == (before.plans, before.builds)
    assert len(launches) == 1


def test_other_layouts_channels_and_frames(engine):
    """The frames of one item share its draws."""
    clips = [np.stack([photo, photo[::-1] // 2]) for photo in PHOTOS[:30]]
    policy = POLICY | {"fill": FILL[::-1]}
    planar = pipeline([JITTER, policy], x={"layout": "CNHW", "format": "bgr"})
    for clip, (_, actual, jitter, drawn) in zip(
        clips, items(engine, planar, [c.transpose(3, 0, 1, 2)[::-1] for c in clips])
    ):
        expected = [augmented(jittered(Image.fromarray(frame), jitter), drawn) for frame in clip]
        assert_same(actual[::-1].transpose(1, 2, 3, 0), expected)
    greys = [photo[..., 0] for photo in PHOTOS[:30]]
    for grey, actual, drawn in items(engine, pipeline([JITTER], x={"layout": "HW"}), greys):
        assert_same(actual, jittered(Image.fromarray(grey).convert("RGB"), drawn).convert("L"))


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_masks_and_points_follow_a_choice_of_moves(engine, dtype):
    stages = [
        {"op": "random_crop", "height": 20, "width": 20, "pad_if_needed": True, "input": "x", "name": "cut"},
        {"op": "random_rotation", "degrees": [-90, 90], "name": "turned"},
        {"op": "random_choice", "inputs": ["cut", "turned"], "name": "maybe"},
        {"op": "random_choice", "inputs": ["x", "maybe"], "weights": [1, 3], "name": "picture"},
        {"op": "follow", "input": "mask", "like": "picture", "name": "moved"},
    ]
    described = pipeline(stages, ["picture", "moved"], x={"layout": "HW"}, mask={"layout": "HW"})
    # Each pixel holds its own place, in the picture and at both ends of the mask's numbers.
    places = [1 + np.arange(h * w, dtype="uint8").reshape(h, w) for h in range(8, 16) for w in range(12, 16)]
    spread = np.array(1 if dtype == "uint8" else (1 << 48) + 1, dtype)
    result = engine.run_sync(described, {"x": places, "mask": [x * spread for x in places]}, join=False, seed=0)
    assert {each.shape == (20, 20) for each in result["picture"]} == {True, False}
    for row, (x, picture, mask) in enumerate(zip(places, result["picture"], result["moved"])):
        assert_same(mask, picture * spread)
        found = result.geometry["picture"].points_to_source(np.argwhere(picture)[:, ::-1] + 0.5, item=row)
        expected = np.array(divmod(picture[picture > 0] - 1, x.shape[1]))[::-1].T + 0.5
        assert abs(found - expected).max() < 0.501


def test_crops_in_the_padding_need_no_plan_of_their_own():
    stage, photos = {"op": "random_crop", "height": 4, "width": 5, "padding": [[40, 9], [8, 30]]}, varied_photos(40)
    with clflow.Engine() as engine:
        found = items(engine, pipeline([stage | {"fill": 7}], x=RGB), photos)
        assert engine.stats().plans == 1
    for photo, actual, drawn in found:
        padded = np.pad(photo, [*stage["padding"], (0, 0)], constant_values=7)
        assert_same(actual, padded[drawn["top"] :, drawn["left"] :][:4, :5])
    assert {bool((actual == 7).all()) for _, actual, _ in found} == {True, False}


def test_a_device_without_doubles_jitters_but_refuses_warps():
    with engine_with({"doubles": False}) as engine:
        for photo, actual, drawn in items(engine, pipeline([JITTER], x=RGB), PHOTOS[:20]):
            assert_same(actual, jittered(Image.fromarray(photo), drawn))
        with pytest.raises(clflow.DeviceError, match=r"random_rotation.*float64"):
            engine.run_sync(pipeline([{"op": "random_rotation", "degrees": [0, 9]}], x=RGB), PHOTOS[0])


@pytest.mark.heavy
def test_the_edits_run_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_edits")


def erased(engine, **fields):
    stage = {"op": "random_erasing", "p": 0.9, "scale": [0.2, 0.4], **fields}
    ones = [np.full((3, 50, 60 + at), 9, np.float32) for at in range(60)]
    for _, actual, drawn in items(engine, pipeline([stage], x={"layout": "CHW"}), ones):
        covered = np.zeros(actual.shape[1:], bool)
        for top, left, height, width in zip(*drawn.values()):
            covered[top : top + height, left : left + width] = True
        assert_same(actual != 9, np.broadcast_to(covered, actual.shape))
        yield actual[:, covered]


def test_erasing_with_constants(engine):
    assert (np.hstack(list(erased(engine, fill=[1, 2, 3], count=[1, 3]))).T == [1, 2, 3]).all()
    colours = [np.unique(box, axis=1) for box in erased(engine, noise="color")]
    assert len(np.unique(np.hstack(colours))) == 3 * sum(box.size > 0 for box in colours)


def test_erasing_with_noise_that_is_standard_normal_and_independent(engine, in_groups):
    channels = np.hstack(list(erased(engine, noise="pixel")))
    assert_same(np.hstack(list(erased(in_groups, noise="pixel"))), channels)
    shares, drawn = np.arange(1, 200) / 200, np.sort(channels, axis=None)
    found = np.searchsorted(drawn, [NormalDist().inv_cdf(share) for share in shares]) / drawn.size
    # Kolmogorov's bound for a chance of 1 in 1,000.
    assert drawn.size > 100_000 and abs(found - shares).max() < 1.95 / drawn.size**0.5
    assert drawn[0] < -3.7 and drawn[-1] > 3.7
    neighbours = np.corrcoef([*channels[:, 1:], channels[0, :-1]])
    assert abs(neighbours - np.eye(4)).max() < 0.02


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"op": "color_jitter", "hue": [0.2, 0.1]}, "smaller number first"),
        ({"op": "color_jitter", "hue": 0.6}, "hue"),
        ({"op": "gaussian_blur", "size": 4}, "odd"),
        ({"op": "rand_augment", "magnitude": 31}, "below num_magnitude_bins"),
        ({"op": "timm_rand_augment", "ops": [["Rotat", 1, 1]]}, "no op 'Rotat'.*Rotate"),
        ({"op": "random_choice", "inputs": ["x", "x"], "weights": [1]}, "1 weights for 2"),
        ({"op": "random_choice", "inputs": ["x"], "weights": [0]}, "cannot all be 0"),
        ({"op": "random_subset", "stages": [JITTER], "count": 2}, "2 different options of 1"),
        ({"op": "random_subset", "stages": [{"op": "color_jitter", "hues": 1}], "count": 1}, "hues"),
        ({"op": "random_subset", "stages": [{"op": "kernel"}], "count": 1}, "kernel"),
        ({"op": "random_erasing", "fill": 1, "noise": "pixel"}, "either"),
    ],
)
def test_wrong_fields(stage, cause):
    with pytest.raises(PipelineError, match=cause):
        pipeline([stage], x=RGB)


@pytest.mark.parametrize(
    ("stage", "x", "cause"),
    [
        (JITTER, noise((4, 4, 3)), "color_jitter.*works on uint8"),
        (JITTER, noise((4, 4, 4), "uint8"), "1 or 3 channels"),
        (POLICY, noise((4, 4, 1), "uint8"), "fill has 3 values"),
        ({"op": "random_crop", "height": 5, "width": 2}, noise((4, 4, 3)), "cannot cut 5x2 from 4x4"),
        ({"op": "gaussian_blur", "size": 9}, noise((4, 40, 3), "uint8"), "4x40 is too small"),
    ],
)
def test_wrong_pictures(engine, stage, x, cause):
    with pytest.raises(MismatchError, match=cause):
        engine.run_sync(pipeline([stage], x={"layout": "HWC"}), x)
