import json
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from clflow import Pipeline, PipelineError
from clflow.importers.huggingface import describe_processor
from clflow.importers.huggingface.classes import CLASSES
from clflow.importers.huggingface.model_types import MODEL_TYPES
from clflow.pipeline.model import from_processor
from docs.class_table import with_class_table
from tests.importers import conformance
from tests.support import pictures
from tests.support.common import ROOT
from tests.support.pictures import CLIP, IMAGENET, as_tensor, assert_close, pillow_resize

PHOTO = pictures.photo()
MANUAL = ROOT / "docs" / "importers.md"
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
        (named("Pix2Struct"), "Pix2StructImageProcessor is not supported"),
        (named("Nougat", model_type="vit"), "NougatImageProcessor is not supported"),
        ({"model_type": "fuyu"}, "model type fuyu"),
        ({"size": 224}, "does not name its class"),
        (named("ViT", do_flip_channel_order=True), "'do_flip_channel_order'"),
        (named("ViT", auto_map={"AutoImageProcessor": "own.Processor"}), "'auto_map'"),
        (named("ViT", crop_pct=0.9), "'crop_pct'"),
        (named("ViT", resample=6), "resample = 6"),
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
        (named("Gemma3", do_pan_and_scan=True), "pan_and_scan_min_crop_size must be"),
        (named("Vivit", size={"shortest_edge": 60, "longest_edge": 80}), "size = .*longest_edge"),
        (named("Tvp", size={"shortest_edge": 60, "longest_edge": 80}), "size = .*longest_edge"),
        (named("Owlv2", resample=0), "resample = 0 .* blur"),
        (named("DepthPro", do_rescale=False), "do_rescale = False"),
        (named("LayoutLMv3"), "apply_ocr = True"),
        (named("Mllama", do_pad=False), "do_pad = False"),
        (named("MobileViT", do_normalize=True), "do_normalize = True .* which ignores it"),
        (named("Kimi_K25", temporal_patch_size=2), "'temporal_patch_size'"),
        (named("Qwen2VL", patch_size="14"), "patch_size must be"),
        (named("Qwen2VL", size=224), "size must give shortest_edge and longest_edge"),
        (named("Sam2", resample=4), "resample = 4 .* torchvision back end"),
        (named("GotOcr2", crop_to_patches=True, max_patches=10**6), "max_patches must be"),
        (named("LlavaNext", size=336), "crop_size"),
        (named("LlavaOnevision", image_grid_pinpoints=[[384, 500]]), "image_grid_pinpoints"),
        (named("LlavaOnevision", image_grid_pinpoints=[384]), "image_grid_pinpoints"),
        (named("Detr", do_center_crop=True, crop_size=8), "do_center_crop"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(config, cause):
    with pytest.raises(PipelineError, match=cause):
        Pipeline.from_huggingface(config)


@pytest.mark.parametrize(
    ("family", "backend", "cause"),
    [("Sam2", "pil", "no pil back end"), ("Emu3", "torchvision", "no torchvision back end"), ("ViT", "fast", "'fast'")],
)
def test_a_back_end_that_the_class_lacks_is_refused(family, backend, cause):
    with pytest.raises(PipelineError, match=cause):
        Pipeline.from_huggingface(named(family), backend)


def test_a_config_has_pillows_values_unless_its_class_has_only_torchvisions():
    assert Pipeline.from_huggingface(VIT) == Pipeline.from_huggingface(VIT, "pil")
    assert Pipeline.from_huggingface(VIT) != Pipeline.from_huggingface(VIT, "torchvision")
    assert Pipeline.from_huggingface(named("Sam2")) == Pipeline.from_huggingface(named("Sam2"), "torchvision")


def test_wrong_values_are_refused_and_never_crash():
    rng = random.Random(0)
    wrong = [
        None,
        True,
        0,
        -1,
        10**30,
        0.5,
        float("nan"),
        "x",
        [],
        [0, 0],
        [[1]],
        {},
        {"height": 1},
        {"longest_edge": 1},
    ]
    refused = 0
    for name, row in CLASSES.items():
        for field in rng.sample(sorted({*row.defaults, "size", "pad_size", "rescale_factor", "image_mean"}), 4):
            try:
                Pipeline.model_validate(describe_processor({"image_processor_type": name, field: rng.choice(wrong)}))
            except (PipelineError, ValidationError):
                refused += 1
    assert refused > 2 * len(CLASSES)


def test_transparent_pictures_are_laid_over_white_if_the_class_converts(engine):
    picture = Image.new("RGBA", (3, 2), (10, 20, 30, 0))
    for converts, colour in [(True, [255, 255, 255]), (False, [10, 20, 30])]:
        config = named("ViT", do_convert_rgb=converts, do_resize=False, do_rescale=False, do_normalize=False)
        assert (
            engine.run_sync(Pipeline.from_huggingface(config), picture)["pixel_values"][0, :, 0, 0].tolist() == colour
        )


def test_a_transparent_file_loses_its_alpha_as_in_transformers(engine, tmp_path):
    Image.new("RGBA", (3, 2), (10, 20, 30, 0)).save(path := tmp_path / "clear.png")
    config = named("ViT", do_convert_rgb=True, do_resize=False, do_rescale=False, do_normalize=False)
    result = engine.run_sync(Pipeline.from_huggingface(config), [path, path.read_bytes()])
    assert result["pixel_values"][:, :, 0, 0].tolist() == [[10, 20, 30]] * 2


def test_numbers_may_be_written_in_other_ways():
    loose = named("CLIP", size={"shortest_edge": 210.0}, crop_size=[210.0, 200], resample=2.0, image_mean=[0.5])
    clean = named("CLIP", size={"shortest_edge": 210}, crop_size=[210, 200], resample=2, image_mean=0.5)
    assert Pipeline.from_huggingface(loose) == Pipeline.from_huggingface(clean)
    with pytest.raises(PipelineError, match="whole numbers"):
        Pipeline.from_huggingface(named("CLIP", size=210.5))


def test_a_fit_is_exact_unless_it_is_a_processors():
    imported = Pipeline.from_huggingface(named("Detr", size={"max_height": 224, "max_width": 224}))
    assert imported.infer((720, 1280, 3))["pixel_values"].shape == (1, 3, 125, 224)
    own = {"inputs": {"x": {"layout": "HW"}}, "stages": [{"op": "resize", "height": 224, "width": 224, "fit": True}]}
    assert Pipeline.load(own).infer((720, 1280))["output"].shape == (126, 224)
    assert Pipeline.load(own | {"version": 1}).infer((720, 1280))["output"].shape == (125, 224)


def test_a_list_is_padded_to_its_largest_picture_with_a_mask(engine):
    given = [pictures.photo(30, 60), pictures.photo(50, 40)]
    result = engine.run_sync(Pipeline.from_huggingface(named("Detr", size=20, max_size=100)), given)
    for at, (height, width) in enumerate([(20, 40), (25, 20)]):
        margins = [(0, 25 - height), (0, 40 - width)]
        expected = as_tensor(pillow_resize(given[at], height, width), *IMAGENET)[0]
        assert_close(result["pixel_values"][at], np.pad(expected, [(0, 0), *margins]), 1e-5)
        assert_close(result["pixel_mask"][at], np.pad(np.ones((height, width), np.int64), margins))


def test_the_manuals_table_of_classes_is_current():
    page = MANUAL.read_text(encoding="utf-8")
    assert page == with_class_table(page), "run python -m docs.generate"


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
        ("Qwen2VL", {"size": {"shortest_edge": 3000, "longest_edge": 9000}, "do_normalize": False}),
        ("Janus", {"size": {"height": 48, "width": 48}, "image_mean": [0.1, 0.2, 0.3]}),
        ("Idefics", {"size": {"height": 30, "width": 40}}),
    ],
)
def test_the_options_of_one_call(engine, transformers, family, options):
    processor = conformance.load(f"{family}ImageProcessor", "pil")
    pipeline = from_processor(processor, overrides=options)
    conformance.assert_matches(engine, pipeline, processor, conformance.SIZES[:2], **options)


