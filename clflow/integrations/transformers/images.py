"""One call of an accelerated image processor."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TensorType, image_utils
from transformers.image_processing_base import BatchFeature

from clflow.engine import Engine
from clflow.errors import InputError
from clflow.integrations.transformers.forms import Form, goes_to_device, in_form, leaf, shared_gpus
from clflow.integrations.transformers.runner import OF_THE_CALL, Runner, original_of
from clflow.pipeline.model import list_pads
from clflow.sources import jpeg_files, picture_files
from clflow.sources.file_bytes import is_in_memory, read_bytes
from clflow.sources.lazy_images import LazyImage
from clflow.util.releases import is_before

# The keys that transformers leaves as Python lists, whatever `return_tensors` is.
_LISTS: Mapping[str, Form] = {
    **dict.fromkeys(("rows", "cols", "num_tiles"), (list, (list, "number"))),
    "patch_offsets": (list, "number"),
}
_PNG, _PNG_DEPTH_AT = b"\x89PNG\r\n\x1a\n", 24


def _decodes_alike(data: bytes, by_torchvision: bool) -> bool:
    """Whether the engine makes the same pixels of a file as transformers' loader does.

    That loader clips 16-bit grey. torchvision's has its own arithmetic for CMYK, and reads an orientation from fewer
    places than Pillow does, or before transformers 5.21 from none. Pillow's keeps a PNG's transparent colour in the
    image, which a `LazyImage` does not.
    """
    if jpeg := jpeg_files.parse_header(data):
        in_exif = "exif" in jpeg.metadata and is_before("transformers", 5, 21)
        may_be_unread = in_exif or b"tiff:Orientation" in jpeg.metadata.get("xmp", b"")
        return jpeg.is_ordinary and not (by_torchvision and may_be_unread)
    if not data.startswith(_PNG) or data[_PNG_DEPTH_AT : _PNG_DEPTH_AT + 1] != b"\x08":
        return False
    marks = (b"eXIf", b"tiff:Orientation", b"profile type exif") if by_torchvision else (b"tRNS",)
    return not any(mark in data for mark in marks)


def fetched(images: Any, load: Callable[[Any], Any], by_torchvision: bool) -> Any:
    """As a processor's `fetch_images`, which is `load`, but files stay encoded so that the device can decode them."""
    if isinstance(images, list | tuple):
        return [fetched(each, load, by_torchvision) for each in images]
    is_path = isinstance(images, os.PathLike) or (isinstance(images, str) and os.path.isfile(images))
    if not (is_path or is_in_memory(images)):
        return load(images)
    file = read_bytes(Path(images) if is_path else images)
    if _decodes_alike(file.data, by_torchvision):
        return LazyImage(file)
    if is_path:
        return load(os.fspath(images))
    picture_files.check_signature(file.data)
    return load(base64.b64encode(file.data).decode())


def preprocess(processor: Any, runner: Runner, images: Any, options: dict[str, Any]) -> Any:
    tensors, device, layout, _ = (options.pop(name, getattr(processor, name, None)) for name in OF_THE_CALL)
    pipeline = runner.pipeline_for(processor, options)
    by_sample = any((getattr(stage, "layout", None) or "").startswith("B") for stage in pipeline.stages)
    samples = _samples(processor, images, by_sample)
    if image_utils.is_torch_tensor(first := next(chain(*samples))) and device is None:
        device = first.device
    converts, engine = options.get("do_convert_rgb", getattr(processor, "do_convert_rgb", None)), runner.engine
    samples = [[_picture(processor, image, converts, layout, engine) for image in sample] for sample in samples]

    def call_original() -> Any:
        picture: Any = first if isinstance(first, LazyImage) else next(chain(*samples))
        pixels = np.array(picture.cpu() if image_utils.is_torch_tensor(picture) else picture)
        return original_of(processor)([pixels], **options, input_data_format="channels_last")

    forms = {} if tensors else runner.forms_for(processor, options, call_original)
    # Pictures that are returned in a list need not have one size.
    apart = any(name.startswith("pixel_values") and not isinstance(form, str) for name, form in forms.items())
    to_torch = TensorType(tensors).value == "pt" if tensors else leaf(forms.get("pixel_values", "np")) == "pt"
    target = device if to_torch else None
    if by_sample:
        data = _joined([runner.run(pipeline, each, target) if each else None for each in samples], apart)
    elif apart and not list_pads(pipeline):
        data = {name: list(chain(*items)) for name, items in runner.run(pipeline, samples[0], target, False).items()}
    else:
        data = runner.run(pipeline, samples[0], target)
    for name, value in data.items():
        form = _LISTS.get(name, TensorType(tensors).value) if tensors else forms[name]
        data[name] = in_form(value, form, device if goes_to_device(name) else None)
    return BatchFeature(data)


