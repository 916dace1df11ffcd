"""The steps that only video processors have."""

from __future__ import annotations

from typing import Any

from clflow.importers.huggingface import sizing
from clflow.importers.huggingface.chain import Chain, Step
from clflow.importers.huggingface.options import Options

# The options that each rule reads, and the fields of `FrameSampling` that they become.
_COUNT = {"num_frames": "frames", "fps": "fps"}
_LIMITS = {"min_frames": "min_frames", "max_frames": "max_frames"}
_FIELDS = {
    "uniform": _COUNT,
    "qwen2_vl": _COUNT | _LIMITS | {"temporal_patch_size": "multiple"},
    "qwen3_vl": _COUNT | _LIMITS,
    "glm4v": {"fps": "fps", "max_duration": "max_seconds"},
}


def _sampling(options: Options, rule: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for option, field in _FIELDS[rule].items():
        if options[option] is not None:
            fields[field] = options.number(option) if field in ("fps", "max_seconds") else options.whole(option)
    if "frames" in fields and "fps" in fields:
        options.refuse("num_frames", "unless fps is null")
    return {"rule": rule, **fields}


def frames(rule: str) -> Step:
    """The input is a video, whose frames are chosen by this rule if the processor samples."""

    def step(chain: Chain) -> None:
        chain.input, chain.input_fields = "video", {"layout": "THWC"}
        if chain.options.flag("do_sample_frames"):
            chain.input_fields["sampling"] = _sampling(chain.options, rule)

    return step


def capped_budget(rule: str) -> sizing.Sizing:
    """With `cap_pixels_per_frame`, `max_video_tokens` limits each frame too."""

    def size(options: Options) -> sizing.Fields:
        fields = sizing.budget(rule)(options)
        if not options.flag("cap_pixels_per_frame"):
            return fields
        return fields | {
            "frames": options.whole("temporal_patch_size"),
            "max_patches": options.whole("max_video_tokens"),
        }

    return size


def stacked(name: str) -> Step:
    return lambda chain: chain.add("to_layout", layout="NTCHW").give(name)
