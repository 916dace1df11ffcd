"""Reads the random transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.torchvision.steps import (
    FILTERS,
    Reader,
    Steps,
    filter_name,
    imported_blends,
    listed,
    margins,
    sides,
)


def _flip(steps: Steps, given: Any, v2: bool, axis: str) -> None:
    if given.p >= 1:
        steps.add("flip", axes=axis)
    elif given.p > 0:
        steps.add_random("flip", axes=axis, p=given.p)


def _resized_crop(steps: Steps, given: Any, v2: bool) -> None:
    fields = {**sides(given.size), "scale": sorted(given.scale), "ratio": sorted(given.ratio)}
    steps.sample("random_resized_crop", fields, given.interpolation, getattr(given, "antialias", True), v2)


def _crop(steps: Steps, given: Any, v2: bool) -> None:
    left, top, right, bottom = (listed(given.padding or 0) * 4)[:4]
    # v2 keeps its padding in the order of torch's `pad`.
    padding = margins(left, right, top, bottom) if v2 else margins(left, top, right, bottom)
    padded = {"mode": given.padding_mode, "fill": steps.fill(given.fill)}
    if not v2 and given.padding and given.pad_if_needed and given.padding_mode in ("reflect", "symmetric"):
        # v1 pads twice, and so mirrors what it has mirrored.
        steps.add("pad", axes=dict(zip("HW", padding)), **padded)
        padding = margins(0, 0, 0, 0)
    steps.add_random("random_crop", **sides(given.size), padding=padding, pad_if_needed=given.pad_if_needed, **padded)


def _edit(op: str, *fields: str, takes_bytes: bool = False, blends: bool = False) -> Reader:
    """For a stage whose fields have torchvision's names. With `takes_bytes`, a uint8 tensor gets the same values."""

    def read(steps: Steps, given: Any, v2: bool) -> None:
        if takes_bytes and not steps.is_pil:
            steps.require("uint8")
        else:
            steps.require_pil()
        own = {"size": listed(given.kernel_size)[::-1]} if op == "gaussian_blur" else {}
        steps.add_random(
            op, **{name: getattr(given, name) for name in fields}, **own, **imported_blends() if blends else {}
        )

    return read


def _warp_filters(interpolation: Any) -> list[str]:
    return [FILTERS[filter_name(each).removesuffix("-exact")] for each in listed(interpolation)]


def _warping(op: str, *fields: str, versioned: bool = True, blends: bool = False) -> Reader:
    def read(steps: Steps, given: Any, v2: bool) -> None:
        steps.require_pil()
        own = {name: value for name in fields if (value := getattr(given, name)) is not None}
        own |= {"version": "v2" if v2 else "v1"} if versioned else {}
        own |= imported_blends() if blends else {}
        if op == "random_affine" and given.shear is not None:
            own |= {"shear_x": given.shear[:2], "shear_y": given.shear[2:] or 0}
        if own.get("num_ops") != 0:
            steps.add_random(op, **own, filter=_warp_filters(given.interpolation)[0], fill=steps.fill(given.fill))

    return read


def _erasing(steps: Steps, given: Any, v2: bool) -> None:
    if not (v2 and steps.is_pil):
        steps.require("uint8", "float16", "float32", "float64")
    noisy = given.value is None or isinstance(given.value, str)
    cover = {"noise": "pixel"} if noisy else {"fill": steps.fill(given.value)}
    steps.add_random("random_erasing", p=given.p, scale=given.scale, ratio=given.ratio, **cover)


def _timm_erasing(steps: Steps, given: Any, v2: bool) -> None:
    steps.require("uint8", "float16", "float32", "float64")
    steps.add_random(
        "random_erasing",
        p=given.probability,
        scale=sorted([given.min_area, given.max_area]),
        ratio=sorted(map(math.exp, given.log_aspect_ratio)),
        count=[given.min_count, given.max_count],
        noise="pixel" if given.per_pixel else "color" if given.rand_color else None,
    )


def _keep_ratio(steps: Steps, given: Any, v2: bool) -> None:
    random = given.random_scale_prob > 0 or given.random_aspect_prob > 0 or len(listed(given.interpolation)) > 1
    if not random and given.longest in (0, 1):
        steps.resize_keeping_ratio(given.size, given.interpolation, inside=given.longest == 1)
        return
    fields = {
        **sides(given.size),
        "longest": given.longest,
        "scale_p": given.random_scale_prob,
        "scale": sorted(given.random_scale_range),
        "by_area": given.random_scale_area,
        "ratio_p": given.random_aspect_prob,
        "ratio": sorted(given.random_aspect_range),
    }
    steps.sample("random_resize", fields, given.interpolation, antialias=True, v2=False)


