"""The steps of processors that give a picture as a sequence of patches."""

from __future__ import annotations

from clflow.importers.huggingface import sizing, steps
from clflow.importers.huggingface.chain import Chain, Step

# Patches in groups of `merge_size` by `merge_size`, or row by row.
GROUPED, BY_ROWS = "h w a b", "h a w b"


def stored(chain: Chain) -> None:
    """A resize is quicker in whole rows than patch by patch, and need not be repeated for each frame."""
    if chain.last.get("op") in ("resize", "fit_canvas"):
        chain.last["materialize"] = True


def pil_floats(chain: Chain) -> None:
    """The Pillow back end gives floats even if nothing was scaled."""
    if chain.backend == "pil" and chain.last.get("op") != "normalize":
        steps.floats(chain)


def _with_frames(chain: Chain, frames: int) -> None:
    """To NTHWC, with the last frame repeated to fill a patch. A picture is one frame."""
    if chain.input == "video":
        chain.add("to_layout", layout="NTHWC")
    else:
        chain.add("to_layout", layout="NHWC").add("rearrange", pattern="n h w c -> n 1 h w c", layout="NTHWC")
    if frames > 1:
        chain.add("pad_to", axes="T", multiple=frames, mode="edge")


def flattened(order: str | None = GROUPED, patch: str = "(c f y x)", layout: str = "NL", still: bool = False) -> Step:
    """One patch after another, and their grid. A patch has c channels of f frames, each y by x.

    With no `order`, patches go row by row, and need not fill their groups. A `still` class has no frames.
    """

    def step(chain: Chain) -> None:
        options, moving = chain.options, chain.input == "video"
        side, frames = options.whole("patch_size"), 1 if still else options.whole("temporal_patch_size")
        merge = options.whole("merge_size") if order else 1
        _with_frames(chain, frames)
        grid = chain.branch().add("sizes", axes=["T", "H", "W"], units=[frames, side, side])
        grid.give("video_grid_thw" if moving else "image_grid_thw")
        pattern = f"n (t f) (h a y) (w b x) c -> (n t {order or BY_ROWS}) {patch}"
        sizes = {"f": frames, "a": merge, "b": merge, "y": side, "x": side}
        chain.add("rearrange", pattern=pattern, sizes=sizes, layout=layout)
        chain.give("pixel_values_videos" if moving else "pixel_values")

    return step


def _cut(chain: Chain, side: int, result: str, layout: str) -> None:
    chain.add("to_layout", layout="NHWC")
    chain.add("rearrange", pattern=f"n (h y) (w x) c -> {result}", sizes={"y": side, "x": side}, layout=layout)


def siglip2(chain: Chain) -> None:
    side, most = chain.options.whole("patch_size"), chain.options.whole("max_num_patches")
    grid = chain.branch()
    _cut(chain, side, "n (h w) (y x c)", "NPL")
    mask = chain.branch().add("full", layout="NP", dtype="int32")
    chain.add("pad_to", axes="P", size=[most]).give("pixel_values")
    mask.add("pad_to", axes="P", size=[most]).give("pixel_attention_mask")
    grid.add("sizes", units=[side, side]).give("spatial_shapes")


def count(chain: Chain, name: str, axis: str, unit: int = 1) -> None:
    """The size of one axis, as one number for each picture."""
    counted = chain.branch().add("sizes", axes=axis, units=[unit])
    counted.add("to_layout", layout="N").give(name)


def glmga_resize(chain: Chain) -> None:
    """Only the torchvision back end reads `patch_expand_factor`."""
    size, factor = sizing.budget("glm")(chain.options), chain.options.whole("patch_expand_factor")
    chain.resize(**size | {"multiple": size["multiple"] * (factor if chain.backend == "torchvision" else 1)})


def gemma4_resize(chain: Chain) -> None:
    """It calls torchvision itself, for which 0 is the other of the two nearest filters."""
    size = sizing.patches("gemma4", "max_soft_tokens", "pooling_kernel_size")(chain.options)
    chain.resize(**size, **{"filter": "nearest"} if chain.options["resample"] == 0 else {})


def gemma4(merged: bool) -> Step:
    """A soft token is a square of patches. Where they are `merged`, it is one patch."""

    def step(chain: Chain) -> None:
        group, tokens = chain.options.whole("pooling_kernel_size"), chain.options.whole("max_soft_tokens")
        side, per_token = chain.options.whole("patch_size") * (group if merged else 1), 1 if merged else group * group
        places = chain.branch().add("positions", patch=side)
        places.add("rearrange", pattern="n h w l -> n (h w) l", layout="NPL")
        places.add("pad_to", axes="P", size=[tokens * per_token], fill=-1).give("image_position_ids")
        _cut(chain, side, "n (h w) (y x c)", "NPL")
        count(chain, "num_soft_tokens_per_image", "P", per_token)
        chain.add("pad_to", axes="P", size=[tokens * per_token]).give("pixel_values")

    return step


def kimi_pad(chain: Chain) -> None:
    chain.add("pad_to", multiple=chain.options.whole("patch_size") * chain.options.whole("merge_size"))


def neomme(chain: Chain) -> None:
    side = chain.options.whole("patch_size")
    # With neither of its caps, it has nothing to resize to.
    chain.options.flag("do_resize")
    steps.scale(chain.add("pad_to", multiple=side))
    chain.branch().add("sizes", units=[side, side]).give("image_grid_hw")
    _cut(chain, side, "(n h w) (y x c)", "NL")
    chain.give("pixel_values")


def nemotron(chain: Chain) -> None:
    side = chain.options.whole("patch_size")
    steps.floats(chain)
    stored(chain.resize(**sizing.nemotron(chain.options)))
    steps.scale(chain)
    chain.branch().add("sizes", units=[side, side]).give("image_grid_hw")
    _cut(chain, side, "(n h w) (c y x)", "NL")
    chain.give("pixel_values")


def inkling(chain: Chain) -> None:
    """It always adds a column, and repeats each patch as two frames."""
    side = chain.options.square()
    steps.floats(chain)
    steps.scale(chain.add("pad", axes={"W": [0, 1]}, fill=-1).add("pad_to", multiple=side, fill=-1))
    _cut(chain, side, "n (h w) 1 y x c", "NPTHWC")
    count(chain, "num_patches", "P")
    chain.add("pad_to", axes="T", size=[2], mode="edge")
    chain.add("rearrange", pattern="n p ... -> (n p) ...", layout="NTHWC").give("pixel_values")
