import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from clflow import Pipeline, PipelineError
from tests import pictures
from tests.pictures import CLIP, IMAGENET, as_tensor, assert_close, pillow_resize
from tests.support import ROOT

PHOTO = pictures.photo()
VIT = {"image_processor_type": "ViTImageProcessor"}
SIZES = [(300, 451), (451, 300), (1080, 1920), (224, 224), (5, 7), (9, 2), (400, 1334)]


def named(family, **options):
    return {"image_processor_type": f"{family}ImageProcessor", **options}


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("config", "size", "filter", "kept", "statistics"),
    [
        (named("ViT", size=224), (224, 224), "linear", np.s_[:], (0.5, 0.5)),
        (named("Siglip"), (224, 224), "cubic", np.s_[:], (0.5, 0.5)),
        (named("ConvNext"), (384, 384), "cubic", np.s_[:], (0.5, 0.5)),
        (named("ConvNext", size=224), (256, 384), "cubic", np.s_[16:240, 80:304], (0.5, 0.5)),
        (named("CLIP", size=224, crop_size=224), (224, 336), "cubic", np.s_[:, 56:280], CLIP),
        (named("Bit", size={"shortest_edge": 231}), (231, 347), "cubic", np.s_[3:227, 61:285], CLIP),
        (named("Detr"), (800, 1202), "linear", np.s_[:], IMAGENET),
        (named("Detr", size=400, max_size=500), (333, 500), "linear", np.s_[:], IMAGENET),
    ],
)
def test_a_class_fills_in_what_the_file_leaves_out(engine, config, size, filter, kept, statistics):
    actual = engine.run_sync(Pipeline.from_huggingface(config), {"image": PHOTO})["pixel_values"]
    assert_close(actual, as_tensor(pillow_resize(PHOTO, *size, filter)[kept], *statistics), 1e-5)


def test_padding_comes_after_normalizing(engine):
    config = named("Detr", size={"max_height": 96, "max_width": 96}, pad_size={"height": 96, "width": 128})
    result = engine.run_sync(Pipeline.from_huggingface(config), PHOTO)
    expected = np.pad(as_tensor(pillow_resize(PHOTO, 63, 96), *IMAGENET), [(0, 0), (0, 0), (0, 33), (0, 32)])
    assert_close(result["pixel_values"], expected, 1e-5)
    np.testing.assert_allclose(result.geometry["pixel_values"].to_source([0, 0, 96, 63]), [0, 0, 451, 300])


@pytest.mark.parametrize(
    "config",
    [
        {"image_processor_type": "ViTImageProcessorFast", "do_center_crop": None, "data_format": "channels_first"},
        {"image_processor_type": "ViTImageProcessorPil", "feature_extractor_type": "Other"},
        {"image_processor_type": None, "feature_extractor_type": "ViTFeatureExtractor"},
        {"model_type": "swin"},
        {"image_processor": VIT, "processor_class": "TrOCRProcessor"},
    ],
)
def test_other_names_for_a_class(config):
    assert Pipeline.from_huggingface(config) == Pipeline.from_huggingface(VIT)


