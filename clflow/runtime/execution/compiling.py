"""Compiles a pipeline for one device and builds its kernels: for exact sizes, or with symbols in their place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from clflow.compiler.target import Target, Tuning
from clflow.errors import DeviceError, InputError
from clflow.ir.symbols import Trace
from clflow.ir.tensor import Shape
from clflow.pipeline.graph import Graph
from clflow.pipeline.model import Pipeline, graph_for, list_pads, wiring
from clflow.planner.build import build_plan
from clflow.planner.outline import with_symbols
from clflow.planner.parts import Request
from clflow.planner.plan import Plan
from clflow.runtime.execution.loaded import BuiltPlan, SizedPlan
from clflow.runtime.execution.traits import traits_of
from clflow.runtime.opencl.programs import GroupTooLarge, Programs
from clflow.util.spelling import suggestion


def _graph(pipeline: Pipeline, request: Request) -> Graph:
    return graph_for(pipeline, dict(request.signatures), request.key, request.largest)


def sizes_to_pad(pipeline: Pipeline, request: Request) -> Shape:
    """An item's own sizes, along each axis that is padded to its list's largest."""
    graph, operands = _graph(pipeline, request), wiring(pipeline).operands
    sizes: Shape = ()
    for position, stage in list_pads(pipeline).items():
        (x,) = operands[position]
        sizes += stage.extents((graph.results[x] if isinstance(x, int) else graph.inputs[x]).type)
    return sizes


class Compiler:
    """Its fields never change, so any number of threads may use it."""

    def __init__(self, programs: Programs, target: Target, queues: int, fuse: bool, limit: int) -> None:
        self.programs, self.target, self.limit = programs, target, limit
        self._queues, self._fuse = queues, fuse

    def plan(self, pipeline: Pipeline, request: Request, target: Target, trace: Trace | None = None) -> Plan:
        # One queue lets every branch reuse the others' memory, and a frugal plan stores no tensor just to save time.
        for queues, frugal in dict.fromkeys([(self._queues, False), (1, False), (1, True)]):
            if trace:
                trace.attached.clear()
            graph = _graph(pipeline, request)
            for name, *_ in request.destinations:
                if name not in graph.outputs:
                    raise InputError(f"out: the pipeline has no output {name!r}{suggestion(str(name), graph.outputs)}")
            plan = build_plan(
                graph, request, target, compute_queues=queues, fuse=self._fuse, trace=trace, frugal=frugal
            )
            if plan.nbytes <= self.limit:
                return replace(plan, draws=graph.draws, number_checks=graph.number_checks)
        raise DeviceError(f"a run needs {plan.nbytes:,} bytes of device memory, but memory_limit is {self.limit:,}")

    def _built(self, target: Target, plan_for: Callable[[Target], Plan], trace: Trace | None) -> BuiltPlan:
        while True:
            try:
                return BuiltPlan(plan_for(target), trace, self.programs, self.limit, target.max_allocation)
            except GroupTooLarge as error:
                target = replace(target, max_group=error.largest)

    def specialised(self, pipeline: Pipeline, request: Request, tuning: Tuning | None) -> SizedPlan:
        target = replace(self.target, tuning=tuning or self.target.tuning)
        return self._built(target, lambda target: self.plan(pipeline, request, target), None).for_one(())

    def general(self, pipeline: Pipeline, request: Request) -> BuiltPlan:
        """It suits this request, and all others of its outline that pass its guards."""
        trace = Trace()
        symbolic = with_symbols(request, traits_of(pipeline).open_sizes, trace)
        return self._built(self.target, lambda target: self.plan(pipeline, symbolic, target, trace), trace)
