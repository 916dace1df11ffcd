"""A result in CUDA memory."""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn, Protocol

import numpy as np

from clflow.ir.tensor import Array, Shape
from clflow.runtime.cuda import dlpack
from clflow.runtime.cuda.driver import Gpu


class Owner(Protocol):
    # Whether another library has been given the address, and so may have queued work on it.
    exported: bool

    def copy(self, address: int, nbytes: int) -> tuple[int, Owner]:
        """The address and the owner of a complete copy of some of its bytes."""


class CudaArray:
    """A complete, dense array on a GPU. Take it with `from_dlpack` in torch, CuPy or JAX, which copies nothing.

    Its memory is not reused while it or anything made from it lives, nor until the CUDA work that was queued by then
    is over, on whichever stream.
    """

    __slots__ = ("__weakref__", "_address", "_gpu", "_owner", "dtype", "shape")

    def __init__(self, gpu: Gpu, address: int, shape: Shape, dtype: np.dtype[Any], owner: Owner | None) -> None:
        self._gpu, self._address, self._owner = gpu, address if math.prod(shape) else 0, owner
        self.shape, self.dtype = shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get(self) -> Array:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            self._gpu.download(array.ctypes.data, self._address, array.nbytes)
        return array

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("the array has no axes")
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> CudaArray:
        """A view of one row, or of a run of rows."""
        picked = range(len(self))[rows if isinstance(rows, slice) else operator.index(rows)]
        if isinstance(picked, int):
            first, shape = picked, self.shape[1:]
        elif picked.step == 1:
            first, shape = picked.start, (len(picked), *self.shape[1:])
        else:
            raise IndexError("a CUDA result takes slices with no step; make a tensor of it first")
        address = self._address + first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return CudaArray(self._gpu, address, shape, self.dtype, self._owner)

    def _export(self) -> int:
        if self._owner:
            self._owner.exported = True
        return self._address

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu.index

    def __dlpack__(
        self,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The values are complete, so `stream` has nothing to wait for, whichever it is."""
        if stream is not None and operator.index(stream) < -1:
            raise ValueError(f"{stream} is not a CUDA stream")
        device = self.__dlpack_device__()
        wanted = device if dl_device is None else tuple(dl_device)
        if wanted not in (device, dlpack.HOST) or (wanted != device and copy is False):
            raise BufferError(f"a CUDA result is shared on cuda:{device[1]}, or copied there or to the host")
        versioned = max_version is not None and max_version[0] >= dlpack.VERSION[0]
        if wanted != device:
            array = self.get()
            return dlpack.write(array.ctypes.data, self.shape, self.dtype, dlpack.HOST, array, versioned)
        if copy and self._owner:
            address, owner = self._owner.copy(self._address, self.nbytes)
            return CudaArray(self._gpu, address, self.shape, self.dtype, owner).__dlpack__(max_version=max_version)
        return dlpack.write(self._export(), self.shape, self.dtype, device, self._owner, versioned)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The interface has no words for bfloat16 and float8. As in torch, they go as raw elements.
        typestr = self.dtype.str if self.dtype.isbuiltin != 2 else f"<V{self.dtype.itemsize}"
        data = (self._export(), False)
        return {"version": 3, "shape": self.shape, "typestr": typestr, "data": data, "strides": None, "stream": None}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("the array is in CUDA memory; `get()` copies it to the host")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a CUDA result cannot be pickled or copied; `get()` copies it to the host")

    def __repr__(self) -> str:
        return f"CudaArray({self.dtype}{list(self.shape)} on cuda:{self._gpu.index})"
