"""`map` against numpy, and its parser."""

import contextlib
import pickle
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import clflow
from clflow import stages as s
from tests.stages.test_numeric import DTYPES, awkward
from tests.support.common import assert_same, engine_with, noise, pick, pipeline
from tests.support.expressions import by_numpy, random_text

BINARY = ["+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", ">=", ">"]
EXACT = [*(f"a {sign} b" for sign in BINARY), "min(a, b)", "max(a, b)", "where(a < b, a, b)", "clip(a, b, 100)"]
EXACT += ["-a", "~a", "abs(a)", "round(a)", "floor(a)", "ceil(a)", "sqrt(a)", "a ** 2", "a * 0.1", "a > 300"]


@pytest.fixture(scope="module")
def vectors():
    with engine_with({"specialise_from": 0, "specialise_after": 0}) as engine:
        yield engine


def check(engine, texts, tensors):
    """The texts that give one dtype are joined, so that they take few builds."""
    expected, stages, joined = {}, [], {}
    for text in dict.fromkeys(texts):
        with contextlib.suppress(TypeError, OverflowError):
            expected[text] = by_numpy(text, tensors)
            stages.append({"op": "map", "expression": text, "name": f"t{len(stages)}"})
            joined.setdefault(expected[text].dtype.name, {})[stages[-1]["name"]] = text
    stages += [{"op": "concat", "inputs": list(parts), "axis": 0, "name": name} for name, parts in joined.items()]
    result = engine.run_sync(pipeline(stages, list(joined), **{name: {} for name in tensors}), tensors)
    for name, parts in joined.items():
        for text, found in zip(parts.values(), np.split(result[name], len(parts))):
            wanted = expected[text]
            with np.errstate(all="ignore"):
                open_sign = (wanted != wanted) | ((wanted == 0) & any(f in text for f in ("min", "max", "clip")))
            assert_same(found[~open_sign], wanted[~open_sign], text)
            np.testing.assert_array_equal(found[open_sign].astype(float), wanted[open_sign].astype(float), text)


def pairs(first, second):
    def some(dtype):
        if np.dtype(dtype).name in DTYPES:
            return np.concatenate([awkward(dtype)[:-80], np.arange(-9, 70).astype(dtype)])
        return awkward("float32")[:-80].astype(dtype)

    a, b = np.meshgrid(some(first), some(second))
    return {"a": a.ravel(), "b": b.ravel()}


USUAL = [("uint8", "uint8"), ("int32", "int16"), ("float32", "float32")]
OTHERS = [(dtype, dtype) for dtype in [*DTYPES, ml_dtypes.bfloat16] if (dtype, dtype) not in USUAL]
OTHERS += [("uint8", "float16"), ("int64", "uint64"), ("uint32", "int8"), ("bool", "int8"), ("int32", "float32")]


@pytest.mark.parametrize(
    ("first", "second"),
    [*USUAL, *(pytest.param(*pair, marks=[pytest.mark.heavy, pytest.mark.exhaustive]) for pair in OTHERS)],
)
def test_each_exact_operation_on_awkward_values(vectors, first, second):
    # numpy changes the dtype in these, only for want of a loop.
    apart = {"bool": ("round(a)", "a ** 2"), ml_dtypes.bfloat16: ("clip(a, b, 100)",)}.get(first, ())
    texts = [text for text in EXACT if text not in apart]
    check(vectors, texts, pairs(first, second))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=[pytest.mark.heavy, pytest.mark.exhaustive]) for seed in range(2, 30))]
)
def test_random_expressions(vectors, engine, seed):
    rng = np.random.default_rng(seed)
    tensors = {name: noise((301,), pick(rng, DTYPES[1:]), seed + at) for at, name in enumerate("abc")}
    check(vectors if seed % 2 else engine, [random_text(rng, list(tensors)) for _ in range(10)], tensors)


@pytest.mark.parametrize("kind", ["exp", "log", "tanh", "sigmoid", "power"])
def test_other_functions_are_within_4_ulp(vectors, kind):
    x = np.concatenate([np.linspace(-87, 87, 50_001), np.geomspace(1e-20, 80, 20_000)]).astype("float32")
    x = np.abs(x) + np.float32(1e-9) if kind in ("log", "power") else x
    wide = x.astype(float)
    own = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "power": lambda x: x ** float(np.float32(2.2))}
    exact = (own.get(kind) or getattr(np, kind))(wide)
    text = "x ** 2.2" if kind == "power" else f"{kind}(x)"
    found = vectors.run_sync(pipeline([{"op": "map", "expression": text}]), x)["output"]
    assert found.dtype == np.float32
    assert (np.abs(found - exact) <= 4 * np.spacing(np.abs(exact).astype("float32"))).all()


