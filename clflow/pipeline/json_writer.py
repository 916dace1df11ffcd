"""Writes models as JSON that people can read and edit, and describes that JSON as a schema."""

from __future__ import annotations

import json
import math
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from clflow.fields import Model, stock_class

_ALWAYS_WRITTEN = ("op", "version")


def _compact(value: Any, dumped: Any) -> Any:
    """`dumped`, less the fields that `value` has at their defaults."""
    if isinstance(value, Model):
        kept = {}
        for name, field in stock_class(value).model_fields.items():
            own, key = getattr(value, name), field.alias or name
            # == would take -0.0 for a default of 0.
            if name in _ALWAYS_WRITTEN or repr(own) != repr(field.get_default(call_default_factory=True)):
                kept[key] = _compact(own, dumped[key])
        return kept
    if isinstance(dumped, dict):
        return {key: _compact(value[key], dumped[key]) for key in dumped}
    if isinstance(dumped, tuple | list):
        return [_compact(*pair) for pair in zip(value, dumped)]
    if isinstance(dumped, float) and not math.isfinite(dumped):
        # Strict JSON has no such numbers, so they go as "Infinity", "-Infinity" and "NaN".
        return json.dumps(dumped)
    return dumped


def _line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def to_json(model: BaseModel) -> str:
    """One line for each field at the top, for each stage, and for each of several inputs."""
    fields = []
    for key, value in _compact(model, model.model_dump()).items():
        text = _line(value)
        if key == "stages":
            named_last = ({name: stage[name] for name in sorted(stage, key="name".__eq__)} for stage in value)
            text = "[\n    " + ",\n    ".join(map(_line, named_last)) + "\n  ]"
        elif key == "inputs" and len(value) > 1:
            text = "{\n    " + ",\n    ".join(f"{_line(name)}: {_line(value[name])}" for name in value) + "\n  }"
        fields.append(f"  {_line(key)}: {text}")
    return "{\n" + ",\n".join(fields) + "\n}\n"


_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        # Pydantic writes a bound that follows a validator under its own name, which no other tool knows.
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}


def json_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_Generator)
    for definition in schema["$defs"].values():
        # Python code may leave `op` out, as the class implies it. A file may not.
        if "op" in definition["properties"]:
            del definition["properties"]["op"]["default"]
            definition["required"] = ["op", *definition.get("required", [])]
    return {"$schema": _Generator.schema_dialect, **schema}
