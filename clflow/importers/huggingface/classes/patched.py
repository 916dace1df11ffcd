"""The classes that give a sequence of patches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from clflow.importers.huggingface import patches, sizing, steps
from clflow.importers.huggingface.chain import Step
from clflow.importers.huggingface.classes.common import (
    LINEAR,
    OPENAI,
    RGB,
    TV,
    edges,
    row_of,
    square,
)
from clflow.importers.huggingface.options import Config
from clflow.importers.huggingface.row import Row
from clflow.importers.huggingface.steps import resized, scale, when

_BY_ROWS = patches.flattened(patches.BY_ROWS)
_FLAT = patches.flattened()
_PATCHES: Config = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2, **RGB}
_PIXELS: Config = {"min_pixels": None, "max_pixels": None}
_STILL: Config = {"patch_size": 16, "temporal_patch_size": 1}


def _budget(rule: str, *defaults: Config, cut: Step = _FLAT, **fields: Any) -> Row:
    own = (resized(sizing.budget(rule), **fields), patches.stored, scale, patches.pil_floats, cut)
    return row_of("pixel budget, patches", own, _PATCHES, *defaults)


_QWEN = _budget("qwen", edges(56**2, 28**2 * 1280), OPENAI, _PIXELS)
_GLM = _budget("glm", edges(112**2, 28**2 * 15000), OPENAI)
_ERNIE = _budget("qwen", edges(56**2, 28**2 * 6177), OPENAI, {"temporal_patch_size": 1})
_HUNYUAN = replace(
    _budget("qwen", edges(512**2, 2048**2), OPENAI, _PIXELS, _STILL, cut=_BY_ROWS, filter="cubic"),
    inert="spatial_patch_size",
)
_GEMMA4: Config = {"patch_size": 16, "max_soft_tokens": 280, "pooling_kernel_size": 3, "do_normalize": False, **RGB}
_TO_TOKENS = (when("do_resize", patches.gemma4_resize), patches.stored, scale)

ROWS = {
    "CohereCompass": _QWEN,
    "Cosmos3Edge": _budget("glm", edges(256**2, 4096**2), _STILL, cut=patches.flattened(patch="(y x c f)")),
    "Ernie4_5_VLMoe": _ERNIE,
    "Ernie4_5_VL_Moe": _ERNIE,
    "Gemma4": row_of(
        "patch budget, patches", (*_TO_TOKENS, patches.gemma4(False)), _GEMMA4, {"image_mean": 0, "image_std": 1}
    ),
    "Gemma4Unified": row_of(
        "patch budget, patches", (*_TO_TOKENS, patches.gemma4(True)), _GEMMA4, {"image_mean": 0, "image_std": 1}
    ).only(TV),
    "Glm46V": _GLM,
    "Glm4v": _GLM,
    "Glmga": replace(_GLM, steps=(when("do_resize", patches.glmga_resize), *_GLM.steps[1:])).but(patch_expand_factor=1),
    "GlmImage": _budget("glm_image", _QWEN.defaults),
    "HunYuanVL": _HUNYUAN,
    "HYV4VL": _HUNYUAN,
    "Inkling": row_of(
        "pad, patches",
        (patches.inkling,),
        square(40),
        OPENAI,
        RGB,
        {"default_to_square": False, "resample": 1},
        inert="rescale_image_max_upscaled_long_edge",
        off="rescale_image_frac",
        on="do_resize",
    ).only(TV),
    "Kimi_K25": row_of(
        "patch budget, pad, patches",
        (
            resized(sizing.kimi),
            patches.stored,
            when("do_resize", patches.kimi_pad),
            scale,
            patches.flattened(None, "(c f) y x", "NCHW", still=True),
        ),
        RGB,
        {"size": {"max_height": 512, "max_width": 512}, "max_patches": 16384, "patch_size": 14, "merge_size": 2},
    ).only(TV),
    "MiniMaxM3VL": _QWEN.but(**edges(56**2, 451584)).only(TV),
    "MuseGlimmer": row_of(
        "patch budget, patches",
        (
            resized(sizing.patches("muse", "max_image_tokens", "merge_size")),
            patches.stored,
            scale,
            patches.flattened(None, "(f c y x)"),
        ),
        _PATCHES,
        {"resample": 1, "max_image_tokens": 4096},
    ).only(TV),
    "NemotronH_Omni_Reasoning_V3": row_of(
        "patch budget, patches",
        (patches.nemotron,),
        OPENAI,
        RGB,
        {"do_resize": None, "patch_size": 16, "downsample_ratio": 0.5},
        {"min_num_patches": 1024, "max_num_patches": 13312, "max_model_len": 16384},
        on="do_rescale",
    ).only(TV),
    "NeoMME": row_of("pad, patches", (patches.neomme,), LINEAR, RGB, {"patch_size": 32}, off="size max_side").only(TV),
    "Ovis2_5": _budget("ovis", edges(448**2, 1344 * 1792), LINEAR, _STILL),
    "PaddleOCRVL": _budget(
        "paddleocr",
        edges(384**2, 1536**2),
        OPENAI,
        _PIXELS,
        {"temporal_patch_size": 1},
        cut=patches.flattened(None, "(c f) y x", "NCHW"),
    ),
    "Qwen2VL": _QWEN,
    "Siglip2": row_of(
        "patch budget, patches",
        (resized(sizing.patches("siglip2", "max_num_patches")), patches.stored, scale, patches.siglip2),
        LINEAR,
        {"patch_size": 16, "max_num_patches": 256},
    ),
    "VideoLlama3": replace(_QWEN, steps=(*_QWEN.steps, steps.constant("image_merge_sizes", "merge_size"))).but(
        image_mean=0.5, image_std=0.5, temporal_patch_size=1, merge_size=1
    ),
}
