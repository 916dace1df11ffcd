"""What the compiler knows of a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The bytes in a line of a CPU's cache.
CACHE_LINE = 64


@dataclass(frozen=True)
class Tuning:
    """The sizes that `prepare(tune=True)` tries alternatives to. None of them changes a result."""

    # GPU: the items in a work-group, the bytes in a local tile, and the bytes each item keeps in flight.
    group: int = 256
    tile_bytes: int = 16384
    flight_bytes: int = 16
    # GPU: the bytes that one item stores at once in a resize.
    resample_bytes: int = 4
    # CPU: the bytes in a block of a large permutation, and the least that it writes in one run. The tile of a transpose
    # follows from the first.
    block_bytes: int = 65536
    line_bytes: int = 256


# The default comes first.
TUNINGS = {
    "gpu": (
        Tuning(),
        Tuning(group=128, tile_bytes=8192),
        Tuning(group=64, tile_bytes=4096, flight_bytes=32),
        Tuning(group=128, tile_bytes=16384, flight_bytes=64, resample_bytes=8),
        Tuning(tile_bytes=8192, resample_bytes=1),
        Tuning(group=512, tile_bytes=32768, resample_bytes=16),
    ),
    "cpu": (Tuning(), Tuning(line_bytes=64), Tuning(block_bytes=32768, line_bytes=128), Tuning(block_bytes=131072)),
}


@dataclass(frozen=True)
class Target:
    # Which family of skeletons to use.
    kind: Literal["gpu", "cpu"] = "gpu"
    # "host": kernels work on host memory. "shared": a GPU that can, once told. "device": copies cross a bus.
    memory: Literal["host", "shared", "device"] = "device"
    max_group: int = 256
    local_bytes: int = 32768
    # Whether each of a GPU's units has 256 KiB to divide between its groups' local memory and its cache.
    large_cache: bool = False
    argument_bytes: int = 1024
    max_allocation: int = 1 << 40
    # Width and height; zeros if the device has no images.
    max_image: tuple[int, int] = (8192, 8192)
    doubles: bool = True
    exact_division: bool = True
    # Whether the compiler emits machine code, and so can take a prefetch hint.
    prefetch: bool = False
    # Whether a CPU's kernels are written in vectors.
    vectors: bool = True
    # Whether a CPU's registers hold 64 bytes.
    wide_vectors: bool = False
    # Added to the options of every generated kernel.
    build_options: str = "-w"
    # Smaller tensors share one kernel whatever their sizes, as a build would cost more than it could save.
    specialise_from: int = 1 << 15
    # The runs of one shape after which it gets a plan of its own. With 0, it gets one before its first.
    specialise_after: int = 16
    # Larger outputs would only push useful data out of a CPU's cache, so they are stored past it.
    stream_from: int = 8 << 20
    tuning: Tuning = Tuning()
    # Whether kernels take their sizes from records, so that those may be symbols and one launch serves a list.
    general: bool = False

    @property
    def group(self) -> int:
        return min(self.tuning.group, 1 << (self.max_group.bit_length() - 1))
