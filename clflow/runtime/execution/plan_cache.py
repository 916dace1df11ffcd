"""Finds the plan for a pipeline and its inputs on one device, and compiles it if there is none.

A general plan serves a shape until that shape has a specialised plan of its own, which it gets on request or once it
repeats.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from clflow.compiler.target import Tuning
from clflow.errors import ClflowError
from clflow.ir.binder import binder
from clflow.ir.symbols import NeedsNumbers, Trace
from clflow.ir.tensor import Shape
from clflow.pipeline.model import Pipeline, resamples
from clflow.planner.outline import has_open_sizes, request_outline, with_symbols
from clflow.planner.parts import Request
from clflow.runtime.execution.compiling import Compiler, sizes_to_pad
from clflow.runtime.execution.loaded import BuiltPlan, SizedPlan
from clflow.runtime.execution.traits import traits_of
from clflow.runtime.execution.tuning_cache import Winners
from clflow.util.workers import KeyedLocks, hand_over, long_wait

_log = logging.getLogger("clflow")
MOST_PLANS = 256
_MOST_TABLE_BYTES = 256 << 20
# The general plans of one outline, and the shapes of it that are specialised for being large, or a stream's first.
_MOST_VARIANTS, _MOST_EXPECTED = 8, 2
# A shape repeats if it keeps coming back before this many others have.
_RECENT = 16

# A pipeline's key, and a request or an outline. A plain tuple is the same key as a request, and quicker to make.
_Key = tuple[str, Hashable]


class Family:
    """The specialised plan of a request, or the general ones of an outline. Fields are written in one step each."""

    def __init__(self, sized: SizedPlan | None = None, takes_symbols: bool = True) -> None:
        self.sized, self.table_bytes = sized, sized.built.table_bytes if sized else 0
        self.takes_symbols = takes_symbols
        # Whether it was found since eviction last looked.
        self.used = True
        # The newest comes first.
        self.variants: tuple[BuiltPlan, ...] = ()
        # Quick forms of `sizes_to_pad`, each of which gives None for the sizes that fail its guards.
        self.measures: tuple[Callable[..., Shape | None], ...] = ()
        self.expected = 0

    def fit(self, numbers: Shape) -> tuple[BuiltPlan, Shape] | None:
        for built in self.variants:
            if (row := built.binder.row(*numbers)) is not None:
                return built, row
        return None


def _varies_by_value(pipeline: Pipeline, request: Request) -> bool:
    """Whether a specialised plan would hold one item's draws, or one file's header."""
    return traits_of(pipeline).is_random or any(signature.jpeg for _, signature in request.signatures)


def input_bytes(signatures: Sequence[Any]) -> int:
    return sum([math.prod(each.shape) * each.dtype.itemsize for each in signatures if not each.jpeg])


def _large_bytes(pipeline: Pipeline) -> int:
    """From this size, tuned kernels are worth waiting for. A resize is a sign that other sizes will follow."""
    return 16 << 20 if resamples(pipeline) else 4 << 20


def may_vary(pipeline: Pipeline, request: Request) -> bool:
    """Whether a general plan would suit any request but this one."""
    return _varies_by_value(pipeline, request) or has_open_sizes(request, traits_of(pipeline).open_sizes)


class Plans:
    def __init__(self, compiler: Compiler, winners: Winners) -> None:
        self.compiler, self.winners = compiler, winners
        # The tuning on trial. Only the thread that tunes sets it, on a cache of its own.
        self.forced: Tuning | None = None
        # Held while that one plan is compiled, so that those who need the same share the work.
        self._compiling = KeyedLocks()
        # Never held while compiling. The fields below are written under it.
        self._lock = threading.Lock()
        self._cached: dict[_Key, Family] = {}
        # The runs of each shape that a general plan served lately, the latest last.
        self._repeats: dict[_Key, int] = {}
        self.specialising = False
        self.compiled = 0

    def __len__(self) -> int:
        return len(self._cached)

    def own(self, key: str, request: Hashable) -> SizedPlan | None:
        """The specialised plan, if there is one already. `key` is the pipeline's."""
        if entry := self._cached.get((key, request)):
            entry.used = True
        return entry.sized if entry else None

    def ready(self, pipeline: Pipeline, request: Request) -> SizedPlan | None:
        """A general plan bound to one item, if that takes no compiling."""
        outlined, numbers = request_outline(request, traits_of(pipeline).open_sizes)
        if found := self.family(pipeline, outlined).fit(numbers):
            self.count_repeat(pipeline, request)
        return found[0].for_one(found[1]) if found else None

    def find(self, pipeline: Pipeline, request: Request) -> SizedPlan:
        """The plan for one item."""
        if sized := self.own(traits_of(pipeline).key, request):
            return sized
        is_large = input_bytes([signature for _, signature in request.signatures]) >= _large_bytes(pipeline)
        return self.expect(pipeline, request) if is_large else self._shared(pipeline, request)

    def _shared(self, pipeline: Pipeline, request: Request) -> SizedPlan:
        """A general plan, if one suits the request."""
        if sized := self.ready(pipeline, request):
            return sized
        found = self.general(pipeline, request) if may_vary(pipeline, request) else None
        return found[0].for_one(found[1]) if found else self.specialised(pipeline, request)

    def family(self, pipeline: Pipeline, outlined: Hashable) -> Family:
        traits = traits_of(pipeline)
        if (family := self._cached.get((traits.key, outlined))) is None:
            family = self._keep((traits.key, outlined), Family(takes_symbols=traits.takes_symbols))
        family.used = True
        return family

    def add_variant(
        self, pipeline: Pipeline, request: Request, numbers: Shape, family: Family
    ) -> tuple[BuiltPlan, Shape] | None:
        """A general plan that suits the request, and its row there. None if it needs a specialised one."""
        if not (self.compiler.target.specialise_after or _varies_by_value(pipeline, request)):
            return None
        with long_wait(), self._compiling.holding(family):
            if (found := family.fit(numbers)) or not family.takes_symbols or len(family.variants) >= _MOST_VARIANTS:
                return found
            try:
                built = self.compiler.general(pipeline, request)
            except NeedsNumbers:
                _log.info("this pipeline is too involved for a general plan, so each shape gets its own")
                family.takes_symbols = False
                return None
            except ClflowError:
                # A specialised plan needs a little less memory. If it fails too, its error has the exact figures.
                return None
            with self._lock:
                family.variants = (built, *family.variants)
                family.table_bytes += built.table_bytes
                self.compiled += 1
            return family.fit(numbers)

    def general(self, pipeline: Pipeline, request: Request) -> tuple[BuiltPlan, Shape] | None:
        outlined, numbers = request_outline(request, traits_of(pipeline).open_sizes)
        family = self.family(pipeline, outlined)
        return family.fit(numbers) or self.add_variant(pipeline, request, numbers, family)

    def specialised(self, pipeline: Pipeline, request: Request) -> SizedPlan:
        key = traits_of(pipeline).key
        with long_wait(), self._compiling.holding((key, request)):
            if (sized := self.own(key, request)) is None:
                sized = self.compiler.specialised(pipeline, request, self.forced or self.winners.get(pipeline, request))
                self._keep((key, request), Family(sized))
            return sized

    def expect(self, pipeline: Pipeline, request: Request, always: bool = False) -> SizedPlan:
        """The plan for a shape that is likely to come again. The number of boxes changes from frame to frame."""
        traits = traits_of(pipeline)
        if sized := self.own(traits.key, request):
            return sized
        family = self.family(pipeline, request_outline(request, traits.open_sizes)[0])
        due = always or (family.expected < _MOST_EXPECTED and not traits.has_boxes)
        if _varies_by_value(pipeline, request) or not due:
            return self._shared(pipeline, request)
        sized = self.specialised(pipeline, request)
        family.expected += not always
        return sized

    def sizes_to_pad(self, pipeline: Pipeline, request: Request) -> Shape:
        """An item's own sizes where its list is padded to the largest. It takes no plan, and builds nothing."""
        rules = traits_of(pipeline).open_sizes
        outlined, numbers = request_outline(request, rules)
        family = self.family(pipeline, outlined)
        for measure in family.measures:
            if found := measure(*numbers):
                return found
        if family.takes_symbols and len(family.measures) < _MOST_VARIANTS:
            with contextlib.suppress(NeedsNumbers):
                sizes = sizes_to_pad(pipeline, with_symbols(request, rules, trace := Trace()))
                family.measures += (measure := binder(trace, sizes),)
                return measure(*numbers) or ()
        return sizes_to_pad(pipeline, request)

    def count_repeat(self, pipeline: Pipeline, request: Request) -> None:
        """Note a run on a general plan. A shape that repeats is specialised in the background."""
        if request.largest or _varies_by_value(pipeline, request):
            return
        key = traits_of(pipeline).key, request
        with self._lock:
            runs = self._repeats[key] = self._repeats.pop(key, 0) + 1
            if len(self._repeats) > _RECENT:
                del self._repeats[next(iter(self._repeats))]
            if self.specialising or runs < self.compiler.target.specialise_after:
                return
            self.specialising = True
        hand_over(self._specialise_aside, pipeline, request, key)

    def _specialise_aside(self, pipeline: Pipeline, request: Request, key: _Key) -> None:
        runs = 0
        try:
            self.specialised(pipeline, request)
        except Exception as error:
            _log.info("a shape that repeats stays on its general plan: %s", error)
            runs = -(1 << 62)
        finally:
            with self._lock:
                if self._repeats.pop(key, None) is not None and runs:
                    self._repeats[key] = runs
                self.specialising = False

    def _keep(self, key: _Key, new: Family) -> Family:
        """The oldest entries go first, but one that has run since it was last looked at gets another round."""
        evicted = []
        with self._lock:
            if key in self._cached:
                return self._cached[key]
            tables = new.table_bytes + sum(entry.table_bytes for entry in self._cached.values())
            while self._cached and (len(self._cached) >= MOST_PLANS or tables > _MOST_TABLE_BYTES):
                oldest = next(iter(self._cached))
                entry = self._cached.pop(oldest)
                if entry.used:
                    entry.used = False
                    self._cached[oldest] = entry
                else:
                    tables -= entry.table_bytes
                    evicted.append(entry)
            self._cached[key] = new
            self.compiled += new.sized is not None
        for old in evicted:
            for built in [old.sized.built] if old.sized else old.variants:
                _log.debug("evicted the plan for %s", ", ".join(map(str, built.plan.inputs.values())))
        return new

    def forget(self, pipeline: Pipeline | None = None) -> None:
        """Drop the specialised plans of one pipeline, or else every plan."""
        with self._lock:
            name = pipeline and traits_of(pipeline).key
            self._cached = {
                key: entry for key, entry in self._cached.items() if name and not (entry.sized and key[0] == name)
            }
