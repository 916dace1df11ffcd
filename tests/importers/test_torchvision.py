"""torchvision's and timm's own transforms are the references."""

import numpy as np
import pytest
from PIL import Image

import clflow
from clflow import Pipeline, PipelineError
from tests.support import pictures
from tests.support.common import noise
from tests.support.pictures import assert_close
from tests.support.transforms import make, names

pytestmark = pytest.mark.heavy

PHOTOS = [pictures.photo(), pictures.photo(640, 425), noise((5, 7, 3), "uint8"), noise((90, 23, 3), "uint8")]


def expected(transform, photo, backend):
    import torch

    given = Image.fromarray(photo) if backend == "pil" else torch.from_numpy(photo.transpose(2, 0, 1).copy())
    result = transform(given)
    return (np.atleast_3d(result) if isinstance(result, Image.Image) else result.numpy())[None]


def assert_matches(engine, transform, backend="pil", photos=PHOTOS, within=0):
    imported = Pipeline.from_torchvision(transform, backend)
    for photo, actual in zip(photos, engine.run_sync(imported, photos, join=False)["tensor"], strict=True):
        assert_close(actual, expected(transform, photo, backend), within, f"{transform} on {photo.shape}")
    return imported


def assert_matches_but_for_ties(engine, transform, is_preset):
    """A float resize whose last bit differs may round a half the other way. torch's own CPU kernels differ so."""
    mean, std = (np.reshape(getattr(transform, *pair), (-1, 1, 1)) for pair in [("mean", 0), ("std", 1)])
    results = engine.run_sync(Pipeline.from_torchvision(transform, "torchvision"), PHOTOS[:3], join=False)["tensor"]
    for photo, actual in zip(PHOTOS[:3], results, strict=True):
        wanted = expected(transform, photo, "torchvision")
        assert_close(actual, wanted, 1.001 / 255 / std.min() if is_preset else 1, transform)
        # Floats are neither rounded nor scaled.
        levels = expected(transform, photo.astype("float32"), "torchvision") * std + mean
        assert (abs(levels[actual != wanted] % 1 - 0.5) < 1e-3).all(), (transform, photo.shape)


def test_every_preset_for_pictures(engine):
    models, presets = names()["models"], {}
    for module in (models, models.quantization, models.segmentation, models.detection):
        for model in models.list_models(module):
            for weights in models.get_model_weights(model):
                presets[repr(weights.transforms())] = weights.transforms()
    assert sum("ImageClassification" in text for text in presets) >= 20
    for preset in presets.values():
        assert_matches(engine, preset, photos=PHOTOS[:3])
        assert_matches_but_for_ties(engine, preset, is_preset=True)


@pytest.mark.parametrize("text", ["v1.Resize(200, BICUBIC, antialias=False)", "timm.ResizeKeepRatio(211)"])
def test_v1_resizes_a_tensor_of_bytes_as_floats(engine, text):
    assert_matches_but_for_ties(engine, make(text), is_preset=False)


