"""A pipeline as a Ray Data step, with one engine per actor."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clflow import sources
from clflow.engine import Engine
from clflow.errors import InputError, PipelineError
from clflow.inputs import Input, takes_clips
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline, PipelineLike, as_pipeline, box_inputs, list_pads, wiring
from clflow.runtime.settings import Errors, skips
from clflow.sources.pictures import is_picture
from clflow.util.spelling import suggestion

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["PipelineStep", "map_pipeline"]

_log = logging.getLogger("clflow")

# The number of axes of each of a row's cells. A picture or a clip that is still to be read has -1.
_Ranks = tuple[int, ...]


class _Form(NamedTuple):
    """The outputs that lose a leading N of size 1, and whether joining such rows gives each one place."""

    unbatched: set[str]
    joins: bool


def map_pipeline(
    dataset: Dataset,
    pipeline: PipelineLike,
    *,
    actors: int = 1,
    columns: Mapping[str, str] | None = None,
    keep_inputs: bool = False,
    engine_options: Mapping[str, Any] | None = None,
    batch_size: int = 32,
    errors: Errors = "raise",
    **options: Any,
) -> Dataset:
    """Add a `PipelineStep` to a dataset. `options`, such as `num_gpus`, go to `map_batches`.

    The pipeline is read and checked here, so the workers need no copy of its file.
    """
    from ray.data import ActorPoolStrategy

    pipeline = as_pipeline(pipeline)
    _column_names(pipeline, columns or {})
    skips(errors)
    options.setdefault("compute", ActorPoolStrategy(size=actors))
    step: Any = PipelineStep
    return dataset.map_batches(
        step,
        fn_constructor_args=[pipeline],
        fn_constructor_kwargs={
            "columns": columns,
            "keep_inputs": keep_inputs,
            "engine_options": engine_options,
            "errors": errors,
        },
        batch_size=batch_size,
        batch_format="numpy",
        **options,
    )


class PipelineStep:
    """A class for `Dataset.map_batches` that runs a pipeline on each row, a batch in one call.

    Each input is read from the column of its name, and each output becomes one; `columns` maps those names to
    others. The input columns are dropped unless `keep_inputs`, and all others pass through. `engine_options`
    go to `Engine`. With `errors="skip"`, a row that does not fit is logged and left out.

    Rows are the batch: an input whose layout starts with N takes rows without that axis, and an output loses
    a leading N of size 1. N stays if the rows bring their own, or if the pipeline takes boxes.
    """

    def __init__(
        self,
        pipeline: PipelineLike,
        *,
        columns: Mapping[str, str] | None = None,
        keep_inputs: bool = False,
        engine_options: Mapping[str, Any] | None = None,
        errors: Errors = "raise",
    ) -> None:
        self._pipeline = as_pipeline(pipeline)
        self._reads, self._writes = _column_names(self._pipeline, columns or {})
        self._dropped = set() if keep_inputs else set(self._reads.values())
        self._errors: Errors = "skip" if skips(errors) else "raise"
        self._forms: dict[_Ranks, _Form] = {}
        # The ranks of the batch before, if its results could have been joined.
        self._joinable: set[_Ranks] | None = None
        self.engine = Engine(**(engine_options or {}))

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        specs = self._pipeline.inputs
        reads = {name: own for name, own in self._reads.items() if own in batch or specs[name].initial is None}
        for name, column in reads.items():
            if column not in batch:
                raise InputError(
                    f"input {name!r}: there is no column {column!r} among {', '.join(batch)}; name one with columns="
                )
        kept = {column: values for column, values in batch.items() if column not in self._dropped}
        for name, column in self._writes.items():
            if column in kept:
                raise InputError(f"output {name!r} would overwrite the column {column!r}; name another with columns=")
        cells = {name: _cells(batch[column], specs[name]) for name, column in reads.items()}
        outputs, failed = self._run(cells)
        for row, error in failed.items():
            _log.warning("skipped row %d of a batch: %s", row, error)
        if failed:
            kept = {column: np.delete(values, list(failed), axis=0) for column, values in kept.items()}
        return kept | {column: outputs[name] for name, column in self._writes.items()}

    def _run(self, cells: Mapping[str, list[Any]]) -> tuple[Mapping[str, Array], Mapping[int, InputError]]:
        """A column for each output, and the errors of the rows that those lack."""
        specs = self._pipeline.inputs
        ranks = list(zip(*([getattr(cell, "ndim", -1) for cell in own] for own in cells.values())))
        if not ranks:
            return {name: _column([]) for name in self._writes}, {}
        inputs = {name: _with_n(own, specs[name]) for name, own in cells.items()}
        run = partial(self.engine.run_sync, self._pipeline, inputs, errors=self._errors)
        # A joined output is the column already, with no copy. Only a run shows whether the results have one size.
        if self._joinable == set(ranks):
            with contextlib.suppress(InputError):
                result = run()
                if result.members and all(len(value) == len(result.members) for value in result.values()):
                    return result, result.errors
        result = run(join=False)
        if len(result.members) + len(result.errors) != len(ranks):
            raise InputError("the rows were taken for the frames of one clip; give each row a whole video")
        rows = [member.index for member in result.members]
        forms = [self._form(ranks[row], row, cells, inputs) for row in rows]
        outputs, self._joinable = {}, set(ranks) if all(form.joins for form in forms) else None
        for name in self._writes:
            pairs = [(value, name in form.unbatched) for value, form in zip(result[name], forms)]
            outputs[name] = _column([value[0] if has_n and len(value) == 1 else value for value, has_n in pairs])
            if outputs[name].dtype.hasobject or any(has_n and len(value) != 1 for value, has_n in pairs):
                self._joinable = None
        return outputs, result.errors

    def _form(self, ranks: _Ranks, row: int, cells: Mapping[str, list[Any]], inputs: Mapping[str, list[Any]]) -> _Form:
        """It goes by the axes and never the sizes, lest a row with one box differ in rank from a row with two."""
        if ranks not in self._forms:
            plan = self.engine.prepare_sync(self._pipeline, {name: own[row] for name, own in inputs.items()})
            as_given = [
                name for name, own in cells.items() if own[row] is inputs[name][row] and hasattr(own[row], "ndim")
            ]
            keeps_n = box_inputs(self._pipeline) or any(plan.inputs[name].find("N") is not None for name in as_given)
            axes = {each.name: -1 if each.type.packing else each.type.find("N") for each in plan.outputs}
            unbatched = set() if keeps_n else {name for name, axis in axes.items() if axis == 0}
            stacks = all(name in unbatched or axis is None for name, axis in axes.items())
            # One row may have no window and another two, which the joined length would not show.
            varies = list_pads(self._pipeline) or any(stage.op == "windows" for stage in self._pipeline.stages)
            self._forms[ranks] = _Form(unbatched, joins=stacks and not varies)
        return self._forms[ranks]

    def __del__(self) -> None:
        # Ray has no other hook for the end of an actor.
        if hasattr(self, "engine"):
            self.engine.close()


def _column_names(pipeline: Pipeline, columns: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The column of each input, and of each output."""
    inputs, outputs = list(pipeline.inputs), list(wiring(pipeline).outputs)
    for name in columns:
        if name not in inputs + outputs:
            hint = suggestion(name, inputs + outputs) or f"; it has {', '.join(inputs + outputs)}"
            raise PipelineError(f"columns: the pipeline has no input or output {name!r}{hint}")
    reads, writes = ({name: columns.get(name, name) for name in names} for names in (inputs, outputs))
    if len(set(writes.values())) < len(writes):
        raise PipelineError(f"columns: two outputs share a column: {writes}")
    return reads, writes


