"""The names, options, fields and flags that the manual of 3181290 shows are all still there."""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

import pydantic
import pytest

import clflow

from . import surface

RECORD = json.loads((Path(__file__).parent / "3181290" / "surface.json").read_text(encoding="utf-8"))
# What has changed on purpose. CHANGELOG.md has the upgrade step of each.
CHANGED = {
    "clflow stream: --upright: default was False, and is True",
    "clflow.stages.Letterbox: fill: default was 114, and is None",
    "clflow.sources.video: upright: default was False, and is True",
    "clflow.sources.as_frame: upright: default was False, and is True",
}


def broken(section, describe):
    found = (f"{path}: {each}" for path, old in RECORD[section].items() for each in surface.breaks(old, describe(path)))
    return [problem for problem in found if problem not in CHANGED]


def test_names():
    places = [path.rpartition(".") for path in RECORD["names"]]
    assert [f"{owner}.{name}" for owner, _, name in places if not hasattr(resolve_name(owner), name)] == []


def test_arguments():
    assert broken("arguments", lambda path: surface.arguments(resolve_name(path))) == []


def test_what_was_awaited_still_is():
    assert [path for path in RECORD["awaited"] if not inspect.iscoroutinefunction(resolve_name(path))] == []


def test_fields():
    assert broken("fields", lambda path: surface.fields(resolve_name(path))) == []


def test_commands():
    now = surface.commands()
    assert set(RECORD["commands"]) - set(now) == set()
    assert broken("commands", now.get) == []


@pytest.mark.parametrize("name", RECORD["presets"])
def test_a_preset_takes_and_gives_the_same(name):
    old = RECORD["presets"][name]
    inferred = clflow.Pipeline.preset(name).infer({key: tuple(shape) for key, shape in old["inputs"].items()})
    now = {
        key: [str(each.dtype), list(each.shape), each.layout, each.image, list(each.logical_shape)]
        for key, each in inferred.items()
    }
    assert now == old["outputs"]


@pytest.mark.parametrize(
    ("load", "problems"),
    [
        (lambda source, *, allow_kernels=False: 0, []),
        (lambda source, allow_kernels=False, strict=False: 0, []),
        (lambda source: 0, ["allow_kernels is gone"]),
        (lambda source, *, allow_kernels=True: 0, ["allow_kernels: default was False, and is True"]),
        (lambda source, *, allow_kernels: 0, ["allow_kernels: default was False, and is 'nothing'"]),
    ],
    ids=["same", "added", "removed", "default", "required"],
)
def test_a_changed_argument_is_noticed(load, problems):
    assert surface.breaks(RECORD["arguments"]["clflow.Pipeline.load"], surface.arguments(load)) == problems


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        ({"extra": (int, 0)}, False),
        ({"rounding": (Literal["even", "floor", "ceil"], "even")}, False),
        ({"rounding": (Literal["even", "floor"], ...)}, True),
        ({"rounding": (Literal["even"], "even")}, True),
        ({"rounding": (Literal["even", "floor"], "floor")}, True),
    ],
    ids=["added", "new choice", "required", "lost choice", "default"],
)
def test_a_changed_field_is_noticed(change, noticed):
    changed = pydantic.create_model("Changed", __base__=clflow.stages.CenterCrop, **change)
    assert bool(surface.breaks(RECORD["fields"]["clflow.stages.CenterCrop"], surface.fields(changed))) == noticed
