"""Plans that are ready to run on one device: built, sized for its pools, and cached."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from clflow.compiler.target import Target, Tuning
from clflow.errors import DeviceError, InputError
from clflow.graph import suggestion
from clflow.patience import Patience, TooSlow
from clflow.pipeline import Pipeline, cache_key, graph_for
from clflow.planner.build import build_plan
from clflow.planner.plan import Plan, Request, Slot
from clflow.runtime.pools import Key, Kit, size_class
from clflow.runtime.programs import GroupTooLarge, Programs
from clflow.runtime.winners import Winners
from clflow.signature import Signature

# A run of about one camera frame, which is over in well under a millisecond on a GPU.
FRAME_BYTES = 16 << 20
_MOST_PLANS = 256
_MOST_COLD_PLANS = 5
_MOST_TABLE_BYTES = 256 << 20


def _key(slot: Slot, rounded: bool) -> Key:
    exact = slot.image or slot.kind != "scratch" or not rounded
    return Key(slot.nbytes if exact else size_class(slot.nbytes), slot.image, slot if slot.kind == "table" else None)


class Loaded:
    """A plan, its kernels, and what each run of it would otherwise work out again."""

    def __init__(self, plan: Plan, request: Request, programs: Programs, limit: int) -> None:
        self.plan, self.request = plan, request
        self.pooled = [at for at, slot in enumerate(plan.slots) if slot.kind in ("scratch", "table", "given")]
        host_bytes = sum(slot.nbytes for slot in plan.slots if slot.kind == "host")
        # Rounding sizes up must not be what keeps a run out.
        for rounded in (True, False):
            self.kit = Kit([_key(plan.slots[at], rounded) for at in self.pooled], host_bytes)
            if self.kit.nbytes <= limit:
                break
        self.nbytes = self.kit.nbytes
        self.is_frame = self.nbytes <= FRAME_BYTES
        self.gives_away = any(slot.kind == "given" for slot in plan.slots)
        self.table_bytes = sum(slot.nbytes for slot in plan.slots if slot.kind == "table")
        self.launchers = [programs.load(step.kernel, step.label) if step.kernel else None for step in plan.steps]
        self.kernels = sum(launcher is not None for launcher in self.launchers)
        awaited = {at for step in plan.steps for at in step.waits}
        last = {step.queue: at for at, step in enumerate(plan.steps)}
        # The run is over when these are. A queue is flushed after its last step, and before another waits on it.
        self.tails = sorted(set(last.values()) - awaited)
        flushes = [at in awaited or at in self.tails for at in range(len(plan.steps))]
        self.one_lane = all(step.queue <= 0 for step in plan.steps)
        self.commands = list(zip(plan.steps, self.launchers, flushes))
        # The feeds that come from the host, and whether any slot is filled by something other than the pool.
        self.host_feeds = [(at, feed) for at, feed in enumerate(plan.feeds) if feed.way != "on_device"]
        self.borrows = len(self.pooled) < len(plan.slots)
        self.layouts = [(output.type.stored_shape, output.type.nbytes) for output in plan.outputs]
        # The size of the host block that each output needs, by position.
        self.blocks = {step.subject: self.layouts[step.subject][1] for step in plan.steps if step.kind == "download"}
        for at, output in enumerate(plan.outputs):
            if output.slot is not None and plan.slots[output.slot].kind == "host":
                self.blocks[at] = plan.slots[output.slot].nbytes
        self.block_sizes = [(at, size_class(nbytes)) for at, nbytes in self.blocks.items()]
        # Some runtimes finish compiling in the first launch.
        self.launched = self.used = False


class Plans:
    def __init__(
        self, programs: Programs, target: Target, winners: Winners, queues: int, fuse: bool, limit: int
    ) -> None:
        self.programs, self.target, self.winners = programs, target, winners
        self._queues, self._fuse, self._limit = queues, fuse, limit
        # The tuning on trial, if any.
        self.forced: Tuning | None = None
        # The last run on one plain array: its pipeline, snapshot, on_device, input name, signature and plan.
        self.latest: tuple[Pipeline, bool, bool, str, Signature, Loaded] | None = None
        self._cached: dict[tuple[str, tuple[Any, ...]], Loaded] = {}
        # For each pipeline and its inputs' dtypes, the plans so far that needed a build.
        self._cold_plans: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._cached)

    def get(self, pipeline: Pipeline, request: tuple[Any, ...], patience: Patience) -> Loaded:
        """`request` has a Request's fields. A plain tuple is the same key, and quicker to make."""
        key = (cache_key(pipeline), request)
        loaded = self._cached.get(key)
        if loaded is None:
            if patience is not Patience.BUILD:
                raise TooSlow(Patience.BUILD)
            with self._lock:
                loaded = self._cached.get(key) or self._keep(key, self._load(pipeline, Request(*request)))
        loaded.used = True
        return loaded

    def _keep(self, key: tuple[str, tuple[Any, ...]], loaded: Loaded) -> Loaded:
        """The oldest plans go first, but one that has run since it was last looked at gets another round."""
        tables = loaded.table_bytes + sum(other.table_bytes for other in self._cached.values())
        while self._cached and (len(self._cached) >= _MOST_PLANS or tables > _MOST_TABLE_BYTES):
            oldest = next(iter(self._cached))
            other = self._cached.pop(oldest)
            if other.used:
                other.used = False
                self._cached[oldest] = other
            else:
                tables -= other.table_bytes
        self._cached[key] = loaded
        return loaded

    def _load(self, pipeline: Pipeline, request: Request) -> Loaded:
        target = replace(self.target, tuning=self.forced or self.winners.get(pipeline, request) or self.target.tuning)
        family = (cache_key(pipeline), request.delivery, *(each.dtype for _, each in request.signatures))
        while True:
            plan = self._plan(pipeline, request, target)
            if any(step.kernel and not self.programs.has(step.kernel) for step in plan.steps):
                if self._cold_plans[family] >= _MOST_COLD_PLANS:
                    # Sizes keep changing in ways that need new kernels, so all but large tensors now share one.
                    plan = self._plan(pipeline, request, replace(target, specialise_from=target.specialise_from * 16))
                if len(self._cold_plans) > 4 * _MOST_PLANS:
                    self._cold_plans.clear()
                self._cold_plans[family] += 1
            try:
                return Loaded(plan, request, self.programs, self._limit)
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
            self.latest = None
            self._cached = {
                key: plan for key, plan in self._cached.items() if pipeline and key[0] != cache_key(pipeline)
            }
            self._cold_plans.clear()
