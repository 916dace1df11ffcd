"""What every run asks about its pipeline, worked out once."""

from __future__ import annotations

from clflow.pipeline.model import (
    Pipeline,
    box_inputs,
    box_sources,
    cache_key,
    has_custom_code,
    kept_in,
    list_pads,
    wiring,
)
from clflow.planner.outline import open_sizes
from clflow.sources.intake import takes_pictures


class Traits:
    def __init__(self, pipeline: Pipeline) -> None:
        self.key = cache_key(pipeline)
        self.names, self.specs = tuple(pipeline.inputs), tuple(pipeline.inputs.values())
        self.place_of = {name: at for at, name in enumerate(self.names)}
        self.takes_pictures = tuple(map(takes_pictures, self.specs))
        self.state = tuple(pipeline.state or ())
        self.outputs = tuple(wiring(pipeline).outputs)
        # By input, whether it holds boxes or matrices, and by name which.
        self.box_inputs = box_inputs(pipeline)
        self.has_boxes = bool(box_sources(pipeline))
        self.open_sizes = open_sizes(pipeline.inputs, box_sources(pipeline))
        self.pads = tuple(list_pads(pipeline).values())
        self.is_random = any(stage.is_random() for stage in pipeline.stages)
        # Whether binding an array is all that reading one takes.
        self.takes_one_array = len(self.names) == 1 and not (self.box_inputs or self.is_random)
        # A subclass's code may do anything with a size.
        self.takes_symbols = not has_custom_code(pipeline)


@kept_in("_traits")
def traits_of(pipeline: Pipeline) -> Traits:
    return Traits(pipeline)
