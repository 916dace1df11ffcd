"""Field types shared by the models. They take the spellings that people use, and keep one of them."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from clflow import limits
from clflow.tensor import split_layout


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True)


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
    "centre": "center",
    "replicate": "edge",
    "centre_crop": "center_crop",
    "normalise": "normalize",
    "quantise": "quantize",
    "convert_colour": "convert_color",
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
    "uchar": "uint8",
}
_PLAIN_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex64")
_OTHER_DTYPE = re.compile(r"(datetime|timedelta)64(\[\w{1,6}\])?|[SV][1248]|U[12]")


def word(value: Any) -> Any:
    """A keyword in its one spelling."""
    if not isinstance(value, str):
        return value
    plain = re.sub(r"[\s-]+", "_", value.strip().lower())
    return _SPELLINGS.get(plain, plain)


def _dtype(value: Any) -> Any:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = str(np.dtype(value).newbyteorder("=")).lstrip("<>|")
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
    if _PLAIN_DTYPE.fullmatch(name):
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
        value = int(text) if re.fullmatch(r"[+-]?[0-9]{1,3}", text) else value
    value = _plain_number(value)
    if not isinstance(value, int | float) or value not in range(-limits.RANK, limits.RANK):
        raise ValueError(f"an axis is one letter, or an index from {-limits.RANK} to {limits.RANK - 1}")
    return int(value)


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError("expected a number, not true or false")
    return value.item() if isinstance(value, np.generic) else value


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float | str | np.integer) else value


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
        if not value or any(isinstance(item, list | tuple) for item in value):
            raise ValueError("expected a number, or a list with one per channel")
        return tuple(_fill(item) for item in value)
    if isinstance(value, str):
        value = int(value) if re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", value) else float(value)
    if not isinstance(value, int | float) or (isinstance(value, int) and abs(value) >= 1 << 64):
        raise ValueError("expected a number of at most 64 bits")
    return int(value) if isinstance(value, bool) else value


def _finite(value: float) -> float:
    if not abs(value) <= float(np.finfo(np.float32).max):
        raise ValueError("expected a finite number that fits float32")
    return value


Word = BeforeValidator(word)
Number = BeforeValidator(_plain_number)
Integer = Annotated[int, Field(ge=-limits.EXTENT, le=limits.EXTENT), Number]
Count = Annotated[int, Field(ge=0, le=limits.EXTENT), Number]
Positive = Annotated[int, Field(ge=1, le=limits.EXTENT), Number]
Side = Annotated[int, Field(ge=1, le=limits.IMAGE_SIDE), Number]
Real = Annotated[float, AfterValidator(_finite), Number]
Reals = Annotated[
    tuple[Real, ...], Field(min_length=1), BeforeValidator(listed, json_schema_input_type=float | list[float])
]
Fill = Annotated[
    int | float | tuple[int | float, ...],
    BeforeValidator(_fill, json_schema_input_type=float | Literal["Infinity", "-Infinity", "NaN"] | list[float | str]),
]
Pair = Annotated[tuple[Positive, Positive], BeforeValidator(_pair, json_schema_input_type=int | tuple[int, int])]
Margins = tuple[tuple[Count, Count], tuple[Count, Count]]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Names = Annotated[
    tuple[Name, ...], Field(min_length=1), BeforeValidator(listed, json_schema_input_type=str | list[str])
]
Size = Annotated[int | str, BeforeValidator(_size)]
DType = Annotated[str, BeforeValidator(_dtype)]
Layout = Annotated[str, AfterValidator(_layout)]
Axis = Annotated[int | str, BeforeValidator(_axis)]
PackingName = Annotated[Literal["activation", "conv_filter", "depthwise_filter", "argument"], Word]
