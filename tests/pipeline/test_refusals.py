"""Wrong pipelines and inputs are refused before anything is enqueued, and right ones never are."""

import dataclasses

import numpy as np
import pytest

import clflow
from clflow import InputError, Pipeline, PipelineError
from clflow.pipeline.model import check
from tests.support.generate import random_graph

RGB, NCHW = {"format": "rgb"}, {"layout": "NCHW"}
SHRINK = {"op": "resize", "height": 7, "width": 7}


def op(name, /, **fields):
    return {"op": name, **fields}


def described(spec, stages):
    return {"inputs": {"x": spec}, "stages": stages}


def assert_refused(engine, kind, message, pipeline, inputs):
    before = engine.stats()
    with pytest.raises(kind) as caught:
        engine.run_sync(pipeline, inputs)
    assert message in str(caught.value)
    assert dataclasses.replace(engine.stats(), failed=before.failed) == before


# The input, its data's shape, the stages, and the message. No other data would do either.
NEVER_RIGHT = [
    (RGB, (4, 4, 3), [op("normalize", mean=[1, 2])], "stage 0 (normalize): mean has 2 values, but axis C of"),
    (RGB, (4, 4, 3), [SHRINK, op("space_to_depth", block=2)], "stage 1 (space_to_depth): 7x7 does not divide"),
    (RGB, (4, 4, 3), [op("depth_to_space", block=2)], "stage 0 (depth_to_space): axis C of"),
    (RGB, (4, 4, 3), [op("to_image", packing="conv_filter")], "stage 0 (to_image): the conv_filter packing takes"),
    (RGB, (4, 4, 3), [op("to_layout", layout="HW")], "stage 0 (to_layout): HW has no axis C"),
    (RGB, (4, 4, 3), [op("permute", axes=[0, 1])], "stage 0 (permute): axes has 2 entries"),
    (RGB, (4, 4, 3), [op("from_image")], "is a buffer, not an image"),
    (RGB, (4, 4, 3), [op("cast", dtype="int32"), op("to_image")], "stage 1 (to_image): an image holds float32"),
    (RGB, (4, 4, 3), [op("quantize", scale=1), op("pad", axes={"H": [1, 1]}, fill=-1)], "fill -1 is not a value of"),
    ({"format": "nv12"}, (6, 4), [SHRINK], "stage 0 (resize): 'x' is nv12, which must go through convert_color"),
    ({}, (4, 4), [SHRINK], "stage 0 (resize): needs axis H"),
    ({}, (4, 4), [op("to_layout", layout="HW")], "has no layout to convert from; declare one on the input"),
    ({}, (4, 4), [op("reshape", shape=[-1, -1])], "stage 0 (reshape): shape [-1, -1] has more than one -1"),
    ({}, (4,), [op("reshape", shape=[-1]), op("transpose")], "stage 1 (transpose): needs two axes"),
    ({}, (4,), [op("rearrange", pattern="(a b) -> b a")], "stage 0 (rearrange): cannot work out both a and b"),
    (NCHW, (1, 1, 2, 2), [op("flip", axes=["W", 3])], "stage 0 (flip): axis 3 of"),
    (NCHW, (1, 1, 2, 2), [op("slice", axes={4: [0, 1]})], "stage 0 (slice): axis 4 is out of range"),
    ({"shape": [2, 3]}, (2, 3), [op("reshape", shape=[4, -1])], "stage 0 (reshape): the 6 elements of"),
    ({"shape": [4]}, (4,), [op("blit", into="x", target_offset=[1])], "stage 0 (blit): the region reaches index 4"),
    (
        {"dtype": "uint8"},
        (4,),
        [op("cast", dtype="int8", name="y"), op("concat", inputs=["x", "y"], axis=0)],
        "stage 1 (concat): 'y' is int8, but the first is uint8",
    ),
    ({"format": "rgb", "shape": ["h", "w", 4]}, (2, 2, 4), [SHRINK], "input 'x': format rgb has 3 channels"),
]


@pytest.mark.parametrize(("spec", "shape", "stages", "message"), NEVER_RIGHT)
def test_what_no_data_can_pass_is_refused_at_load_and_at_run(engine, spec, shape, stages, message):
    with pytest.raises(PipelineError) as caught:
        Pipeline.load(described(spec, stages))
    assert message in str(caught.value)
    assert_refused(engine, clflow.ClflowError, message, described(spec, stages), np.zeros(shape, "uint8"))


