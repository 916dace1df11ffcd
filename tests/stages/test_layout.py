"""Stages that only move data, against plain numpy, bit for bit."""

import itertools

import numpy as np
import pytest

from benchmarks.peers.layouts import pack
from tests.support import reference
from tests.support.common import assert_same, noise, pipeline
from tests.support.reference import Tensor
from tests.support.skeleton_cases import forced

# Channel counts 1 to 9, with sides of 1, odd and prime sides, and batches above 1.
SIZES = [(n, c, h, w) for c in range(1, 10) for n, h, w in [(1, 1, 1), (2, 7, 13), (3, 1, 5), (1, 9, 1), (2, 6, 12)]]

STAGES = [
    {"op": "to_layout", "layout": "NHWC"},
    {"op": "to_layout", "layout": "NC4HW4"},
    {"op": "to_layout", "layout": "NC16HW16"},
    {"op": "to_image"},
    {"op": "space_to_batch", "block": [2, 3]},
    {"op": "space_to_depth", "block": [2, 3], "order": "dcr"},
    {"op": "space_to_depth", "block": [3, 2], "order": "crd"},
    {"op": "slice", "axes": {"W": [None, None, -2], "C": [-3, 99], "0": [0, None, 2]}},
    {"op": "pad", "axes": {"H": [2, 1], "C": [1, 2]}, "fill": 3},
    {"op": "pad", "axes": {"H": [3, 0], "W": [1, 2]}, "mode": "edge"},
    {"op": "pad", "axes": {"H": [15, 2], "W": [1, 30]}, "mode": "reflect"},
    {"op": "flip", "axes": ["W", "C"]},
    {"op": "rotate", "degrees": 90},
    {"op": "rotate", "degrees": -90},
]


