"""Accelerated processors against the originals, and published models' answers from each."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import clflow
from clflow import InputError, Pipeline, PipelineError
from clflow.sources.file_bytes import FileBytes
from tests.support import cuda, pictures
from tests.support.common import PHOTO, noise
from tests.support.engines import engine_in
from tests.support.processors import MARKS, assert_alike, tiny_tokenizer

pytestmark = pytest.mark.heavy

WIDE, TALL, SMALL = (Image.fromarray(pictures.photo(*size)) for size in [(97, 150), (131, 88), (30, 41)])
TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 36}, "return_row_col_info": True}


@pytest.fixture
def clip(transformers):
    return transformers.CLIPImageProcessor(size=40, crop_size=32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "images", "options"),
    [
        ("CLIPImageProcessorPil", WIDE, {"size": 50, "do_center_crop": None}),
        ("VideoLlavaImageProcessor", [WIDE, TALL], {"size": 50, "crop_size": 40, "do_resize": None}),
        ("Qwen2VLImageProcessor", [[WIDE, TALL], [SMALL]], {"max_pixels": 9000}),
        ("DetrImageProcessorPil", [WIDE, TALL], {"size": {"shortest_edge": 60, "longest_edge": 80}}),
        ("SamImageProcessor", [WIDE, TALL], {"size": {"longest_edge": 50}, "pad_size": {"height": 50, "width": 50}}),
        ("Idefics3ImageProcessor", [[WIDE, SMALL], [], [TALL]], TILES),
        ("MllamaImageProcessor", [[WIDE], [TALL, SMALL]], {"size": {"height": 40, "width": 40}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_keys_containers_and_values(transformers, accelerate, engine, name, images, options):
    original = getattr(transformers, name)()
    for tensors in ("pt", "np", None):
        before = engine.stats().runs
        actual = accelerate(original)(images, return_tensors=tensors, **options)
        assert engine.stats().runs > before
        assert_alike(actual, original(images, return_tensors=tensors, **options), tensors)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "images", "options"),
    [
        ("DetrImageProcessor", [WIDE, TALL], {"size": {"shortest_edge": 60, "longest_edge": 80}}),
        ("Idefics3ImageProcessor", [[WIDE, SMALL], [], [TALL]], TILES),
        ("CLIPImageProcessor", [WIDE, TALL], {"size": 40, "do_center_crop": False, "return_tensors": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pixels_for_cuda_are_never_downloaded(transformers, accelerate, monkeypatch, name, images, options):
    """The stand-in's memory is shown to torch as the host's, and the host counts as CUDA."""
    monkeypatch.setattr("clflow.runtime.cuda.dlpack.CUDA", 1)
    monkeypatch.setattr("clflow.integrations.transformers.forms.is_cuda", lambda device: True)
    original, options = getattr(transformers, name)(), {"return_tensors": "pt"} | options
    with cuda.standing_in(), engine_in("device") as engine:
        assert_alike(accelerate(original, engine)(images, **options), original(images, **options))
        assert engine.stats().runs and not engine.stats().bytes_downloaded


def test_pictures_in_every_form_and_sizes_that_stay_apart(accelerate, clip):
    import torch

    fast, array, clear = accelerate(clip), np.array(WIDE), noise((50, 60, 4), "uint8")
    planar = torch.from_numpy(array).permute(2, 0, 1).contiguous()
    others = [WIDE.convert("L"), WIDE.convert("P"), Image.fromarray(clear), clear, str(PHOTO)]
    for images in (array, planar, np.stack([array] * 2), [planar, *others]):
        assert_alike(fast(images, return_tensors="pt"), clip(images, return_tensors="pt"))
    assert_alike(fast([WIDE, TALL], do_center_crop=False), clip([WIDE, TALL], do_center_crop=False))
    ambiguous = {"images": array[:3], "input_data_format": "channels_last"}
    assert_alike(fast.preprocess(**ambiguous), clip.preprocess(**ambiguous))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The first eight give an imported pipeline the values of both back ends, and the first six stay encoded."""
    folder, sideways = tmp_path_factory.mktemp("pictures"), Image.Exif()
    sideways[0x0112] = 6
    clear, deep = Image.fromarray(noise((50, 60, 4), "uint8")), Image.fromarray(noise((50, 60), "uint16") >> 7)
    pictures = {
        "plain.jpg": (WIDE, {}),
        "sideways.jpg": (TALL, {"exif": sideways, "subsampling": 1}),
        "progressive.jpg": (WIDE, {"progressive": True}),
        "grey.jpg": (WIDE.convert("L"), {}),
        "clear.png": (clear, {}),
        "grey.png": (clear.convert("LA"), {}),
        "keyed.png": (WIDE, {"transparency": WIDE.getpixel((75, 48))}),
        "palette.png": (WIDE.convert("P"), {"transparency": WIDE.convert("P").getpixel((75, 48))}),
        "cmyk.jpg": (WIDE.convert("CMYK"), {}),
        "xmp.jpg": (WIDE, {"xmp": b'<x tiff:Orientation="6"/>'}),
        "sideways.png": (WIDE, {"exif": sideways}),
        "clear.webp": (clear, {}),
        "deep.png": (deep, {}),
    }
    for name, (picture, options) in pictures.items():
        picture.save(folder / name, **options)
    return [folder / name for name in pictures]


