"""The rules that `resize` may take its size from: each one's name, fields and formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from clflow.ir.tensor import ceil_div
from clflow.stages import size_formulas as formulas
from clflow.stages.size_formulas import Sides


class Rule(NamedTuple):
    function: Callable[..., Sides]
    # The fields that the function takes, in order. Those that end in ? may be left out.
    fields: str
    # How its result comes to whole units: it "counts" them, or is rounded "up" or "down" to a `multiple`.
    units: str = ""

    @property
    def names(self) -> list[str]:
        return self.fields.replace("?", "").split()

    @property
    def needed(self) -> list[str]:
        return [name for name in self.fields.split() if not name.endswith("?")]

    @property
    def optional(self) -> list[str]:
        own = [name for name in self.names if name not in self.needed]
        return own + ["multiple"] * (self.units in ("up", "down"))

    def size(self, height: int, width: int, given: Mapping[str, Any], length: int = 1) -> Sides:
        """`length` is the number of frames, which a rule that takes `frames` gets after its fields."""
        more = [length if given["frames"] else 1] if "frames" in self.names else []
        sides = self.function(height, width, *(given[name] for name in self.names), *more)
        unit = given["multiple"] or given["patch"] or 1
        if self.units in ("up", "down"):
            down, across = (ceil_div(side, unit) if self.units == "up" else side // unit for side in sides)
            sides = down, across
        return (sides[0] * unit, sides[1] * unit) if self.units else sides


_GIVEN = Rule(formulas.given, "height width", "up")
_BY_HEIGHT = Rule(lambda height, width, side: (side, formulas.by_height(height, width, side)), "height", "up")
_BY_WIDTH = Rule(lambda height, width, side: (formulas.by_height(width, height, side), side), "width", "up")
_FITTED = {
    "torchvision": Rule(formulas.fitted, "height width", "up"),
    "detr": Rule(formulas.detr_fitted, "height width", "up"),
}
# These two give way to a height, a width or both.
BY_SHORTER_SIDE = tuple(_FITTED)
_BUDGET, _PATCHES = "min_pixels max_pixels multiple", "patch max_patches"
RULES = {
    "torchvision": Rule(formulas.by_shorter_side, "shorter_side max_side?", "up"),
    "detr": Rule(formulas.detr, "shorter_side max_side?", "up"),
    "yolos": Rule(formulas.yolos, "shorter_side max_side?", "down"),
    "vilt": Rule(formulas.vilt, "shorter_side max_side", "down"),
    "paddleclas": Rule(formulas.paddleclas, "shorter_side", "up"),
    "sam": Rule(formulas.sam, "longer_side"),
    "janus": Rule(formulas.janus, "longer_side min_side"),
    "tvp": Rule(formulas.tvp, "longer_side"),
    "idefics2": Rule(formulas.idefics2, "max_side min_side"),
    "idefics3": Rule(formulas.idefics3, "longer_side patch? max_patches?"),
    "idefics3_tiles": Rule(formulas.idefics3_tiles, "multiple", "counts"),
    "timm": Rule(formulas.timm, "height width fit?"),
    "donut": Rule(formulas.donut, "height width"),
    "pixtral": Rule(formulas.pixtral, "height width", "up"),
    "dpt": Rule(formulas.dpt, "height width multiple fit?", "counts"),
    "glpn": Rule(formulas.unchanged, "", "down"),
    "qwen": Rule(formulas.qwen, f"{_BUDGET} frames? max_patches?", "counts"),
    "glm": Rule(formulas.glm, f"{_BUDGET} frames max_patches?", "counts"),
    "paddleocr": Rule(formulas.paddleocr, _BUDGET, "counts"),
    "ovis": Rule(formulas.ovis, _BUDGET, "counts"),
    "glm_image": Rule(formulas.glm_image, _BUDGET, "counts"),
    "siglip2": Rule(formulas.siglip2, _PATCHES, "counts"),
    "gemma4": Rule(formulas.gemma4, _PATCHES, "counts"),
    "muse": Rule(formulas.muse, _PATCHES, "counts"),
    "kimi": Rule(formulas.kimi, f"{_PATCHES} max_side"),
    "nemotron": Rule(formulas.nemotron, f"{_PATCHES} min_pixels multiple", "counts"),
    "paddledet": Rule(formulas.paddledet, "multiple longer_side? min_side? max_side?", "counts"),
}
FIELDS = sorted({name for rule in RULES.values() for name in rule.names})


def rule_for(given: Mapping[str, Any]) -> Rule:
    """The rule that the fields of a `resize` stage ask for."""
    name = given["size_rule"]
    if name not in BY_SHORTER_SIDE or given["shorter_side"]:
        return RULES[name]
    if given["fit"]:
        return _FITTED[name]
    return _BY_WIDTH if not given["height"] else _BY_HEIGHT if not given["width"] else _GIVEN
