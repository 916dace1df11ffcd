"""Field types shared by the models. They take the spellings that people use, and keep one of them."""

from __future__ import annotations

import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NoReturn, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from clflow import limits
from clflow.ir.small_floats import SMALL_FLOATS, register
from clflow.ir.tensor import split_layout


class Model(BaseModel):
    """A frozen model. Two are equal if their JSON is, since NaN must equal NaN, and -0.0 must not equal 0."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_inf_nan="strings", serialize_by_alias=True, defer_build=True
    )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        if self is other:
            return True
        # A subclass is written as the class that its field declares, so each part is compared as what it is.
        pairs = itertools.zip_longest(parts(self), parts(other), fillvalue=self)
        return all(type(a) is type(b) and a.model_dump_json() == b.model_dump_json() for a, b in pairs)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickling skips validation, so a field that is newer than the pickle is given its default here."""
        saved, fields = state["__dict__"], type(self).model_fields.items()
        register(saved.get("dtype"))
        own = {
            name: saved[name] if name in saved else field.get_default(call_default_factory=True)
            for name, field in fields
        }
        super().__setstate__(state | {"__dict__": own | saved})

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed. Unlike Pydantic's own, it checks the new values."""
        fields = type(self).model_fields
        given = {name: getattr(self, name) for name in self.model_fields_set} | dict(update or {})
        return self.model_validate({(name in fields and fields[name].alias) or name: given[name] for name in given})


def parts(value: object) -> Iterator[Model]:
    """Every model in `value`, itself included."""
    if isinstance(value, Model):
        yield value
        value = vars(value)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
        yield from parts(inner)


def stock_class(model: Model) -> type[Model]:
    """The class of clflow's own that a model is, or is derived from."""
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("clflow."))


def customisation(model: Model) -> str | None:
    """The name of a field that a user's subclass adds, or of a method that it replaces. JSON holds neither."""
    stock, own = stock_class(model), type(model)
    if own is stock:
        return None
    methods = (name for kind in stock.__mro__[: stock.__mro__.index(Model)] for name in vars(kind))
    replaced = (
        name
        for name in methods
        if inspect.isfunction(getattr(stock, name, None)) and getattr(own, name) is not getattr(stock, name)
    )
    return next(itertools.chain((name for name in own.model_fields if name not in stock.model_fields), replaced), None)


class FrozenDict(dict[Any, Any]):
    """Plans are cached by a pipeline's contents, so its dicts must not change either."""

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        raise TypeError("a pipeline cannot be changed once made; use model_copy(update=...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


_SPELLINGS = {
    "bilinear": "linear",
    "bicubic": "cubic",
    "box": "area",
    "nearest_neighbor": "nearest",
    "nearest_neighbour": "nearest",
    "cv2": "opencv",
    "pil": "pillow",
    "grey": "gray",
    "grayscale": "gray",
    "greyscale": "gray",
    "rgb24": "rgb",
    "bgr24": "bgr",
    "yuv420p": "i420",
    "yuv422p": "i422",
    "yuv444p": "i444",
    "iyuv": "i420",
    "yuy2": "yuyv",
    "yuyv422": "yuyv",
    "uyvy422": "uyvy",
    "p010le": "p010",
    "bt.601": "bt601",
    "bt.709": "bt709",
    "bt.2020": "bt2020",
    "tv": "limited",
    "pc": "full",
    "mpeg": "limited",
    "jpeg": "full",
    "bt_601": "bt601",
    "bt_709": "bt709",
    "bt_2020": "bt2020",
    "rec601": "bt601",
    "rec709": "bt709",
    "rec2020": "bt2020",
    "rgb8": "rgb",
    "bgr8": "bgr",
    "gray8": "gray",
    "mono8": "gray",
    "inter_nearest": "nearest",
    "inter_linear": "linear",
    "inter_cubic": "cubic",
    "inter_area": "area",
    "topleft": "top_left",
    "centre": "center",
    "replicate": "edge",
    "centre_crop": "center_crop",
    "normalise": "normalize",
    "quantise": "quantize",
    "dequantise": "dequantize",
    "convert_colour": "convert_color",
    "concatenate": "concat",
}
_DTYPES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "single": "float32",
    "fp64": "float64",
    "f64": "float64",
    "double": "float64",
    "bf16": "bfloat16",
    "uchar": "uint8",
    "bool_": "bool",
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (16, 32, 64)},
}
_PLAIN_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex64")
_OTHER_DTYPE = re.compile(r"(datetime|timedelta)64(\[([1-9][0-9]{0,3})?[A-Za-z]{1,2}\])?|[SV][1248]|U[12]")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def word(value: Any) -> Any:
    """A keyword in its one spelling."""
    if not isinstance(value, str):
        return value
    plain = re.sub(r"[\s-]+", "_", value.strip().lower())
    return _SPELLINGS.get(plain, plain)


