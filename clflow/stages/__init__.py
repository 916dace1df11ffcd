"""One Pydantic model per op."""

from clflow.stages import chance
from clflow.stages.base import Stage
from clflow.stages.blur import Blur
from clflow.stages.chance import *  # noqa: F403
from clflow.stages.color import ConvertColor
from clflow.stages.combine import Blit, Concat
from clflow.stages.convolve import Convolve
from clflow.stages.crops import CropResize
from clflow.stages.custom import Kernel
from clflow.stages.equalize import Equalize
from clflow.stages.follow import Follow
from clflow.stages.gaussian import GaussianResize
from clflow.stages.histogram import Histogram
from clflow.stages.indexing import Gather, Lookup
from clflow.stages.layout import FromImage, Permute, Reshape, ToImage, ToLayout, Transpose
from clflow.stages.mapping import Map
from clflow.stages.morphology import Morphology
from clflow.stages.numeric import Cast, Dequantize, Normalize, Quantize
from clflow.stages.pad_to import PadTo
from clflow.stages.ranking import Nms, TopK
from clflow.stages.rearrange import Rearrange, Repeat
from clflow.stages.reduce import Reduce
from clflow.stages.region import CenterCrop, Flip, Pad, Rotate, Slice
from clflow.stages.resize import Letterbox, Resize, Unletterbox
from clflow.stages.shapes import Full, Positions, Sizes
from clflow.stages.space import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth
from clflow.stages.tiles import FitCanvas, Tiles
from clflow.stages.views import PanAndScan, Quarters
from clflow.stages.warps import Remap, Warp
from clflow.stages.windows import Windows

__all__ = [
    "BatchToSpace",
    "Blit",
    "Blur",
    "Cast",
    "CenterCrop",
    "Concat",
    "ConvertColor",
    "Convolve",
    "CropResize",
    "DepthToSpace",
    "Dequantize",
    "Equalize",
    "FitCanvas",
    "Flip",
    "Follow",
    "FromImage",
    "Full",
    "Gather",
    "GaussianResize",
    "Histogram",
    "Kernel",
    "Letterbox",
    "Lookup",
    "Map",
    "Morphology",
    "Nms",
    "Normalize",
    "Pad",
    "PadTo",
    "PanAndScan",
    "Permute",
    "Positions",
    "Quantize",
    "Quarters",
    "Rearrange",
    "Reduce",
    "Remap",
    "Repeat",
    "Reshape",
    "Resize",
    "Rotate",
    "Sizes",
    "Slice",
    "SpaceToBatch",
    "SpaceToDepth",
    "Stage",
    "Tiles",
    "ToImage",
    "ToLayout",
    "TopK",
    "Transpose",
    "Unletterbox",
    "Warp",
    "Windows",
]
__all__ += chance.__all__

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
    | Repeat
    | Slice
    | Pad
    | PadTo
    | Flip
    | Rotate
    | Concat
    | Cast
    | Normalize
    | Quantize
    | Dequantize
    | Map
    | Reduce
    | Gather
    | Lookup
    | ConvertColor
    | Resize
    | CenterCrop
    | Letterbox
    | Unletterbox
    | Follow
    | CropResize
    | Warp
    | Remap
    | Windows
    | GaussianResize
    | Blur
    | Morphology
    | Convolve
    | Histogram
    | Equalize
    | TopK
    | Nms
    | FitCanvas
    | Tiles
    | PanAndScan
    | Quarters
    | Full
    | Sizes
    | Positions
    | chance.AnyChance
    | Kernel
)
