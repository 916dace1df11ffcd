"""The pipeline model."""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from clflow import limits, resources
from clflow import stages as s
from clflow.errors import MismatchError, PipelineError
from clflow.fields import Frozen, Model, Name, Names, customisation, parts, word
from clflow.inputs import Input
from clflow.ir.signature import Signature
from clflow.ir.tensor import Shape
from clflow.pipeline import error_messages, inference, json_reader, json_writer, upgrades
from clflow.pipeline.graph import Graph, Wiring, build_graph, stage_label, wire
from clflow.pipeline.inference import OutputType
from clflow.pipeline.static_check import check_graph
from clflow.stages import AnyStage, PadTo, Stage
from clflow.util.atomic import replacing
from clflow.util.graphs import children_first
from clflow.util.spelling import suggestion

T = TypeVar("T")

# How many stages `load` and `check` may try, which bounds their time.
_LOAD_BUDGET = 1000
_CHECK_BUDGET = 10 * limits.STAGES
_RESAMPLING = (s.Resize, s.Letterbox, s.Unletterbox, s.CropResize, s.FitCanvas, s.GaussianResize, s.Warp, s.Remap)
_OPS_RUN_TOGETHER = {op.replace("_", ""): op for op in error_messages.OPS}

upgrades.forward_stage_modules()


