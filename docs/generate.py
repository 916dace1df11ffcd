"""Writes docs/stages.md and pipelines/pipeline.schema.json from the models: `python -m docs.generate`."""

import inspect
import json
from pathlib import Path

from clflow import Pipeline
from clflow.pipeline.error_messages import OPS
from clflow.stages import Stage
from docs import chance_examples
from docs.class_table import with_class_table
from docs.stage_examples import EXAMPLES, pipeline_of

ROOT = Path(__file__).resolve().parent.parent

_HEAD = """\
# Stages

<!-- Written by `python -m docs.generate`. Edit the models or docs/stage_examples.py, not this page. -->

A stage is an object with an `op` in a [pipeline file](pipeline-files.md), or the class of that name in
`clflow.stages`. The ops are {index}.

## Rules for every stage

{common}

- Stages find N, C, H and W by the layout's letters, so each works in any layout. An axis is a letter or an index.
- Pairs are [height, width].
- Stages that only move data take any numpy dtype of 1, 2, 4 or 8 bytes and keep every bit. The exception is a
  NaN's payload, which an image may lose.
- Any stage can read an image. Only `to_image`, `blit` and `kernel` give one.
- A blocked tensor has the four axes N, C, H, W. But `reshape`, `rearrange`, `transpose`, and a `permute` of five
  axes, work on the five-axis array that stores it.
- A YUV input must go through `convert_color` first.
- Each stage rounds to its own dtype, so fusion never changes a result.

## Image packings

An image has four lanes to a pixel. These are the packings that the OpenCL back ends of MNN and MACE use. Lanes
past the end of an axis are zero. `/` divides and rounds down, and `%` is the remainder.

| `packing` | Axes | Width | Height | x | y | Lane |
|---|---|---|---|---|---|---|
| `activation` | N, C, H, W | ⌈C/4⌉·W | N·H | (c/4)·W + w | n·H + h | c % 4 |
| `conv_filter` | O, I, H, W | I | ⌈O/4⌉·H·W | i | ((o/4)·H + h)·W + w | o % 4 |
| `depthwise_filter` | M, I, H, W | H·W·M | ⌈I/4⌉ | (h·W + w)·M + m | i/4 | i % 4 |
| `argument` | one, of length L | ⌈L/4⌉ | 1 | l/4 | 0 | l % 4 |

The axes may come in any order, and `activation` takes a missing N or C as 1.
"""

_NOTES = {
    **chance_examples.NOTES,
    "permute": """\
Arm Compute Library numbers axes from the fastest, where numpy and clflow start from the slowest. Its kernels
translate as follows.

| Arm Compute Library | `axes` | For example |
|---|---|---|
| `permute_201` | [0, 2, 3, 1] | NCHW to NHWC |
| `permute_120` | [0, 3, 1, 2] | NHWC to NCHW |
| `permute_3201` | [2, 3, 1, 0] | OIHW to HWIO |""",
    "resize": "[Exactness](exactness.md) says how closely each filter matches its library, and\n"
    "[Importers](importers.md#size-rules) what each `size_rule` does.",
    "map": """\
The text has Python's syntax. It is parsed, and never evaluated or put in a kernel's source.

| Kind | What there is |
|---|---|
| operators | `+ - * / // % **`, `< <= == != >= >`, and `& ^ ~ << >>` with the bar for "or" |
| functions | `abs`, `min`, `max`, `clip`, `where`, `round`, `floor`, `ceil`, `sqrt`, `exp`, `log`, `tanh`, `sigmoid` |
| casts | a dtype's name, as in `int16(x) - background` |

- Dtypes are numpy's, so a difference of two uint8 tensors wraps round. But what numpy would widen to float64 becomes
  float32, unless an operand has 64 bits.
- An input may be a plain Python number, and a new value costs no build. Like a number in the text, it takes the dtype
  of what it meets, and is refused if that cannot hold it; so does any int64 or float64 input that has no axes.
  One that is on a device is not checked.
- A cast to an integer drops the fraction, unlike the `cast` stage; use `round` first. A float outside the range
  saturates, and NaN becomes 0.
- Tensors that have layouts are matched by their letters, and the result has all of those: an HW mask suits an HWC
  picture, and `H` with `W` gives `HW`. Others are matched from the last axis.
- The result's geometry is that of the first tensor with the full height and width. Asking for it is an error if
  another was moved otherwise, as in `where(f, flipped, x)`. Outside a `where`, a further input that is used as it is
  does not count.
- `exp`, `log`, `tanh`, `sigmoid` and `**` on floats are the device's own, and within 4 ulp on those tested.
  The rest is exact, but for which of 0.0 and -0.0 `min` and `max` give.""",
    "reduce": "Floats are summed in order up to 63 elements, and in a fixed tree beyond. That gives the same bits\n"
    "on every device, but not always numpy's last ones.",
    "cast": "`bfloat16`, `float8_e4m3fn` and `float8_e5m2` are the dtypes of ml_dtypes, from the extra `floats`.\n"
    "`float8_e4m3fn` has no infinity, so too large a value becomes NaN; `quantize` saturates instead.",
    **dict.fromkeys(("blur", "morphology", "convolve", "equalize", "nms"), "[Filters](filters.md) says more."),
    "convert_color": "[Cameras](cameras.md) describes the formats.",
}