def test_folders_and_files(tmp_path):
    expected = Pipeline.from_huggingface({**VIT, "size": 32})
    write(tmp_path, preprocessor_config={"size": 32}, processor_config={"processor_class": "Other"})
    with pytest.raises(PipelineError, match="does not name its class"):
        Pipeline.from_huggingface(tmp_path)
    write(tmp_path, config={"model_type": "vit", "hidden_size": 768})
    for source in (tmp_path, str(tmp_path), tmp_path / "preprocessor_config.json"):
        assert Pipeline.from_huggingface(source) == expected
    write(tmp_path, processor_config={"image_processor": named("CLIP")})
    assert Pipeline.from_huggingface(tmp_path) == Pipeline.from_huggingface(named("CLIP"))
    expected.save(tmp_path / "saved.json")
    assert Pipeline.load(tmp_path / "saved.json") == expected


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("{", "Expecting"), ("[]", "JSON object")])
def test_a_missing_or_broken_file(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(PipelineError, match=f"preprocessor_config.json.*{cause}"):
        Pipeline.from_huggingface(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("google/vit-base-patch16-224", "snapshot_download"),
        (224, "not int"),
        (named("Siglip2"), "Siglip2ImageProcessor is not supported"),
        (named("MobileViT", model_type="vit"), "MobileViTImageProcessor is not supported"),
        ({"model_type": "beit"}, "model type beit"),
        ({"size": 224}, "does not name its class"),
        (named("ViT", do_flip_channel_order=True), "'do_flip_channel_order'"),
        (named("ViT", auto_map={"AutoImageProcessor": "own.Processor"}), "'auto_map'"),
        (named("ViT", crop_pct=0.9), "'crop_pct'"),
        (named("ViT", resample=1), "resample = 1"),
        (named("ViT", resample=None), "resample = None"),
        (named("ViT", do_resize="false"), "do_resize must be true or false"),
        (named("ViT", size=None), "size must be"),
        (named("ViT", size={"height": -1, "width": 2}), "size must be"),
        (named("ViT", size={"longest_edge": 224}), "size = .*longest_edge"),
        (named("ViT", size=10**9), "height"),
        (named("ViT", do_center_crop=True), "crop_size must be"),
        (named("ViT", image_mean=[0.5, 0.5]), "image_mean must be"),
        (named("ViT", image_std=0), "std"),
        (named("ViT", data_format="channels_last"), "data_format"),
        (named("CLIP", use_square_size=True), "use_square_size"),
        (named("CLIP", crop_size={"shortest_edge": 224}), "crop_size must give"),
        (named("ConvNext", size=224, crop_pct=0), "crop_pct"),
        (named("ConvNext", size=[224, 224]), "size = "),
        (named("Detr", do_center_crop=True, crop_size=8), "do_center_crop"),
        (named("Detr", pad_size={"height": 800, "width": 1333}), "pad_size"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(config, cause):
    with pytest.raises(PipelineError, match=cause):
        Pipeline.from_huggingface(config)


def test_transformers_is_not_imported():
    code = f"import sys, clflow; clflow.Pipeline.from_huggingface({VIT}); sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.fixture
def transformers():
    if not pictures.PILLOW_13:
        pytest.skip("older Pillows order their passes otherwise")
    return pytest.importorskip("transformers")


def assert_matches(engine, imported, processor, sizes):
    assert processor.backend == "pil"
    for size in sizes:
        photo = pictures.photo(*size)
        expected = processor(Image.fromarray(photo), return_tensors="np")["pixel_values"]
        assert_close(engine.run_sync(imported, photo)["pixel_values"], expected, 1e-5, size)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "model", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small", "facebook/detr-resnet-50"]
)
def test_a_published_model_matches_transformers(engine, transformers, tmp_path, model):
    from huggingface_hub import hf_hub_download

    for name in ("preprocessor_config.json", "config.json"):
        hf_hub_download(model, name, local_dir=tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert_matches(engine, Pipeline.from_huggingface(tmp_path), processor, SIZES)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("ViT", "ConvNext", "Bit", "CLIP", "Siglip", "Detr")),
        *((family, {"size": 100}) for family in ("ViT", "ConvNext", "Bit", "CLIP", "Siglip", "Detr")),
        ("ViT", {"size": [40, 70], "resample": 0, "do_normalize": False}),
        ("ViT", {"size": 50, "default_to_square": False, "resample": 4, "do_rescale": False}),
        ("ViT", {"do_resize": False, "do_rescale": False, "do_normalize": False}),
        ("ViT", {"do_resize": None, "do_center_crop": True, "crop_size": [33, 64], "rescale_factor": 1 / 127.5}),
        ("ViT", {"image_mean": 0.25, "image_std": 0.75, "do_pad": True, "pad_size": [230, 250]}),
        ("ConvNext", {"size": 200, "crop_pct": 0.95, "do_center_crop": True, "crop_size": 171}),
        ("CLIP", {"size": {"shortest_edge": 60, "longest_edge": 80}, "do_center_crop": False}),
        ("Detr", {"size": 300, "max_size": 400, "pad_and_return_pixel_mask": False}),
        ("Detr", {"size": {"shortest_edge": 90, "longest_edge": 120}, "pad_size": {"height": 128, "width": 121}}),
        ("Detr", {"size": {"max_height": 480, "max_width": 470}, "pad_size": {"height": 480, "width": 480}}),
    ],
)
def test_options_match_transformers_as_written_and_as_saved(engine, transformers, tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_dict(options)
    assert_matches(engine, Pipeline.from_huggingface(named(family, **options)), processor, SIZES[:2] + SIZES[3:])
    processor.save_pretrained(tmp_path)
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert_matches(engine, Pipeline.from_huggingface(tmp_path), saved, SIZES[:1])


@pytest.mark.heavy
def test_model_types_get_the_class_that_transformers_gives_them(transformers):
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as CLASSES

    from clflow.huggingface import _MODEL_TYPES

    for family, model_types in _MODEL_TYPES.items():
        assert {CLASSES[each]["pil"] for each in model_types.split()} == {f"{family}ImageProcessorPil"}
