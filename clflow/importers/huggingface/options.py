"""A processor's options, checked as they are read."""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Mapping
from typing import Any, NoReturn

from clflow import limits
from clflow.errors import PipelineError

Config = Mapping[str, Any]
Size = dict[str, int]

# By Pillow's numbers, which transformers uses for both back ends.
_FILTERS: dict[str, dict[int | str, str]] = {
    "pil": {0: "nearest", 1: "lanczos", 2: "linear", 3: "cubic", 4: "area", 5: "hamming"},
    "torchvision": {0: "nearest_exact", 1: "lanczos", 2: "linear", 3: "cubic", "nearest": "nearest"},
}
# torchvision's `InterpolationMode`, by value. Its plain "nearest" is not Pillow's, and has no number.
_MODES = {"nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
# The switches that every class accepts, though many do nothing with some.
_SWITCHES = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad")


def plain(value: Any, depth: int = 4) -> Any:
    """A config or one of its values as JSON would hold it, and with whole numbers as ints, such as 210 for 210.0."""
    if isinstance(value, enum.Enum):
        return _MODES.get(value.value, value.value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    # transformers' own SizeDict is no Mapping.
    if depth and (isinstance(value, Mapping) or hasattr(value, "shortest_edge")):
        return {key: plain(each, depth - 1) for key, each in dict(value).items()}
    if depth and isinstance(value, list | tuple):
        return [plain(each, depth - 1) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


class Options:
    """As in transformers, null does not bring a default back: it is false."""

    def __init__(self, name: str, given: Config, lacks_lanczos: bool = False) -> None:
        self.name, self._given, self._read, self._lacks_lanczos = name, given, set[str](), lacks_lanczos

    def __getitem__(self, field: str) -> Any:
        self._read.add(field)
        return self._given.get(field)

    def refuse(self, field: str, reason: str = "") -> NoReturn:
        raise PipelineError(f"{field} = {self[field]!r} is not supported for {self.name}{reason and ', '}{reason}")

    def refuse_unread_switches(self, required: Container[str]) -> None:
        """The class accepts such a switch and does nothing, so what the model was trained on is unclear."""
        for field in _SWITCHES:
            if field not in self._read and field not in required and self.flag(field):
                self.refuse(field, "which ignores it")

    def flag(self, field: str) -> bool:
        if not (self[field] is None or isinstance(self[field], bool)):
            raise PipelineError(f"{field} must be true or false, not {self[field]!r}")
        return bool(self[field])

    def whole(self, field: str, most: int = limits.EXTENT) -> int:
        value = self[field]
        if type(value) is not int or not 0 < value <= most:
            raise PipelineError(f"{field} must be a whole number from 1 to {most:,}, not {value!r}")
        return value

    def share(self, field: str) -> float:
        if not (_is_number(self[field]) and 1e-3 <= self[field] < math.inf):
            raise PipelineError(f"{field} must be a share of the picture, such as 0.875, not {self[field]!r}")
        return float(self[field])

    def number(self, field: str) -> float:
        if not _is_number(self[field]):
            raise PipelineError(f"{field} must be a number, not {self[field]!r}")
        return float(self[field])

    def per_channel(self, field: str) -> list[float]:
        value = self[field]
        each = [*value] if isinstance(value, list | tuple) else [value]
        each *= 3 if len(each) == 1 else 1
        if len(each) != 3 or not all(map(_is_number, each)):
            raise PipelineError(f"{field} must be a number, or three, not {value!r}")
        return [*map(float, each)]

    def filter(self, backend: str, field: str = "resample") -> str:
        value, known = self[field], _FILTERS[backend]
        if isinstance(value, bool) or not isinstance(value, int | str) or value not in known:
            listed = ", ".join(f"{number} ({name})" for number, name in known.items() if number != name)
            raise PipelineError(f"{field} = {value!r} is not supported; in the {backend} back end, these are: {listed}")
        return "cubic" if known[value] == "lanczos" and self._lacks_lanczos else known[value]

    def size(self, field: str = "size") -> Size:
        """A size in its long form, whichever way it was written."""
        given = self[field]
        size: dict[str, Any] = {}
        if isinstance(given, Mapping):
            size = dict(given)
        elif isinstance(given, list | tuple) and len(given) == 2:
            size = {"height": given[0], "width": given[1]}
        elif field != "size" or self.flag("default_to_square"):
            size = {"height": given, "width": given}
        elif given is not None:
            size = {"shortest_edge": given, "longest_edge": self["max_size"]}
        size = {key: side for key, side in size.items() if side is not None}
        if not size or not all(type(side) is int and 0 < side <= limits.EXTENT for side in size.values()):
            raise PipelineError(f"{field} must be made of whole numbers above 0, not {given!r}")
        return size

    def edges(self, keys: str, field: str = "size") -> list[int]:
        """The numbers of a size that must have just these keys."""
        size = self.size(field)
        if size.keys() != set(keys.split()):
            raise PipelineError(f"{field} must give {' and '.join(keys.split())} for {self.name}, not {size}")
        return [size[key] for key in keys.split()]

    def sides(self, field: str = "size") -> list[int]:
        return self.edges("height width", field)

    def square(self, field: str = "size") -> int:
        height, width = self.sides(field)
        if height != width:
            self.refuse(field, "unless it is square")
        return height