# The input, the stages, data that suits them, data that does not, and the message.
DEPENDS_ON_DATA = [
    ({"dtype": "uint8"}, [op("transpose")], "uint8 2 2", "float32 2 2", "input 'x': expected dtype uint8, but got"),
    ({"shape": [2, None]}, [op("transpose")], "uint8 2 5", "uint8 3 5", "input 'x': expected shape [2, None]"),
    ({"shape": ["n", "n"]}, [op("transpose")], "uint8 2 2", "uint8 2 3", "input 'x': size 'n' is 3"),
    ({}, [op("transpose")], "S8 2 2", "complex128 2 2", "input 'x': dtype complex128 is not supported"),
    ({}, [op("flip", axes=7)], "uint8" + " 1" * 8, "uint8" + " 1" * 9, "has 9 axes; the limit is 8"),
    ({}, [op("normalize")], "bool 2", "complex64 2", "stage 0 (normalize): works on real numbers"),
    ({}, [op("reshape", shape=[977])], "uint8 977", "uint8 9", "stage 0 (reshape): the 9 elements"),
    ({}, [op("pad", axes={0: [1, 1]}, mode="edge")], "uint8 1", "uint8 0", "stage 0 (pad): mode edge cannot extend"),
    ({}, [op("pad", axes={0: [0, 2**35]})], "uint8 1", "int32 1", "stage 0 (pad): int32[34359738369] takes"),
    (NCHW, [op("transpose")], "uint8 1 1 2 2", "uint8 2 2", "input 'x': layout NCHW has 4 axes"),
    (NCHW, [op("normalize", std=[1] * 5)], "uint8 1 5 1 1", "uint8 1 3 1 1", "stage 0 (normalize): std has 5 values"),
    (NCHW, [op("batch_to_space", block=5)], "uint8 25 1 1 1", "uint8 5 1 1 1", "stage 0 (batch_to_space): axis N"),
    (NCHW, [op("to_layout", layout="HW")], "uint8 1 1 2 2", "uint8 1 3 2 2", "stage 0 (to_layout): HW has no axis C"),
    (RGB, [op("space_to_depth", block=11)], "uint8 11 22 3", "uint8 4 4 3", "stage 0 (space_to_depth): 4x4 does"),
    (RGB, [op("permute", axes=[3, 2, 1, 0])], "uint8 1 2 2 3", "uint8 2 2 3", "stage 0 (permute): axes has 4"),
    (RGB, [op("pad", axes={"H": [1, 1]}, fill=0.5)], "float32 2 2 3", "uint8 2 2 3", "stage 0 (pad): fill 0.5"),
    (RGB, [SHRINK], "uint8 2 2 3", "uint8 2 2 4", "input 'x': format rgb has 3 channels, but uint8[2, 2, 4] has 4"),
    (
        {"format": "rgb", "shape": [5, "w", 3]},
        [op("rotate", degrees=90), op("space_to_depth", block=[11, 5])],
        *("uint8 5 11 3", "uint8 5 5 3", "stage 1 (space_to_depth): 5x5 does not divide"),
    ),
    ({"format": "gray", "shape": [2, 2, "k"]}, [op("flip", axes="N")], "uint8 2 2 2", "uint8 2 2 1", "needs axis N"),
    ({"format": "nv12"}, [op("convert_color", to="rgb")], "uint8 6 4", "uint8 7 4", "input 'x': [7, 4] is no"),
    ({"layout": "NC4HW4"}, [op("flip", axes=0)], "uint8 1 1 1 1 4", "uint8 1 1 1 1 3", "input 'x': layout NC4HW4"),
]


def zeros(words):
    dtype, *shape = words.split()
    return np.zeros([int(size) for size in shape], dtype)


