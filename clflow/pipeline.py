"""The pipeline model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from clflow import limits, resources
from clflow.errors import InputError, PipelineError
from clflow.fields import Model, Name, Names, word
from clflow.graph import Graph, Wiring, build_graph, suggestion, wire
from clflow.inputs import Input, image_type
from clflow.signature import Signature
from clflow.stages import AnyStage, CropResize, Kernel
from clflow.tensor import Shape


def _read_stage(given: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if isinstance(given, Mapping) and "op" in given:
        given = {**given, "op": word(given["op"])}
    stage = handler(given)
    if isinstance(stage, Kernel) and stage is not given and not (info.context or {}).get("allow_kernels"):
        raise ValueError(
            "a kernel stage runs its own code on the device; if you trust it, "
            "load it with allow_kernels=True or --allow-kernels"
        )
    return stage


class Pipeline(Model):
    """A graph of stages, from named inputs to named outputs. It cannot be changed once made."""

    # Slots are not copied, compared or pickled, so what is cached in them cannot go stale.
    __slots__ = ("_boxes", "_key")

    schema_: str | None = Field(None, alias="$schema", description="For editors; clflow does not read it.")
    version: Literal[1] = Field(1, description="The version of the file format.")
    name: Name | None = Field(None, description="A name for people.")
    description: str | None = Field(None, description="What the pipeline is for.")
    inputs: dict[Name, Input] = Field(min_length=1, max_length=limits.INPUTS, description="What it takes, by name.")
    stages: tuple[Annotated[AnyStage, Field(discriminator="op"), WrapValidator(_read_stage)], ...] = Field(
        min_length=1,
        max_length=limits.STAGES,
        description="Each reads the one before, unless it names an `input`.",
    )
    outputs: Names | None = Field(None, description="By default the last stage, called `output` if it has no name.")

    @model_validator(mode="after")
    def _check_wiring(self) -> Self:
        wiring(self)
        return self

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any], *, allow_kernels: bool = False) -> Pipeline:
        """Read a pipeline from a JSON file, or from a dict. Raises PipelineError."""
        data = source if isinstance(source, Mapping) else json.loads(Path(source).read_text())
        try:
            return cls.model_validate(data, context={"allow_kernels": allow_kernels})
        except ValidationError as error:
            raise PipelineError(str(error)) from None

    @classmethod
    def preset(cls, name: str) -> Pipeline:
        """One of the pipelines that ship with clflow."""
        return _preset(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the pipeline as JSON."""
        Path(path).write_text(self.model_dump_json(by_alias=True, indent=2))


_presets: dict[str, Pipeline] = {}


def _preset(name: str) -> Pipeline:
    if name in _presets:
        return _presets[name]
    known = resources.preset_names()
    if name not in known:
        raise PipelineError(
            f"no preset is named {name!r}{suggestion(name, known) or '.'} The presets are {', '.join(known)}"
        )
    return _presets.setdefault(name, Pipeline.load(resources.folder("pipelines") / f"{name}.json"))


PipelineLike = Pipeline | Mapping[str, Any] | str | os.PathLike[str]


def as_pipeline(given: PipelineLike, *, allow_kernels: bool = False) -> Pipeline:
    """A pipeline from any form that users may pass. A string with no suffix and no separator is a preset."""
    if isinstance(given, Pipeline):
        return given
    if isinstance(given, str) and not set(given) & set("./\\"):
        return _preset(given)
    if not isinstance(given, Mapping | str | os.PathLike):
        raise PipelineError(f"expected a Pipeline, a dict, a path or a preset's name, not {type(given).__name__}")
    return Pipeline.load(given, allow_kernels=allow_kernels)


def at_hand(given: PipelineLike) -> Pipeline | None:
    """The pipeline, if getting it takes no reading or checking."""
    return given if isinstance(given, Pipeline) else _presets.get(given) if isinstance(given, str) else None


def wiring(pipeline: Pipeline) -> Wiring:
    return wire(pipeline.inputs, pipeline.stages, pipeline.outputs)


def graph_for(pipeline: Pipeline, signatures: Mapping[str, Signature]) -> Graph:
    return build_graph(pipeline.inputs, pipeline.stages, wiring(pipeline), signatures)


def declared_shape(name: str, spec: Input) -> Shape:
    """The shape of the array that an input takes, if its description settles that."""
    shape = tuple(size for size in spec.shape or () if isinstance(size, int))
    if spec.shape is None or len(shape) != len(spec.shape):
        raise InputError(f"input {name!r}: its sizes are not all declared, so give a shape or an example")
    return image_type(spec, np.dtype(spec.dtype or spec.default_dtype()), shape).stored_shape if spec.image else shape


def cache_key(pipeline: Pipeline) -> str:
    """Canonical JSON, worked out once per pipeline rather than once per frame."""
    try:
        return cast(str, object.__getattribute__(pipeline, "_key"))
    except AttributeError:
        object.__setattr__(pipeline, "_key", pipeline.model_dump_json(include={"inputs", "stages", "outputs"}))
        return cache_key(pipeline)


def box_inputs(pipeline: Pipeline) -> frozenset[str]:
    """The inputs that hold boxes, whose values the host needs."""
    try:
        return cast("frozenset[str]", object.__getattribute__(pipeline, "_boxes"))
    except AttributeError:
        boxes = frozenset(stage.boxes for stage in pipeline.stages if isinstance(stage, CropResize))
        object.__setattr__(pipeline, "_boxes", boxes)
        return boxes