def _cells(column: Array, spec: Input) -> list[Any]:
    """Encoded pictures and PIL images stay as they are, for the engine to read."""
    if takes_clips(spec):
        return [sources.clip(value) if isinstance(value, bytes) else _array(value) for value in column]
    return [value if type(value) is bytes or is_picture(value) else _array(value) for value in column]


def _array(value: Any) -> Array:
    """Ray hands over nested Python lists, such as boxes, as arrays of arrays."""
    array = np.asarray(value)
    if array.dtype.hasobject and array.ndim:
        cells = [_array(item) for item in array]
        # Uneven ones are left for the engine to refuse, which names the input.
        return np.array(cells) if len({cell.shape for cell in cells}) <= 1 else array
    return array


def _with_n(cells: list[Any], spec: Input) -> list[Any]:
    layout = spec.layout or ""
    if not layout.startswith("N") or spec.image:
        return cells
    rank = sum(map(str.isalpha, layout)) + (not layout.isalpha())
    return [cell[None] if getattr(cell, "ndim", -1) == rank - 1 else cell for cell in cells]


def _column(cells: Sequence[Array]) -> Array:
    """One array if the cells share a shape, else Ray's ragged form: an array of arrays."""
    if len({cell.shape for cell in cells}) == 1:
        return np.stack(cells)
    ragged = np.empty(len(cells), object)
    for at, cell in enumerate(cells):
        ragged[at] = cell
    return ragged
