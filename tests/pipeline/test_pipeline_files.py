"""Pipeline files as people save them, and what is said of the ones that cannot be read."""

import copy
import json
import os
import pickle
import threading

import numpy as np
import pydantic
import pytest

import clflow
from clflow import Pipeline, PipelineError, limits, resources
from clflow import stages as s
from clflow.pipeline.model import cache_key
from tests.support.common import ROOT, assert_same, noise

CLEAN = """{
  "version": 1,
  "description": "café // not a comment, ] /* nor this */ # nor this",
  "inputs": {"x": {"format": "rgb", "dtype": "uint8", "shape": ["h", 640, 3]}},
  "stages": [
    {"op": "letterbox", "height": 64, "width": 640, "fill": 113, "filter": "linear"},
    {"op": "to_layout", "layout": "NCHW"},
    {"op": "flip", "axes": ["W"]},
    {"op": "cast", "dtype": "float16", "name": "y"}
  ],
  "outputs": ["y"]
}
"""
EXPECTED = Pipeline(
    description="café // not a comment, ] /* nor this */ # nor this",
    inputs={"x": clflow.Input(format="rgb", dtype="uint8", shape=("h", 640, 3))},
    stages=[
        s.Letterbox(height=64, width=640, fill=113),
        s.ToLayout(layout="NCHW"),
        s.Flip(axes=["W"]),
        s.Cast(dtype="float16", name="y"),
    ],
    outputs=["y"],
)
KERNEL = {"inputs": {"x": {}}, "stages": [{"op": "kernel", "source": "kernel void f() {}", "function": "f"}]}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_text(text, **options):
        (tmp_path / "p.json").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Pipeline.load("p.json", **options)

    return load_text


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_any_encoding_and_line_ending(load, encoding, mark, ending):
    assert load((mark + "// first\n" + CLEAN).replace("\n", ending).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1,', '"version": 1, // it\'s "one"'),
        ('"version": 1,', '# a note\n /* on\n two lines */ "version": /**/ 1,'),
        ('"y"}\n', '"y",}, /* last */ // really\n'),
        ('["y"]', '["y",],'),
        ('["y"]', '"y"'),
        ('["W"]', '"w"'),
        ("  ", "\xa0\t"),
        ('"version": 1,', ""),
        *(('"version": 1', f'"version": {one}') for one in ("1.0", '"1"', '"1.0"', '"v1"')),
        *(("640", spelt) for spelt in ("640.0", '"640"', '"640.0"', '" 640 "', "6.4e2", '"6.4e2"')),
        *(("113", spelt) for spelt in ("113.0", '"113"', '"113.0"')),
        *(("to_layout", spelt) for spelt in ("TO_LAYOUT", "ToLayout", "to-layout", " To Layout ")),
        *(("float16", spelt) for spelt in ("FP16", "half", "Float16", "np.float16", "torch.float16")),
        *(("linear", spelt) for spelt in ("bilinear", "LINEAR", "INTER_LINEAR")),
        *(("rgb", spelt) for spelt in ("RGB", "rgb24")),
        ("NCHW", "nchw"),
    ],
)
def test_other_spellings_give_the_clean_pipeline(load, old, new):
    assert load(edited(old, new)) == EXPECTED


