"""The pipeline model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from clflow import inference, jsontext, limits, problems, resources, writing
from clflow.atomic import replacing
from clflow.checking import check_graph
from clflow.errors import MismatchError, PipelineError
from clflow.fields import Frozen, Model, Name, Names, word
from clflow.graph import Graph, Wiring, build_graph, suggestion, wire
from clflow.inference import OutputType
from clflow.inference import declared_shape as declared_shape
from clflow.inputs import Input
from clflow.signature import Signature
from clflow.stages import AnyStage, CropResize, Stage

VERSION = 1
# How many stages `load` and `check` may try, which bounds their time.
_LOAD_BUDGET = 1000
_CHECK_BUDGET = 10 * limits.STAGES
_OPS_RUN_TOGETHER = {op.replace("_", ""): op for op in problems.OPS}


def _read_version(given: Any) -> int:
    if isinstance(given, str) and (parts := re.fullmatch(r"\s*v?([0-9]{1,9}(\.[0-9]{1,9})?)(\.0)?\s*", given)):
        given = float(parts[1])
    if isinstance(given, bool) or not isinstance(given, int | float | np.integer) or not given >= VERSION:
        raise ValueError(f"expected {VERSION}, not {problems.shown(given)}")
    if given > VERSION:
        raise ValueError(
            f"the pipeline is in a newer format ({problems.shown(given).removesuffix('.0')}) than this clflow "
            f"reads ({VERSION}); upgrade clflow"
        )
    return VERSION


def _read_stage(given: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if isinstance(given, Stage):
        return handler(given)
    if not isinstance(given, Mapping):
        raise ValueError(f'a stage is an object such as {{"op": "transpose"}}, not {problems.shown(given)}')
    op = word(given.get("op"))
    op = _OPS_RUN_TOGETHER.get(op.replace("_", "")) if isinstance(op, str) else None
    if op is None:
        raise ValueError(problems.unknown_op(given))
    if op == "kernel" and not (isinstance(info.context, Mapping) and info.context.get("allow_kernels") is True):
        raise ValueError(
            "a kernel stage runs its own code on the device; if you trust it, "
            "load it with allow_kernels=True or --allow-kernels"
        )
    return handler({**given, "op": op})


class Pipeline(Model):
    """A graph of stages, from named inputs to named outputs. It cannot be changed once made."""

    # Slots are not copied, compared or pickled, so what is cached in them cannot go stale.
    __slots__ = ("_boxes", "_key")

    schema_: str | None = Field(
        None, alias="$schema", max_length=limits.TEXT_LENGTH, description="For editors; clflow does not read it."
    )
    version: Annotated[Literal[1], BeforeValidator(_read_version)] = Field(
        1, description="The version of the file format."
    )
    name: str | None = Field(None, max_length=limits.NAME_LENGTH, description="A name for people.")
    description: str | None = Field(None, max_length=limits.TEXT_LENGTH, description="What the pipeline is for.")
    inputs: Annotated[dict[Name, Input], Field(min_length=1, max_length=limits.INPUTS), Frozen] = Field(
        description="What it takes, by name."
    )
    stages: tuple[Annotated[AnyStage, Field(discriminator="op"), WrapValidator(_read_stage)], ...] = Field(
        min_length=1,
        max_length=limits.STAGES,
        fail_fast=True,
        description="Each reads the one before, unless it names an `input`.",
    )
    outputs: Names | None = Field(None, description="By default the last stage, called `output` if it has no name.")

    @model_validator(mode="before")
    @classmethod
    def _check_bulk(cls, given: Any) -> Any:
        """Pydantic keeps an error for every wrong value, so a small file could otherwise take gigabytes."""
        values = [given]
        for value in values:
            if isinstance(value, Mapping) and len(value) > limits.OBJECT_ENTRIES:
                raise ValueError(f"an object has {len(value):,} entries; the limit is {limits.OBJECT_ENTRIES:,}")
            if isinstance(value, Mapping | list | tuple):
                if len(values) + len(value) > limits.VALUES:
                    raise ValueError(f"the pipeline holds more values than the limit of {limits.VALUES:,}")
                values.extend(value.values() if isinstance(value, Mapping) else value)
        return given

    @model_validator(mode="after")
    def _check_wiring(self) -> Self:
        wiring(self)
        return self

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any], *, allow_kernels: bool = False) -> Pipeline:
        """Read a pipeline from a JSON file, or from a dict.

        Raises PipelineError, with the place and the cause, if it is wrong or no data could pass through it.
        `kernel` stages are refused without `allow_kernels`, as they run the file's own code.
        """
        return _load(source, allow_kernels, _LOAD_BUDGET)

    @classmethod
    def preset(cls, name: str) -> Pipeline:
        """One of the pipelines that ship with clflow."""
        return _preset(name)

    @classmethod
    def from_huggingface(cls, folder_or_config: str | os.PathLike[str] | Mapping[str, Any]) -> Pipeline:
        """The pipeline of a Hugging Face image processor, from a model's folder or its preprocessor config."""
        from clflow.huggingface import import_processor

        return import_processor(folder_or_config)

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """The JSON Schema of a pipeline file as `save` writes it. `load` takes other spellings too."""
        return writing.json_schema(cls)

    def to_json(self) -> str:
        """The text that `save` writes: one stage a line, with defaults left out."""
        return writing.to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the pipeline as JSON. If that fails, with an OSError, a file already there stays whole."""
        text = self.to_json().encode()
        with replacing(os.path.expanduser(path)) as file:
            file.write(text)

    def infer(self, inputs: Any = None) -> dict[str, OutputType]:
        """The dtype, shape and layout of each output, found with no device.

        `inputs` holds shapes or example arrays by name, or is the only input's. One that is left out must have
        its sizes declared. Where a shape comes with no declared dtype, it is the format's, or else float32.
        """
        graph = graph_for(self, inference.signatures(self.inputs, inputs))
        return {name: OutputType.of(node.type) for name, node in graph.outputs.items()}


def _load(source: object, allow_kernels: bool, budget: int) -> Pipeline:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise PipelineError(f"expected a Pipeline, a dict, a path or a preset's name, not {type(source).__name__}")
    document = None if isinstance(source, Mapping) else jsontext.read(source)
    data = source if document is None else document.parse()
    if not isinstance(data, Mapping):
        cause = f"a pipeline is an object with `inputs` and `stages`, not {problems.shown(data)}"
        raise problems.refusal([problems.Problem((), cause)], document)
    try:
        pipeline = Pipeline.model_validate(dict(data), context={"allow_kernels": bool(allow_kernels)})
        if budget:
            check(pipeline, budget)
    except ValidationError as error:
        raise problems.refusal(problems.describe(error, Pipeline), document) from None
    except MismatchError as error:
        raise problems.refusal([problems.located(str(error))], document, MismatchError) from None
    return pipeline


def check(pipeline: Pipeline, budget: int = _CHECK_BUDGET) -> None:
    """Raise PipelineError for what is wrong whatever the data turns out to be. It raises no false alarm."""
    check_graph(pipeline.inputs, pipeline.stages, wiring(pipeline), budget)


_presets: dict[str, Pipeline] = {}


def _preset(name: str) -> Pipeline:
    key = word(name) if isinstance(name, str) else ""
    if key not in _presets:
        known = resources.preset_names()
        if key not in known:
            hint = f"; for the file of that name, write './{name}'." if key and os.path.isfile(name) else "."
            raise PipelineError(
                f"no preset is named {problems.shown(name)}{suggestion(key, known) or hint} "
                f"The presets are {', '.join(known)}"
            )
        _presets.setdefault(key, _load(resources.folder("pipelines") / f"{key}.json", False, 0))
    return _presets[key]


PipelineLike = Pipeline | Mapping[str, Any] | str | os.PathLike[str]


def as_pipeline(given: PipelineLike, *, allow_kernels: bool = False) -> Pipeline:
    """A pipeline from any form that users may pass. A string with no suffix and no separator is a preset."""
    if isinstance(given, Pipeline):
        return given
    if isinstance(given, str) and not set(given) & set("./\\{"):
        return _preset(given)
    # A dict may come with every frame, and planning finds the same faults once, with the real sizes.
    return _load(given, allow_kernels, 0 if isinstance(given, Mapping) else _LOAD_BUDGET)


def at_hand(given: PipelineLike) -> Pipeline | None:
    """The pipeline, if getting it takes no reading or checking."""
    return given if isinstance(given, Pipeline) else _presets.get(given) if isinstance(given, str) else None


def wiring(pipeline: Pipeline) -> Wiring:
    return wire(pipeline.inputs, pipeline.stages, pipeline.outputs)


def graph_for(pipeline: Pipeline, signatures: Mapping[str, Signature]) -> Graph:
    return build_graph(pipeline.inputs, pipeline.stages, wiring(pipeline), signatures)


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
