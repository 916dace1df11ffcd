"""What the benchmarks run."""

import math
from typing import NamedTuple

import numpy as np

import clflow
from benchmarks.harness import noise, pinned
from benchmarks.harness.timing import stream_seconds


class Permute(NamedTuple):
    shape: tuple
    axes: tuple
    dtype: str

    def __str__(self):
        return f"{'x'.join(map(str, self.shape))} ({','.join(map(str, self.axes))}) {self.dtype}"

    def pipeline(self):
        return clflow.Pipeline(inputs={"x": clflow.Input()}, stages=[clflow.stages.Permute(axes=self.axes)])


def transpose(side):
    return Permute((side, side), (1, 0), "float32")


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
HUGE_PERMUTE = Permute((65_537, 65_543), (1, 0), "uint8")
LONE_TRANSPOSES = [transpose(side) for side in (8, 128, 512, 2048)]
# The second holds ten times as much.
SCALED_TRANSPOSES = [transpose(4096), transpose(12960)]


class Pictures(NamedTuple):
    """A preset's input, along a first axis: a batch on a GPU, and frames to go round on a CPU."""

    preset: str
    shape: tuple

    def __str__(self):
        rows = self.shape[1] * 2 // 3 if len(self.shape) == 3 else self.shape[1]
        return f"{self.preset} from {rows}x{self.shape[2]}"


GPU_CAMERAS = [Pictures("camera_nv12", (16, 1620, 1920)), Pictures("imagenet", (64, 1080, 1920, 3))]
_FRAME_SIZES = ((480, 640), (720, 1280), (972, 1296), (1080, 1920), (1440, 2560), (2160, 3840))
CPU_CAMERAS = [
    *(Pictures("camera_nv12", (32, height * 3 // 2, width)) for height, width in _FRAME_SIZES),
    Pictures("imagenet", (12, 1080, 1920, 3)),
]


class Stream(NamedTuple):
    """`count` frames through `camera_nv12`."""

    name: str
    count: int
    pinned: bool = False
    asynchronous: bool = False
    copy: bool = True
    depth: int | None = None
    shape: tuple = (1620, 1920)

    def frames(self, engine):
        return [pinned(engine, frame) if self.pinned else frame for frame in noise((16, *self.shape), "uint8")]

    def seconds(self, engine, frames, **options):
        return stream_seconds(engine, "camera_nv12", frames, self.count, self.asynchronous, copy=self.copy, **options)


STREAMS = [
    Stream("pinned frames, plain iterator", 4000, pinned=True),
    Stream("pinned frames, async iterator", 4000, pinned=True, asynchronous=True),
    Stream("pinned frames, depth=1", 2000, pinned=True, depth=1),
    Stream("ordinary arrays, copy=False", 800, copy=False),
    Stream("ordinary arrays, default", 800),
    Stream("ordinary 1280x1280 arrays, copy=False", 800, copy=False, shape=(1920, 1280)),
    Stream("ordinary 1280x1280 arrays, default", 800, shape=(1920, 1280)),
]


def random_permutes(count):
    """200 MB or more: rank 2 to 6, 1- to 8-byte types, odd and very unequal extents, never the identity."""
    rng, cases = np.random.default_rng(2026), []
    while len(cases) < count:
        rank, dtype = int(rng.integers(2, 7)), ["uint8", "int16", "float32", "int64"][len(cases) % 4]
        elements = 200e6 / np.dtype(dtype).itemsize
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

    def pipeline(self):
        inputs = {name: _described(*each) for name, each in self.inputs.items()}
        return clflow.Pipeline.load({"inputs": inputs, "stages": self.stages})


def is_image(form):
    return form.islower()


def _described(shape, form):
    if is_image(form):
        return {"image": form, "shape": shape}
    return {"layout": form, **({"channels": shape[1]} if form == "NC4HW4" else {})}


def stored_shape(shape, form):
    n, c, h, w = shape
    return {
        "NHWC": (n, h, w, c),
        "NC4HW4": (n, math.ceil(c / 4), h, w, 4),
        "activation": (n * h, math.ceil(c / 4) * w, 4),
        "conv_filter": (math.ceil(n / 4) * h * w, c, 4),
        "depthwise_filter": (math.ceil(c / 4), h * w * n, 4),
    }.get(form, shape)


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
