"""Compares imported pipelines with the installed transformers. The two back ends' test files share it."""

import copy
import json
import math

import numpy as np
import pytest
from PIL import Image

from clflow import Pipeline, PipelineError
from clflow.importers.huggingface import describe_processor
from clflow.importers.huggingface.classes import CLASSES
from clflow.pipeline.model import from_processor
from tests.support import pictures

# Landscape, portrait, tiny, and very thin both ways.
SIZES = [(97, 150), (131, 88), (5, 7), (12, 250), (190, 9)]
# Scaled to a shorter side of hundreds, the thinnest would take most of the time.
SIZES_AT_DEFAULTS = [(300, 451), (131, 88), (5, 7), (16, 150)]
# The options without which a class is refused.
NEEDED = {
    "LayoutLMv2ImageProcessor": {"apply_ocr": False},
    "LayoutLMv3ImageProcessor": {"apply_ocr": False},
    "Glm4vVideoProcessor": {"do_sample_frames": False},
    "Qwen3VLVideoProcessor": {"do_sample_frames": False},
}
_SMALLER = {
    "height width": {"height": 48, "width": 48},
    "shortest_edge": {"shortest_edge": 48},
    "longest_edge": {"longest_edge": 100},
    "longest_edge shortest_edge": {"shortest_edge": 64, "longest_edge": 120},
    "max_height max_width": {"max_height": 48, "max_width": 48},
    "max_pixels min_pixels": {"min_pixels": 900, "max_pixels": 9000},
}
_OTHER = {
    "image_mean": [0.4, 0.5, 0.45],
    "image_std": [0.3, 0.25, 0.35],
    "rescale_factor": 1 / 250,
    "high_res_size": {"height": 70, "width": 70},
    "max_image_size": {"longest_edge": 36},
    "image_grid_pinpoints": [[48, 96], [96, 48], [96, 96], [144, 48], [48, 192], [144, 144]],
    "max_num_patches": 30,
    "min_num_patches": 8,
    "limit_side_len": 100,
    "max_soft_tokens": 70,
    "max_image_tokens": 12,
    "max_patches": 7,
    "max_image_tiles": 5,
    "resize_short": 50,
    "size_divisor": 4,
    "min_pixels": 900,
    "max_pixels": 9000,
    "image_size": 48,
}
# These must suit one another.
_OTHER_OF_CLASS = {
    "Sam": {"pad_size": {"height": 100, "width": 104}},
    "Tvp": {"pad_size": {"height": 50, "width": 52}},
    "PI0": {"pad_size": {"height": 50, "width": 52}},
    "BridgeTower": {"crop_size": {"shortest_edge": 40}},
    "Donut": {"size": {"height": 64, "width": 48}},
    "Gemma4": {"pooling_kernel_size": 1},
    "Gemma4Unified": {"patch_size": 4},
    "LlavaNext": {"crop_size": {"height": 48, "width": 48}},
}


def names(backend):
    return [name for name, row in CLASSES.items() if backend in row.backends]


def load(name, backend, **options):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name + "Pil" * (backend == "pil" and len(CLASSES[name].backends) == 2))
    return kind(**copy.deepcopy(NEEDED.get(name, {}) | options))


def smaller(name, backend):
    """Other sizes and numbers for each option that the class has."""
    own = load(name, backend).to_dict()
    options = {key: value for key, value in _OTHER.items() if own.get(key) is not None}
    if "crop_size" in own:
        options["crop_size"] = {"height": 41, "width": 44}
    if size := own.get("size"):
        in_pixels = "merge_size" in own and "shortest_edge" in size
        options["size"] = (
            {"shortest_edge": 3000, "longest_edge": 12000} if in_pixels else _SMALLER[" ".join(sorted(size))]
        )
    return options | _OTHER_OF_CLASS.get(name.removesuffix("ImageProcessor"), {})


def _given(is_video, sizes, options):
    if options.get("do_resize") is False and type(options.get("patch_size")) is int:
        # With no resize, only whole groups of patches are taken.
        unit = math.prod(options.get(key, 1) for key in ("patch_size", "merge_size", "pooling_kernel_size"))
        sizes = [(unit * rows, unit * columns) for rows, columns in [(2, 3), (3, 2), (1, 1), (1, 7), (6, 1)]]
    photos = [pictures.photo(*size) for size in sizes]
    if not is_video:
        return photos
    return [np.stack([np.roll(each, frame, 1) for frame in range(2 + at)]) for at, each in enumerate(photos)]


