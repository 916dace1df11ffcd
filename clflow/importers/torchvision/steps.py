"""The stages that a transform comes to, as they are collected."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import PipelineError
from clflow.util.releases import is_before

FILTERS = {
    "nearest": "nearest",
    "nearest-exact": "nearest_exact",
    "bilinear": "linear",
    "bicubic": "cubic",
    "box": "area",
    "hamming": "hamming",
    "lanczos": "lanczos",
}
# Transforms take Pillow's numbers for the filters too.
_NUMBERED = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
Size = int | Sequence[int]


def imported_pillow() -> str:
    """Its convention for a resize."""
    return "pillow12" if is_before("PIL", 13) else "pillow"


def imported_blends() -> dict[str, str]:
    """The field that gives a stage its blends."""
    return {"pillow": "13.0" if is_before("PIL", 13, 1) else "13.1"}


def listed(values: Any) -> list[Any]:
    """From a number, a sequence or a tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [each for value in values for each in listed(value)] if isinstance(values, list | tuple) else [values]


def _shortest(values: Any) -> list[float]:
    """The fewest digits that give the same float32: 0.485, where a tensor says 0.48500001430511475."""
    return [float(str(np.float32(each))) for each in listed(values)]


def sides(size: Size) -> dict[str, int]:
    return {"height": listed(size)[0], "width": listed(size)[-1]}


def filter_name(interpolation: Any) -> str:
    """torchvision's name for a filter, however it is given."""
    name = _NUMBERED.get(interpolation) or getattr(interpolation, "value", interpolation)
    if name not in FILTERS:
        raise PipelineError(f"the interpolation {interpolation!r} is not supported")
    return str(name)


def margins(left: int, top: int, right: int, bottom: int) -> list[list[int]]:
    if min(left, top, right, bottom) < 0:
        raise PipelineError("negative padding is not supported")
    return [[top, bottom], [left, right]]


class Place(NamedTuple):
    """A tensor by its name, and what the transform would hold there."""

    name: str
    is_pil: bool
    dtype: str