@pytest.mark.parametrize("kind", ["CLIPImageProcessor", "CLIPImageProcessorPil"])
def test_files_give_the_originals_values_and_reach_the_engine_encoded(transformers, accelerate, engine, files, kind):
    original = getattr(transformers, kind)(size=40, crop_size=32)
    # torchvision gives 16-bit pixels for the last, which are refused.
    files = files if original.backend == "pil" else files[:-1]
    expected = original([*map(str, files)], return_tensors="pt")
    for given in (files, [*map(str, files)], [file.read_bytes() for file in files]):
        with mock.patch.object(engine, "run_sync", wraps=engine.run_sync) as run:
            assert_alike(accelerate(original)(given, return_tensors="pt"), expected)
        assert all(isinstance(item, FileBytes) for item in run.call_args.args[1][:6])
    imported = engine.run_sync(Pipeline.from_huggingface(original), files[:8])
    assert_alike(imported["pixel_values"], expected["pixel_values"][:8].numpy())
    assert_alike(accelerate(original)(files[4]), original(str(files[4])))
    with pytest.raises(InputError, match="no picture"):
        accelerate(original)(b"some text")


def test_a_fetched_file_is_an_image_that_can_be_drawn_on(transformers, accelerate, files):
    original = transformers.CLIPImageProcessorPil(size=40, crop_size=32)
    ours, theirs = accelerate(original).fetch_images(str(files[1])), original.fetch_images(str(files[1]))
    for image in (ours, theirs):
        image.paste("red", (0, 0, 50, 50))
    assert ours.size == theirs.size == (131, 88)
    assert_alike(accelerate(original)(pickle.loads(pickle.dumps(ours))), original(theirs))
    assert_alike(accelerate(original)(ours), original(theirs))


@pytest.mark.parametrize("converts", [True, False])
def test_an_rgb_image_with_a_transparent_colour(accelerate, clip, files, converts):
    with Image.open(files[6]) as keyed:
        assert_alike(accelerate(clip)(keyed, do_convert_rgb=converts), clip(keyed, do_convert_rgb=converts))


def test_options_in_other_forms(transformers, accelerate):
    from torchvision.transforms import InterpolationMode as Mode

    for options in [{"image_mean": [0.5]}, *({"resample": mode} for mode in (Mode.BILINEAR, Mode.NEAREST))]:
        original = transformers.ViTImageProcessor(size=40, **options)
        assert_alike(accelerate(original)(WIDE), original(WIDE), options)
        assert_alike(accelerate(transformers.ViTImageProcessor(size=40))(WIDE, **options), original(WIDE), options)


