"""How each family reads its `size`: as the fields of a `resize` stage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.huggingface.options import Config, Options

Fields = dict[str, Any]
Sizing = Callable[[Options], Fields]

# For each form that `size` may have: the stage's field for each of its keys, and further fields.
Forms = dict[str, tuple[str, Config]]
EXACT: Forms = {"height width": ("height width", {})}
SHORTER: Forms = {"shortest_edge": ("shorter_side", {})}
FITTED: Forms = {"max_height max_width": ("height width", {"fit": True, "size_rule": "detr"})}


def capped(rule: str, **fields: Any) -> Forms:
    return {"shortest_edge longest_edge": ("shorter_side max_side", {"size_rule": rule, **fields})}


def longer(rule: str) -> Forms:
    return {"longest_edge": ("longer_side", {"size_rule": rule})}


DETR = EXACT | FITTED | capped("detr")
USUAL = DETR | SHORTER
# Given both edges, the classes that read these would drop one, so that is refused.
ONE_EDGE = EXACT | SHORTER
IDEFICS2 = EXACT | {"shortest_edge longest_edge": ("min_side max_side", {"size_rule": "idefics2"})}


def by_form(forms: Forms, multiple: str | None = None) -> Sizing:
    """`multiple` names the option that sides are rounded to, unless it is 0 or null."""

    def sizing(options: Options) -> Fields:
        size = options.size()
        rounding = {"multiple": options.whole(multiple)} if multiple and options[multiple] else {}
        for keys, (names, more) in forms.items():
            if size.keys() == set(keys.split()):
                return {name: size[key] for key, name in zip(keys.split(), names.split())} | dict(more) | rounding
        raise PipelineError(f"size = {size} is not supported for {options.name}")

    return sizing


usual = by_form(USUAL)


def levit(options: Options) -> Fields:
    fields = by_form(ONE_EDGE)(options)
    return {"shorter_side": int(256 / 224 * fields["shorter_side"])} if "shorter_side" in fields else fields


def poolformer(options: Options) -> Fields:
    if options["crop_pct"] is None:
        return usual(options)
    given = by_form(ONE_EDGE)(options)
    fields = {name: int(side / options.share("crop_pct")) for name, side in given.items()}
    return {"shorter_side": max(fields.values())} if len(set(given.values())) == 1 else fields


def vilt(options: Options) -> Fields:
    (side,) = options.edges("shortest_edge")
    sides = {"shorter_side": side, "max_side": int(1333 / 800 * side)}
    return {"size_rule": "vilt", **sides, "multiple": options.whole("size_divisor")}


def paddleclas(options: Options) -> Fields:
    if options["resize_short"] is None:
        return usual(options)
    multiple = options["size_divisor"] and options.whole("size_divisor")
    return {"size_rule": "paddleclas", "shorter_side": options.whole("resize_short"), "multiple": multiple}


def glpn(options: Options) -> Fields:
    return {"size_rule": "glpn", "multiple": options.whole("size_divisor")}


def dpt(options: Options) -> Fields:
    rounding = {"multiple": options.whole("ensure_multiple_of"), "fit": options.flag("keep_aspect_ratio")}
    return by_form(EXACT)(options) | (
        {} if rounding == {"multiple": 1, "fit": False} else {"size_rule": "dpt"} | rounding
    )


def pixtral(options: Options) -> Fields:
    sides = options.edges("longest_edge") * 2 if "longest_edge" in options.size() else options.sides()
    return {"size_rule": "pixtral", "height": sides[0], "width": sides[1], "multiple": options.square("patch_size")}


def idefics3(options: Options) -> Fields:
    fields = by_form(EXACT | longer("idefics3"))(options)
    if options["max_image_tiles"] is None or not options.flag("do_image_splitting"):
        return fields
    (tile,) = options.edges("longest_edge", "max_image_size")
    return fields | {"patch": tile, "max_patches": options.whole("max_image_tiles")}


def _pixels(options: Options, keys: str) -> Fields:
    """The options `min_pixels` and `max_pixels` come before `size`."""
    given = {name: options.whole(name) for name in ("min_pixels", "max_pixels") if options[name] is not None}
    if len(given) == 2:
        return given
    size = options.size()
    if not size.keys() >= {key for key, name in zip(keys.split(), ("min_pixels", "max_pixels")) if name not in given}:
        raise PipelineError(f"size must give {' and '.join(keys.split())} for {options.name}, not {size}")
    return dict(zip(("min_pixels", "max_pixels"), map(size.get, keys.split()))) | given


def budget(rule: str) -> Sizing:
    """A range of pixels, in whole groups of patches."""

    def sizing(options: Options) -> Fields:
        multiple = options.whole("patch_size") * options.whole("merge_size")
        frames = {"frames": options.whole("temporal_patch_size")} if rule == "glm" else {}
        return {"size_rule": rule, **_pixels(options, "shortest_edge longest_edge"), "multiple": multiple, **frames}

    return sizing


def emu3(options: Options) -> Fields:
    pixels = _pixels(options, "min_pixels max_pixels")
    return {"size_rule": "qwen", **pixels, "multiple": options.whole("spatial_factor")}


def patches(rule: str, count: str, group: str | None = None) -> Sizing:
    """At most `count` patches, or squares of `group` by `group` of them. Both name options."""

    def sizing(options: Options) -> Fields:
        side = options.whole("patch_size") * (options.whole(group) if group else 1)
        return {"size_rule": rule, "patch": side, "max_patches": options.whole(count)}

    return sizing


def kimi(options: Options) -> Fields:
    fields, longest = patches("kimi", "max_patches")(options), options.edges("max_height max_width")[0]
    return fields | {"max_side": longest * fields["patch"]}


def nemotron(options: Options) -> Fields:
    side, group = options.whole("patch_size"), round(1 / options.share("downsample_ratio"))
    least, most = options.whole("min_num_patches"), options.whole("max_num_patches")
    if most > (options.whole("max_model_len") - 4) * group * group:
        options.refuse("max_model_len", "as the budget would then depend on the number of pictures")
    budget = {"min_pixels": least * side * side, "max_patches": max(least, most)}
    return {"size_rule": "nemotron", "patch": side, "multiple": side * group, **budget}


def paddledet(options: Options) -> Fields:
    side = options.whole("limit_side_len")
    cap = None if options["max_side_limit"] is None else options.whole("max_side_limit")
    fields = {"size_rule": "paddledet", "multiple": 32, "max_side": cap}
    if options["limit_type"] in ("min", "resize_long"):
        return fields | {"min_side" if options["limit_type"] == "min" else "longer_side": side}
    if options["limit_type"] != "max" or side > (cap or side):
        options.refuse("limit_type", "unless it is min or resize_long, or is max and within max_side_limit")
    return fields | {"max_side": side}
