"""Plans that are ready to run on one device: built, sized for its pools, and cached."""

from __future__ import annotations

import threading
from dataclasses import replace

from clflow.compiler.target import Target, Tuning
from clflow.errors import DeviceError, InputError
from clflow.graph import suggestion
from clflow.patience import Patience, TooSlow
from clflow.pipeline import Pipeline, cache_key, graph_for
from clflow.planner.build import build_plan
from clflow.planner.plan import Plan, Request, Slot
from clflow.runtime.pools import Key, size_class
from clflow.runtime.programs import GroupTooLarge, Programs
from clflow.runtime.winners import Winners

_MOST_PLANS = 256
_MOST_TABLE_BYTES = 256 << 20


def _key(slot: Slot, rounded: bool) -> Key:
    exact = slot.image or slot.kind != "scratch" or not rounded
    return Key(slot.nbytes if exact else size_class(slot.nbytes), slot.image, slot if slot.kind == "table" else None)


class Loaded:
    """A plan, its kernels, and what each run of it would otherwise work out again."""

    def __init__(self, plan: Plan, request: Request, programs: Programs, limit: int) -> None:
        self.plan, self.request = plan, request
        self.pooled = [at for at, slot in enumerate(plan.slots) if slot.kind in ("scratch", "table", "given")]
        self.host_bytes = sum(slot.nbytes for slot in plan.slots if slot.kind == "host")
        # Rounding sizes up must not be what keeps a run out.
        for rounded in (True, False):
            self.keys = [_key(plan.slots[at], rounded) for at in self.pooled]
            self.nbytes = self.host_bytes + sum(key.nbytes for key in self.keys)
            if self.nbytes <= limit:
                break
        self.table_bytes = sum(slot.nbytes for slot in plan.slots if slot.kind == "table")
        self.launchers = [programs.load(step.kernel, step.label) if step.kernel else None for step in plan.steps]
        self.kernels = sum(launcher is not None for launcher in self.launchers)
        awaited = {at for step in plan.steps for at in step.waits}
        last = {step.queue: at for at, step in enumerate(plan.steps)}
        # The run is over when these are. A queue is flushed after its last step, and before another waits on it.
        self.tails = sorted(set(last.values()) - awaited)
        self.flushes = [at in awaited or at in self.tails for at in range(len(plan.steps))]
        self.layouts = [(output.type.stored_shape, output.type.nbytes) for output in plan.outputs]
        # The size of the host block that each output needs, by position.
        self.blocks = {step.subject: self.layouts[step.subject][1] for step in plan.steps if step.kind == "download"}
        for at, output in enumerate(plan.outputs):
            if output.slot is not None and plan.slots[output.slot].kind == "host":
                self.blocks[at] = plan.slots[output.slot].nbytes
        # Some runtimes finish compiling in the first launch.
        self.launched = False


class Plans:
    def __init__(
        self, programs: Programs, target: Target, winners: Winners, queues: int, fuse: bool, limit: int
    ) -> None:
        self.programs, self.target, self.winners = programs, target, winners
        self._queues, self._fuse, self._limit = queues, fuse, limit
        # The tuning on trial, if any.
        self.forced: Tuning | None = None
        self._cached: dict[tuple[str, Request], Loaded] = {}
        self._used: set[Loaded] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._cached)

    def get(self, pipeline: Pipeline, request: Request, patience: Patience) -> Loaded:
        key = (cache_key(pipeline), request)
        loaded = self._cached.get(key)
        if loaded is None:
            if patience is not Patience.BUILD:
                raise TooSlow(Patience.BUILD)
            with self._lock:
                loaded = self._cached.get(key) or self._keep(key, self._load(pipeline, request))
        self._used.add(loaded)
        return loaded

    def _keep(self, key: tuple[str, Request], loaded: Loaded) -> Loaded:
        """The oldest plans go first, but one that has run since it was last looked at gets another round."""
        tables = loaded.table_bytes + sum(other.table_bytes for other in self._cached.values())
        while self._cached and (len(self._cached) >= _MOST_PLANS or tables > _MOST_TABLE_BYTES):
            oldest = next(iter(self._cached))
            other = self._cached.pop(oldest)
            if other in self._used:
                self._used.discard(other)
                self._cached[oldest] = other
            else:
                tables -= other.table_bytes
        self._used &= set(self._cached.values())
        self._cached[key] = loaded
        return loaded

    def _load(self, pipeline: Pipeline, request: Request) -> Loaded:
        target = replace(self.target, tuning=self.forced or self.winners.get(pipeline, request) or self.target.tuning)
        while True:
            try:
                return Loaded(self._plan(pipeline, request, target), request, self.programs, self._limit)
            except GroupTooLarge as error:
                target = replace(target, max_group=error.largest)

    def _plan(self, pipeline: Pipeline, request: Request, target: Target) -> Plan:
        # One queue lets every branch reuse the others' memory, so it may fit where several do not.
        for queues in dict.fromkeys((self._queues, 1)):
            graph = graph_for(pipeline, dict(request.signatures))
            for name, *_ in request.destinations:
                if name not in graph.outputs:
                    raise InputError(f"out: the pipeline has no output {name!r}{suggestion(str(name), graph.outputs)}")
            plan = build_plan(graph, request, target, compute_queues=queues, fuse=self._fuse)
            if plan.nbytes <= self._limit:
                return plan
        raise DeviceError(f"a run needs {plan.nbytes:,} bytes of device memory, but memory_limit is {self._limit:,}")

    def forget(self, pipeline: Pipeline | None = None) -> None:
        with self._lock:
            self._cached = {
                key: plan for key, plan in self._cached.items() if pipeline and key[0] != cache_key(pipeline)
            }
            self._used.clear()