@pytest.mark.parametrize("step", [10, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_the_evaluation_configs_of_timm(engine, step):
    import timm

    configs = {}
    for model in timm.list_models(include_tags=True):
        given = timm.get_pretrained_cfg(model).to_dict()
        for at_test_size in (False, True):
            config = timm.data.resolve_data_config({}, given, use_test_size=at_test_size)
            configs.setdefault(repr(config), (config, config if at_test_size else given))
    assert len(configs) >= 200
    for config, section in list(configs.values())[::step]:
        imported = assert_matches(engine, timm.data.create_transform(**config), photos=PHOTOS[:2])
        # A config has Pillow 13's values, whichever is installed.
        stages = imported.stages[0].model_copy(update={"convention": "pillow"}), *imported.stages[1:-1]
        assert Pipeline.from_huggingface({"pretrained_cfg": section}).stages[:-1] == stages


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("backend", "text"),
    [
        ("pil", "v1.Resize(40, BICUBIC, max_size=55), v1.CenterCrop((33, 48)), v1.ToTensor(), v1.Normalize(0.5, 2)"),
        ("pil", "v2.Resize((31, 50), LANCZOS), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*IMAGENET)"),
        ("pil", "v2.Resize(30, 5), v2.ToDtype(torch.float32), v2.RandomVerticalFlip(0)"),
        ("pil", "v1.Grayscale(), v1.Resize([20], NEAREST_EXACT), v2.RGB(), v1.Pad((1, 2), (1, 2, 3)), v2.ToTensor()"),
        ("pil", "v2.Grayscale(3), v2.Pad((1, 2, 3, 4), padding_mode='reflect'), v1.RandomHorizontalFlip(1)"),
        ("pil", "v2.ToImage(), v2.Resize(30, BICUBIC), v2.ToDtype(torch.float32), v2.ToDtype(torch.float16)"),
        ("pil", "v1.Pad(3, padding_mode='symmetric'), timm.CenterCropOrPad((21, 44), padding_mode='edge')"),
        ("pil", "timm.TrimBorder(2), v1.Resize(30), timm.CenterCropOrPad((37, 44), (9, 0, 255))"),
        ("pil", "create_transform((3, 48, 64), crop_mode='squash', crop_pct=0.9, normalize=False)"),
        ("torchvision", "v2.Resize(40), v2.CenterCrop(45), v2.ConvertImageDtype(), v2.ToPureTensor()"),
        ("torchvision", "torch.nn.Sequential(v2.Resize((9, 70), antialias=False), torch.nn.Identity(), v2.Pad(2, 7))"),
        ("torchvision", "v1.Resize(33, NEAREST), v2.Resize(21, NEAREST_EXACT), v1.ConvertImageDtype(torch.float32)"),
        ("torchvision", "v1.ToPILImage(), v2.Compose([v1.Resize(25, BOX), v1.PILToTensor()])"),
    ],
)
def test_transforms_match_to_the_bit(engine, backend, text):
    imported = assert_matches(engine, make(text), backend)
    assert Pipeline.model_validate_json(imported.to_json()) == imported


def test_new_sizes_need_no_new_plans():
    transform = make("v1.Resize(20), timm.CenterCropOrPad((17, 33), 9), v1.ToTensor()")
    photos = [noise((20 + 7 * step, 90 - 5 * step, 3), "uint8") for step in range(10)]
    with clflow.Engine() as engine:
        for given in [photos, *([photo] for photo in photos)]:
            assert_matches(engine, transform, photos=given)
        assert engine.stats().plans <= 2


@pytest.mark.parametrize("mode", ["center", "border"])
def test_timms_sizes_need_no_new_plans(mode):
    """Sides of 640 put many of the others on a half, where the order of timm's divisions decides."""
    transform = names()["create_transform"]((3, 56, 112), crop_mode=mode, crop_pct=1.0)
    photos = [noise(shape, "uint8") for side in range(20, 400, 20) for shape in [(side, 640, 3), (640, side, 3)]]
    with clflow.Engine() as engine:
        assert_matches(engine, transform, photos=photos)
        for photo in photos[:6]:
            assert_matches(engine, transform, photos=[photo])
        assert engine.stats().plans <= 2


def test_the_tensors_that_a_transform_takes_are_taken(engine):
    transform, torch = make("v2.Resize((20, 30)), v2.ToDtype(torch.float32, True)"), names()["torch"]
    imported = Pipeline.from_torchvision(transform, "torchvision")
    tensors = [torch.from_numpy(photo.transpose(2, 0, 1).copy()) for photo in PHOTOS]
    wanted = torch.stack([transform(each) for each in tensors]).numpy()
    assert_close(engine.run_sync(imported, tensors[0])["tensor"], wanted[:1])
    assert_close(engine.run_sync(imported, [*tensors[:2], *PHOTOS[2:]])["tensor"], wanted)
    assert_close(engine.run_sync(imported, torch.stack([tensors[2]] * 3))["tensor"], wanted[[2, 2, 2]])


def test_a_resize_of_floats(engine):
    assert_matches(engine, make("v1.ToTensor(), v1.Resize(50), v1.Normalize(*IMAGENET)"), within=1e-5)


@pytest.mark.parametrize(
    ("backend", "text", "cause"),
    [
        ("pil", "v1.Resize(9), v1.RandomPerspective()", r"transform 1 \(RandomPerspective\): it is not supported"),
        ("pil", "v2.RandomApply([v2.Resize(9), v2.AugMix()])", r"\(RandomApply\): transform 1 \(AugMix\): it is not"),
        ("pil", "{'a': v2.Resize(9), 'b': v2.AutoAugment()}", r"view 'b': transform 0 \(AutoAugment\)"),
        ("pil", "v2.CutMix(num_classes=3)", "CutMix.*apply it to what the loader gives"),
        ("pil", "v2.RandomApply([v1.ToTensor()])", "one type, whichever"),
        ("pil", "v2.ToImage(), v2.ColorJitter(0.4)", "ColorJitter.*put it before ToImage"),
        ("pil", "v1.ToTensor(), v2.RandomInvert()", "would get a float32 tensor"),
        ("pil", "v2.RandomErasing(value='random')", "random_erasing.*noise needs floats"),
        ("pil", "v2.RandomRotation(9, fill={'others': 1})", "dict of fills"),
        ("pil", "v2.RandomCrop(9, -1)", "negative"),
        ("pil", "timm_recipe(auto_augment='augmix-b1')", "AugMixAugment.*blended"),
        ("pil", "timm_recipe(naflex=True)", "RandomResizedCropToSequence.*not supported"),
        ("pil", "v1.Lambda(abs)", "Lambda.*cannot see"),
        ("pil", "v1.Resize(9), abs", r"\(abs\).*cannot see"),
        ("pil", "type('Resize', (v1.Resize,), {'__module__': 'mine'})(9)", "cannot see"),
        ("pil", "v1.FiveCrop(3)", "FiveCrop.*not supported"),
        ("pil", "models.ResNet18_Weights.DEFAULT", r"weights.transforms\(\)"),
        ("pil", "models.ResNet18_Weights.DEFAULT.transforms", r"weights.transforms\(\)"),
        ("pil", "models.video.R3D_18_Weights.DEFAULT.transforms()", "VideoClassification"),
        ("pil", "v1.Normalize(0, 1)", "would get a PIL image"),
        ("pil", "v1.Resize((3, 4), max_size=9)", "max_size"),
        ("pil", "v2.Resize(None, max_size=9)", "size=None"),
        ("pil", "v1.Pad(-1)", "negative"),
        ("pil", "v1.ToTensor(), v1.ToPILImage()", "would get a float32 tensor"),
        ("pil", "v1.ToTensor(), v2.ToDtype(torch.uint8, True)", "scaling float32 to uint8"),
        ("pil", "v2.ToImage(), v2.ToDtype({'others': None})", "dict of dtypes"),
        ("torchvision", "v1.ToTensor()", 'backend="pil"'),
        ("torchvision", "v2.Normalize([0], [1])", "would get a uint8 tensor"),
        ("torchvision", "v2.Grayscale()", "PIL image only"),
        ("torchvision", "v2.Resize(9, BOX)", "with box"),
        ("opencv", "v2.Resize(9)", "backend must be"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(backend, text, cause):
    with pytest.raises(PipelineError, match=cause):
        Pipeline.from_torchvision(make(text), backend)
