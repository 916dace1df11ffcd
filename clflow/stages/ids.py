"""How stages treat a mask of ids, which a filter would mix into ids that it never had."""

from __future__ import annotations

from collections.abc import Sequence

from clflow.ir.node import Node
from clflow.stages.base import Stage


def with_nearest_samples(stage: Stage) -> Stage:
    """As torchvision treats a `Mask`, whatever its transform's interpolation."""
    if inner := getattr(stage, "stages", None):
        return stage.model_copy(update={"stages": tuple(map(with_nearest_samples, inner))})
    filter = getattr(stage, "filter", "nearest")
    if filter in ("nearest", "nearest_exact"):
        return stage
    nearest = "nearest" if isinstance(filter, str) else ("nearest",) * len(filter)
    unused = [name for name in ("align_corners", "premultiply") if getattr(stage, name, False)]
    return stage.model_copy(update={"filter": nearest, **dict.fromkeys(unused, False)})


def keeps_ids(stage: Stage, operands: Sequence[Node], result: Node) -> bool:
    """For a stage whose first operand holds ids. Floats, a palette's colours and a mix with a picture are none."""
    if result.type.dtype.kind not in "iub" or (stage.op == "lookup" and result.type.rank > operands[0].type.rank):
        return False
    only_places = stage.op == "follow" or hasattr(stage, "filter")
    return only_places or all(each.ids or each.type.find("H") is None for each in operands)
