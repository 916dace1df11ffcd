"""What the benchmarks run. Expected outputs come from the tests' numpy reference."""

import math
from typing import NamedTuple

import numpy as np


class Permute(NamedTuple):
    shape: tuple
    axes: tuple
    dtype: str

    def __str__(self):
        return f"{'x'.join(map(str, self.shape))} ({','.join(map(str, self.axes))}) {self.dtype}"


GPU_PERMUTES = [
    Permute((8192, 8192), (1, 0), "float32"),
    Permute((16384, 16384), (1, 0), "uint8"),
    Permute((16, 64, 256, 256), (0, 2, 3, 1), "float32"),
    Permute((32, 64, 256, 256), (0, 3, 1, 2), "float16"),
    Permute((32, 1080, 1920, 3), (0, 3, 1, 2), "uint8"),
    Permute((16, 64, 256, 256), (3, 2, 0, 1), "float32"),
    Permute((20,) * 6, (5, 3, 1, 4, 0, 2), "float32"),
]
# The same seven, at about 64 MB.
CPU_PERMUTES = [
    case._replace(shape=shape)
    for case, shape in zip(
        GPU_PERMUTES,
        [
            (4096, 4096),
            (8192, 8192),
            (4, 64, 256, 256),
            (8, 64, 256, 256),
            (10, 1080, 1920, 3),
            (4, 64, 256, 256),
            (16,) * 6,
        ],
    )
]


def random_permutes(count, least_bytes, seed=0):
    """Rank 2 to 6, 1- to 8-byte types, odd extents of 3 or more and very unequal, never the identity."""
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        rank, dtype = int(rng.integers(2, 7)), ["uint8", "int16", "float32", "int64"][len(cases) % 4]
        elements = least_bytes / np.dtype(dtype).itemsize
        shape = tuple(max(math.ceil(elements**share) | 1, 3) for share in rng.dirichlet([3] * rank))
        axes = tuple(rng.permutation(rank).tolist())
        if axes != tuple(range(rank)) and math.prod(shape) < 1.6 * elements:
            cases.append(Permute(shape, axes, dtype))
    return cases


class Move(NamedTuple):
    """Stages on one or two NCHW tensors, each given in a `form`: a layout, or the packing of an image."""

    name: str
    dtype: str
    inputs: dict
    stages: list
    group: str = "packing"
    in_place: bool = False


def _blit(dtype, shape, source, target, note=""):
    def along(form, nchw):
        return [nchw[axis] for axis in ([0, 2, 3, 1] if form == "NHWC" else range(4))]

    stage = {"op": "blit", "into": "into", "target_offset": along(target, [0, 1, 5, 3])}
    stage |= {"source_offset": along(source, [0, 2, 1, 2]), "size": along(source, [shape[0], 61, 250, 251])}
    name = f"blit {source} to {target}{note}".replace("activation", "image")
    return Move(name, dtype, {"x": (shape, source), "into": (shape, target)}, [stage], "blit")


def moves():
    found = []
    for dtype, n in (("float32", 16), ("float16", 32)):
        shape = (n, 64, 256, 256)
        for layout in ("NCHW", "NHWC", "NC4HW4"):
            found.append(Move(f"{layout} to image", dtype, {"x": (shape, layout)}, [{"op": "to_image"}]))
            unpack = [{"op": "from_image", "layout": layout}]
            found.append(Move(f"image to {layout}", dtype, {"x": (shape, "activation")}, unpack))
        for pair in (("NCHW", "NC4HW4"), ("NHWC", "NC4HW4")):
            for old, new in (pair, pair[::-1]):
                found.append(Move(f"{old} to {new}", dtype, {"x": (shape, old)}, [{"op": "to_layout", "layout": new}]))
        odd = (n, 62, 255, 257)
        found.append(Move("NCHW to image, odd sizes", dtype, {"x": (odd, "NCHW")}, [{"op": "to_image"}]))
        found.append(Move("image to NCHW, odd sizes", dtype, {"x": (odd, "activation")}, [{"op": "from_image"}]))
        blocks = [{"op": "to_layout", "layout": "NC4HW4"}]
        found.append(Move("NCHW to NC4HW4, odd sizes", dtype, {"x": (odd, "NCHW")}, blocks))
        for form in ("activation", "NC4HW4"):
            name = form.replace("activation", "image")
            pack = [{"op": "to_image"} if form == "activation" else {"op": "to_layout", "layout": form}]
            found.append(Move(f"NHWC to {name}, odd sizes", dtype, {"x": (odd, "NHWC")}, pack))
            unpack = [{"op": "to_layout", "layout": "NHWC"}]
            found.append(Move(f"{name} to NHWC, odd sizes", dtype, {"x": (odd, form)}, unpack))
        for source, target in (("NCHW", "NCHW"), ("activation", "NCHW"), ("NCHW", "activation"), ("NHWC", "NCHW")):
            found.append(_blit(dtype, shape, source, target))
        found.append(_blit(dtype, shape, "activation", "NHWC"))
        for source in ("NCHW", "NHWC"):
            found.append(_blit(dtype, (n, 63, 255, 257), source, "NCHW", ", odd sizes"))
        found.append(_blit(dtype, shape, "NCHW", "NCHW", ", in place")._replace(in_place=True))
        tiles = [{"op": "space_to_batch", "block": [2, 2], "padding": [[1, 1], [1, 1]]}]
        for form in ("NCHW", "NHWC"):
            found.append(Move(f"space_to_batch {form}", dtype, {"x": (shape, form)}, tiles, "space_to_batch"))
        found.append(
            Move(
                "space_to_batch image to image",
                dtype,
                {"x": (shape, "activation")},
                [*tiles, {"op": "to_image"}],
                "space_to_batch",
            )
        )
        back = [{"op": "batch_to_space", "block": [2, 2], "crop": [[1, 1], [1, 1]]}]
        found.append(Move("batch_to_space NCHW", dtype, {"x": ((4 * n, 64, 129, 129), "NCHW")}, back, "space_to_batch"))
    for packing, layout, shape in (
        ("conv_filter", "OIHW", (2048, 3072, 3, 3)),
        ("depthwise_filter", "MIHW", (128, 48_000, 3, 3)),
    ):
        found.append(
            Move(f"to {packing}", "float32", {"x": (shape, layout)}, [{"op": "to_image", "packing": packing}], "filter")
        )
        found.append(Move(f"from {packing}", "float32", {"x": (shape, packing)}, [{"op": "from_image"}], "filter"))
    return found