def _samples(processor: Any, images: Any, by_sample: bool) -> list[list[Any]]:
    """A list of pictures for each run. Most classes make one batch of all, however they are nested."""
    images = processor.fetch_images(images)
    nested = isinstance(images, list) and all(isinstance(each, list) for each in images)
    if nested and not any(images):
        raise InputError("there are no pictures")
    if by_sample:
        return [list(sample) for sample in image_utils.make_nested_list_of_images(images)]
    if nested and type(processor).__name__.startswith("LlavaOnevision") and max(map(len, images)) > 1:
        raise InputError("LLaVA-OneVision does not tile several pictures of one prompt, and that is not supported")
    return [list(image_utils.make_flat_list_of_images(images))]


def _picture(processor: Any, image: Any, converts: bool | None, layout: str | None, engine: Engine) -> Any:
    """A file, an RGB PIL image, or an HWC view of pixels. The processor turns others to RGB in its own way."""
    if isinstance(image, LazyImage) and image.file:
        return image.file
    if getattr(image, "is_cuda", False) and image.ndim == 3 and image.device.index in shared_gpus(engine):
        last = (layout or image_utils.infer_channel_dimension_format(image, (1, 3, 4))) == "channels_last"
        if image.shape[2 if last else 0] == 3 and str(image.dtype) == "torch.uint8":
            return image if last else image.permute(1, 2, 0)
    if image_utils.is_pil_image(image):
        # The pipeline lays a transparent colour over white exactly where the processor does.
        if image.mode == "RGB":
            return image
        pixels = None
    else:
        image = image.detach().cpu() if image_utils.is_torch_tensor(image) else image
        pixels = np.asarray(image)
        if pixels.ndim == 3:
            layout = layout or image_utils.infer_channel_dimension_format(pixels, (1, 3, 4))
            pixels = pixels if layout == "channels_last" else np.moveaxis(pixels, 0, 2)
    if converts and (pixels is None or pixels.shape[2:] != (3,)) and hasattr(processor, "backend"):
        pixels = np.moveaxis(np.asarray(processor.process_image(image, converts, input_data_format=layout)), 0, 2)
    if pixels is None or pixels.shape[2:] != (3,):
        kind = f"mode {image.mode}" if pixels is None else f"shape {tuple(image.shape)}"
        advice = "convert it" if converts else "convert it, or pass do_convert_rgb=True"
        raise InputError(f"a picture of {kind} is not RGB; {advice}")
    if pixels.dtype != np.uint8:
        raise InputError(f"an accelerated processor takes uint8 pixels, not {pixels.dtype}")
    return pixels


def _joined(results: Sequence[Mapping[str, Any] | None], apart: bool) -> dict[str, Any]:
    """One batch from the runs of its samples. Those with fewer pictures, or none, are padded if a mask says where."""
    if len(results) == 1 and results[0]:
        return dict(results[0])
    names = list(next(result for result in results if result))
    joined: dict[str, Any] = {}
    for name in names:
        parts = [result[name][0] if result else np.zeros(0) for result in results]
        if apart or name in _LISTS:
            joined[name] = parts
            continue
        given = [part for part in parts if 0 not in part.shape]
        if len({tuple(part.shape) for part in parts}) > 1 and not any(each.endswith("_mask") for each in names):
            raise InputError(f"the samples give {name} of different shapes, and the processor does not pad them")
        first: Any = given[0]
        shape = (len(parts), *map(max, zip(*[part.shape for part in given])))
        joined[name] = first.new_zeros(shape) if image_utils.is_torch_tensor(first) else np.zeros(shape, first.dtype)
        if name == "aspect_ratio_mask":
            # Mllama counts a picture that is only padding as one tile.
            joined[name][..., 0] = 1
        for row, part in zip(joined[name], parts):
            if 0 not in part.shape:
                row[tuple(map(slice, part.shape))] = part
    return joined
