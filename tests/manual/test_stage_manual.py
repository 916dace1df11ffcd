"""docs/stages.md says what the models do."""

import pytest

from clflow import Pipeline, resources
from docs.generate import stages_page
from docs.stage_examples import EXAMPLES, pipeline_of
from tests.support.common import ROOT, assert_same


def test_the_page_is_current():
    assert (ROOT / "docs" / "stages.md").read_text(encoding="utf-8") == stages_page(), "run python -m docs.generate"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stage["op"])
def test_an_example_gives_the_result_shown(engine, example):
    pipeline = Pipeline.load(pipeline_of(example), allow_kernels=True)
    options = {} if example.seed is None else {"seed": example.seed}
    result = engine.run_sync(pipeline, {name: data for name, (_, data) in example.inputs.items()}, **options)
    assert_same(result["output"], example.result)


def test_the_presets_table_lists_every_input_and_output():
    rows = (ROOT / "docs" / "pipeline-files.md").read_text(encoding="utf-8").splitlines()
    for name in resources.preset_names():
        (row,) = (row for row in rows if row.startswith(f"| `{name}` |"))
        preset = Pipeline.preset(name)
        for tensor in [*preset.inputs, *(preset.outputs or [preset.stages[-1].name])]:
            assert f"`{tensor}`" in row