@pytest.mark.heavy
def test_loaded_processors(transformers, tmp_path):
    loaded = transformers.CLIPImageProcessor(size=100)
    expected = Pipeline.from_huggingface(named("CLIP", size=100), "torchvision")
    assert Pipeline.from_huggingface(loaded) == Pipeline.from_huggingface(SimpleNamespace(image_processor=loaded))
    assert Pipeline.from_huggingface(loaded) == expected != Pipeline.from_huggingface(loaded, "pil")
    loaded.save_pretrained(tmp_path)
    assert Pipeline.from_huggingface(tmp_path, "torchvision") == expected

    class CLIPImageProcessor(transformers.CLIPImageProcessor):
        pass

    with pytest.raises(PipelineError, match="CLIPImageProcessor is not supported, as it has its own code"):
        Pipeline.from_huggingface(CLIPImageProcessor())


@pytest.mark.heavy
def test_a_hundred_classes_are_imported_with_all_their_back_ends_and_the_rest_are_refused(transformers):
    installed = {}
    for path in Path(transformers.__file__).parent.glob("models/*/image_processing_*.py"):
        for name, base in re.findall(
            r"(?m)^class (\w+ImageProcessor)(?:Pil)?\((\w+Backend|Base\w+)\)", path.read_text()
        ):
            installed.setdefault(name, set()).add("torchvision" if base == "TorchvisionBackend" else "pil")
    del installed["TimmWrapperImageProcessor"]
    for name, backends in installed.items():
        if name in CLASSES:
            assert set(CLASSES[name].backends) == backends
        else:
            with pytest.raises(PipelineError, match=f"the class {name} is not supported"):
                Pipeline.from_huggingface({"image_processor_type": name})
    assert len(installed.keys() & CLASSES.keys() - conformance.NEEDED.keys()) >= 100


@pytest.mark.heavy
def test_model_types_get_the_class_that_transformers_gives_them(transformers):
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as CLASSES

    for stem, model_types in MODEL_TYPES.items():
        found = {name.removesuffix("Pil") for each in model_types.split() for name in CLASSES[each].values() if name}
        assert found == {f"{stem}ImageProcessor"}