def test_casts_drop_the_fraction_and_saturate(engine):
    x = np.float32([2.7, -2.7, 300, -300, np.nan, np.inf])
    stages = [{"op": "map", "expression": "int8(x)", "name": "a"}]
    stages += [{"op": "map", "input": "x", "expression": "x", "dtype": "uint8", "name": "b"}]
    result = engine.run_sync(pipeline(stages, ["a", "b"]), x)
    assert (result["a"].tolist(), result["b"].tolist()) == ([2, -2, 127, -128, 0, 127], [2, 0, 255, 0, 0, 255])


@pytest.mark.parametrize("doubles", [True, False])
def test_plain_numbers_and_sizes_change_at_no_cost(doubles):
    stage = {"op": "map", "expression": "clip((int16(x) - background) * gain, 0, top)", "dtype": "uint8"}
    described, rng = (
        pipeline([stage], frame={"format": "rgb"}, background={}, gain={}, top={}),
        np.random.default_rng(0),
    )
    with engine_with({"doubles": doubles}) as engine:
        for _ in range(12):
            shape, gain, top = (*rng.integers(5, 90, 2), 3), rng.uniform(0, 3), int(rng.integers(100, 256))
            frame, background = noise(shape, "uint8"), noise(shape, "uint8", 1)
            result = engine.run_sync(described, {"frame": frame, "background": background, "gain": gain, "top": top})
            expected = np.clip((frame.astype("float32") - background) * gain, 0, top).astype("uint8")
            assert_same(result["output"], expected)
        assert (engine.stats().plans, engine.stats().builds) == (1, 1)


def test_a_plain_number_that_the_dtype_cannot_hold_is_compared_as_it_is(engine):
    x = np.uint8([0, 44, 200, 255])
    described = pipeline([{"op": "map", "expression": "where(x < level, min(x, level), 7)"}], a={}, level={})
    assert engine.run_sync(described, {"a": x, "level": 300})["output"].tolist() == x.tolist()
    assert engine.run_sync(described, {"a": x, "level": -1})["output"].tolist() == [7] * 4


@pytest.mark.parametrize(
    ("text", "fits", "too_much"),
    [("x + n", 255, 300), ("x - n", 0, -1), ("x * (n + 1)", 254, 255), ("where(x > 9, n, x)", 7, 256)],
)
def test_a_plain_number_that_would_wrap_is_refused(engine, text, fits, too_much):
    x, described = np.uint8([0, 44, 200]), pipeline([{"op": "map", "input": "a", "expression": text}], a={}, n={})
    assert_same(
        engine.run_sync(described, {"a": x, "n": fits})["output"], by_numpy(text.replace("n", str(fits)), {"x": x})
    )
    for inputs in ({"a": x, "n": too_much}, {"a": [x, x], "n": [fits, too_much]}):
        with pytest.raises(clflow.InputError, match=rf"\(map\).*n is {too_much}.*not a value of uint8"):
            engine.run_sync(described, inputs)


def test_broadcasting_is_by_position_or_by_letter(engine):
    described = pipeline([{"op": "map", "expression": "a - b"}], a={}, b={})
    for first, second in [((6, 1, 7), (5, 1)), ((7,), (2, 7)), ((0, 3), (1,))]:
        a, b = noise(first), noise(second, seed=1)
        assert_same(engine.run_sync(described, {"a": a, "b": b})["output"], a - b)
    lettered = pipeline([{"op": "map", "expression": "mask * x"}], picture={"format": "rgb"}, mask={"layout": "HW"})
    for sides in [(3, 3), (9, 1), (20, 31)]:
        picture, mask = noise((*sides, 3), "uint8"), noise(sides, "bool")
        assert_same(engine.run_sync(lettered, {"picture": picture, "mask": mask})["output"], mask[..., None] * picture)
    with pytest.raises(clflow.InputError, match=r"stage 0 \(map\): a is float32\[3, 5\] and b is float32\[6\]"):
        engine.run_sync(described, {"a": noise((3, 5)), "b": noise((6,))})


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [("H", "W", "HW"), ("W", "H", "HW"), ("NHW", "HWC", "NHWC"), ("CHW", "NHW", "NCHW"), ("C", "WH", "WHC")],
)
def test_layouts_broadcast_over_all_their_letters(engine, first, second, both):
    described = pipeline([{"op": "map", "expression": "a - b"}], a={"layout": first}, b={"layout": second})
    # Equal sizes would also match from the last axis, and so hide a mistake in the values.
    a, b = noise((3,) * len(first)), noise((3,) * len(second), seed=1)
    expected = np.einsum(f"{first},{second}->{both}", a, b * 0 + 1) - np.einsum(
        f"{first},{second}->{both}", a * 0 + 1, b
    )
    assert_same(engine.run_sync(described, {"a": a, "b": b})["output"], expected)