def _dtype(value: Any) -> Any:
    if isinstance(value, np.dtype) or (isinstance(value, type) and value in np.sctypeDict.values()):
        dtype = np.dtype(value)
        value = str(dtype if dtype.isnative else dtype.newbyteorder("=")).lstrip("<>|")
    if not isinstance(value, str):
        return value
    if _OTHER_DTYPE.fullmatch(value):
        try:
            np.dtype(value)
        except (TypeError, ValueError):
            raise ValueError(f"{value!r} is not a numpy dtype") from None
        return value
    name = value.strip().lower().removeprefix("np.").removeprefix("numpy.").removeprefix("torch.")
    name = _DTYPES.get(name, name)
    register(name)
    if _PLAIN_DTYPE.fullmatch(name) or name in SMALL_FLOATS:
        return name
    # Names such as float, int and u8 mean one size in numpy and another in C, PyTorch or Rust.
    raise ValueError(f"{value[:40]!r} is not a dtype with a stated size, such as uint8, int32 or float16")


def _layout(value: str) -> str:
    layout = value.strip().upper()
    letters, _ = split_layout(layout)
    if not re.fullmatch(f"[A-Z]{{1,{limits.RANK}}}", letters) or len(set(letters)) != len(letters):
        raise ValueError(
            f"{value[:40]!r} is not a layout: give one distinct letter per axis, or NC4HW4, NC8HW8 or NC16HW16"
        )
    return layout


def _axis(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch("[A-Za-z]", text):
            return text.upper()
        value = float(text) if re.fullmatch(r"[+-]?[0-9]{1,3}(\.0*)?", text) else value
    value = _plain_number(value)
    if not isinstance(value, int | float) or value not in range(-limits.RANK, limits.RANK):
        raise ValueError(f"an axis is one letter, or an index from {-limits.RANK} to {limits.RANK - 1}")
    return int(value)


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError("expected a number, not true or false")
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]+(\.[0-9]*)?[eE][+-]?[0-9]+\s*", value):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def pair(value: Any) -> Any:
    """A lone value, where a pair is expected, is both."""
    return (value, value) if isinstance(value, int | float | str | np.integer) else value


def _colour(value: Any) -> Any:
    """A lone number is a grey."""
    if isinstance(value, str) and not value.strip().isdecimal():
        raise ValueError("a colour is red, green and blue from 0 to 255, such as [255, 255, 255]")
    value = listed(value)
    return tuple(value) * 3 if isinstance(value, tuple | list) and len(value) == 1 else value


def listed(value: Any) -> Any:
    """A lone value, where a list is expected, is a list of one."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return (value,) if isinstance(value, str | int | float) else value


def _size(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w{0,63}", value.strip(), re.ASCII):
        return value.strip()
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,12}(\.0*)?", value.strip()):
        value = float(value)
    value = _plain_number(value)
    if isinstance(value, int | float) and 0 <= value <= limits.EXTENT and value == int(value):
        return int(value)
    raise ValueError(f"a size is a name, or a whole number from 0 to {limits.EXTENT:,}")


def _fill(value: Any) -> Any:
    """Whole numbers stay exact, since a float cannot hold every int64."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        if not 0 < len(value) <= limits.CHANNEL_VALUES:
            raise ValueError(f"a list has one number per channel, from 1 to {limits.CHANNEL_VALUES:,}")
        return tuple(map(_fill_number, value))
    return _fill_number(value)


