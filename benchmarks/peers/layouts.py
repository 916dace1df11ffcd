"""Layouts, packings and blits in plain numpy, written from their definitions and sharing no code with clflow."""

import math
from dataclasses import dataclass, replace

import einops
import numpy as np


@dataclass(frozen=True)
class Tensor:
    array: np.ndarray
    layout: str | None = None
    block: int = 0
    packing: str | None = None

    def axis(self, axis):
        return self.layout.index(axis) if isinstance(axis, str) and axis.isalpha() else int(axis) % self.array.ndim

    def holding(self, array):
        return replace(self, array=array, packing=None)

    def stored(self):
        if self.packing:
            return pack(self.array, self.layout, self.packing)
        return blocked(self.array, self.block) if self.block else self.array


def in_layout(array, old, new):
    for letter in old:
        if letter not in new:
            array, old = array.squeeze(old.index(letter)), old.replace(letter, "")
    for letter in new:
        if letter not in old:
            array, old = array[None], letter + old
    return array.transpose([old.index(letter) for letter in new])


def blocked(nchw, block):
    n, c, h, w = nchw.shape
    result = np.zeros((n, math.ceil(c / block), h, w, block), nchw.dtype)
    for channel in range(c):
        result[:, channel // block, :, :, channel % block] = nchw[:, channel]
    return result


def pack(array, layout, packing):
    """Scatters each element to the place that the packing's formula gives."""
    if packing == "argument":
        (lane,) = np.indices(array.shape)
        x, y, size = lane // 4, 0 * lane, (1, math.ceil(len(array) / 4))
    else:
        array = in_layout(
            array, layout, {"activation": "NCHW", "conv_filter": "OIHW", "depthwise_filter": "MIHW"}[packing]
        )
        (first, second, height, width), (a, b, h, w) = array.shape, np.indices(array.shape)
        if packing == "activation":
            x, y, lane, size = b // 4 * width + w, a * height + h, b, (first * height, width * math.ceil(second / 4))
        elif packing == "conv_filter":
            x, y, lane, size = b, (a // 4 * height + h) * width + w, a, (math.ceil(first / 4) * height * width, second)
        else:
            x, y, lane, size = (h * width + w) * first + a, b // 4, b, (math.ceil(second / 4), height * width * first)
    image = np.zeros((*size, 4), array.dtype)
    image[y, x, lane % 4] = array
    return image


def on_nhwc(x, function):
    layout = x.layout if "N" in x.layout else "N" + x.layout
    return replace(x.holding(in_layout(function(in_layout(x.array, x.layout, "NHWC")), "NHWC", layout)), layout=layout)


def space_to_batch(x, block, padding=((0, 0), (0, 0))):
    def gather(nhwc):
        padded = np.pad(nhwc, [(0, 0), *padding, (0, 0)])
        return np.concatenate([padded[:, dy :: block[0], dx :: block[1]] for dy, dx in np.ndindex(*block)])

    return on_nhwc(x, gather)


def batch_to_space(x, block, crop=((0, 0), (0, 0))):
    def scatter(nhwc):
        whole = einops.rearrange(nhwc, "(p q n) h w c -> n (h p) (w q) c", p=block[0], q=block[1])
        return whole[:, crop[0][0] : whole.shape[1] - crop[0][1], crop[1][0] : whole.shape[2] - crop[1][1]]

    return on_nhwc(x, scatter)


def to_layout(x, layout):
    block = 0 if layout.isalpha() else int(layout.split("HW")[1])
    letters = "NCHW" if block else layout
    return Tensor(in_layout(x.array, x.layout, letters), letters, block)


def blit(x, into, source_offset, target_offset, size, source_step=None, target_step=None):
    def cuts(offsets, sizes, steps):
        return tuple(slice(o, o + n * s, s) for o, n, s in zip(offsets, sizes, steps or [1] * len(sizes)))

    region = x.array[cuts(source_offset, size, source_step)]
    if x.layout and into.layout:
        region = in_layout(region, x.layout, into.layout)
    result = into.array.copy()
    result[cuts(target_offset, region.shape, target_step)] = region
    return replace(into, array=result)


STAGES = {
    "to_layout": to_layout,
    "to_image": lambda x, packing="activation": replace(x, block=0, packing=packing),
    "from_image": lambda x, layout=None: to_layout(x, layout) if layout else x.holding(x.array),
    "blit": blit,
    "space_to_batch": space_to_batch,
    "batch_to_space": batch_to_space,
}
