"""Reads and writes DLPack capsules.

Other libraries call a capsule's deleter from any thread, with an exception pending, or after Python has ended. One
written in Python would crash then. So numpy makes the capsule, with its own deleter, and the tensor in it is rewritten.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from clflow.ir.tensor import Shape, dense_strides
from clflow.util.tensors import dtype_named

CUDA, CUDA_MANAGED = 2, 13
HOST = (1, 0)
VERSION = (1, 0)

_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_READ_ONLY = 1
# Each dtype's code and bits.
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
_NAMES = {type: name for name, type in _TYPES.items()}
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Anchor(bytearray):
    """What numpy believes that it exports."""

    keeps: object


class View(NamedTuple):
    """`address` is that of the first element, and `strides` are in elements."""

    address: int
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape
    read_only: bool = False


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor and its flags."""
    name = _name_of(capsule)
    if name == _PLAIN:
        return _Tensor.from_address(_contents_of(capsule, _PLAIN)), 0
    if name != _VERSIONED:
        raise BufferError("its DLPack capsule has been used already")
    managed = _Versioned.from_address(_contents_of(capsule, _VERSIONED))
    if managed.version[0] != VERSION[0]:
        raise BufferError(f"it has DLPack version {managed.version[0]}, not {VERSION[0]}")
    return managed.tensor, managed.flags


def read(capsule: Any) -> View:
    """The capsule stays unused, so it keeps the memory for as long as it lives, and then frees it by itself."""
    tensor, flags = _open(capsule)
    name = _NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise BufferError(f"its dtype is not supported (DLPack's code {tensor.code}, with {tensor.bits} bits)")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides, itemsize = dense_strides(shape), tensor.bits // 8
    if tensor.strides:
        # CuPy divides a negative stride as if it had no sign, which multiplying in 64 bits undoes.
        strides = tuple(ctypes.c_int64(each * itemsize).value // itemsize for each in tensor.strides[: tensor.ndim])
    return View((tensor.data or 0) + tensor.byte_offset, shape, dtype_named(name), strides, bool(flags & _READ_ONLY))


def write(
    address: int, shape: Shape, dtype: np.dtype[Any], device: tuple[int, int], keeps: object, versioned: bool
) -> Any:
    """A capsule for a dense array. `keeps` lives until its consumer is done with it."""
    if dtype.name not in _TYPES:
        raise BufferError(f"DLPack has no dtype {dtype}")
    anchor = _Anchor(dtype.itemsize)
    anchor.keeps = keeps
    carrier = np.ndarray(shape, f"u{dtype.itemsize}", anchor, 0, (0,) * len(shape))
    capsule = carrier.__dlpack__(max_version=VERSION) if versioned and _NUMPY_HAS_VERSIONS else carrier.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data, tensor.byte_offset, tensor.device[:] = address, 0, device
    tensor.code, tensor.bits = _TYPES[dtype.name]
    for axis, stride in enumerate(dense_strides(shape) if tensor.strides else ()):
        tensor.strides[axis] = stride
    return capsule
