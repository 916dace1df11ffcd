"""The classes that pad, to a size or to the largest picture of a list."""

from __future__ import annotations

from dataclasses import replace

from clflow.importers.huggingface import sizing, steps, tiling
from clflow.importers.huggingface.classes.common import (
    IMAGENET,
    LABELS,
    LINEAR,
    OPENAI,
    RGB,
    TV,
    edges,
    row_of,
    square,
)
from clflow.importers.huggingface.options import Config
from clflow.importers.huggingface.row import renamed
from clflow.importers.huggingface.sizing import by_form
from clflow.importers.huggingface.steps import crop, done, normalize, pad, rescale, resized, scale, when


def _capped_default(config: Config) -> Config:
    """MaskFormer's `max_size` also caps its default size."""
    if config.get("size") is None and config.get("max_size") is not None:
        return {**config, "size": {"shortest_edge": 800, "longest_edge": config["max_size"]}}
    return config


_MASKED = steps.padded("pixel_mask")
_TO_LARGEST = when("do_pad", steps.padded("pixel_mask", sized=False))
_DETR = row_of(
    "capped sides, pad with a mask",
    (resized(by_form(sizing.DETR)), scale, when("do_pad", _MASKED), done),
    edges(800, 1333),
    LINEAR,
    IMAGENET,
    {"max_size": 1333, "do_pad": True},
    off="default_to_square",
    on_load=renamed("pad_and_return_pixel_mask", "do_pad"),
)
_MASKFORMER = row_of(
    _DETR.summary,
    (resized(by_form(sizing.DETR, "size_divisor")), scale, _MASKED, done),
    edges(800, 1333),
    LINEAR,
    IMAGENET,
    {"max_size": None, "size_divisor": 32},
    inert=f"{LABELS} _max_size size_divisibility",
    off="default_to_square",
    on_load=_capped_default,
)
_DPT = row_of(
    "sides to a multiple",
    (resized(sizing.dpt), scale, steps.pad_to_divisor(align="center"), done),
    square(384),
    {"keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": None},
    inert=LABELS,
)
_BACKGROUND = [122, 116, 104]
_JANUS = row_of(
    "longer side, pad to a square",
    (steps.janus(), scale, done),
    square(384),
    OPENAI,
    {"min_size": 14, "do_pad": True, "background_color": _BACKGROUND},
    on_load=steps.backgrounds,
)
_EMU3 = row_of(
    "pixel budget, pad",
    (resized(sizing.emu3), steps.sizes("image_sizes"), scale, when("do_pad", steps.padded(sized=False)), done),
    RGB,
    {"do_pad": True},
)

ROWS = {
    "Apertus1p5": _EMU3.but(size={"min_pixels": 128**2, "max_pixels": 1400**2}, spatial_factor=16).only(TV),
    "BridgeTower": row_of(
        _DETR.summary,
        (resized(sizing.vilt), when("do_center_crop", steps.bridgetower_crop), scale, _TO_LARGEST, done),
        edges(288),
        OPENAI,
        {"do_center_crop": True, "crop_size": {"shortest_edge": 288}},
        {"size_divisor": 32, "do_pad": True},
    ),
    "CHMv2": _DPT.but(
        image_mean=(0.42, 0.411, 0.296),
        image_std=(0.213, 0.156, 0.143),
        do_resize=False,
        do_pad=True,
        keep_aspect_ratio=True,
        ensure_multiple_of=16,
        size_divisor=16,
    ).only(TV),
    "ConditionalDetr": _DETR,
    "DeepseekVL": _JANUS,
    "DeepseekVLHybrid": replace(_JANUS, steps=(steps.high_resolution, *_JANUS.steps), on="do_resize do_pad").but(
        **{f"high_res_{name}": numbers for name, numbers in OPENAI.items()},
        high_res_size=1024,
        high_res_resample=3,
        high_res_background_color=_BACKGROUND,
    ),
    "DeformableDetr": _DETR,
    "Detr": _DETR,
    "Donut": row_of(
        "fit, pad",
        (steps.donut, crop, scale, done),
        {"size": {"height": 2560, "width": 1920}, "do_thumbnail": True, "do_pad": True},
        {"do_align_long_axis": False},
        LINEAR,
    ),
    "DPT": _DPT,
    "Emu3": replace(_EMU3, on="do_pad", fixed="size min_pixels max_pixels spatial_factor")
    .but(**OPENAI, min_pixels=512**2, max_pixels=1024**2, spatial_factor=8)
    .only("pil"),
    "Eomt": row_of(
        "capped sides, pad",
        (resized(), when("do_pad", steps.eomt_pad), scale, done, steps.no_offsets),
        edges(640, 640),
        LINEAR,
        IMAGENET,
        inert=LABELS,
        off="do_split_image",
    ),
    "GroundingDino": _DETR,
    "Idefics2": row_of(
        "quarters, capped sides, pad with a mask",
        (tiling.idefics2,),
        edges(378, 980),
        LINEAR,
        RGB,
        {"do_pad": True, "do_image_splitting": False},
    ),
    "Janus": _JANUS,
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "Owlv2": row_of(
        "pad to a square, blur, resize",
        (rescale, steps.owlv2, normalize, done),
        square(960),
        LINEAR,
        OPENAI,
        RGB,
        {"do_pad": True},
        on_load=renamed("rescale", "do_rescale", True),
    ),
    "Pixtral": row_of(
        "fit, to whole patches, pad",
        (resized(sizing.pixtral), *_EMU3.steps[1:]),
        {"size": {"longest_edge": 1024}, "patch_size": 16, "do_pad": True},
        OPENAI,
        RGB,
    ),
    "PromptDepthAnything": replace(_DPT, inert="prompt_scale_to_meter"),
    "RfDetr": replace(
        _DETR,
        steps=(rescale, resized(by_form(sizing.DETR), antialias=False), normalize, *_DETR.steps[2:]),
        since=(5, 18),
    ).only(TV),
    "RTDetr": replace(_DETR, off="", on_load=dict).but(**square(640), max_size=None, do_normalize=False, do_pad=False),
    "Sam": row_of(
        "longer side, pad",
        (
            steps.sizes("original_sizes"),
            resized(by_form(sizing.longer("sam"))),
            steps.sizes("reshaped_input_sizes"),
            crop,
            scale,
            pad,
            done,
        ),
        {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024},
        LINEAR,
        IMAGENET,
        RGB,
        inert="mask_size mask_pad_size",
    ),
    "Swin2SR": row_of(
        "mirror to a multiple",
        (rescale, steps.pad_to_divisor(margin=1, mode="symmetric"), done),
        {"do_resize": False, "do_normalize": False, "do_pad": True, "size_divisor": 8},
        on_load=renamed("pad_size", "size_divisor"),
    ),
    "Vilt": row_of(
        _DETR.summary,
        (resized(sizing.vilt), scale, _TO_LARGEST, done),
        edges(384),
        {"size_divisor": 32, "do_pad": True},
    ),
    "Yolos": replace(
        _DETR, steps=(resized(by_form(sizing.DETR | sizing.capped("yolos", multiple=16))), *_DETR.steps[1:])
    ),
}
