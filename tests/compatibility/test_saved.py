"""Pipelines that earlier releases wrote open whole, and give what they gave."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pydantic
import pytest

import clflow
from clflow.pipeline import upgrades
from tests.support.common import assert_same

from .surface import holds

HERE = Path(__file__).parent
VALUES = {
    f"{path.parts[-3]}/{name}": values
    for path in sorted(HERE.glob("*/saved/values.json"))
    for name, values in json.loads(path.read_text(encoding="utf-8")).items()
}
each_pipeline = pytest.mark.parametrize("name", [name for name in VALUES if name != "48ebd2a/spellings"])
# These divide by numbers that are no power of two, which a device may round in its own way.
ROUNDED = {f"3181290/{name}" for name in ("clip", "detr", "qwen_video", "torchvision")}
each_form = pytest.mark.parametrize("form", ["json", "pickle"])


def opened(name, form):
    path = HERE / f"{name.replace('/', '/saved/')}.{form}"
    return pickle.loads(path.read_bytes()) if form == "pickle" else clflow.Pipeline.load(path, allow_kernels=True)


def recorded(name, side):
    release, name = name.split("/")
    with np.load(HERE / release / "saved" / "arrays.npz") as arrays:
        return {key.split(".")[2]: arrays[key] for key in arrays if key.startswith(f"{name}.{side}.")}


def as_upgraded(values):
    """Version 1's arithmetic for `fit` now has a name, and a letterbox's default grey is no longer a number."""

    def changes(stage):
        if stage["op"] == "letterbox" and stage["fill"] == 114:
            return {"fill": None}
        return {"size_rule": "detr"} if stage.get("fit") is True else {}

    return values | {"stages": [stage | changes(stage) for stage in values["stages"]]}


def absent_fields(value):
    """Unpickling skips validation, so a field that was added since gets no default unless the model sees to it."""
    if isinstance(value, pydantic.BaseModel):
        for field in type(value).model_fields:
            if hasattr(value, field):
                yield from absent_fields(getattr(value, field))
            else:
                yield f"{type(value).__name__}.{field}"
    elif isinstance(value, dict | tuple | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from absent_fields(each)


@each_pipeline
@each_form
def test_it_opens_whole(name, form):
    pipeline = opened(name, form)
    assert list(absent_fields(pipeline)) == []
    now = json.loads(pipeline.model_dump_json(warnings="error"))
    assert [key for key, old in as_upgraded(VALUES[name]).items() if not holds(now[key], old)] == []


@each_pipeline
def test_the_pickle_equals_the_file(name):
    pickled, loaded = opened(name, "pickle"), opened(name, "json")
    assert pickled == loaded
    assert hash(pickled) == hash(loaded)


@each_pipeline
@each_form
def test_it_can_be_saved_pickled_and_copied(name, form, tmp_path):
    pipeline, twin = opened(name, form), opened(name, "json")
    pipeline.save(tmp_path / "again.json")
    assert clflow.Pipeline.load(tmp_path / "again.json", allow_kernels=True) == twin
    assert pickle.loads(pickle.dumps(pipeline)) == twin
    assert copy.copy(pipeline) == copy.deepcopy(pipeline) == pipeline.model_copy() == twin
    assert [stage.model_copy() for stage in pipeline.stages] == list(twin.stages)
    renamed = pipeline.model_copy(update={"name": "renamed"})
    assert (renamed.name, renamed.inputs, renamed.stages) == ("renamed", twin.inputs, twin.stages)


@pytest.mark.pocl
@each_pipeline
@each_form
def test_it_gives_the_recorded_bytes(name, form, engine):
    result, expected = engine.run_sync(opened(name, form), recorded(name, "in")), recorded(name, "out")
    if name == "3181290/defaults":
        # The one fault that is mended in stored pipelines too: its padding had not gone through its `normalize`.
        expected["output"][expected["output"] == 114] = 114 / 256
    assert list(result) == list(expected)
    for key, old in expected.items():
        if name in ROUNDED and old.dtype.kind == "f":
            np.testing.assert_allclose(result[key], old, rtol=0, atol=1e-6, err_msg=key, strict=True)
        else:
            assert_same(result[key], old, key)


def test_a_file_with_comments_and_other_spellings():
    assert opened("48ebd2a/spellings", "json") == opened("48ebd2a/spellings", "pickle")


def test_a_field_that_a_pickle_lacks_is_noticed():
    old = pydantic.create_model("Old", added=(int, 0))()
    del vars(old)["added"]
    assert list(absent_fields({"stages": (old,)})) == ["Old.added"]


@pytest.mark.parametrize("module", ["layout", "gone"])
def test_a_pickle_finds_a_stage_that_has_left_its_module(module):
    stage = clflow.stages.Cast(dtype="int8")
    stored = pickle.dumps(stage, 0).replace(type(stage).__module__.encode(), f"clflow.stages.{module}".encode())
    upgrades.forward_stage_modules([module])
    assert pickle.loads(stored) == stage
    with pytest.raises(AttributeError, match="Chast"):
        pickle.loads(stored.replace(b"Cast", b"Chast"))


@pytest.mark.parametrize("spec", [{"layout": "HW", "dtype": "uint16"}, {"format": "gray", "dtype": "uint16"}])
def test_an_old_letterbox_keeps_its_fill_where_it_was_given_or_would_be_refused(spec):
    box = {"op": "letterbox", "height": 8, "width": 8}
    stages = [box | {"input": "depth"}, box | {"input": "photo"}, box | {"fill": 114}]
    old = clflow.Pipeline.load({"version": 1, "inputs": {"depth": spec, "photo": {"format": "rgb"}}, "stages": stages})
    assert [stage.fill for stage in old.stages] == [114, None, 114]
