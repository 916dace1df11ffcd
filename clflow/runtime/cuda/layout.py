"""Works out the copies between a caller's CUDA array and a block that OpenCL shares. No I/O is here."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import InputError
from clflow.frame import CudaPlane, Frame, unpack
from clflow.inputs import Input
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.signature import Signature, reach
from clflow.ir.tensor import Array, Shape, dense_strides
from clflow.runtime.cuda.dlpack import View
from clflow.runtime.cuda.driver import Copy, Gpu
from clflow.runtime.cuda.foreign import Borrowed

# A view's gaps are copied along with it, unless they are most of it and this many copies can leave them out.
_MOST_COPIES = 64


class FromCuda(NamedTuple):
    """An input. The targets of its `copies` count from the start of its place in a block."""

    gpu: Gpu
    copies: Sequence[Copy]
    keeps: Sequence[Any]
    # Whether it is a decoder's frame, which nobody writes again, and which was written on the legacy default stream.
    is_decoded: bool = False

    def get(self) -> Array:
        """A copy on the host of a plain array, for the few numbers that the host makes tables from."""
        view = self.keeps[0].view
        array, (lowest, nbytes) = _stand_in(view), _span(view)
        self.gpu.finish_copies()
        if nbytes:
            self.gpu.download(array.ctypes.data - (view.address - lowest), lowest, nbytes)
        return array


class Packing:
    """A view without its gaps, in the order that it has in memory, so that its elements move in long rows."""

    def __init__(self, view: View) -> None:
        itemsize = view.dtype.itemsize
        self._lowest = view.address - reach(view.shape, view.strides)[0] * itemsize
        strides = list(dense_strides(view.shape))
        # The view's axes from the innermost, merged where they can be: a count and a stride in bytes.
        self._loops, packed = [[itemsize, 1]], 1
        for axis in sorted(range(len(strides)), key=lambda axis: abs(view.strides[axis])):
            if (size := view.shape[axis]) > 1:
                strides[axis], packed = -packed if view.strides[axis] < 0 else packed, packed * size
                step, inner = abs(view.strides[axis]) * itemsize, self._loops[-1]
                if step == inner[0] * inner[1]:
                    inner[0] *= size
                else:
                    self._loops.append([size, step])
        self.strides = tuple(strides) if math.prod(view.shape) else dense_strides(view.shape)
        self.count = math.prod(size for size, _ in self._loops[2:]) if math.prod(view.shape) else 0
        # A sliding or broadcast view has rows that overlap, which one copy cannot step through.
        self.overlaps = len(self._loops) > 1 and self._loops[1][1] < self._loops[0][0]

    def copies(self) -> list[Copy]:
        """From the view, to addresses that count from 0."""
        (nbytes, _), (rows, pitch), *outer = self._loops if len(self._loops) > 1 else [*self._loops, [1, 0]]
        starts = itertools.product(*[[step * at for at in range(size)] for size, step in reversed(outer)])
        return [
            Copy(self._lowest + sum(start), number * rows * nbytes, nbytes, rows, pitch, nbytes)
            for number, start in zip(range(self.count), starts)
        ]


def signature_of(view: View, strides: Shape) -> Signature:
    """The stride of an axis of one element is arbitrary, so it is given the one that C order would have."""
    dense = dense_strides(view.shape)
    strides = tuple(own if size > 1 else usual for size, own, usual in zip(view.shape, strides, dense))
    return Signature(view.shape, view.dtype, None if strides == dense or 0 in view.shape else strides, "cuda")


def _span(view: View) -> tuple[int, int]:
    """The lowest address in use, and the bytes from there."""
    above, length = reach(view.shape, view.strides)
    return view.address - above * view.dtype.itemsize, length * view.dtype.itemsize


def array_input(array: Borrowed, spec: Input) -> tuple[Signature, FromCuda]:
    array.check()
    if spec.image:
        raise InputError("expected an OpenCL image or a host array, but got a CUDA array")
    view, needs_rows = array.view, spec.format in YUV_FORMATS
    signature, (lowest, nbytes) = signature_of(view, view.strides), _span(view)
    copies = [Copy(lowest, 0, nbytes)] if nbytes else []
    if signature.strides and (needs_rows or nbytes > 2 * math.prod(view.shape) * view.dtype.itemsize):
        packing = Packing(view)
        if not packing.overlaps and (needs_rows or packing.count <= _MOST_COPIES):
            signature, copies = signature_of(view, packing.strides), packing.copies()
    return signature, FromCuda(array.gpu, copies, (array,))


def decoded_planes(gpu: Gpu, planes: Sequence[CudaPlane]) -> FromCuda:
    starts = itertools.accumulate([plane.rows * plane.row_bytes for plane in planes], initial=0)
    copies = [
        Copy(plane.address, start, plane.row_bytes, plane.rows, plane.pitch, plane.row_bytes)
        for plane, start in zip(planes, starts)
    ]
    return FromCuda(gpu, copies, planes, is_decoded=True)


def is_in_cuda(frame: Frame) -> bool:
    data = frame.data
    return type(data) is Borrowed or (type(data) is list and Borrowed in map(type, data))


def _stand_in(view: View) -> Array:
    """A host array with the same layout. Its pages cost nothing unless they are written."""
    lowest, nbytes = _span(view)
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, np.empty(nbytes, np.uint8), view.address - lowest, strides)


def frame_input(frame: Frame, spec: Input) -> tuple[Signature, FromCuda]:
    """The frame is checked and cut into planes as one on the host would be, by way of stand-ins for its arrays."""
    separate = type(frame.data) is list
    arrays = frame.data if separate else [frame.data]
    if not all(type(array) is Borrowed for array in arrays):
        raise InputError("some of the frame's planes are in CUDA memory, and some on the host")
    for array in arrays:
        array.check()
    if any(array.gpu is not arrays[0].gpu for array in arrays):
        raise InputError("the frame's planes are on different GPUs")
    stand_ins = [_stand_in(array.view) for array in arrays]
    signature, parts = unpack(dataclasses.replace(frame, data=stand_ins if separate else stand_ins[0]), spec.format)
    copies, target = [], 0
    for part in parts:
        at = next((at for at, each in enumerate(stand_ins) if np.may_share_memory(each, part)), None)
        if at is None:
            raise InputError("the planes of a frame in CUDA memory must have whole rows, each one pitch after the last")
        source = arrays[at].view.address + part.ctypes.data - stand_ins[at].ctypes.data
        rows, pitch = (len(part), part.strides[0]) if part.ndim > 1 else (1, 0)
        copies.append(Copy(source, target, part.nbytes // rows, rows, pitch, part.nbytes // rows))
        target += part.nbytes
    return signature._replace(place="cuda"), FromCuda(arrays[0].gpu, copies, arrays)