def check(engine, stages, array, layout=None):
    result = engine.run_sync(pipeline(stages, x={"layout": layout}), array)
    assert_same(result["output"], reference.chain(stages, array, layout), (stages, array.shape))


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage["op"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_stage_at_every_size(engine, stage, layout):
    rows, columns = stage.get("block", (1, 1))
    for n, c, h, w in SIZES:
        nchw = noise((n, c, h * rows, w * columns))
        check(engine, [stage], reference.in_layout(nchw, "NCHW", layout).copy(), layout)


@pytest.mark.parametrize("order", ["dcr", "crd"])
def test_depth_to_space(engine, order):
    for n, c, h, w in SIZES:
        check(engine, [{"op": "depth_to_space", "block": [2, 3], "order": order}], noise((n, c * 6, h, w)), "NCHW")


def test_batch_to_space(engine):
    for n, c, h, w in SIZES:
        stage = {"op": "batch_to_space", "block": [2, 3], "crop": [[1, 0], [1, 1]]}
        check(engine, [stage], noise((n * 6, h, w, c)), "NHWC")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC4HW4"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_activation_images_there_and_back(specialised, layout, dtype):
    for size in SIZES:
        nchw = noise(size, dtype)
        buffer, image = (
            reference.chain([{"op": "to_layout", "layout": layout}], nchw, "NCHW"),
            pack(nchw, "NCHW", "activation"),
        )
        described = {"layout": layout} | ({"channels": size[1]} if layout == "NC4HW4" else {})
        assert_same(specialised.run_sync(pipeline([{"op": "to_image"}], x=described), buffer)["output"], image, size)
        back = pipeline([{"op": "from_image", "layout": layout}], x={"image": "activation", "shape": size})
        assert_same(specialised.run_sync(back, image)["output"], buffer, size)


@pytest.mark.parametrize(
    ("packing", "layout"),
    [("conv_filter", "OIHW"), ("conv_filter", "HWIO"), ("depthwise_filter", "MIHW"), ("argument", "L")],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weight_images_there_and_back(specialised, packing, layout, dtype):
    for a, b in itertools.product(range(1, 10), (1, 2, 5, 8)):
        weights = noise((a * b,) if packing == "argument" else (a, b, 3, 2), dtype)
        image = pack(weights, layout, packing)
        there = pipeline([{"op": "to_image", "packing": packing}], x={"layout": layout})
        assert_same(specialised.run_sync(there, weights)["output"], image, weights.shape)
        back = pipeline([{"op": "from_image"}], x={"image": packing, "layout": layout, "shape": weights.shape})
        assert_same(specialised.run_sync(back, image)["output"], weights, weights.shape)


@pytest.mark.parametrize(("packing", "layout"), [("conv_filter", "OIHW"), ("depthwise_filter", "MIHW")])
@pytest.mark.parametrize("shape", [(37, 71, 3, 3), (21, 40, 5, 5), (24, 69, 7, 7)])
def test_larger_filters_in_a_gpus_groups(packing, layout, shape):
    weights = noise(shape)
    image = pack(weights, layout, packing)
    there = pipeline([{"op": "to_image", "packing": packing}], x={"layout": layout})
    back = pipeline([{"op": "from_image"}], x={"image": packing, "layout": layout, "shape": shape})
    with forced("gpu") as gpu:
        assert_same(gpu.run_sync(there, weights)["output"], image)
        assert_same(gpu.run_sync(back, image)["output"], weights)


@pytest.mark.pocl
@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_images_keep_every_value(engine, dtype):
    """Subnormals, infinities and both zeros included; only a NaN's payload may change."""
    values = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    stages = [{"op": "to_image", "materialize": True, "name": "image"}, {"op": "from_image", "name": "back"}]
    result = engine.run_sync(pipeline(stages, ["image", "back"], x={"layout": "HWC"}), values.reshape(8, -1, 4))
    for output in result.values():
        np.testing.assert_array_equal(np.isnan(output.ravel()), np.isnan(values))
        assert_same(output.ravel()[~np.isnan(values)], values[~np.isnan(values)])


def test_space_to_batch_from_image_to_image(engine):
    stages = [{"op": "space_to_batch", "block": [2, 2], "padding": [[1, 0], [2, 1]]}, {"op": "to_image"}]
    for channels in range(1, 10):
        nchw = noise((2, channels, 7, 5))
        through = pipeline(stages, x={"image": "activation", "shape": [2, channels, "h", "w"]})
        result = engine.run_sync(through, pack(nchw, "NCHW", "activation"))
        assert_same(result["output"], reference.chain(stages, nchw, "NCHW"))


def _as_given(nchw, form):
    """The tensor, the description of the input that takes it, and the array to pass."""
    x = reference.apply(
        {"op": "to_image"} if form == "image" else {"op": "to_layout", "layout": form}, Tensor(nchw, "NCHW"), {}
    )
    if form == "image":
        return x, {"image": "activation", "shape": nchw.shape}, x.stored()
    return x, {"layout": form} | ({"channels": nchw.shape[1]} if x.block else {}), x.stored()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(["NCHW", "NHWC", "NC4HW4", "image"], ["NHWC", "image"]))
)
def test_blit_at_every_channel_offset(specialised, source, target):
    x, x_spec, x_data = _as_given(noise((2, 7, 9, 11)), source)
    into, into_spec, into_data = _as_given(noise((3, 9, 8, 13), seed=1), target)

    def along(tensor, *nchw):
        return [nchw["NCHW".index(letter)] for letter in tensor.layout]

    for taken, placed, count in itertools.product(range(4), range(5), (1, 4)):
        stage = {
            "op": "blit",
            "into": "into",
            "source_offset": along(x, 0, taken, 1, 2),
            "source_step": along(x, 1, 1, 2, 1),
            "target_offset": along(into, 1, placed, 3, 1),
            "target_step": along(into, 1, 1, 1, 3),
            "size": along(x, 2, count, 4, 4),
        }
        result = specialised.run_sync(pipeline([stage], x=x_spec, into=into_spec), {"x": x_data, "into": into_data})
        assert_same(result["output"], reference.apply(stage, x, {"into": into}).stored(), stage)


@pytest.mark.parametrize("rank", range(1, 9))
def test_permute_of_every_rank(engine, rank):
    rng = np.random.default_rng(rank)
    stage = {"op": "permute", "axes": rng.permutation(rank).tolist()}
    for _ in range(5):
        check(engine, [stage], noise(rng.integers(1, 4, rank).tolist(), "int16"))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "float16", "S2", "float32", "U1", "complex64", "datetime64[ns]", "float64"]
)
def test_every_dtype_keeps_its_bits(engine, dtype):
    array = noise((37, 53), "bool") if dtype == "bool" else noise((37, 53), f"u{np.dtype(dtype).itemsize}").view(dtype)
    assert_same(engine.run_sync(pipeline([{"op": "transpose"}]), array)["output"], array.T)


