"""The steps of processors that give whole pictures. A step adds stages to a chain, as the options say."""

from __future__ import annotations

from typing import Any

import numpy as np

from clflow.importers.huggingface import sizing
from clflow.importers.huggingface.chain import Chain, Step
from clflow.importers.huggingface.options import Config
from clflow.importers.huggingface.sizing import Sizing


def when(switch: str, *steps: Step) -> Step:
    def step(chain: Chain) -> None:
        for each in steps if chain.options.flag(switch) else ():
            each(chain)

    return step


def stage(op: str, **fields: Any) -> Step:
    return lambda chain: chain.add(op, **fields)


def resized(size: Sizing = sizing.usual, **fields: Any) -> Step:
    return when("do_resize", lambda chain: chain.resize(**size(chain.options), **fields))


def _crop_to(chain: Chain, height: int, width: int) -> None:
    last = chain.last
    least = [last.get(name, last.get("shorter_side", 0)) for name in ("height", "width")]
    known = last.get("op") in ("resize", "center_crop") and not last.keys() & {"fit", "size_rule"}
    # The two back ends put the odd pixel of padding on opposite sides.
    if chain.backend == "torchvision" and not (known and least[0] >= height and least[1] >= width):
        chain.add("pad_to", size=[height, width], align="center", longer="keep")
    chain.add("center_crop", height=height, width=width, rounding="floor")


crop = when("do_center_crop", lambda chain: _crop_to(chain, *chain.options.sides("crop_size")))
flip = stage("flip", axes="C")
floats = stage("cast", dtype="float32")


def _compact(numbers: Any) -> float | list[float]:
    return float(numbers[0]) if len(set(numbers)) == 1 else [*map(float, numbers)]


def scaled(rescale: bool = True, normalize: bool = True, prefix: str = "") -> Step:
    """Rescaling and normalizing, either or both. The torchvision back end folds the first into the second."""

    def step(chain: Chain) -> None:
        options, fields = chain.options, dict[str, Any]()
        if rescale and options.flag("do_rescale"):
            fields["scale"] = options.number("rescale_factor")
        if normalize and options.flag("do_normalize"):
            numbers: dict[str, Any] = {name: options.per_channel(f"{prefix}image_{name}") for name in ("mean", "std")}
            if chain.backend == "torchvision" and abs(fields.get("scale", 0)) > 1e-8:
                inverse = np.float32(1 / fields.pop("scale"))
                numbers = {name: np.array(each, np.float32) * inverse for name, each in numbers.items()}
            fields |= {name: _compact(each) for name, each in numbers.items()}
        if fields:
            chain.add("normalize", **fields)

    return step


scale, rescale, normalize = scaled(), scaled(normalize=False), scaled(rescale=False)


def scaled_with_offset(switch: str) -> Step:
    """With the switch, 1 is taken off after rescaling."""

    def step(chain: Chain) -> None:
        if chain.options.flag(switch) and chain.options.flag("do_rescale"):
            normalize(chain.add("normalize", scale=chain.options.number("rescale_factor"), mean=1))
        else:
            scale(chain)

    return step


divide_again = when(
    "include_top", lambda chain: chain.add("normalize", std=_compact(chain.options.per_channel("image_std")))
)


def padded(mask: str | None = None, sized: bool = True, layout: str = "NHW", one_sample: bool = False) -> Step:
    """To `pad_size` if the class is `sized` and has one, and else to a list's largest picture."""

    def step(chain: Chain) -> None:
        given = sized and chain.options["pad_size"] is not None
        target = {"size": chain.options.sides("pad_size")} if given else {"match": "largest"}
        if mask:
            ones = chain.branch().add("full", layout=layout).add("pad_to", **target)
            (as_one_sample(ones, layout) if one_sample else ones).give(mask)
        chain.add("pad_to", **target)

    return step


pad = when("do_pad", padded())


def as_one_sample(chain: Chain, layout: str) -> Chain:
    """A flat list is one sample, or one clip, so a first axis of 1 goes before N."""
    return chain.add("rearrange", pattern="n ... -> 1 n ...", layout=f"B{layout}")


def pixels(name: str = "pixel_values", one_sample: bool = False) -> Step:
    def step(chain: Chain) -> None:
        chain.add("to_layout", layout="NCHW")
        (as_one_sample(chain, "NCHW") if one_sample else chain).give(name)

    return step


done = pixels()


def sizes(name: str, **fields: Any) -> Step:
    return lambda chain: chain.branch().add("sizes", **fields).give(name)


def constant(name: str, value: int | str) -> Step:
    """One number for each picture, which may be named by an option."""

    def step(chain: Chain) -> None:
        number = chain.options.whole(value) if isinstance(value, str) else value
        chain.source().add("full", layout="N", value=number).give(name)

    return step


def no_offsets(chain: Chain) -> None:
    chain.source().add("full", layout="N").add("slice", axes={"N": [0, 0]}).give("patch_offsets")


