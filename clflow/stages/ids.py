"""How stages treat a mask of ids, which a filter would mix into ids that it never had."""

from __future__ import annotations

from clflow.ir.node import Node
from clflow.stages.base import Stage

# Besides those that have a `filter`, the ops whose result holds the ids of their first operand.
_MOVES = frozenset({
    "to_layout", "permute", "transpose", "reshape", "rearrange", "repeat", "slice", "pad", "pad_to", "flip", "rotate",
    "concat", "blit", "cast", "center_crop", "follow", "windows", "random_crop", "random_choice",
})  # fmt: skip


def with_nearest_samples(stage: Stage) -> Stage:
    """As torchvision treats a `Mask`, whatever its transform's interpolation."""
    filter = getattr(stage, "filter", "nearest")
    if filter in ("nearest", "nearest_exact"):
        return stage
    nearest = "nearest" if isinstance(filter, str) else ("nearest",) * len(filter)
    unused = [name for name in ("align_corners", "premultiply") if getattr(stage, name, False)]
    return stage.model_copy(update={"filter": nearest, **dict.fromkeys(unused, False)})


def keeps_ids(stage: Stage, result: Node) -> bool:
    return result.type.dtype.kind in "iub" and (stage.op in _MOVES or hasattr(stage, "filter"))
