"""One Pydantic model per op."""

from clflow.stages.base import Stage
from clflow.stages.color import ConvertColor
from clflow.stages.combine import Blit, Concat
from clflow.stages.crops import CropResize
from clflow.stages.custom import Kernel
from clflow.stages.layout import FromImage, Permute, Reshape, ToImage, ToLayout, Transpose
from clflow.stages.numeric import Cast, Normalize, Quantize
from clflow.stages.rearrange import Rearrange
from clflow.stages.region import CenterCrop, Flip, Pad, Rotate, Slice
from clflow.stages.resize import Letterbox, Resize
from clflow.stages.space import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth

__all__ = [
    "BatchToSpace",
    "Blit",
    "Cast",
    "CenterCrop",
    "Concat",
    "ConvertColor",
    "CropResize",
    "DepthToSpace",
    "Flip",
    "FromImage",
    "Kernel",
    "Letterbox",
    "Normalize",
    "Pad",
    "Permute",
    "Quantize",
    "Rearrange",
    "Reshape",
    "Resize",
    "Rotate",
    "Slice",
    "SpaceToBatch",
    "SpaceToDepth",
    "Stage",
    "ToImage",
    "ToLayout",
    "Transpose",
]

# In the order that the manual lists them.
AnyStage = (
    ToLayout
    | ToImage
    | FromImage
    | Blit
    | Permute
    | Transpose
    | SpaceToBatch
    | BatchToSpace
    | SpaceToDepth
    | DepthToSpace
    | Reshape
    | Rearrange
    | Slice
    | Pad
    | Flip
    | Rotate
    | Concat
    | Cast
    | Normalize
    | Quantize
    | ConvertColor
    | Resize
    | CenterCrop
    | Letterbox
    | CropResize
    | Kernel
)
