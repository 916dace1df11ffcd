"""The stages that draw random parameters, for training."""

from clflow.stages.chance.affine import RandomAffine, RandomRotation
from clflow.stages.chance.choices import RandomChoice, RandomSubset
from clflow.stages.chance.colors import (
    ColorJitter,
    GaussianBlur,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from clflow.stages.chance.crops import RandomCrop, RandomResize, RandomResizedCrop
from clflow.stages.chance.erasing import RandomErasing
from clflow.stages.chance.policies import RandAugment, TrivialAugmentWide
from clflow.stages.chance.timm_policies import TimmAugMix, TimmAutoAugment, TimmRandAugment

__all__ = [
    "ColorJitter",
    "GaussianBlur",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomInvert",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomSubset",
    "TimmAugMix",
    "TimmAutoAugment",
    "TimmRandAugment",
    "TrivialAugmentWide",
]

# In the order that the manual lists them.
AnyChance = (
    RandomResizedCrop
    | RandomCrop
    | RandomResize
    | RandomRotation
    | RandomAffine
    | ColorJitter
    | RandomGrayscale
    | RandomInvert
    | RandomSolarize
    | RandomPosterize
    | RandomAutocontrast
    | RandomEqualize
    | RandomAdjustSharpness
    | GaussianBlur
    | RandomErasing
    | RandomChoice
    | RandomSubset
    | RandAugment
    | TrivialAugmentWide
    | TimmRandAugment
    | TimmAutoAugment
    | TimmAugMix
)