def test_a_messy_file_runs(engine, tmp_path):
    path = tmp_path / "my pipeline é.JSON"
    text = '{"inputs": {"x": {"layout": "hw",}}, // any\r\n "stages": [{"op": "Permute", "axes": ["w", "0"]},]}'
    path.write_text(text, "utf-16")
    x = noise((3, 5))
    assert_same(engine.run_sync(str(path), x)["output"], x.T)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fill": 113', '"fill": 113, "height": 3', "6:66: duplicate key 'height'; it is on line 6 too"),
        ('"version": 1,', '"version": 1, "outpu\\u0074s": 1,', "11:3: duplicate key 'outputs'; it is on line 2 too"),
        ('"version": 1', '"version": 3, "new": 1', "2:3: version: the pipeline is in a newer format (3) than"),
        ('"version": 1', '"version": true', "2:3: version: expected a whole number from 1 to 2, not true"),
        ('"fill"', '"fil"', "6:53: stage 0 (letterbox): fil: unknown field; did you mean 'fill'?"),
        ('"fill"', '"FILL"', "6:53: stage 0 (letterbox): FILL: unknown field; did you mean 'fill'?"),
        ('"filter"', '"interpolation"', "6:66: stage 0 (letterbox): interpolation: unknown field; did you mean 'filt"),
        ('"format"', '"fromat"', "4:20: input 'x': fromat: unknown field; did you mean 'format'?"),
        ('"outputs"', '"output"', "11:3: output: unknown field; did you mean 'outputs'?"),
        ('"flip"', '"flop"', "8:5: stage 2: unknown op 'flop'; did you mean 'flip'?"),
        ('"op": "flip", ', "", "8:5: stage 2: a stage needs an `op`"),
        (', "layout": "NCHW"', "", "7:5: stage 1 (to_layout): layout: this is required"),
        ('"height": 64', '"height": 6.5', "6:25: stage 0 (letterbox): height: expected a whole number, not 6.5"),
        ('"height": 64', '"height": NaN', "6:25: stage 0 (letterbox): height: expected a finite number, not nan"),
        ('"height": 64', '"height": ' + "9" * 9000, "6:25: stage 0 (letterbox): height: expected a finite number"),
        ('"height": 64', '"height": 70000', "6:25: stage 0 (letterbox): height: must be at most 65,536, not 70000"),
        ('"linear"', '"liner"', "6:66: stage 0 (letterbox): filter: expected 'nearest', 'linear', 'cubic', 'area', "),
        ('"float16"', '"float"', "9:20: stage 3 (cast): dtype: 'float' is not a dtype with a stated size"),
        ('"flip"', '"flip", "input": "y"', "8:5: stage 2 (flip): reads 'y', which does not come before it"),
        ('["y"]', '["yy"]', "11:3: outputs: no input or stage is named 'yy'; did you mean 'y'?"),
        ('["W"]', '["D"]', "8:5: stage 2 (flip): needs axis D, but uint8[1, 3, 64, 640] has layout NCHW"),
        ('"version": 1,', '"version": 1', "3:3: not valid JSON: expecting ',' delimiter"),
        ('["y"]', "['y']", "11:15: not valid JSON: text goes in plain double quotes"),
        ('["y"]', "None", "11:14: not valid JSON: write true, false and null in lower case"),
        ('["y"]', '["y]', "11:18: not valid JSON: a quote is never closed"),
        ('["y"]', "[,]", "11:15: not valid JSON: expecting value"),
        ('["y"]', '["y"] /* the end', "11:20: the comment is never closed"),
        ('["y"]\n}', '["y"]', "12:1: not valid JSON: the file ends too early"),
        ('["y"]', "[" * 100_000, "11:45: nested past the limit of 32 levels"),
        (CLEAN, "// nothing\n", "1:1: not valid JSON: the file is empty"),
        (CLEAN, "[]", " a pipeline is an object with `inputs` and `stages`, not a list"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_file_names_its_place_and_cause(load, old, new, message):
    with pytest.raises(PipelineError) as caught:
        load(edited(old, new))
    assert str(caught.value).startswith(f"p.json:{message}")


def test_each_wrong_field_of_a_stage_gets_a_line(load):
    with pytest.raises(PipelineError) as caught:
        load(edited('"height": 64, "width": 640', '"height": 0, "width": "wide"'))
    assert str(caught.value).splitlines() == [
        "p.json:6:25: stage 0 (letterbox): height: must be at least 1, not 0",
        "p.json:6:38: stage 0 (letterbox): width: expected a whole number, not 'wide'",
    ]


def test_what_is_no_pipeline_file(load, tmp_path):
    with pytest.raises(PipelineError, match=r"p.json:3:22: byte 0xE9 is not valid UTF-8.*save it as UTF-8"):
        load(CLEAN.encode("cp1252"))
    with pytest.raises(PipelineError, match="larger than the limit"):
        load(CLEAN + " " * limits.FILE_BYTES)
    for source, cause in [
        ("absent.json", "absent.json: cannot read the pipeline: No such file"),
        (tmp_path, "it is a folder"),
        ("a\0b", "cannot read the pipeline"),
        (CLEAN, "got JSON text"),
        (3, "not int"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(PipelineError, match=cause):
            Pipeline.load(source)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_are_read_but_not_without_end(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[CLEAN.encode()])
    writer.start()
    assert Pipeline.load(tmp_path / "pipe") == EXPECTED
    writer.join()
    with pytest.raises(PipelineError, match="larger than the limit"):
        Pipeline.load("/dev/zero")


def test_presets_by_name():
    assert Pipeline.preset("Camera-NV12") is Pipeline.preset("camera_nv12")
    with pytest.raises(PipelineError, match="did you mean 'imagenet'"):
        Pipeline.preset("imagnet")
    with pytest.raises(PipelineError, match="no preset is named"):
        Pipeline.preset("../pipelines/imagenet")


@pytest.mark.parametrize("op", ["kernel", " KERNEL", "Ker_nel"])
def test_kernels_in_data_are_refused_unless_allowed(load, engine, op):
    data = {**KERNEL, "stages": [{**KERNEL["stages"][0], "op": op}]}
    for attempt in (Pipeline.load, lambda _: load(json.dumps(data)), lambda _: engine.run_sync(data, np.zeros(1))):
        with pytest.raises(PipelineError, match=r"stage 0: a kernel stage .* allow_kernels=True"):
            attempt(data)
    for attempt in (
        Pipeline.model_validate,
        lambda _: Pipeline(**data),
        lambda _: Pipeline.model_validate_json(json.dumps(data)),
        lambda _: EXPECTED.model_copy(update={"stages": data["stages"]}),
    ):
        with pytest.raises(pydantic.ValidationError, match="allow_kernels=True"):
            attempt(data)
    made = Pipeline(inputs={"x": {}}, stages=[s.Kernel(source="kernel void f() {}", function="f")])
    assert load(json.dumps(data), allow_kernels=True) == made == pickle.loads(pickle.dumps(made))


AWKWARD = [
    *(s.Pad(axes={0: (1, 2), "W": (0, 1)}, fill=fill) for fill in (np.inf, -np.inf, np.nan, -0.0, 0.1, 5e-324, 1e300)),
    *(s.Pad(axes={-1: (1, 1)}, fill=fill) for fill in (2**63 - 1, -(2**63) + 1, 2**64 - 1, [np.inf, 2**53 + 1, -0.0])),
    s.Slice(axes={1: (None, 2**63 - 1), "H": (-1, None, -1)}),
    s.Normalize(scale=1 / 255, mean=np.float32([0.1, 0.2, 0.3]), std=[2]),
    s.Rearrange(pattern="n c (h é) w -> n c h (é w)", sizes={"é": 2}, name='a "b"\n', materialize=True),
    s.Quantize(scale=0.5, zero_point=-128, dtype=np.int8),
    s.Kernel(source="a\r\n\t// b", function="f", scalars=[1, 1.0, "n", {"dtype": "int64", "value": 2**62 + 1}]),
    s.Kernel(source="", function="f", scalars=[np.inf], output={"dtype": "fp16", "shape": ["n", None, 1, 1]}),
]


@pytest.mark.parametrize("stage", AWKWARD, ids=lambda stage: stage.op)
def test_saving_loses_nothing(tmp_path, stage):
    spec = clflow.Input(layout="NCHW", shape=["n", 3, None, 4])
    before = Pipeline(**{"$schema": "pipeline.schema.json"}, name="é", inputs={"x": spec}, stages=[stage])
    before.save(tmp_path / "p.json")
    json.loads((tmp_path / "p.json").read_bytes(), parse_constant=pytest.fail)
    trusted = {"context": {"allow_kernels": True}}
    for after in (
        Pipeline.load(tmp_path / "p.json", allow_kernels=True),
        Pipeline.model_validate(before.model_dump(), **trusted),
        Pipeline.model_validate(before.model_dump(mode="json"), **trusted),
        Pipeline.model_validate_json(before.model_dump_json(), **trusted),
        pickle.loads(pickle.dumps(before)),
        copy.deepcopy(before),
    ):
        assert repr(after) == repr(before)
        assert after == before and hash(after) == hash(before) and cache_key(after) == cache_key(before)


def test_pipelines_that_differ_have_different_keys():
    pipelines = [Pipeline(inputs={"x": {}}, stages=[stage]) for stage in AWKWARD]
    pipelines.append(Pipeline(inputs={"x": {}}, stages=[s.Pad(axes={0: (1, 2), "W": (0, 1)})]))
    assert len(set(pipelines)) == len(set(map(cache_key, pipelines))) == len(pipelines)


def test_a_saved_file_is_short():
    assert EXPECTED.to_json() == edited(', "filter": "linear"', "").replace('"version": 1', '"version": 2').replace(
        '"format": "rgb", "dtype": "uint8", "shape": ["h", 640, 3]',
        '"dtype": "uint8", "shape": ["h", 640, 3], "format": "rgb"',
    )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    (tmp_path / "p.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        EXPECTED.save(tmp_path / "p.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("p.json", "old")]


def test_a_failed_save_names_the_file(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        EXPECTED.save(tmp_path / "absent" / "p.json")
    assert caught.value.filename == str(tmp_path / "absent" / "p.json")


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    EXPECTED.save(tmp_path / "link.json")
    assert Pipeline.load(tmp_path / "real.json") == EXPECTED
    assert (tmp_path / "link.json").is_symlink() and (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_a_pipeline_cannot_go_stale():
    data = {"inputs": {"x": {}}, "stages": [{"op": "pad", "axes": {0: [1, 1]}}, {"op": "rearrange", "pattern": "a->a"}]}
    pipeline = Pipeline.load(data)
    key = cache_key(pipeline)
    data["stages"][0]["axes"][0][0] = 5
    for each in (pipeline, pickle.loads(pickle.dumps(pipeline))):
        for entries in (each.inputs, each.stages[0].axes, each.stages[1].sizes):
            with pytest.raises(TypeError, match="cannot be changed"):
                entries[0] = (2, 2)
        assert each.stages[0].axes == {0: (1, 1)}
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        pipeline.outputs = ("x",)
    assert cache_key(pipeline.model_copy(update={"stages": [s.Transpose()]})) != key
    with pytest.raises(pydantic.ValidationError):
        pipeline.stages[0].model_copy(update={"axes": {0: (-5, 0)}})


def test_the_shipped_schema_is_current():
    shipped = json.loads((ROOT / "pipelines" / "pipeline.schema.json").read_text(encoding="utf-8"))
    assert shipped == Pipeline.json_schema(), "run python -m docs.generate"


def test_the_schema_takes_clean_files_and_refuses_wrong_ones():
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.Draft202012Validator.check_schema(Pipeline.json_schema())
    validator = jsonschema.Draft202012Validator(Pipeline.json_schema())
    texts = [(resources.folder("pipelines") / f"{name}.json").read_bytes() for name in resources.preset_names()]
    texts += [Pipeline(inputs={"x": {}}, stages=[stage]).to_json() for stage in AWKWARD]
    for text in [*texts, CLEAN, edited('["y"]', '"y"')]:
        validator.validate(json.loads(text))
    for old, new in [
        ('"fill"', '"fil"'),
        ('"flip"', '"flop"'),
        ('"op": "flip", ', ""),
        ("64,", "0,"),
        (": 1,", ": 3,"),
    ]:
        assert not validator.is_valid(json.loads(edited(old, new)))
    for iou in (-0.5, 0.5, 1.5):
        assert validator.is_valid({"inputs": {"x": {}}, "stages": [{"op": "nms", "iou": iou}]}) == (iou == 0.5)
