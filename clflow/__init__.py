"""Camera frames and tensors in the layout that a model or a kernel needs, on any OpenCL device."""

from clflow import sources, stages
from clflow.default import default_engine, multiplex, run, run_sync, stream
from clflow.device import Device, devices
from clflow.engine import Engine
from clflow.errors import ClflowError, DeviceError, InputError, Overloaded, PipelineError
from clflow.frame import Frame
from clflow.geometry import Geometry
from clflow.inputs import Input
from clflow.loading import Loader
from clflow.pipeline import Pipeline
from clflow.planner.plan import Plan
from clflow.result import Member, Result, Stats
from clflow.streaming import Multiplex, Stream

__all__ = [
    "ClflowError",
    "Device",
    "DeviceError",
    "Engine",
    "Frame",
    "Geometry",
    "Input",
    "InputError",
    "Loader",
    "Member",
    "Multiplex",
    "Overloaded",
    "Pipeline",
    "PipelineError",
    "Plan",
    "Result",
    "Stats",
    "Stream",
    "default_engine",
    "devices",
    "multiplex",
    "run",
    "run_sync",
    "sources",
    "stages",
    "stream",
]