def test_attributes_are_its_own_and_take_effect(accelerate, clip):
    fast = accelerate(clip)
    assert isinstance(fast, type(clip)) and fast.to_dict() == clip.to_dict()
    fast(WIDE, return_tensors="pt")
    fast.crop_size.height = 20
    assert clip.crop_size.height == 32
    clip.crop_size.height = 20
    assert_alike(fast(WIDE, return_tensors="pt"), clip(WIDE, return_tensors="pt"))
    assert Pipeline.from_huggingface(fast) == Pipeline.from_huggingface(clip)


def test_copies_keep_the_engine_and_pickles_use_the_shared_one(accelerate, engine, clip):
    fast, expected = accelerate(accelerate(clip)), clip(WIDE, return_tensors="pt")
    shared = clflow.default_engine()
    for own, used in [
        (copy.copy(fast), engine),
        (copy.deepcopy(fast), engine),
        (pickle.loads(pickle.dumps(fast)), shared),
    ]:
        before = used.stats().runs
        assert_alike(own(WIDE, return_tensors="pt"), expected)
        assert used.stats().runs > before


def test_a_processor_of_text_and_pictures(transformers, accelerate, engine, tmp_path):
    parts = transformers.Qwen2VLImageProcessor(), tiny_tokenizer(transformers), transformers.Qwen2VLVideoProcessor()
    original = transformers.Qwen2VLProcessor(*parts)
    fast, before = accelerate(original), engine.stats().runs
    call = {"images": [WIDE, TALL], "text": [f"see {MARKS[0]}"] * 2, "padding": True, "return_tensors": "pt"}
    assert_alike(fast(**call), original(**call))
    assert engine.stats().runs > before and original.image_processor is parts[0]
    with mock.patch.object(engine, "run_sync", wraps=engine.run_sync) as run:
        assert_alike(fast(**call | {"images": [PHOTO] * 2}), original(**call | {"images": [str(PHOTO)] * 2}))
    assert [type(item) for item in run.call_args.args[1]] == [FileBytes] * 2
    assert_alike(pickle.loads(pickle.dumps(fast))(**call), original(**call))
    # This is the one device besides the CPU that every machine has.
    moved = fast(**call, device="meta")
    assert [name for name, value in moved.items() if value.is_meta] == ["pixel_values"]
    saved = []
    for name, processor in {"fast": fast, "original": original}.items():
        processor.save_pretrained(tmp_path / name)
        saved.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1]


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "cause"),
    [
        ("Detr", [WIDE], {"annotations": {"image_id": 0, "annotations": []}}, "`annotations`"),
        ("Segformer", [WIDE, np.zeros((97, 150), "uint8")], {}, "`segmentation_maps`"),
        ("ViT", [WIDE.convert("L")], {}, "mode L.*do_convert_rgb"),
        ("ViT", [np.zeros((9, 9, 3), "float32")], {}, "uint8 pixels, not float32"),
        ("ViT", [[]], {}, "no pictures"),
        ("ViT", [WIDE], {"colour": 1}, "'colour'"),
        ("Emu3", [WIDE], {"do_pad": False}, "do_pad"),
        ("Gemma3", [WIDE], {"do_pan_and_scan": True}, "pan_and_scan_min_crop_size"),
        ("LlavaOnevision", [[[WIDE, TALL]]], {}, "several pictures"),
    ],
)
def test_a_call_that_cannot_be_matched_is_refused_by_name(transformers, accelerate, name, arguments, keywords, cause):
    fast = accelerate(getattr(transformers, f"{name}ImageProcessor")())
    with pytest.raises((InputError, PipelineError), match=cause):
        fast(*arguments, **keywords)


