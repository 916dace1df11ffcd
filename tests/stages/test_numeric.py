"""cast, normalize and quantize, against plain numpy, bit for bit."""

import ml_dtypes
import numpy as np
import pytest

from clflow import InputError
from clflow.runtime.opencl import devices
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline

OWN_AND_MENDED = pytest.mark.parametrize("facts", [{}, {"exact_division": False}], ids=["own", "mended"])
DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
]


def awkward(dtype):
    """The ends of every integer range, ties, subnormals, infinities and NaN, as far as `dtype` has them."""
    edges = [
        sign * (2**bits + step)
        for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    if np.dtype(dtype).kind in "iu":
        given = np.array([edge for edge in edges if np.iinfo(dtype).min <= edge <= np.iinfo(dtype).max], dtype)
    else:
        # The last two are just past a tie between two halves, which rounding twice gets wrong.
        extra = [
            0.5,
            1.5,
            2.5,
            -0.5,
            -0.0,
            254.5,
            65519.9,
            65520,
            3e-8,
            1e-40,
            1e300,
            np.inf,
            -np.inf,
            np.nan,
            2049.00000001,
            2**-25 * (1 + 2**-40),
        ]
        with np.errstate(over="ignore"):
            given = np.array([*map(float, edges), *extra]).astype(dtype)
    return np.concatenate([given, noise((100,), dtype)])


@pytest.fixture(scope="module")
def vectors():
    with engine_with({"specialise_from": 0, "specialise_after": 0}) as engine:
        yield engine


@pytest.mark.parametrize("source", DTYPES)
def test_cast_between_every_pair(vectors, source):
    x = awkward(source)
    stages = [{"op": "cast", "input": "x", "dtype": target, "name": target} for target in DTYPES]
    result = vectors.run_sync(pipeline(stages, DTYPES), x)
    for target in DTYPES:
        expected, nan = reference.cast(x, target), np.isnan(x) & (np.dtype(target).kind == "f")
        assert np.isnan(result[target][nan]).all()
        assert_same(result[target][~nan], expected[~nan], target)


@pytest.mark.pocl
def test_every_half_converts_as_numpy_does(vectors):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    # Processors differ on whether a conversion quiets a signalling NaN.
    halves = halves[~np.isnan(halves) | (halves.view("uint16") & 0x200 != 0)]
    floats = halves.astype("float32")
    assert_same(vectors.run_sync(pipeline([{"op": "cast", "dtype": "float32"}]), halves)["output"], floats)
    finite = np.sort(floats[np.isfinite(floats)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([floats, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(vectors.run_sync(pipeline([{"op": "cast", "dtype": "float16"}]), x)["output"], x.astype("float16"))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC4HW4"])
def test_normalize_per_channel(engine, layout):
    rng = np.random.default_rng(0)
    for channels in (1, 3, 5, 6, 7, 8, 9):
        mean, std = rng.random(channels).tolist(), rng.uniform(0.2, 2, channels).tolist()
        stage = {"op": "normalize", "scale": 1 / 255, "mean": mean, "std": std}
        nchw, to_layout = noise((2, channels, 7, 13), "uint8"), {"op": "to_layout", "layout": layout}
        described = {"layout": layout} | ({"channels": channels} if layout == "NC4HW4" else {})
        result = engine.run_sync(pipeline([stage], x=described), reference.chain([to_layout], nchw, "NCHW"))
        assert_same(result["output"], reference.chain([stage, to_layout], nchw, "NCHW"), channels)


@pytest.mark.pocl
@OWN_AND_MENDED
def test_division_and_roots_are_correctly_rounded(facts):
    x = np.concatenate([noise((50_000,)), np.float32([0, -0.0, np.inf, -np.inf, 3e38, 1e-30])])
    with engine_with({"specialise_from": 0, "specialise_after": 0, **facts}) as engine:
        for std in (0.229, 3, 1e-3, 255, -0.7):
            stage = {"op": "normalize", "std": std}
            assert_same(engine.run_sync(pipeline([stage]), x)["output"], reference.chain([stage], x), std)
        assert_same(
            engine.run_sync(pipeline([{"op": "map", "expression": "sqrt(x)"}]), abs(x))["output"], np.sqrt(abs(x))
        )


@pytest.mark.pocl
@OWN_AND_MENDED
def test_division_is_exact_over_all_exponents(facts):
    a, b = np.random.default_rng(0).integers(0, 0x7F800000, (2, 200_003), "uint32").view("float32")
    with engine_with({"specialise_from": 0, "specialise_after": 0, **facts}) as engine:
        result = engine.run_sync(pipeline([{"op": "map", "expression": "a / b"}], a={}, b={}), {"a": a, "b": b})
        native = not facts and devices.target_of(engine.queue.device).exact_division
    with np.errstate(all="ignore"):
        promised = native | np.all([(part > 1e-30) & (part < 1e30) for part in (b, a / b)], axis=0)
        assert_same(result["output"][promised], (a / b)[promised])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_quantize_rounds_ties_to_even_and_saturates(vectors, dtype):
    steps = np.concatenate([np.arange(-600, 600) / 2, [np.nan, np.inf, -np.inf, 1e9, -1e9]])
    x = np.stack([steps * 0.1, steps * 0.25], axis=1).astype("float32")
    stage = {"op": "quantize", "scale": [0.1, 0.25], "zero_point": [3, 100], "dtype": dtype}
    assert_same(vectors.run_sync(pipeline([stage], x={"layout": "WC"}), x)["output"], reference.chain([stage], x, "WC"))


def test_quantize_bytes_back(engine):
    stage = {"op": "quantize", "scale": 1 / 255, "zero_point": -128, "dtype": "int8"}
    result = engine.run_sync(pipeline([stage]), np.float32([0, 114, 128, 255]) / 255)
    assert result["output"].tolist() == [-128, -14, 0, 127]


def test_padding_is_normalized_only_if_it_comes_first(engine):
    pad, normalize = {"op": "pad", "axes": {"0": [1, 0]}}, {"op": "normalize", "mean": 0.485, "std": 0.229}
    x = np.ones(3, "float32")
    assert engine.run_sync(pipeline([pad, normalize]), x)["output"][0] == pytest.approx(-2.118, abs=5e-4)
    assert engine.run_sync(pipeline([normalize, pad]), x)["output"][0] == 0


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "int4"])
def test_dtypes_of_other_libraries_move_but_take_no_sums(engine, name):
    x = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name))
    assert_same(engine.run_sync(pipeline([{"op": "transpose"}]), x)["output"], x.T)
    for stage in ({"op": "cast", "dtype": "float32"}, {"op": "normalize", "mean": 1}, {"op": "quantize", "scale": 2}):
        with pytest.raises(InputError, match=rf"stage 0 \({stage['op']}\): works on real numbers, not {name}"):
            engine.run_sync(pipeline([stage]), x)


def test_a_device_without_doubles_rounds_them_by_their_bits():
    x = np.concatenate([awkward("float64"), noise((500,), "float64") * 10.0 ** np.linspace(-50, 40, 500)])
    stages = [{"op": "cast", "input": "x", "dtype": target, "name": target} for target in ("float32", "float16")]
    with engine_with({"doubles": False, "specialise_after": 0}) as engine:
        for target, found in engine.run_sync(pipeline(stages, ["float32", "float16"]), x).items():
            assert_same(found, reference.cast(x, target))