def test_it_fuses_and_keeps_geometry_and_colours(engine):
    stages = [s.CenterCrop(height=4, width=6), s.Map(expression="255 - x"), s.ConvertColor(to="bgr")]
    described, x = clflow.Pipeline(inputs={"image": clflow.Input(format="rgb")}, stages=stages), noise((8, 10, 3), "u1")
    assert clflow.Pipeline.load(described.model_dump()) == pickle.loads(pickle.dumps(described)) == described
    result = engine.run_sync(described, x)
    assert_same(result["output"], 255 - x[2:6, 2:8, ::-1])
    assert result.geometry["output"].to_source([0, 0, 1, 1]).tolist() == [2, 2, 3, 3]
    assert engine.prepare_sync(described, x).explain().startswith("1 kernel")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x +* 2", "column 4"),
        ("  (x + 1", r"column 3: '\(' was never closed"),
        ("é + sqr(x)", "column 5: there is no function 'sqr'.*sqrt"),
        ("clip(x, 0)", "column 1: clip takes 3 arguments, not 2"),
        ("x > 0 and x < 1", "column 7: 'and' does not work on tensors; write &"),
        ("0 < x < 1", "column 7: comparisons do not chain"),
        ("x.sum()", "column 2: '.' has no meaning"),
        ("x # note", "column 3"),
        ("2x", "column 1: '2x' is not a number"),
        ("x * 1j", "column 5: expected a real number"),
        ("x + 99999999999999999999999", "column 5: a whole number may have at most 64 bits"),
        ("x + 9 ** 9 ** 9", "column 7: power of these whole numbers"),
        ("x & 0.5", "column 3: bitwise_and does not take uint8 and float64"),
        ("x + 300", "column 3: 300 is not a value of uint8"),
        ("x ** x", "column 3: a whole number's exponent"),
        ("-" * 1900 + "x", "nested more than 64 deep"),
        ("x" + " " * 2000, "limit of 2,000 characters"),
        ("1 + 1", "names 0 tensors"),
        ("x * gian", "no input or stage is named 'gian'"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_point_at_the_column(text, message):
    with pytest.raises(clflow.PipelineError, match=rf"(?s)stage 0 \(map\).*{message}"):
        pipeline([{"op": "map", "expression": text}], x={"dtype": "uint8", "shape": [4]})


@pytest.mark.parametrize("count", [500, pytest.param(100_000, marks=[pytest.mark.heavy, pytest.mark.exhaustive])])
def test_mutated_expressions_give_only_clflows_errors(count):
    rng, taken = np.random.default_rng(count), 0
    pieces = [
        *"()[]{}+-*/%<>=!&|^~,.:;@#'\"\\_ \n\t\0é٣²\U0001d431\ud800ejx019",
        "**",
        "if",
        "1e999",
        "0x",
        "True",
        "exp(",
        "int8(",
    ]
    pieces += ["9" * 19, "lambda", "bfloat16", "float8_e5m2", "bool", "sigmoid", "where", "2**", "<<", "None", "-1"]
    for _ in range(count):
        text = random_text(rng, ["x", "y", "x", "2", "1.5"])
        for _ in range(pick(rng, [1, 1, 1, 2, 3])):
            at = int(rng.integers(len(text) + 1))
            text = text[:at] + pick(rng, ["", *pieces]) + text[at + int(rng.integers(3)) :]
        inputs = {name: {"dtype": pick(rng, DTYPES), "shape": pick(rng, [[], [3]])} for name in "xy"}
        stage = {"op": "map", "expression": text} | ({"input": "x"} if re.search(r"\bx\b", text) else {})
        with warnings.catch_warnings(), contextlib.suppress(clflow.PipelineError):
            warnings.simplefilter("error")
            taken += len(pipeline([stage], **inputs).infer())
    assert count / 50 < taken < count * 0.9
