"""Reads TIFF files with Pillow, and mends what it misreads of them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    IMAGELENGTH,
    IMAGEWIDTH,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
    SUBIFD,
)

from clflow.errors import InputError
from clflow.sources.pixels import Samples, of_image

SIGNATURES = tuple(TiffImagePlugin.PREFIXES)
# A picture with 1 in this tag is a small copy of another in the file.
_SUBFILE_TYPE = 254


def raw_mode(tile: Any) -> str:
    """Pillow's name for how a tile's samples lie in the file."""
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def unpacked_as(tile: Any, raw: str) -> Any:
    return tile._replace(args=(raw, *tile.args[1:]) if isinstance(tile.args, tuple) else raw)


class Tiff(TiffImagePlugin.TiffImageFile):
    """Its pixels are the file's own numbers, also where 0 stands for white. Pillow inverts those only up to 8 bits."""

    @property
    def sample_bits(self) -> int:
        return int(self.tag_v2.get(BITSPERSAMPLE, (1,))[0])

    @property
    def stored_size(self) -> tuple[int, int]:
        """`size` is that of the upright picture."""
        return self.tag_v2[IMAGEWIDTH], self.tag_v2[IMAGELENGTH]

    @property
    def has_deep_planes(self) -> bool:
        return self.tag_v2.get(PLANAR_CONFIGURATION) == 2 and self.sample_bits > 8

    def _setup(self) -> None:
        tags = self.tag_v2
        if tags.get(_SUBFILE_TYPE) == 1 and SUBIFD in tags:
            raise InputError("it is a camera's raw file, of which Pillow reads only the thumbnail; export it first")
        self.white_is_zero = tags.get(PHOTOMETRIC_INTERPRETATION) == 0 and self.sample_bits > 1
        if self.white_is_zero:
            tags[PHOTOMETRIC_INTERPRETATION] = 1
        # One plane lies as interleaved samples do, which Pillow reads rightly at every depth.
        if tags.get(SAMPLESPERPIXEL, 1) == 1:
            tags[PLANAR_CONFIGURATION] = 1
        super()._setup()
        if self.has_deep_planes and self.tile[0][0] == "raw":
            self._mend_planes()

    def _mend_planes(self) -> None:
        """Before 13.1, Pillow reads an uncompressed plane as if it had 8 bits, or 32 in this machine's order."""
        bits, order = self.sample_bits, "L" if self.tag_v2.prefix == b"II" else "B"
        if bits == 16 and self.mode in ("RGB", "RGBA") and all(raw_mode(tile)[0] in "RGBA" for tile in self.tile):
            self.tile = [unpacked_as(tile, f"{raw_mode(tile)[0]};16{order}") for tile in self.tile]
        elif bits == 16 and self.mode.startswith("I;16"):
            self.tile = [unpacked_as(tile, self.mode) for tile in self.tile]
        elif (bits, order) != (32, sys.byteorder[0].upper()):
            raise InputError(
                f"Pillow misreads a planar {bits}-bit TIFF in mode {self.mode}; save its samples interleaved"
            )

    def picture(self, as_ids: bool) -> Image.Image | Samples:
        """Pillow takes 8 bits for unsigned and 32 for signed, whatever the file says."""
        bits, signed = self.sample_bits, self.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 2
        self.load()
        if (self.mode, bits, signed) in (("L", 8, True), ("I", 32, False)):
            return Samples(np.asarray(self).view("int8" if signed else "uint32")[..., None], 0)
        found = of_image(self, bits)
        if as_ids or not self.white_is_zero:
            return found
        if isinstance(found, Samples):
            return Samples((1 << bits) - 1 - found.values, bits) if found.bits else found
        return found.point(lambda level: 255 - level) if found.mode == "L" else found
