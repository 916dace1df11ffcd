"""What the importer knows of one class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.huggingface.chain import Step
from clflow.importers.huggingface.options import Config
from clflow.util.spelling import suggestion

CLASS_FIELDS = ("video_processor_type", "image_processor_type", "feature_extractor_type")

# Every class takes these.
_COMMON: Config = {
    "do_convert_rgb": False,
    "do_resize": True,
    "size": None,
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
    "pad_size": None,
    "data_format": "channels_first",
}
# None of these changes the values made from a picture.
_HARMLESS = {
    *CLASS_FIELDS,
    *("model_type", "processor_class", "_processor_class", "_valid_processor_keys", "transformers_version"),
    *("input_data_format", "device", "return_tensors", "disable_grouping", "image_seq_length"),
    *("format", "do_convert_annotations", "return_segmentation_masks"),
}


@dataclass(frozen=True)
class Row:
    # For the manual.
    summary: str
    steps: tuple[Step, ...]
    # What the class takes for an option that its file leaves out, where that is not the common default.
    defaults: Config = field(default_factory=dict)
    # The first is that of a config.
    backends: tuple[str, ...] = ("pil", "torchvision")
    # Options that are only for labels or text, or that the class no longer reads.
    inert: str = ""
    # Options that are refused unless they are false or null, and switches that are refused unless they are true.
    off: str = ""
    on: str = ""
    # Options that the class reads from itself, whatever a call says.
    fixed: str = ""
    # A loaded processor of an earlier release of transformers gives other values, and is refused.
    since: tuple[int, ...] = ()
    # What the class makes of its file's options when it is loaded.
    on_load: Callable[[Config], Config] = dict

    def but(self, **defaults: Any) -> Row:
        return replace(self, defaults={**self.defaults, **defaults})

    def only(self, backend: str) -> Row:
        return replace(self, backends=(backend,))

    def options(self, name: str, config: Config, overrides: Config) -> Config:
        """Every option that matters, or a refusal."""
        for key in set(self.fixed.split()) & overrides.keys():
            raise PipelineError(f"{name} ignores {key} in a call; set it on the processor")
        options = {**_COMMON, **dict.fromkeys(self.off.split()), **self.defaults}
        for key, value in {**config, **overrides}.items():
            if key in options:
                options[key] = value
            elif key not in _HARMLESS and key not in self.inert.split():
                raise PipelineError(f"the option {key!r} of {name} is not supported{suggestion(str(key), options)}")
        refused = [key for key in self.off.split() if options[key]]
        refused += [key for key in self.on.split() if options[key] is not True]
        for key in refused + ["data_format"] * (options["data_format"] not in ("channels_first", None)):
            raise PipelineError(f"{key} = {options[key]!r} is not supported for {name}")
        return options


def renamed(old: str, new: str, wins: bool = False) -> Callable[[Config], Config]:
    """For `on_load`: an option's old name. Unless it `wins`, it counts only where the new one is missing."""

    def on_load(config: Config) -> Config:
        rest = {key: value for key, value in config.items() if key != old}
        if config.get(old) is None:
            return rest
        return rest | {new: config[old]} if wins else {new: config[old]} | rest

    return on_load
