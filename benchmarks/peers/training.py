"""Training recipes, and what torchvision's and timm's own functions make of a picture, given clflow's draws."""

import copy

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.harness import peer

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RAND_AUGMENT = "rand-m9-mstd0.5-inc1"


def torchvision_recipe(*middle, erase=0, size=224):
    v1 = peer("torchvision.transforms")
    first, last = [v1.RandomResizedCrop(size), v1.RandomHorizontalFlip()], [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return v1.Compose([*first, *middle, *last, *([v1.RandomErasing(erase)] if erase else [])])


def timm_recipe(size=224, **options):
    return peer("timm.data").create_transform(size, is_training=True, **options)


def dino_views(large=224, small=96):
    """Up to the bytes, since a blur's may be 1 off."""
    v2 = peer("torchvision.transforms.v2")

    def view(size, scale, blur, *more):
        return v2.Compose(
            [
                v2.RandomResizedCrop(size, scale, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9)], blur),
                *more,
            ]
        )

    second = view(large, (0.4, 1), 0.1, v2.RandomSolarize(128, 0.2))
    return [view(large, (0.4, 1), 1.0), second, *[view(small, (0.05, 0.4), 0.5)] * 8]


def item_draws(draws, row):
    """One item's, as plain numbers, stage by stage."""
    return iter([{name: column[row].tolist() for name, column in own.items()} for own in draws.values()])


def _one(options, drawn):
    return options[drawn.get("interpolation", 0)] if isinstance(options, tuple) else options


def _jitter(functional, picture, drawn):
    for name in np.array(["brightness", "contrast", "saturation", "hue"])[drawn["fn_idx"]]:
        if f"{name}_factor" in drawn:
            picture = getattr(functional, f"adjust_{name}")(picture, drawn[f"{name}_factor"])
    return picture


def _crop(functional, given, picture, drawn):
    padding = drawn["padding"]
    if _is_v1(given) and getattr(given, "padding", None):
        # v1 pads in two steps.
        picture, first = functional.pad(picture, given.padding, given.fill, given.padding_mode), given.padding
        padding = (np.array(padding) - np.resize(first, 4)).tolist()
    picture = functional.pad(picture, padding, given.fill, given.padding_mode)
    return functional.crop(picture, drawn["top"], drawn["left"], *given.size)


def _policy(given, picture, drawn):
    names = list(peer("torchvision.transforms.v2").RandAugment._AUGMENTATION_SPACE)
    for op, magnitude in zip(drawn["op"], drawn["magnitude"], strict=True):
        if _is_v1(given):
            apply, fill = peer("torchvision.transforms.autoaugment")._apply_op, given.fill
        else:
            apply, fill = given._apply_image_or_video_transform, given._fill
        picture = apply(picture, names[op], magnitude, given.interpolation, fill)
    return picture


def _timm_layers(ops, picture, drawn, layers=slice(None)):
    columns = (drawn[name][layers] for name in ("op", "applied", "magnitude", "interpolation"))
    for place, applied, magnitude, interpolation in zip(*columns, strict=True):
        op = ops[place]
        if applied and op.name == "GaussianBlurRand":
            picture = picture.filter(ImageFilter.GaussianBlur(magnitude))
        elif applied:
            arguments = [int(magnitude) if op.name.startswith(("Poster", "Solar")) else magnitude] * bool(op.level_fn)
            resample = _one(op.kwargs["resample"], {"interpolation": interpolation})
            picture = op.aug_fn(picture, *arguments, **op.kwargs | {"resample": resample})
    return picture


def _aug_mix(given, picture, drawn):
    depth, mixed = len(drawn["op"]) // given.width, np.zeros_like(picture, np.float32)
    for at, weight in enumerate(np.float32(drawn["mixing_weights"])):
        mixed += weight * np.float32(_timm_layers(given.ops, picture, drawn, slice(at * depth, (at + 1) * depth)))
    return Image.blend(picture, Image.fromarray(mixed.clip(0, 255).astype(np.uint8)), drawn["m"])


def _erased(functional, given, picture, drawn):
    """Noise is left as NaN."""
    value = getattr(given, "value", None if getattr(given, "mode", "") in ("pixel", "rand") else 0)
    value = peer("torch").tensor(np.nan if value in (None, "random") else value).reshape(-1, 1, 1)
    for box in zip(*(drawn[name] for name in "ijhw")):
        picture = functional.erase(picture, *box, value)
    return picture


def _is_v1(transform):
    return ".v2." not in type(transform).__module__


def replayed(given, picture, draws):
    """What a transform gives with these parameters, of which it takes one dict for each random stage."""
    name, is_timm = type(given).__name__, type(given).__module__.startswith("timm")
    functional = peer("torchvision.transforms.functional" if _is_v1(given) else "torchvision.transforms.v2.functional")
    if name in ("Compose", "RandomApply"):
        result = picture
        for each in given.transforms:
            result = replayed(each, result, draws)
        return result if name == "Compose" or next(draws)["index"] else picture
    if name == "RandomChoice":
        return [replayed(each, picture, draws) for each in given.transforms][next(draws)["index"]]
    if not name.startswith(("Rand", "Auto", "AugMix", "Trivial", "ColorJitter", "GaussianBlur", "ResizeKeepRatio")):
        return given(picture)
    drawn = next(draws)
    if drawn.get("applied") is False:
        return picture
    match name:
        case "RandomResizedCrop" | "RandomResizedCropAndInterpolation":
            box = (drawn[name] for name in ("top", "left", "height", "width"))
            return functional.resized_crop(picture, *box, given.size, _one(given.interpolation, drawn))
        case "ResizeKeepRatio":
            return functional.resize(picture, drawn["size"], _one(given.interpolation, drawn))
        case "RandomCrop" | "RandomCropOrPad":
            return _crop(functional, given, picture, drawn)
        case "ColorJitter":
            return _jitter(functional, picture, drawn)
        case "GaussianBlur":
            return functional.gaussian_blur(picture, given.kernel_size, drawn["sigma"])
        case "RandomRotation":
            options = {name: getattr(given, name) for name in ("interpolation", "expand", "center", "fill")}
            return functional.rotate(picture, **drawn, **options)
        case "RandomAffine":
            options = {name: getattr(given, name) for name in ("interpolation", "center", "fill")}
            return functional.affine(picture, **drawn, **options)
        case "RandAugment" | "TrivialAugmentWide":
            return _timm_layers(given.ops, picture, drawn) if is_timm else _policy(given, picture, drawn)
        case "AutoAugment":
            return _timm_layers([op for ops in given.policy for op in ops], picture, drawn)
        case "AugMixAugment":
            return _aug_mix(given, picture, drawn)
        case "RandomErasing":
            return _erased(functional, given, picture, drawn)
    # All that the rest draw is whether to act.
    certain = copy.copy(given)
    certain.p = 1.0
    return certain(picture)


def as_array(result):
    """As one item of clflow's output."""
    return np.atleast_3d(result) if isinstance(result, Image.Image) else result.numpy()