class Steps:
    """The stages so far, and what the transform would hold by now, since that decides whose arithmetic comes next."""

    def __init__(self, backend: str, pillow: str) -> None:
        self.stages: list[dict[str, Any]] = []
        # What the names of stages start with.
        self.prefix = ""
        self._pillow, self._backend = pillow, backend
        self.is_pil, self.dtype = backend == "pil", "uint8"
        # What the next stage reads, if that is not the last one.
        self._input: str | None = None

    def add(self, op: str, **fields: Any) -> None:
        self.stages.append({"op": op, **({"input": self._input} if self._input else {}), **fields})
        self._input = None

    def add_random(self, op: str, **fields: Any) -> None:
        """Its draws are found by its name."""
        self.add(op, **fields)
        self.place()

    def place(self) -> Place:
        """Where the picture is now. Its stage is named after its op, if it has no name yet."""
        if self._input or not self.stages:
            return Place(self._input or "image", self.is_pil, self.dtype)
        last, taken = self.stages[-1], {stage.get("name") for stage in self.stages}
        names = (f"{self.prefix}{last['op']}{f'_{number}' * (number > 1)}" for number in itertools.count(1))
        return Place(
            last.setdefault("name", next(name for name in names if name not in taken)), self.is_pil, self.dtype
        )

    def go_to(self, place: Place) -> None:
        self._input, self.is_pil, self.dtype = place
        if place.name == (self.stages[-1].get("name") if self.stages else "image"):
            self._input = None

    def choose(self, places: Sequence[Place], weights: Sequence[float] | None) -> None:
        if len({place[1:] for place in places}) > 1:
            raise PipelineError("the picture must have one type, whichever transform is chosen")
        self._input = None
        self.add_random("random_choice", inputs=[place.name for place in places], weights=weights)

    def finish(self, output: str) -> None:
        self.add("to_layout", layout="NHWC" if self.is_pil else "NCHW", name=output)

    def described(self, what: str, format: str = "rgb") -> dict[str, Any]:
        return {
            "description": f"{what} to {'a PIL image' if self._backend == 'pil' else 'a uint8 tensor'}.",
            "inputs": {"image": {"format": format, "dtype": "uint8", "channels_first": self._backend != "pil"}},
            "stages": self.stages,
        }

    def require(self, *dtypes: str) -> None:
        """That the picture is a tensor of one of these types."""
        if self.is_pil or self.dtype not in dtypes:
            held = "a PIL image" if self.is_pil else f"a {self.dtype} tensor"
            raise PipelineError(
                f"it needs a {' or '.join(dtypes)} tensor, and with backend={self._backend!r} it would get {held}"
            )

    def require_pil(self) -> None:
        if not self.is_pil:
            advice = "put it before ToImage or ToTensor" if self._backend == "pil" else 'pass backend="pil"'
            raise PipelineError(f"it is supported for a PIL image only, as a tensor gets other values; {advice}")

    def fill(self, fill: Any) -> list[float]:
        if isinstance(fill, Mapping):
            raise PipelineError("a dict of fills is not supported; give the picture's alone")
        return [int(each) if self.dtype == "uint8" else each for each in listed(fill or 0)]

    def sample(self, op: str, fields: Mapping[str, Any], interpolation: Any, antialias: bool | None, v2: bool) -> None:
        """Adds a stage that resizes. One that is random may have several filters to choose from."""
        names, add = [*map(filter_name, listed(interpolation))], self.add if op == "resize" else self.add_random
        filters = [FILTERS[name.removesuffix("-exact") if self.is_pil else name] for name in names]
        fields = {**fields, "filter": filters if len(filters) > 1 else filters[0]}
        if self.is_pil:
            add(op, **fields, convention=self._pillow)
            return
        self.require("uint8", "float32")
        for name in names:
            if name in ("box", "hamming") or (name == "lanczos" and not (v2 and antialias)):
                raise PipelineError(f"it cannot resize a tensor with {name}")
        blends = not all(name.startswith("nearest") for name in names)
        as_floats = blends and self.dtype == "uint8" and not v2
        if as_floats:
            self.add("cast", dtype="float32")
        add(op, **fields, convention="torch", antialias=bool(antialias) or not blends)
        if as_floats:
            self.add("cast", dtype="uint8")

    def resize(
        self,
        size: Size | None,
        interpolation: Any,
        max_size: int | None = None,
        antialias: bool | None = True,
        v2: bool = False,
    ) -> None:
        given = listed(size)
        if size is None:
            raise PipelineError("size=None is not supported")
        if max_size is not None and (len(given) > 1 or max_size <= given[0]):
            raise PipelineError(f"max_size={max_size} goes with one smaller size, not {size}")
        sizing = sides(size) if len(given) > 1 else {"shorter_side": given[0], "max_side": max_size}
        self.sample("resize", sizing, interpolation, antialias, v2)

    def resize_keeping_ratio(self, size: Size, interpolation: Any, inside: bool) -> None:
        """As timm does: to lie just inside that size, or just to cover it."""
        self.sample(
            "resize", {**sides(size), "size_rule": "timm", "fit": inside}, interpolation, antialias=True, v2=False
        )

    def center_crop(self, size: Size, fill: Any = 0, mode: str = "constant") -> None:
        self.add("center_crop", **sides(size), mode=mode, fill=self.fill(fill) if any(self.fill(fill)) else 0)

    def to_tensor(self) -> None:
        self.is_pil = False

    def to_float(self, v2: bool = False) -> None:
        """From 0 to 1. v1 divides and v2 multiplies, which differ in the last bit."""
        self.add("normalize", **({"scale": 1 / 255} if v2 else {"std": 255}))
        self.dtype = "float32"

    def to_dtype(self, dtype: Any, scale: bool, v2: bool) -> None:
        name = str(dtype).removeprefix("torch.")
        if isinstance(dtype, Mapping):
            raise PipelineError("a dict of dtypes is not supported; give the picture's alone")
        if name == self.dtype:
            return
        if (self.dtype, name, scale) == ("uint8", "float32", True):
            self.to_float(v2)
        elif name in ("float16", "float32", "float64") and not (self.dtype == "uint8" and scale):
            self.add("cast", dtype=name)
        else:
            raise PipelineError(f"{'scaling' if scale else 'converting'} {self.dtype} to {name} is not supported")
        self.dtype = name

    def normalize(self, mean: Any, std: Any) -> None:
        self.require("float32")
        self.add("normalize", mean=_shortest(mean), std=_shortest(std))


# Adds the stages of a transform. The flag says whether that is one of torchvision's v2.
Reader = Callable[[Steps, Any, bool], None]
