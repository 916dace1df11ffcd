"""Finds other libraries' CUDA arrays among a caller's arguments, and puts clflow's copies behind their work."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from clflow.errors import DeviceError, InputError
from clflow.frame import Frame
from clflow.ir.tensor import dense_strides
from clflow.runtime.cuda import dlpack, driver
from clflow.runtime.opencl import process
from clflow.sources.boxes import states_its_form
from clflow.sources.file_bytes import FileBytes

_ON_HOST = frozenset({np.ndarray, bytes, bytearray, memoryview, int, float, str, type(None), FileBytes, type(Path())})
LEGACY_STREAM = 1


class Borrowed:
    """A caller's CUDA array. Its memory lasts as long as this does, and the GPU's copies follow the work on it.

    If it cannot be used, `check` says why. That waits until the run can name the input.
    """

    __slots__ = ("_error", "_keeps", "gpu", "owner", "shape", "view")

    def __init__(self, owner: Any, device: tuple[int, int] | None) -> None:
        """`device` is DLPack's, or None for an array that has only `__cuda_array_interface__`."""
        self.owner, self.shape = owner, tuple(getattr(owner, "shape", ()))
        self._error: tuple[type[Exception], str] | None = None
        try:
            process.claim()
            self.view = self._by_dlpack(device[1]) if device else self._by_interface(owner.__cuda_array_interface__)
            self.shape = self.view.shape
        except DeviceError as error:
            self._error = DeviceError, str(error)
        except Exception as error:
            self._error = InputError, f"cannot read {type(owner).__name__} as a CUDA array: {error}"

    def _by_dlpack(self, index: int) -> dlpack.View:
        self.gpu = driver.open_gpu(index)
        # torch only exports from the current device.
        with self.gpu.current():
            try:
                self._keeps = self.owner.__dlpack__(stream=self.gpu.stream, max_version=dlpack.VERSION)
            except TypeError:
                self._keeps = self.owner.__dlpack__(stream=self.gpu.stream)
        return dlpack.read(self._keeps)

    def _by_interface(self, interface: Mapping[str, Any]) -> dlpack.View:
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
        dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
        if interface.get("mask") or not dtype.isnative or any(stride % dtype.itemsize for stride in strides or ()):
            raise ValueError("it must have no mask, and aligned elements in native byte order")
        self.gpu = driver.open_gpu(driver.index_of_address(address) if address else 0)
        self.gpu.follow(interface.get("stream") or LEGACY_STREAM)
        strides = tuple(stride // dtype.itemsize for stride in strides) if strides else dense_strides(shape)
        return dlpack.View(address, shape, dtype, strides, read_only)

    def check(self) -> None:
        if self._error:
            raise self._error[0](self._error[1])

    def is_read_only(self) -> bool:
        # JAX's capsules have no flags.
        with contextlib.suppress(Exception):
            return self.view.read_only or bool(self.owner.__cuda_array_interface__["data"][1])
        return self.view.read_only


def _one(value: Any) -> Any:
    kind = type(value)
    if kind in _ON_HOST:
        return value
    if isinstance(value, Frame):
        data = value.data if type(value.data) in _ON_HOST else _each(value.data)
        return value if data is value.data else dataclasses.replace(value, data=data)
    if hasattr(kind, "__dlpack_device__"):
        # Asking torch for a DLPack device is slow. Boxes that state their form are converted on the host.
        if getattr(value, "is_cuda", None) is not False and not states_its_form(value):
            with contextlib.suppress(Exception):
                if (device := value.__dlpack_device__())[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED):
                    return Borrowed(value, device)
    elif hasattr(kind, "__cuda_array_interface__") or "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        return Borrowed(value, None)
    return value


def _each(value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return _one(value)
    if not value or isinstance(value[0], (int, float, list, tuple)) or _ON_HOST.issuperset(map(type, value)):
        return value
    items = [*map(_one, value)]
    return value if all(new is old for new, old in zip(items, value)) else items


def borrow(given: Any) -> Any:
    """A run's inputs or targets, with each CUDA array as a `Borrowed`. It never raises, and may be done twice.

    Libraries keep a current stream for each thread, so this belongs on the thread that brought the arrays.
    """
    if type(given) is not dict and not isinstance(given, Mapping):
        return _each(given)
    found = given
    try:
        for name, value in given.items():
            if type(value) is not np.ndarray and (new := _each(value)) is not value:
                found = {**found, name: new}
    except Exception:
        # A mapping that loads its values will fail again when the run reads it.
        return given
    return found


def by_way_of_host(inputs: Any) -> Any:
    """Borrowed inputs as host arrays, if there are any and they all offer that copy, as JAX's do. Otherwise None."""
    copied = []

    def on_host(value: Any) -> Any:
        if type(value) is Borrowed:
            copied.append(np.asarray(value.owner.__array__()))
            return copied[-1]
        if isinstance(value, Frame):
            return dataclasses.replace(value, data=on_host(value.data))
        if type(value) is dict:
            return {name: on_host(each) for name, each in value.items()}
        return [*map(on_host, value)] if type(value) is list else value

    try:
        found = on_host(inputs)
    except Exception:
        return None
    return found if copied else None
