"""Given its draws, each item is what torchvision's and timm's own functions make of the picture."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.peers import training
from clflow import Pipeline
from tests.support import pictures
from tests.support.chance import varied_photos
from tests.support.common import pipeline
from tests.support.transforms import make, names

pytestmark = pytest.mark.heavy
COUNTS = [24, pytest.param(200, marks=pytest.mark.exhaustive)]

# Each is tried in v1 and in v2.
TORCHVISION = [
    "RandomResizedCrop((33, 40))",
    "RandomResizedCrop(24, (0.5, 3.0), (0.2, 0.4), BICUBIC)",
    "RandomCrop((9, 11))",
    "RandomCrop((50, 40), (1, 2, 3, 4), True, (1, 2, 3))",
    "RandomCrop(60, 3, True, padding_mode='edge')",
    "RandomCrop(12, (4, 2), padding_mode='reflect')",
    "RandomHorizontalFlip()",
    "RandomVerticalFlip(0.3)",
    "ColorJitter(0.8, 0.9, 1.5, 0.5)",
    "ColorJitter(contrast=0.4, hue=(0.1, 0.2))",
    "RandomGrayscale(0.5)",
    "RandomInvert()",
    "RandomSolarize(100.5)",
    "RandomPosterize(3)",
    "RandomAutocontrast(0.8)",
    "RandomEqualize(0.8)",
    "RandomAdjustSharpness(2.3, 0.8)",
    "GaussianBlur((9, 5), (0.1, 4))",
    "RandomRotation(180)",
    "RandomRotation(50, BILINEAR, expand=True, fill=(9, 8, 7))",
    "RandomRotation((90, 90), BILINEAR, expand=True)",
    "RandomRotation(30, BICUBIC, center=(3, 7), fill=200)",
    "RandomAffine(0, (0.2, 0.3), (0.5, 1.5))",
    "RandomAffine(40, (0.1, 0.2), (0.8, 1.2), (-10, 10, -20, 5), BILINEAR, (1, 2, 3))",
    "RandomAffine(10, shear=15, interpolation=BICUBIC, center=(5, 2))",
    "RandAugment()",
    "RandAugment(3, 14, 17, BILINEAR, 128)",
    "TrivialAugmentWide()",
    "TrivialAugmentWide(interpolation=BILINEAR, fill=[3, 4, 5])",
    "RandomApply([v1.ColorJitter(0.4, 0.4), v2.RandomRotation(20)], 0.6)",
    "RandomApply([v1.RandomResizedCrop(20), v2.Grayscale(3)])",
    "RandomChoice([v1.RandomInvert(0.9), v2.RandomAffine(9), v2.Compose([v1.RandomEqualize(), v1.ColorJitter(1)])])",
    "RandomChoice([v1.Resize(20), v2.RandomCrop(7), v2.ColorJitter(0.5)], [1, 2, 3])",
]
OTHERS = [
    "v1.ToTensor(), v1.RandomErasing(0.8, value=(1, 2, 3))",
    "v2.RandomErasing(0.8, (0.3, 0.9), value=77)",
    "v2.ToImage(), v2.RandomResizedCrop(20), v2.RandomHorizontalFlip(), v2.RandomErasing()",
    "v2.ToImage(), v2.RandomInvert(), v1.RandomPosterize(4), v2.RandomSolarize(99), v2.RandomEqualize()",
    "v1.Grayscale(), v1.ColorJitter(0.4, 0.4, 0.4, 0.2), v1.RandAugment(fill=9)",
    *(
        f"timm_recipe(32, {options})"
        for options in [
            "auto_augment='rand-m7-n3-mstd101-mmax20-p0.9', interpolation='bilinear'",
            "auto_augment='rand-m9-n4-p1-t3aw', interpolation='nearest', vflip=0.5",
            "auto_augment='original-mstd0.5'",
            "auto_augment='v0'",
            "auto_augment='3a'",
            "auto_augment='augmix-m5-w4'",
            "train_crop_mode='rkrc', color_jitter_prob=0.5, grayscale_prob=0.2",
            "train_crop_mode='rkrr', re_prob=0.7, re_count=3, re_mode='rand'",
        ]
    ),
]
RECIPES = [
    "torchvision_recipe()",
    "torchvision_recipe(v1.TrivialAugmentWide(interpolation=BILINEAR), erase=0.1)",
    "timm_recipe(interpolation='random')",
    f"timm_recipe(interpolation='random', auto_augment={training.RAND_AUGMENT!r}, re_prob=0.25, re_mode='pixel')",
]


def assert_items(outputs, photos, expected_of, within=0):
    for row, (photo, actual) in enumerate(zip(photos, outputs, strict=True)):
        expected = training.as_array(expected_of(Image.fromarray(photo), row))
        assert actual[0].shape == expected.shape
        pictures.assert_close(actual[0], np.where(expected == expected, expected, actual[0]), within, row)


def assert_replays(engine, transform, photos, within=0):
    imported = Pipeline.from_torchvision(transform)
    assert Pipeline.model_validate_json(imported.to_json()) == imported
    result = engine.run_sync(imported, photos, join=False, seed=1)

    def expected_of(picture, row):
        return training.replayed(transform, picture, training.item_draws(result.draws, row))

    assert_items(result["tensor"], photos, expected_of, within)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("text", TORCHVISION)
def test_each_transform_of_torchvision(engine, text, version, count):
    assert_replays(engine, make(f"{version}.{text}"), varied_photos(count), within="Blur" in text)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("text", OTHERS)
def test_erasing_tensors_greys_and_timms_options(engine, text, count):
    assert_replays(engine, make(text), varied_photos(count))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("text", RECIPES)
def test_the_recipes_of_torchvision_and_timm(engine, text, count):
    assert_replays(engine, make(text), varied_photos(count, 150, 500))


@pytest.mark.parametrize("count", [4, COUNTS[1]])
def test_the_views_of_dino(engine, count):
    views, photos = training.dino_views(), varied_photos(count, 150, 500)
    result = engine.run_sync(Pipeline.from_torchvision(views), photos, join=False, seed=2)
    assert list(result) == [f"view{at}" for at in range(10)]
    for name, view in zip(result, views):
        own = {stage: drawn for stage, drawn in result.draws.items() if stage.startswith(f"{name}.")}

        def expected_of(picture, row, view=view, own=own):
            return training.replayed(view, picture, training.item_draws(own, row))

        assert_items(result[name], photos, expected_of, within=1)
    assert len({result.draws[f"{name}.color_jitter"]["hue_factor"][0] for name in result}) == 10


@pytest.mark.parametrize("count", COUNTS)
def test_the_recipe_of_lerobot(engine, count):
    ranges = {"brightness": [0.8, 1.2], "contrast": [0.8, 1.2], "saturation": [0.5, 1.5], "hue": [-0.05, 0.05]}
    stages = [{"op": "color_jitter", name: ends} for name, ends in ranges.items()]
    stages.append({"op": "random_adjust_sharpness", "sharpness_factor": [0.5, 1.5], "p": 1})
    stages.append({"op": "random_affine", "degrees": [-5, 5], "translate": [0.05, 0.05]})
    subset, photos = {"op": "random_subset", "stages": stages, "count": 3}, varied_photos(count)
    result = engine.run_sync(pipeline([subset], x={"layout": "HWC"}), photos, join=False, seed=3)
    functional = names()["v2"].functional

    def expected_of(picture, row):
        (drawn,) = training.item_draws(result.draws, row)
        assert sum(drawn["applied"]) == 3
        for at, name in enumerate([*ranges, "sharpness"]):
            if drawn["applied"][at]:
                picture = getattr(functional, f"adjust_{name}")(picture, drawn[f"{at}.{name}_factor"])
        moves = (drawn[f"5.{name}"] for name in ("angle", "translate", "scale", "shear"))
        return functional.affine(picture, *moves) if drawn["applied"][5] else picture

    assert_items([each[None] for each in result["output"]], photos, expected_of)