def _choices(schema):
    return schema.get("enum") or [value for option in schema.get("anyOf", ()) for value in option.get("enum", ())]


def _table(schema, names):
    rows = ["| Field | Default | Meaning |", "|---|---|---|"]
    for name in names:
        field = schema["properties"][name]
        default = field.get("default")
        default = default[0] if isinstance(default, list) and len(default) == 1 else default
        shown = (
            "required" if name in schema.get("required", ()) else "" if default is None else f"`{json.dumps(default)}`"
        )
        choices = [] if name == "fill" else _choices(field)
        choices = [] if all(f"`{each}`" in field["description"] for each in choices) else choices
        meaning = field["description"] + (f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else "")
        rows.append(f"| `{name}` | {shown} | {meaning} |")
    return "\n".join(rows)


def _example(example):
    pipeline = pipeline_of(example)
    language, note = (
        ("jsonc", "// Load with allow_kernels=True.\n") if example.stage["op"] == "kernel" else ("json", "")
    )
    text = f'{note}{{"inputs": {json.dumps(pipeline["inputs"])},\n "stages": {json.dumps(pipeline["stages"])}}}'
    arrays = {name: data for name, (_, data) in example.inputs.items()} | {"output": example.result}
    lines = [f"{name:<6}  {array.dtype!s:<7}  {array.tolist()}" for name, array in arrays.items()]
    lines += [f"seed    {example.seed}"] * (example.seed is not None)
    return "\n".join([f"```{language}", text, "```", "", "```text", *lines, "```"])


def stages_page():
    definitions = Pipeline.json_schema()["$defs"]
    examples = {example.stage["op"]: example for example in EXAMPLES}
    common = _table(Stage.model_json_schema(), [name for name in Stage.model_fields if name != "op"])
    parts = [_HEAD.format(index=", ".join(f"[`{op}`](#{op})" for op in OPS), common=common).rstrip()]
    for op, model in OPS.items():
        own = [name for name in model.model_fields if name not in Stage.model_fields]
        parts += [f"## {op}", f"`{model.__name__}`. {inspect.getdoc(model)}"]
        parts += filter(None, [own and _table(definitions[model.__name__], own), _NOTES.get(op)])
        parts.append(_example(examples[op]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "stages.md").write_text(stages_page(), encoding="utf-8")
    importers = ROOT / "docs" / "importers.md"
    importers.write_text(with_class_table(importers.read_text(encoding="utf-8")), encoding="utf-8")
    schema = json.dumps(Pipeline.json_schema(), indent=2) + "\n"
    (ROOT / "pipelines" / "pipeline.schema.json").write_text(schema, encoding="utf-8")
