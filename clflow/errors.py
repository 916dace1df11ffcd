"""The errors that clflow raises."""


class ClflowError(Exception):
    """The base of every error that clflow raises."""


class PipelineError(ClflowError, ValueError):
    """The pipeline's description is wrong."""


class InputError(ClflowError, ValueError):
    """The data does not fit the pipeline. `item` is its place in its list, source or data set, if it has one."""

    item: int | None = None


class DeviceError(ClflowError):
    """No device can do the work, or the device failed."""


class Overloaded(ClflowError):
    """A batcher has too many requests waiting to take another."""


class MismatchError(PipelineError, InputError):
    """A stage cannot take the tensor that reaches it. Either may be at fault, so this is both kinds."""


class TooLargeError(InputError, DeviceError):
    """A picture could never fit the engine's memory. Either may be at fault, so this is both kinds."""