def _expected(processor, given, options):
    """None where transformers itself refuses these pictures, or cannot stack them."""
    arguments = given if "VideoProcessor" in type(processor).__name__ else [*map(Image.fromarray, given)]
    try:
        result = processor(arguments, return_tensors="pt", **options)
    except (ValueError, RuntimeError, ZeroDivisionError):
        return None
    return {"pixel_values": result} if hasattr(result, "shape") else result


def _assert_equal(actual, expected, note):
    assert set(actual) == set(expected), note
    for key, value in expected.items():
        wanted = np.asarray(value, np.int64 if isinstance(value, list) else None)
        assert (actual[key].shape, actual[key].dtype) == (wanted.shape, wanted.dtype), (key, note)
        if wanted.dtype.kind != "f":
            assert np.array_equal(actual[key], wanted), (key, note)
        else:
            difference = actual[key] - wanted
            assert difference.min() >= -1e-5 and difference.max() <= 1e-5, (key, note, abs(difference).max())


def assert_matches(engine, pipeline, processor, sizes, **options):
    """Each picture alone, and all as one list. At a class's own large sizes, the first alone and the rest as a list."""
    given = _given("video" in pipeline.inputs, sizes, processor.to_dict() | options)

    def matches(chosen, note):
        if (expected := _expected(processor, chosen, options)) is not None:
            _assert_equal(engine.run_sync(pipeline, chosen if len(chosen) > 1 else chosen[0]), expected, note)
        return expected is not None

    if sizes is SIZES_AT_DEFAULTS and matches(given[1:], "as a list"):
        assert matches(given[:1], "alone")
        return
    taken = [each for each in given if matches([each], each.shape)]
    assert len(taken) >= 2, "transformers refuses nearly every picture"
    if sizes is not SIZES_AT_DEFAULTS or len(taken) < len(given):
        matches(taken[:2] if sizes is SIZES_AT_DEFAULTS else taken, "as a list")


def check(engine, name, backend, options, sizes=SIZES):
    """The bare config, the loaded processor and its saved config give one pipeline, which survives JSON and matches."""
    if backend == "pil" and not pictures.PILLOW_13:
        pytest.skip("a config has the values of Pillow 13")
    processor = load(name, backend, **options)
    pipeline, described = Pipeline.from_huggingface(processor), describe_processor(processor)
    bare = {"image_processor_type": name, **NEEDED.get(name, {}), **options}
    unsaved = {key: options[key] for key in options.keys() & {"return_row_col_info"}}
    for config in (bare, json.loads(processor.to_json_string()) | unsaved):
        other = describe_processor(config, backend)
        assert other == described or Pipeline.model_validate(other) == pipeline
    assert Pipeline.model_validate(json.loads(pipeline.to_json())) == pipeline
    before = engine.stats().plans
    assert_matches(engine, pipeline, processor, sizes)
    # These give long and short pictures different plans, and a list that holds both then goes in parts.
    forks = 2 if options.get("do_pan_and_scan") or options.get("do_align_long_axis") else 1
    assert engine.stats().plans - before <= 2 * forks, "new sizes must not need new plans"


def check_if_taken(engine, name, backend, base, change):
    """With a change on loading, and with it for one call. Nothing is asked of clflow where transformers fails."""
    for loaded, call in [(base | change, {}), (base, change)]:
        try:
            processor = load(name, backend, **loaded)
            given = _given(name.endswith("VideoProcessor"), SIZES, processor.to_dict() | call)
            expected = [(each, _expected(processor, each, call)) for each in (given, *([each] for each in given))]
        except Exception:
            continue
        try:
            pipeline = from_processor(processor, overrides=call)
        except PipelineError:
            continue
        for chosen, wanted in expected:
            if wanted is not None:
                actual = engine.run_sync(pipeline, chosen if len(chosen) > 1 else chosen[0])
                _assert_equal(actual, wanted, (change, "in a call" * bool(call), len(chosen), chosen[0].shape))