@pytest.mark.parametrize(("spec", "stages", "right", "wrong", "message"), DEPENDS_ON_DATA)
def test_what_depends_on_the_data_is_refused_only_with_that_data(engine, spec, stages, right, wrong, message):
    pipeline = Pipeline.load(described(spec, stages))
    assert list(pipeline.infer(zeros(right))) == ["output"]
    assert_refused(engine, InputError, message, pipeline, zeros(wrong))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"inputs": {"a": {}, "b": {}}, "stages": [op("transpose")]}, "stage 0 (transpose): there are several inputs"),
        (described({}, [op("transpose", name="x")]), "stage 0 (transpose 'x'): the name is already taken"),
        (described({}, [op("transpose", name="y", input="y")]), "the graph cannot have a cycle"),
        (described({}, [op("transpose", input="X")]), "no input or stage is named 'X'; did you mean 'x'?"),
        (described({}, [op("normalize", std=[1, 0])]), "stage 0 (normalize): std: cannot be 0"),
        (described({}, [op("normalize", mean=np.inf)]), "stage 0 (normalize): mean[0]: expected a finite number"),
        (described({}, [op("slice", axes={0: [0, 1, 0]})]), "stage 0 (slice): axes[0]: the step cannot be 0"),
        (described({}, [op("rotate", degrees=45)]), "stage 0 (rotate): degrees: must be a multiple of 90"),
        (described({}, [op("rearrange", pattern="a b -> a")]), "stage 0 (rearrange): b must be on both sides"),
        (described({}, [op("cast", dtype=object)]), "stage 0 (cast): dtype: expected text"),
        (described({}, [op("cast", dtype=np.floating)]), "stage 0 (cast): dtype: expected text"),
        (described({}, [op("flip", axes=np.zeros((2, 2)))]), "stage 0 (flip): axes[0]: an axis is one letter"),
        (described({}, [op("transpose") | {3: 4}]), "stage 0 (transpose)"),
        (described({}, [op("pad", axes={0: [10**5000, 0]})]), "must be at most 68,719,476,736, not a huge number"),
        (described({"layout": "NCHW", "shape": [1, 2]}, [SHRINK]), "input 'x': layout NCHW has 4 axes"),
        (described({"format": "nv12", "shape": [6]}, [SHRINK]), "input 'x': format nv12 has shape (H*3/2, W)"),
        (described({}, []), "stages: cannot be empty"),
        (42, "expected a Pipeline, a dict, a path or a preset's name, not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_description(engine, data, message):
    assert_refused(engine, PipelineError, message, data, np.zeros((2, 2)))


async def test_run_and_stream_raise_clflows_own_errors(engine):
    wrong = described({}, [op("rotate", degrees="left")])
    with pytest.raises(PipelineError, match=r"stage 0 \(rotate\): degrees"):
        await engine.run(wrong, np.zeros(1))
    with pytest.raises(PipelineError, match=r"stage 0 \(rotate\): degrees"):
        async with engine.stream(wrong, [np.zeros(1)]) as results:
            await anext(results)


def test_a_frame_may_bring_the_format_that_the_input_lacks():
    pipeline = Pipeline.load(described({}, [op("convert_color", to="rgb")]))
    assert pipeline.infer(clflow.Frame(bytes(12), height=2, width=4, format="nv12"))["output"].shape == (2, 4, 3)


def test_messages_show_no_made_up_size():
    with pytest.raises(PipelineError) as caught:
        Pipeline.load(described(RGB, [op("to_layout", layout="CHW"), op("normalize", mean=[1, 2])]))
    assert str(caught.value) == "stage 1 (normalize): mean has 2 values, but axis C of tensor[3, ?, ?] has 3"


def test_working_graphs_raise_no_alarm_and_infer_what_numpy_gives():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        data, inputs, expected = random_graph(rng)
        for name, x in inputs.items():
            data["inputs"][name]["shape"] = [size if rng.random() < 0.6 else None for size in x.shape]
            data["inputs"][name]["dtype"] = x.dtype.name if rng.random() < 0.5 else None
        pipeline = Pipeline.model_validate(data)
        check(pipeline)
        inferred = {name: (output.dtype, output.shape) for name, output in pipeline.infer(inputs).items()}
        assert inferred == {name: (array.dtype, array.shape) for name, array in expected.items()}, seed


def test_infer_takes_shapes_examples_or_declarations():
    stages = [op("to_image", name="texture"), op("to_layout", input="x", layout="NC4HW4", name="blocked")]
    pipeline = Pipeline.load(described({"layout": "NCHW", "shape": [2, 5, 3, 7]}, stages) | {"outputs": "texture"})
    assert pipeline.infer() == {"texture": ("float32", (6, 14, 4), "NCHW", "activation", (2, 5, 3, 7))}
    blocked = pipeline.model_copy(update={"outputs": None}).infer({"x": np.zeros((2, 5, 3, 7), ">f2")})
    assert blocked == {"blocked": ("float16", (2, 2, 3, 7, 4), "NC4HW4", None, (2, 5, 3, 7))}
    camera = Pipeline.preset("camera_nv12")
    assert camera.infer((1620, 1920))["tensor"][:3] == ("float16", (1, 3, 640, 640), "NCHW")
    for inputs, cause in [(None, "give a shape"), ({"fram": (6, 4)}, "did you mean 'frame'"), ((-6, 4), "a shape")]:
        with pytest.raises(InputError, match=cause):
            camera.infer(inputs)