def _read_stage(given: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if isinstance(given, Stage):
        return handler(given)
    if not isinstance(given, Mapping):
        raise ValueError(f'a stage is an object such as {{"op": "transpose"}}, not {error_messages.shown(given)}')
    op = word(given.get("op"))
    op = _OPS_RUN_TOGETHER.get(op.replace("_", "")) if isinstance(op, str) else None
    if op is None:
        raise ValueError(error_messages.unknown_op(given))
    if op == "kernel" and not (isinstance(info.context, Mapping) and info.context.get("allow_kernels") is True):
        raise ValueError(
            "a kernel stage runs its own code on the device; if you trust it, "
            "load it with allow_kernels=True or --allow-kernels"
        )
    return handler({**given, "op": op})


class Pipeline(Model):
    """A graph of stages, from named inputs to named outputs. It cannot be changed once made."""

    # Slots are not copied, compared or pickled, so what is cached in them cannot go stale.
    __slots__ = ("_box_sources", "_boxes", "_key", "_list_pads", "_traits")

    schema_: str | None = Field(
        None, alias="$schema", max_length=limits.TEXT_LENGTH, description="For editors; clflow does not read it."
    )
    version: Annotated[Literal[1, 2], BeforeValidator(upgrades.read_version)] = Field(
        2, description="The version of the file format. An older pipeline is upgraded as it is read."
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
    state: Annotated[dict[Name, Name], Field(max_length=limits.INPUTS), Frozen] | None = Field(
        None, description="By input, the stage whose result for a source's last frame it takes. See its `initial`."
    )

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
        self._upgrade()
        wiring(self)
        return self

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        self._upgrade()

    def _upgrade(self) -> None:
        if self.version != upgrades.VERSION:
            stages = upgrades.upgraded(self.stages, self.inputs, wiring(self), self.version)
            vars(self).update(stages=stages, version=upgrades.VERSION)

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
    def from_huggingface(cls, folder_or_config: Any, backend: Literal["pil", "torchvision"] | None = None) -> Pipeline:
        """The pipeline of a Hugging Face image processor: a model's folder, a config's file or dict, or a loaded one.

        `backend` says whose values to give. By default, that is a loaded processor's own, and for a config "pil"
        if the class has it. A class or an option that cannot be matched raises a PipelineError that names it.
        """
        return from_processor(folder_or_config, backend)

    @classmethod
    def from_torchvision(cls, transform: object, backend: Literal["pil", "torchvision"] = "pil") -> Pipeline:
        """The pipeline of a transform of torchvision or timm, random ones included, or of `weights.transforms()`.

        It gives what the transform gives for a PIL image, or with backend "torchvision" for a uint8 tensor.
        A list or a dict of transforms gives several views of one picture.
        """
        from clflow.importers.torchvision import describe_transform

        return Pipeline.load(describe_transform(transform, backend))

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """The JSON Schema of a pipeline file as `save` writes it. `load` takes other spellings too."""
        return json_writer.json_schema(cls)

    def to_json(self) -> str:
        """The text that `save` writes: one stage a line, with defaults left out.

        Raises PipelineError if a subclass of a stage or an input adds a field or replaces a method.
        """
        if cause := _beyond_json(self):
            raise PipelineError(f"{cause}, which JSON cannot hold; pickle the pipeline instead")
        return json_writer.to_json(self)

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
        given = inputs if isinstance(inputs, Mapping) else {}
        specs = {name: spec for name, spec in self.inputs.items() if spec.initial is None or name in given}
        graph = graph_for(self, inference.signatures(specs, inputs))
        return {name: OutputType.of(node.type) for name, node in graph.outputs.items()}


def from_processor(source: Any, backend: str | None = None, overrides: Mapping[str, Any] | None = None) -> Pipeline:
    """`Pipeline.from_huggingface`, with the options of one call laid over the processor's own.

    The one input is `image`, or `video` as THWC. Each output is the processor's key of that name, with the shape and
    dtype that it has for one picture or a flat list of them, and `return_tensors="np"`. That holds too for the keys
    that transformers leaves as Python lists, such as `rows`. Where it takes a flat list as one sample or one clip,
    the layout starts with BN, and B is 1. `IdeficsImageProcessor` returns its `pixel_values` bare.
    """
    try:
        # Its tables of classes take a while to import.
        from clflow.importers.huggingface import describe_processor

        return Pipeline.load(describe_processor(source, backend, overrides))
    except PipelineError as error:
        place = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image processor"
        raise PipelineError(f"{place}: {error}") from None


def _load(source: object, allow_kernels: bool, budget: int) -> Pipeline:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise PipelineError(f"expected a Pipeline, a dict, a path or a preset's name, not {type(source).__name__}")
    document = None if isinstance(source, Mapping) else json_reader.read(source)
    data = source if document is None else document.parse()
    if not isinstance(data, Mapping):
        cause = f"a pipeline is an object with `inputs` and `stages`, not {error_messages.shown(data)}"
        raise error_messages.refusal([error_messages.Problem((), cause)], document)
    try:
        pipeline = Pipeline.model_validate(dict(data), context={"allow_kernels": bool(allow_kernels)})
        if budget:
            check(pipeline, budget)
    except ValidationError as error:
        raise error_messages.refusal(error_messages.describe(error, Pipeline), document) from None
    except MismatchError as error:
        raise error_messages.refusal([error_messages.located(str(error))], document, MismatchError) from None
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
                f"no preset is named {error_messages.shown(name)}{suggestion(key, known) or hint} "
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
    return wire(pipeline.inputs, pipeline.stages, pipeline.outputs, pipeline.state or {})


def graph_for(pipeline: Pipeline, signatures: Mapping[str, Signature], key: int = 0, largest: Shape = ()) -> Graph:
    """`key` is the item's random bits, and `largest` the sizes that its list is padded to."""
    stages = list(pipeline.stages)
    if largest:
        sizes = iter(largest)
        for position, stage in list_pads(pipeline).items():
            stages[position] = stage.in_list(tuple(next(sizes) for _ in stage.axes))
    return build_graph(pipeline.inputs, stages, wiring(pipeline), signatures, key)


def kept_in(slot: str) -> Callable[[Callable[[Pipeline], T]], Callable[[Pipeline], T]]:
    """For a fact that each run asks for: it is worked out once per pipeline, and kept in that slot."""

    def decorate(function: Callable[[Pipeline], T]) -> Callable[[Pipeline], T]:
        @functools.wraps(function)
        def kept(pipeline: Pipeline) -> T:
            try:
                found: T = object.__getattribute__(pipeline, slot)
            except AttributeError:
                object.__setattr__(pipeline, slot, found := function(pipeline))
            return found

        return kept

    return decorate


@kept_in("_list_pads")
def list_pads(pipeline: Pipeline) -> Mapping[int, PadTo]:
    """The stages that pad to a list's largest item, by position."""
    stages = enumerate(pipeline.stages)
    return {at: stage for at, stage in stages if isinstance(stage, PadTo) and stage.match == "largest"}


def _beyond_json(pipeline: Pipeline) -> str | None:
    """What a user's subclass makes the pipeline do that its JSON does not say."""
    places: list[tuple[str, Model]] = [(f"input {name!r}", spec) for name, spec in pipeline.inputs.items()]
    places += [(stage_label(position, stage), stage) for position, stage in enumerate(pipeline.stages)]
    for place, model in places:
        for part in parts(model):
            if name := customisation(part):
                return f"{place}: the class {type(part).__name__} has its own `{name}`"
    return None


def has_custom_code(pipeline: Pipeline) -> bool:
    return _beyond_json(pipeline) is not None


def resamples(pipeline: Pipeline) -> bool:
    return any(isinstance(stage, _RESAMPLING) for stage in pipeline.stages)


@kept_in("_key")
def cache_key(pipeline: Pipeline) -> str:
    """Canonical JSON.

    A pipeline with a user's code in it shares its key with no other, as that code may depend on anything.
    """
    key = pipeline.model_dump_json(include={"inputs", "stages", "outputs", "state"})
    return key + uuid.uuid4().hex if has_custom_code(pipeline) else key


@kept_in("_box_sources")
def box_sources(pipeline: Pipeline) -> frozenset[str]:
    """The inputs that boxes or a warp's matrices are, or are worked out from."""
    operands = wiring(pipeline).operands
    boxes = [own[1] for stage, own in zip(pipeline.stages, operands) if stage.placed_by()]
    found = children_first(boxes, lambda each: operands[each] if isinstance(each, int) else ())
    return frozenset(each for each in found if isinstance(each, str))


@kept_in("_boxes")
def box_inputs(pipeline: Pipeline) -> Mapping[str, str]:
    """The inputs whose values the way back needs, and what each holds: boxes of a `box_format`, or "matrices"."""
    return {
        name: stage.box_format if isinstance(stage, s.CropResize) else "matrices"
        for stage in pipeline.stages
        if (name := stage.placed_by()) in pipeline.inputs
    }