@pytest.mark.parametrize(
    ("pattern", "sizes", "shape"),
    [
        ("n c (h p) (w q) -> n (h w) (p q c)", {"p": 4, "q": 2}, (2, 3, 12, 10)),
        ("... (a b) -> b ... 1 a", {"a": 3}, (2, 5, 12)),
        ("a ... b -> (b ...) () a", {}, (2, 3, 4, 5)),
        ("1 (a b c) -> c b a", {"a": 2, "c": 5}, (1, 70)),
    ],
)
def test_rearrange_as_einops(engine, pattern, sizes, shape):
    check(engine, [{"op": "rearrange", "pattern": pattern, "sizes": sizes}], noise(shape))


def test_reshape_across_a_transposition(engine):
    check(engine, [{"op": "transpose"}, {"op": "reshape", "shape": [4, -1, 5]}, {"op": "transpose"}], noise((6, 10)))


def test_a_scalar_passes_through(engine):
    check(engine, [{"op": "reshape", "shape": []}], noise((1, 1)))
    check(engine, [{"op": "reshape", "shape": [1]}], noise(()))


def test_concat_of_many(engine):
    parts = {f"p{k}": noise((2, k % 3, 5), seed=k) for k in range(40)}
    joined = pipeline([{"op": "concat", "inputs": list(parts), "axis": 1}], **{name: {} for name in parts})
    assert_same(engine.run_sync(joined, parts)["output"], np.concatenate(list(parts.values()), 1))


def test_fill_per_channel_and_at_the_ends_of_int64(engine):
    fill = [-(2**63), 2**63 - 1, 2**53 + 1, 0, -1, 5]
    check(engine, [{"op": "pad", "axes": {"H": [1, 1]}, "fill": fill}], noise((2, 3, 6), "int64"), "HWC")


@pytest.mark.pocl
def test_channel_tail_is_zero_in_recycled_memory(engine):
    to_image = pipeline([{"op": "to_image"}], x={"layout": "NCHW"})
    engine.run_sync(to_image, np.full((1, 8, 1, 2), np.nan, "float32"))
    x = (10 * np.arange(5)[:, None] + np.arange(2) + 1).astype("float32").reshape(1, 5, 1, 2)
    pixels = [[1, 11, 21, 31], [2, 12, 22, 32], [41, 0, 0, 0], [42, 0, 0, 0]]
    assert engine.run_sync(to_image, x)["output"].tolist() == [pixels]


def test_batch_order(engine):
    tiles = pipeline([{"op": "space_to_batch", "block": [2, 2]}], x={"layout": "NHWC"})
    result = engine.run_sync(tiles, np.arange(1, 9, dtype="float32").reshape(2, 2, 2, 1))
    assert result["output"].ravel().tolist() == [1, 5, 2, 6, 3, 7, 4, 8]


@pytest.mark.parametrize(("order", "expected"), [("dcr", [0, 2, 4, 6, 1, 3, 5, 7]), ("crd", list(range(8)))])
def test_depth_order(engine, order, expected):
    spread = pipeline([{"op": "depth_to_space", "block": 2, "order": order}], x={"layout": "NCHW"})
    result = engine.run_sync(spread, np.arange(8, dtype="float32").reshape(1, 8, 1, 1))
    assert result["output"].ravel().tolist() == expected


def test_layout_presets(engine):
    image = noise((30, 45, 3), "uint8")
    normalized = (image.astype("float32") * np.float32(1 / 255) - np.float32([0.485, 0.456, 0.406])) / np.float32(
        [0.229, 0.224, 0.225]
    )
    texture = pack(normalized.astype("float16"), "HWC", "activation")
    assert_same(engine.run_sync("mobile_gpu_input", image)["texture"], texture)
    weights, bias = noise((6, 5, 3, 3)), noise((6,))
    result = engine.run_sync("conv_weights", {"weights": weights, "bias": bias})
    assert_same(result["filter"], pack(weights, "OIHW", "conv_filter"))
    assert_same(result["bias_image"], pack(bias, None, "argument"))