def test_a_processor_that_cannot_be_matched_is_refused_at_once(transformers, accelerate):
    mine = type("Mine", (transformers.ViTImageProcessor,), {"__module__": "mine"})
    for kind in (mine, transformers.IdeficsImageProcessor, transformers.SmolVLMVideoProcessor, dict):
        with pytest.raises(PipelineError, match=kind.__name__):
            accelerate(kind())


def test_vit_gives_the_same_answers_in_the_example(transformers):
    from examples import classify

    fast, before = classify.classifier(name := "google/vit-base-patch16-224"), clflow.default_engine().stats().runs
    own = transformers.AutoImageProcessor.from_pretrained(name)
    actual, expected = fast(str(PHOTO)), transformers.pipeline(fast.task, fast.model, image_processor=own)(str(PHOTO))
    assert clflow.default_engine().stats().runs > before and "cat" in actual[0]["label"]
    assert actual == [{**answer, "score": pytest.approx(answer["score"], abs=1e-5)} for answer in expected]


def test_detr_finds_the_same_boxes(transformers, accelerate):
    detector = transformers.pipeline("object-detection", "facebook/detr-resnet-50")
    expected = detector(str(PHOTO))
    fast = transformers.pipeline(detector.task, detector.model, image_processor=accelerate(detector.image_processor))
    assert "cat" in [answer["label"] for answer in expected]
    assert fast(str(PHOTO)) == [{**answer, "score": pytest.approx(answer["score"], abs=1e-5)} for answer in expected]


def test_timms_resnet_gives_the_same_logits(transformers, accelerate, engine):
    import timm
    import torch
    from huggingface_hub import hf_hub_download

    name, photo = "timm/resnet18.a1_in1k", Image.open(PHOTO)
    model, wrapper = timm.create_model(f"hf-hub:{name}", pretrained=True).eval(), transformers.AutoImageProcessor
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)[None]
    imported = Pipeline.from_huggingface(hf_hub_download(name, "config.json"))
    with torch.inference_mode():
        actual, expected = model(torch.from_numpy(engine.run_sync(imported, PHOTO)["pixel_values"])), model(own)
    # ImageNet's five house cats.
    assert actual.argmax() in range(281, 286)
    assert_alike(actual, expected)
    assert_alike(accelerate(wrapper.from_pretrained(name))(photo)["pixel_values"], own)


def test_lanczos_is_cubic_where_torchvision_lacks_it(transformers, accelerate, engine, monkeypatch):
    monkeypatch.setattr("torchvision.__version__", "0.26.0+cu130")
    monkeypatch.setattr("transformers.image_processing_backends.is_torchvision_greater_or_equal", lambda version: False)
    original = transformers.CLIPImageProcessor(resample=1, size=40, crop_size=40)
    assert_alike(accelerate(original, engine)([WIDE], return_tensors="pt"), original([WIDE], return_tensors="pt"))


def test_before_5_21_alpha_is_dropped_and_torchvision_reads_no_exif(transformers, accelerate, clip, files, monkeypatch):
    from torchvision.io import decode_image

    monkeypatch.setattr("transformers.__version__", "5.20.2")
    monkeypatch.setattr(
        type(clip), "fetch_images", lambda _, given: decode_image(given) if type(given) is str else given
    )
    with Image.open(files[6]) as keyed, Image.open(files[1]) as sideways:
        expected = clip([np.array(keyed), np.array(sideways)], return_tensors="pt")
        assert_alike(accelerate(clip)([keyed, files[1]], return_tensors="pt"), expected)


def test_a_loaded_class_whose_values_have_changed_since_is_refused(transformers, accelerate, monkeypatch):
    original = transformers.RfDetrImageProcessor()
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(PipelineError, match=r"RfDetrImageProcessor .* from transformers 5\.18"):
        accelerate(original)
    assert Pipeline.from_huggingface({"image_processor_type": "RfDetrImageProcessor"}).stages
