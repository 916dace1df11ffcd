"""One call of an accelerated video processor. The processor's own `sample_frames` chooses the frames."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TensorType, image_utils, video_utils
from transformers.image_processing_base import BatchFeature

from clflow.errors import InputError
from clflow.integrations.transformers.forms import Form, goes_to_device, in_form, shared_gpus
from clflow.integrations.transformers.runner import OF_THE_CALL, Runner, original_of
from clflow.pipeline.model import Pipeline
from clflow.sources.clips import Clip, clip

# These choose or describe frames, and leave the pipeline as it is.
_OF_THE_FRAMES = ("do_sample_frames", "video_metadata", "return_metadata", "fps", "num_frames")
_Sampler = Callable[..., Any] | None


class _InMemory(str):
    """transformers takes any str for a video's file, so this one carries bytes or a clip through its nesting rules."""

    source: bytes | Clip


def _as_text(videos: Any) -> Any:
    if isinstance(videos, list | tuple):
        return [*map(_as_text, videos)]
    if isinstance(videos, bytes | Clip):
        name = _InMemory("video")
        name.source = videos
        return name
    return os.fspath(videos) if isinstance(videos, os.PathLike) else videos


def _opened(name: str) -> Clip:
    if isinstance(name, _InMemory):
        return name.source if isinstance(name.source, Clip) else clip(name.source)
    if name.startswith(("http://", "https://")):
        import httpx

        return clip(httpx.get(name, follow_redirects=True).raise_for_status().content)
    return clip(Path(name))


def _sampled(name: str, sample: _Sampler, with_size: bool) -> tuple[Clip, Any]:
    """The clip of a file's chosen frames, and its metadata."""
    whole = _opened(name)
    metadata = video_utils.VideoMetadata(whole.count, whole.rate, duration=whole.duration, video_backend="pyav")
    # Only a decoded frame shows the size.
    if with_size:
        metadata.height, metadata.width = whole.height, whole.width
    indices: Any = sample(metadata=metadata) if sample and not whole.is_sampled else np.array(whole.indices)
    metadata.frames_indices = indices
    return whole.take(indices.tolist()), metadata


def _frames(processor: Any, runner: Runner, video: Any, converts: bool | None, layout: str | None) -> Any:
    """A THWC view of the caller's frames. The processor turns others to RGB in its own way."""
    last = (layout or image_utils.infer_channel_dimension_format(video, (1, 3, 4))) == "channels_last"
    if (channels := video.shape[3 if last else 1]) != 3:
        if not converts:
            raise InputError(f"a video of {channels} channels is not RGB; convert it, or pass do_convert_rgb=True")
        import torch

        video = torch.as_tensor(video)
        video, last = processor.convert_to_rgb(video.permute(0, 3, 1, 2) if last else video), False
    if getattr(video, "is_cuda", False) and video.device.index in shared_gpus(runner.engine):
        return video if last else video.permute(0, 2, 3, 1)
    frames = np.asarray(video.detach().cpu() if image_utils.is_torch_tensor(video) else video)
    return frames if last else np.moveaxis(frames, 1, 3)


def _taking(pipeline: Pipeline, videos: list[Any]) -> Pipeline:
    """Qwen's own helpers hand over frames as float32, which are then resized as floats."""
    dtypes = {str(getattr(video, "dtype", "uint8")).removeprefix("torch.") for video in videos}
    if dtypes == {"uint8"}:
        return pipeline
    if dtypes != {"float32"}:
        raise InputError(f"the videos of a call must all be uint8, or all float32, not {' and '.join(sorted(dtypes))}")
    return pipeline.model_copy(update={"inputs": {"video": {"format": "rgb", "layout": "THWC", "dtype": "float32"}}})


def preprocess(processor: Any, runner: Runner, videos: Any, options: dict[str, Any]) -> Any:
    given = {name: getattr(processor, name, None) for name in processor.valid_kwargs.__annotations__} | options
    tensors, device, layout, _ = map(given.get, OF_THE_CALL)
    options = {name: value for name, value in options.items() if name not in OF_THE_CALL + _OF_THE_FRAMES}
    pipeline = runner.pipeline_for(processor, options | {"do_sample_frames": False})
    metadata = given.pop("video_metadata", None)
    sample = partial(processor.sample_frames, **given) if given["do_sample_frames"] else None

    flat = video_utils.make_batched_videos(videos := _as_text(videos))
    if not flat:
        raise InputError("there are no videos")
    if all(isinstance(each, str) for each in flat):
        items, metadata = map(list, zip(*(_sampled(name, sample, bool(given["return_metadata"])) for name in flat)))
    else:
        # Lists of picture files are told from lists of video files only by their nesting.
        videos = videos if isinstance(flat[0], list) else flat
        arrays, metadata = original_of(processor)._decode_and_sample_videos(videos, metadata, bool(sample), sample)
        device = arrays[0].device if device is None and image_utils.is_torch_tensor(arrays[0]) else device
        items = [_frames(processor, runner, video, given["do_convert_rgb"], layout) for video in arrays]

    form: Form = TensorType(tensors).value if tensors else "pt"
    # Whole videos, unlike patches, come back as a list unless tensors are asked for.
    apart = not tensors and "video_grid_thw" not in (pipeline.outputs or ())
    data = runner.run(_taking(pipeline, items), items, device if form == "pt" else None, join=not apart)
    if apart:
        data, form = {name: list(chain(*values)) for name, values in data.items()}, (list, form)
    result = BatchFeature({name: in_form(data[name], form, device if goes_to_device(name) else None) for name in data})
    if given["return_metadata"]:
        result["video_metadata"] = metadata
    return result