def _crop_or_pad(steps: Steps, given: Any, v2: bool) -> None:
    fill = steps.fill(given.fill)
    steps.add_random("random_crop", **sides(given.size), pad_if_needed=True, mode=given.padding_mode, fill=fill)


def _listed_ops(ops: Sequence[Any]) -> list[list[Any]]:
    for op in ops:
        if (type(op).__module__, type(op).__name__) != ("timm.data.auto_augment", "AugmentOp"):
            raise PipelineError(f"clflow cannot see what the code of its op {type(op).__name__} does")
    return [[op.name, min(op.prob, 1), op.magnitude] for op in ops]


def _add_policy(steps: Steps, op: str, ops: Sequence[Any], /, **fields: Any) -> None:
    def options(op: Any) -> dict[str, Any]:
        return {
            "magnitude_std": "uniform" if op.magnitude_std == math.inf else op.magnitude_std,
            "magnitude_max": op.magnitude_max or 10,
            **{name: op.hparams[name] for name in ("translate_const", "translate_pct") if name in op.hparams},
            "filter": _warp_filters(op.kwargs["resample"]),
            "fill": steps.fill(op.kwargs["fillcolor"]),
        }

    steps.require_pil()
    if not ops or any(options(each) != options(ops[0]) for each in ops):
        raise PipelineError("it needs ops, all with the same hparams")
    steps.add_random(op, **fields, **options(ops[0]), **imported_blends())


def _rand_augment(steps: Steps, given: Any, v2: bool) -> None:
    weights = None if given.choice_weights is None else listed(given.choice_weights)
    fields = {"ops": _listed_ops(given.ops), "num_layers": given.num_layers, "weights": weights}
    if given.num_layers:
        _add_policy(steps, "timm_rand_augment", given.ops, **fields)


def _auto_augment(steps: Steps, given: Any, v2: bool) -> None:
    policy = [*map(_listed_ops, given.policy)]
    _add_policy(steps, "timm_auto_augment", [op for ops in given.policy for op in ops], policy=policy)


def _aug_mix(steps: Steps, given: Any, v2: bool) -> None:
    if given.blended:
        raise PipelineError("blended=True, which is b1 in its string, is not supported")
    fields = {"width": given.width, "depth": given.depth if given.depth > 0 else None, "alpha": given.alpha}
    _add_policy(steps, "timm_aug_mix", given.ops, ops=_listed_ops(given.ops), **fields)


# By library and class.
READERS: Mapping[str, Mapping[str, Reader]] = {
    "torchvision": {
        "RandomResizedCrop": _resized_crop,
        "RandomCrop": _crop,
        "RandomHorizontalFlip": functools.partial(_flip, axis="W"),
        "RandomVerticalFlip": functools.partial(_flip, axis="H"),
        "ColorJitter": _edit("color_jitter", "brightness", "contrast", "saturation", "hue", blends=True),
        "RandomGrayscale": _edit("random_grayscale", "p"),
        "RandomInvert": _edit("random_invert", "p", takes_bytes=True),
        "RandomSolarize": _edit("random_solarize", "threshold", "p", takes_bytes=True),
        "RandomPosterize": _edit("random_posterize", "bits", "p", takes_bytes=True),
        "RandomAutocontrast": _edit("random_autocontrast", "p", blends=True),
        "RandomEqualize": _edit("random_equalize", "p", takes_bytes=True),
        "RandomAdjustSharpness": _edit("random_adjust_sharpness", "sharpness_factor", "p", blends=True),
        "GaussianBlur": _edit("gaussian_blur", "sigma", takes_bytes=True),
        "RandomRotation": _warping("random_rotation", "degrees", "expand", "center", versioned=False),
        "RandomAffine": _warping("random_affine", "degrees", "translate", "scale", "center"),
        "RandAugment": _warping("rand_augment", "num_ops", "magnitude", "num_magnitude_bins", blends=True),
        "TrivialAugmentWide": _warping("trivial_augment_wide", "num_magnitude_bins", blends=True),
        "RandomErasing": _erasing,
    },
    "timm": {
        "RandomResizedCropAndInterpolation": _resized_crop,
        "ResizeKeepRatio": _keep_ratio,
        "RandomCropOrPad": _crop_or_pad,
        "RandAugment": _rand_augment,
        "AutoAugment": _auto_augment,
        "AugMixAugment": _aug_mix,
        "RandomErasing": _timm_erasing,
    },
}
