"""Which frames of a video a model takes. Each rule keeps transformers' order of operations, which ties depend on."""

from __future__ import annotations

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.errors import InputError
from clflow.fields import Model, Number, Positive, Word

_Amount = Annotated[float, Field(ge=1e-6, le=1e6), Number]


class FrameSampling(Model):
    """Chooses the frames of a clip that names none itself."""

    rule: Annotated[Literal["uniform", "qwen2_vl", "qwen3_vl", "glm4v"], Word] = Field(
        "uniform", description="Whose arithmetic picks the frames: transformers' general one, or a model's own."
    )
    frames: Positive | None = Field(None, description="How many frames to take.")
    fps: _Amount | None = Field(None, description="How many frames to take for each second.")
    min_frames: Positive = Field(4, description="For the Qwen rules: the fewest frames that `fps` may lead to.")
    max_frames: Positive = Field(768, description="For the Qwen rules: the most frames that `fps` may lead to.")
    multiple: Positive = Field(2, description="For `qwen2_vl`: the number of frames is a multiple of this.")
    max_seconds: _Amount = Field(300.0, description="For `glm4v`: a longer video gets as many frames as one this long.")

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.frames and self.fps:
            raise ValueError("give frames or fps, not both")
        if self.rule == "glm4v" and not self.fps:
            raise ValueError("rule glm4v needs fps")
        return self

    def indices(self, count: int, rate: float) -> list[int]:
        """The frames to take from a video that has `count` of them, at `rate` a second."""
        if self.fps and not rate > 0:
            raise InputError("sampling by fps needs the video's frame rate, and it states none")
        return _RULES[self.rule](self, count, rate)


def _checked(wanted: int, count: int) -> int:
    if not 0 < wanted <= count:
        raise InputError(f"sampling comes to {wanted:,} frames, of a video that has {count:,}")
    return wanted


def _uniform(options: FrameSampling, count: int, rate: float) -> list[int]:
    wanted = _checked(max(int(count / rate * options.fps), 1) if options.fps else options.frames or count, count)
    return [at * count // wanted for at in range(wanted)]


def _qwen2_vl(options: FrameSampling, count: int, rate: float) -> list[int]:
    unit, wanted = options.multiple, count
    if options.frames:
        wanted = round(options.frames / unit) * unit
    elif options.fps:
        within = min(max(count / rate * options.fps, options.min_frames), options.max_frames, count)
        wanted = math.floor(within / unit) * unit
    step, at = count / _checked(wanted, count), np.arange(wanted)
    # These are the float32 roundings of `torch.arange` on x86, which move a few frames of a long video by one.
    # It fills 16 values at a time, in two vectors that each count on from their rounded first value.
    lane = np.where(at < wanted // 16 * 16, at % 8, 0)
    positions = (((at - lane) * step).astype(np.float32) + lane * step).astype(np.float32)
    return [int(position) for position in positions]


def _qwen3_vl(options: FrameSampling, count: int, rate: float) -> list[int]:
    if options.fps:
        wanted = min(max(int(count / rate * options.fps), options.min_frames), options.max_frames, count)
    else:
        wanted = options.frames or min(max(count, options.min_frames), options.max_frames)
    return [round(position) for position in np.linspace(0, count - 1, wanted).tolist()]


def _glm4v(options: FrameSampling, count: int, rate: float) -> list[int]:
    assert options.fps
    seconds, most = count / rate, int(options.max_seconds * options.fps)
    if seconds <= options.max_seconds:
        positions = np.arange(max(math.floor(seconds * options.fps), 1)) * rate / options.fps
    else:
        positions = np.linspace(0, seconds, _checked(most, count)) * rate if most < count else np.arange(count)
    chosen: list[int] = np.unique(np.minimum(np.ceil(positions), count - 1).astype(int)).tolist()
    # Its patches are two frames deep.
    return chosen + chosen[-1:] * (len(chosen) % 2)


_RULES = {"uniform": _uniform, "qwen2_vl": _qwen2_vl, "qwen3_vl": _qwen3_vl, "glm4v": _glm4v}
