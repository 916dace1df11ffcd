"""Changes to a processor's options. They come from what transformers says that its class takes, not from clflow."""

import functools

from clflow import PipelineError
from clflow.importers.huggingface import describe_processor
from tests.importers import conformance

_SIZES = [
    50,
    [40, 70],
    {"height": 70, "width": 40},
    {"shortest_edge": 52},
    {"longest_edge": 90},
    {"shortest_edge": 60, "longest_edge": 80},
    {"max_height": 48, "max_width": 37},
]
_STATISTICS = {"image_mean": [0.4, 0.5, 0.45], "image_std": [0.3, 0.25, 0.35]}
_SCAN = {"pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.45}
# What a switch needs once it is on, unless the class has that already.
_NEEDS = {
    "do_center_crop": {"crop_size": {"height": 41, "width": 44}},
    "do_normalize": _STATISTICS,
    "do_pad": {"size_divisor": 4},
    "do_pan_and_scan": _SCAN,
}
# With these changed, transformers itself fails on every picture.
_BROKEN = {("Owlv2ImageProcessor", "torchvision", "do_resize"), ("LayoutLMv3ImageProcessor", "pil", "do_center_crop")}
# These concern a video's file, and are tested on files.
_OF_FILES = ("do_sample_frames", "return_metadata")


@functools.cache
def _described(name, backend):
    """The smaller options, and then each option that the class takes, with the value that it then has."""
    base = conformance.smaller(name, backend)
    processor = conformance.load(name, backend, **base)
    kinds = processor.valid_kwargs.__annotations__ | {key: type(value) for key, value in processor.to_dict().items()}
    own = {key: getattr(processor, key, None) for key in sorted(kinds)}
    return base, own, [key for key in own if kinds[key] in (bool, bool | None) and key not in _OF_FILES]


def _flips(name, backend):
    """Each switch, and the options that set it the other way."""
    _, own, switches = _described(name, backend)
    return {
        key: {key: not own[key]}
        | {field: value for field, value in _NEEDS.get(key, {}).items() if not own.get(field, 1)}
        for key in switches
        if (name, backend, key) not in _BROKEN
    }


def is_refused(name, backend, options, change):
    """Whether the importer refuses these options. If so, it must name one of those that were changed."""
    try:
        describe_processor({"image_processor_type": name, **conformance.NEEDED.get(name, {}), **options}, backend)
    except PipelineError as error:
        named = [key for key in change if key in str(error)]
        assert named or "size" in str(error), f"{error} names none of {change}"
        return True
    return False


def together(name, backend, on):
    """The smaller options, with every switch that is not `on` made so, but for those that are then refused."""
    options, own, _ = _described(name, backend)
    for key, change in _flips(name, backend).items():
        if change[key] is on and not is_refused(name, backend, options | change, change):
            options = options | change
    return options | {"resample": 2 if own["resample"] == 3 else 3} if on else options


def one_by_one(name, backend):
    """The smaller options, and a list of changes to them."""
    base, own, switches = _described(name, backend)
    changes = [*_flips(name, backend).values(), *({"resample": number} for number in (0, 1))]
    changes += [{"size": size} for size in _SIZES]
    changes += [{"do_pad": True, "pad_size": {"height": 260, "width": 270}}, {"image_mean": 0.3, "image_std": 0.7}]
    changes.append({"do_center_crop": True, "crop_size": {"height": 57, "width": 131}})
    for key, value in own.items():
        if key not in (*switches, *_OF_FILES) and value is not None and not key.endswith("_type"):
            changes.append({key: None})
            changes += [{key: value + 1}] if type(value) is int and key != "resample" else []
    return base, changes


def check_one_by_one(engine, name, backend):
    """Each change is refused by name, or matches, whether it is made on loading or for one call."""
    base, changes = one_by_one(name, backend)
    for change in changes:
        if not is_refused(name, backend, base | change, change):
            conformance.check_if_taken(engine, name, backend, base, change)