def convnext(chain: Chain) -> None:
    side = sizing.by_form(sizing.SHORTER)(chain.options)["shorter_side"]
    if side >= 384:
        chain.resize(height=side, width=side)
    else:
        _crop_to(chain.resize(shorter_side=int(side / chain.options.share("crop_pct"))), side, side)


def ignored_pad(chain: Chain) -> None:
    """With no size to pad to, the switch would change nothing in a class that honoured it."""
    if chain.options.flag("do_pad") and chain.options["pad_size"]:
        chain.options.refuse("pad_size")


def sapiens2(chain: Chain) -> None:
    """`do_pad` is part of the resize."""
    fits = chain.options.flag("do_pad")
    if chain.options.flag("do_resize") and fits:
        height, width = chain.options.sides()
        _crop_to(chain.resize(height=height, width=width, fit=True, size_rule="detr"), height, width)
    else:
        resized()(chain)


def bridgetower_crop(chain: Chain) -> None:
    _crop_to(chain, *chain.options.edges("shortest_edge", "crop_size") * 2)


def donut(chain: Chain) -> None:
    options = chain.options
    width, height = options.sides() if isinstance(options["size"], list | tuple) else options.sides()[::-1]
    if options.flag("do_align_long_axis") and height != width:
        chain.add("rotate", degrees=90, only="landscape" if height > width else "portrait")
    if options.flag("do_resize"):
        chain.resize(shorter_side=min(height, width))
    if options.flag("do_thumbnail"):
        cubic = {"filter": "cubic"} if chain.backend == "pil" and options["resample"] == 0 else {}
        chain.resize(size_rule="donut", height=height, width=width, **cubic)
    elif options.flag("do_pad") and chain.backend == "torchvision":
        options.refuse("do_thumbnail", "as this back end's padding then crops")
    if options.flag("do_pad"):
        chain.add("pad_to", size=[height, width], align="center")


def eomt_pad(chain: Chain) -> None:
    size = chain.options.size()
    sides = (
        chain.options.edges("shortest_edge longest_edge")
        if len(size) == 2
        else chain.options.edges("shortest_edge") * 2
    )
    chain.add("pad_to", size=sides, longer="keep")


def tvp_pad(chain: Chain) -> None:
    if chain.options["pad_mode"] != "constant":
        chain.options.refuse("pad_mode")
    chain.add("pad_to", size=chain.options.sides("pad_size"), fill=chain.options.number("constant_values"))


def pad_to_divisor(**fields: Any) -> Step:
    def step(chain: Chain) -> None:
        if chain.options.flag("do_pad") and chain.options["size_divisor"] is not None:
            chain.add("pad_to", multiple=chain.options.whole("size_divisor"), **fields)

    return step


def squared(field: str, unit: int = 1) -> Step:
    """Padding to a square, in the colour that an option holds in this unit."""

    def step(chain: Chain) -> None:
        fill = [int(level * unit) for level in chain.options.per_channel(field)]
        chain.add("pad_to", match="square", align="center", fill=fill)

    return when("do_pad", step)


def janus(prefix: str = "") -> Step:
    def step(chain: Chain) -> None:
        options = chain.options
        if options.flag("do_resize"):
            if chain.backend == "pil" and options[f"{prefix}resample"] == 0:
                options.refuse(f"{prefix}resample", "which may take it for no value")
            sides = {"longer_side": options.square(f"{prefix}size"), "min_side": options.whole("min_size")}
            chain.add("resize", size_rule="janus", **sides, **chain.method(f"{prefix}resample"))
        squared(f"{prefix}background_color")(chain)

    return step


def high_resolution(chain: Chain) -> None:
    janus("high_res_")(chain)
    scaled(prefix="high_res_")(branch := chain.branch())
    pixels("high_res_pixel_values")(branch)


def backgrounds(config: Config) -> Config:
    """For `on_load`: each background is the mean, whatever the file says, and a call's own mean does not change it."""
    found = dict(config)
    for prefix in ("", "high_res_"):
        found.pop(f"{prefix}background_color", None)
        if f"{prefix}image_mean" in config:
            mean = config[f"{prefix}image_mean"] or [0.5] * 3
            valid = isinstance(mean, list | tuple) and all(
                isinstance(each, int | float) and abs(each) < 2 for each in mean
            )
            found[f"{prefix}background_color"] = [int(each * 255) for each in mean] if valid else mean
    return found


def owlv2(chain: Chain) -> None:
    options = chain.options
    if options.flag("do_pad"):
        chain.add("pad_to", match="square")
    if not options.flag("do_resize"):
        return
    if not options.flag("do_rescale"):
        options.refuse("do_rescale", "which then rounds as it blurs")
    if chain.backend == "pil" and not options["resample"]:
        options.refuse("resample", "which takes it for the switch of its blur")
    height, width = options.sides()
    if chain.backend == "torchvision" and not (options.flag("do_pad") and height == width):
        options.refuse("size" if height != width else "do_pad", "as this back end then blurs along the wrong axes")
    chain.add(
        "gaussian_resize", height=height, width=width, convention="skimage" if chain.backend == "pil" else "torch"
    )