_RAW = {"do_rescale": False, "do_normalize": False}
_SHAPE = {"size": {"height": 40, "width": 70}}
_CROPS = {"do_center_crop": True, "crop_size": {"height": 33, "width": 64}}
_BUDGET = {"shortest_edge": 1100, "longest_edge": 12000}
_TILES = {"crop_to_patches": True}
# Laid over `smaller`, for one class of each family.
SWITCHES = [
    ("ViT", {"size": [40, 70], "resample": 0, "do_normalize": False}),
    ("ViT", {"size": 50, "default_to_square": False, "resample": 1, "do_rescale": False, "do_pad": True}),
    ("ViT", {"do_resize": None, **_CROPS, **_RAW}),
    ("CLIP", {"size": {"shortest_edge": 60, "longest_edge": 80}, "do_pad": True, "pad_size": [50, 51]}),
    ("ConvNext", {"crop_pct": 0.95, **_CROPS}),
    ("DINOv3ViT", {"resample": 3, **_CROPS}),
    ("EfficientNet", {"rescale_offset": True, "include_top": False, "do_center_crop": True}),
    ("Llava", {"do_pad": True}),
    ("MobileViT", {"do_flip_channel_order": False, "size": 37}),
    ("PoolFormer", _SHAPE),
    ("PPOCRV5ServerDet", {"limit_type": "min", "max_side_limit": 300}),
    ("Sapiens2", {"do_pad": True}),
    ("Vivit", {"offset": False}),
    ("Detr", {"size": 30, "max_size": 40, "pad_and_return_pixel_mask": False}),
    ("Detr", {"size": {"max_height": 48, "max_width": 47}, "pad_size": {"height": 48, "width": 50}}),
    ("RTDetr", {"size": {"max_height": 48, "max_width": 47}, "do_pad": True, "do_normalize": True}),
    ("Mask2Former", {"size": 50, "max_size": 90, "size_divisor": 0}),
    ("BridgeTower", {"do_center_crop": False}),
    ("DPT", {"keep_aspect_ratio": True, "ensure_multiple_of": 14, "size": 70, "do_pad": True, "size_divisor": 32}),
    ("CHMv2", {"do_resize": True, "keep_aspect_ratio": False, "size": 56}),
    ("Donut", {"size": [70, 40], "do_pad": False, "resample": 0, "do_align_long_axis": True}),
    ("Eomt", {"do_pad": True}),
    ("Idefics2", {"do_resize": False, **_RAW}),
    ("Janus", {"do_pad": False, "min_size": 3}),
    ("Owlv2", {"size": 17, "do_normalize": False}),
    ("Pixtral", {**_SHAPE, "patch_size": 14, "do_pad": False}),
    ("Qwen2VL", {"patch_size": 16, "min_pixels": 2000, "max_pixels": 20000, **_RAW}),
    ("Glmga", {"patch_expand_factor": 2}),
    ("Gemma4", {"resample": 0, "do_normalize": True}),
    ("GotOcr2", {**_TILES, "min_patches": 2, "size": {"height": 32, "width": 40}}),
    ("Ovis2", _TILES),
    ("Ovis2", {**_TILES, "use_covering_area_grid": False, **_CROPS}),
    ("Cohere2Vision", {"crop_to_patches": False}),
    ("GraniteDocling", {"crop_to_patches": False, **_RAW}),
    ("Idefics3", {"return_row_col_info": True, "do_resize": False}),
    ("SmolVLM", {"return_row_col_info": True, "do_image_splitting": False, **_RAW}),
    ("LlavaOnevision", {"do_pad": False}),
    ("Mllama", _RAW),
    ("Qwen2VLVideoProcessor", {"cap_pixels_per_frame": True, "max_video_tokens": 20}),
    ("Qwen3VLVideoProcessor", {"cap_pixels_per_frame": True, "max_video_tokens": 2, "size": _BUDGET}),
]


def switches(backend):
    cases = [(stem if stem in CLASSES else f"{stem}ImageProcessor", options) for stem, options in SWITCHES]
    return [pytest.param(name, options, id=name) for name, options in cases if name in names(backend)]