def _fill_number(value: Any) -> int | float:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        whole = re.fullmatch(r"\s*([+]?[0-9]{1,20}|-[1-9][0-9]{0,19})(\.0*)?\s*", value)
        try:
            value = int(whole[1]) if whole else float(value)
        except ValueError:
            raise ValueError(f"expected a number, not {value[:40]!r}") from None
    if not isinstance(value, int | float):
        raise ValueError("expected a number, or a list with one per channel")
    if isinstance(value, int) and abs(value) >= 1 << 64:
        raise ValueError("a whole number may have at most 64 bits")
    if value != value:
        # JSON has one NaN, so keeping a sign or a payload would make a saved pipeline differ.
        return math.nan
    negative_zero = value == 0 and math.copysign(1, value) < 0
    return int(value) if abs(value) < 1 << 64 and value == int(value) and not negative_zero else value


def _number_or_name(value: Any) -> Any:
    """Unlike a fill, 1.0 stays a float. The words that JSON has for numbers that are not finite are no names."""
    value = _plain_number(value)
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,20}", value):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"-?Infinity|NaN|[+-]?[0-9]+\.[0-9]*", value):
        return float(value)
    if not isinstance(value, int | float | str):
        raise ValueError("expected a number or the name of a size")
    return value


def _finite(value: float) -> float:
    if not abs(value) <= _FLOAT32_MAX:
        raise ValueError("expected a finite number that fits float32")
    return value


Word = BeforeValidator(word)
Frozen = AfterValidator(lambda entries: FrozenDict(entries))
Number = BeforeValidator(_plain_number)
Integer = Annotated[int, Field(ge=-limits.EXTENT, le=limits.EXTENT), Number]
Count = Annotated[int, Field(ge=0, le=limits.EXTENT), Number]
Positive = Annotated[int, Field(ge=1, le=limits.EXTENT), Number]
Side = Annotated[int, Field(ge=1, le=limits.IMAGE_SIDE), Number]
Real = Annotated[float, AfterValidator(_finite), Number]
Margin = Annotated[Real, Field(gt=-0.5)]
Reals = Annotated[
    tuple[Real, ...],
    Field(min_length=1, max_length=limits.CHANNEL_VALUES, fail_fast=True),
    BeforeValidator(listed, json_schema_input_type=float | list[float]),
]
Fill = Annotated[
    int | float | tuple[int | float, ...],
    BeforeValidator(_fill, json_schema_input_type=float | Literal["Infinity", "-Infinity", "NaN"] | list[float | str]),
]
Pair = Annotated[tuple[Positive, Positive], BeforeValidator(pair, json_schema_input_type=int | tuple[int, int])]
_Level = Annotated[int, Field(ge=0, le=255), Number]
Colour = Annotated[
    tuple[_Level, _Level, _Level], BeforeValidator(_colour, json_schema_input_type=int | tuple[int, int, int])
]
Margins = tuple[tuple[Count, Count], tuple[Count, Count]]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Names = Annotated[
    tuple[Name, ...],
    Field(min_length=1, max_length=limits.STAGES, fail_fast=True),
    BeforeValidator(listed, json_schema_input_type=str | list[str]),
]
Size = Annotated[int | str, BeforeValidator(_size)]
NumberOrName = Annotated[int | float | str, BeforeValidator(_number_or_name)]
DType = Annotated[str, BeforeValidator(_dtype)]
Layout = Annotated[str, AfterValidator(_layout)]
Axis = Annotated[int | str, BeforeValidator(_axis)]
Axes = Annotated[
    tuple[Axis, ...],
    Field(min_length=1, max_length=limits.RANK, fail_fast=True),
    BeforeValidator(listed, json_schema_input_type=int | str | list[int | str]),
]
PackingName = Annotated[Literal["activation", "conv_filter", "depthwise_filter", "argument"], Word]
