"""The video processors."""

from __future__ import annotations

from dataclasses import replace

from clflow.importers.huggingface import videos
from clflow.importers.huggingface.classes import patched
from clflow.importers.huggingface.classes.common import LINEAR, OPENAI, RGB, TV, cropped, edges, row_of, square
from clflow.importers.huggingface.options import Config
from clflow.importers.huggingface.row import Row
from clflow.importers.huggingface.steps import crop, resized, scale

_SAMPLING: Config = {"do_sample_frames": False, "fps": None, "num_frames": None}
_QWEN: Config = {"min_frames": 4, "max_frames": 768, "cap_pixels_per_frame": None}
_INERT = (
    "min_frames max_frames max_duration max_image_size max_video_tokens video_metadata return_metadata "
    "model_valid_processing_keys _valid_kwargs_names"
)


def _video(row: Row, rule: str, defaults: Config) -> Row:
    """A row for pictures, applied to each frame that the sampling rule takes."""
    own = replace(row, steps=(videos.frames(rule), *row.steps), inert=_INERT, off="size_divisor")
    return own.but(**{**_SAMPLING, **defaults}).only(TV)


def _qwen(size_rule: str, rule: str, defaults: Config) -> Row:
    row = patched.ROWS["Qwen2VL"]
    return _video(replace(row, steps=(resized(videos.capped_budget(size_rule)), *row.steps[1:])), rule, defaults)


def _stacked(*defaults: Config, name: str = "pixel_values_videos") -> Row:
    row = row_of("frames: resize, crop", (resized(), crop, scale, videos.stacked(name)), RGB, *defaults)
    return _video(row, "uniform", {})


_LLAVA = _stacked(OPENAI, edges(224), cropped(224))
_SAMPLES: Config = {"do_sample_frames": True, "fps": 2}
_HALVES: Config = {"image_mean": 0.5, "image_std": 0.5}

ROWS = {
    "Glm4v": _video(patched.ROWS["Glm4v"], "glm4v", {**edges(112**2, 28**2 * 60000), **_SAMPLES, "max_duration": 300}),
    "InstructBlipVideo": _stacked(OPENAI, square(384), name="pixel_values"),
    "LlavaNextVideo": _LLAVA,
    "LlavaOnevision": _stacked(OPENAI, square(384), {"default_to_square": False}),
    "Qwen2VL": _qwen("qwen", "qwen2_vl", {**edges(28**2 * 128, 28**2 * 768), **_QWEN, "max_video_tokens": 128_000}),
    "Qwen3VL": _qwen(
        "glm",
        "qwen3_vl",
        {**edges(32**2 * 128, 32**2 * 768), **_QWEN, **_SAMPLES, **_HALVES, "patch_size": 16, "max_video_tokens": 768},
    ),
    "VideoLlava": _LLAVA,
    "VideoMAE": _stacked(LINEAR, edges(224), cropped(224), name="pixel_values"),
}
