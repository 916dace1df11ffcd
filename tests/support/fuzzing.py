"""Loads and plans damaged pipeline files: `python -m tests.support.fuzzing --count 100000`.

With `--run`, small accepted ones are run on the device too, which is of use under Oclgrind.
"""

import argparse
import collections
import itertools
import json
import math
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

import clflow
from clflow.compiler.target import Target
from clflow.ir.signature import Signature
from clflow.ir.symbols import NeedsNumbers, Trace
from clflow.pipeline.model import box_sources, graph_for
from clflow.planner.build import build_plan
from clflow.planner.general import PlanBinder
from clflow.planner.outline import open_sizes, request_outline, with_symbols
from clflow.planner.parts import Request
from tests.support.common import engine_with, noise
from tests.support.mutating import MARK, make_case

SECONDS_PER_CASE = 5
MEMORY_CAP = 1 << 30
# Of the cases that plan. A general plan takes several times as long.
GENERAL_SHARE = 0.1
_TARGETS = [
    Target(kind, memory, specialise_from=least)
    for kind, memory in (("gpu", "device"), ("cpu", "host"))
    for least in (0, Target.specialise_from)
]
_BOX_VALUES = [0, 1, 2.5, 7, 11, -3, 1e9, -1e30, math.inf, -math.inf, math.nan]


def _signatures(rng, pipeline, examples):
    """Data that suits the inputs as they now are, though now and then with a size that is 0 or huge."""
    found = {}
    for name, spec in pipeline.inputs.items():
        shape, dtype = examples.get(name, ((2, 3, 4), "float32"))
        shape = list(shape)
        if spec.shape is not None and not spec.image:
            shape = [size if isinstance(size, int) else own for size, own in zip(spec.shape, shape + [2] * 8)]
        if shape and rng.random() < 0.1:
            shape[rng.randrange(len(shape))] = rng.choice([0, 1, 1, 4096, 65536, 2**31, 2**33])
        found[name] = Signature(tuple(shape), np.dtype(spec.dtype or dtype))
    return found


def _refused_at_load(path, case, rng):
    """`load` has said that no data can pass, so this data must not."""
    pipeline = clflow.Pipeline.model_validate(clflow.pipeline.json_reader.read(path).parse())
    try:
        graph_for(pipeline, _signatures(rng, pipeline, case.examples))
    except clflow.ClflowError:
        return
    raise AssertionError("load refused a pipeline that works")


def _general_plans(pipeline, request, specialised, rng):
    """The general plan, if there is one. Bound to these sizes, it must have the specialised plan's outputs."""
    rules = open_sizes(pipeline.inputs, box_sources(pipeline))
    symbolic, (_, sizes) = with_symbols(request, rules, trace := Trace()), request_outline(request, rules)
    try:
        plan = build_plan(graph_for(pipeline, dict(symbolic.signatures)), symbolic, rng.choice(_TARGETS), trace=trace)
    except (NeedsNumbers, clflow.DeviceError):
        return []
    binder = PlanBinder(plan, trace)
    outputs = binder.share(binder.row(*sizes)).outputs
    assert [(own.type, own.way_back.lost) for own in outputs] == [
        (own.type, own.way_back.lost) for own in specialised.outputs
    ]
    return [plan]


def try_case(seed, number, folder):
    """How far a case gets and, if to a plan, the pipeline, signatures and plan. Any other error is a bug."""
    case, rng = make_case(seed, number), random.Random(f"{seed}/{number}/data")
    path = Path(folder, "case.json")
    path.write_bytes(case.text)
    try:
        pipeline = clflow.Pipeline.load(path)
    except clflow.PipelineError as error:
        assert str(error).startswith(str(path)) and len(str(error).encode()) < 5000, ascii(error)
        if isinstance(error, clflow.InputError):
            _refused_at_load(path, case, rng)
        return "refused at load", None
    assert clflow.Pipeline.model_validate(json.loads(pipeline.to_json().encode())) == pipeline
    signatures = _signatures(rng, pipeline, case.examples)
    try:
        graph, request = graph_for(pipeline, signatures), Request(tuple(signatures.items()))
        plan = build_plan(graph, request, rng.choice(_TARGETS), fuse=rng.random() < 0.9)
    except clflow.ClflowError:
        return "refused at planning", None
    plans = [plan, *(_general_plans(pipeline, request, plan, rng) if rng.random() < GENERAL_SHARE else ())]
    assert not any(
        MARK in step.kernel.source + step.kernel.options for each in plans for step in each.steps if step.kernel
    )
    return "planned", (pipeline, signatures, plan)


def small_cases(seed=0):
    """Accepted cases that are quick to run even on a simulator, as (number, pipeline, inputs), without end."""
    with tempfile.TemporaryDirectory() as folder:
        for number in itertools.count():
            _, planned = try_case(seed, number, folder)
            if planned is None:
                continue
            pipeline, signatures, plan = planned
            sizes = [math.prod(each.shape) for each in signatures.values()]
            if max(sizes) <= 20_000 and plan.nbytes <= 60_000 and any(step.kernel for step in plan.steps):
                inputs = {name: noise(each.shape, each.dtype, number) for name, each in signatures.items()}
                if "boxes" in inputs and inputs["boxes"].dtype == np.float32:
                    inputs["boxes"][...] = np.random.default_rng(number).choice(_BOX_VALUES, inputs["boxes"].shape)
                yield number, pipeline, inputs


def run_sample(seed, count):
    plans = [{}, {"specialise_after": 0}, {"specialise_after": 0, "specialise_from": 0}]
    facts = [{"kind": kind, "memory": "device", **each} for kind in ("gpu", "cpu") for each in plans]
    engines = [engine_with(each, compute_queues=1, depth=1) for each in facts]
    for (number, pipeline, inputs), engine in zip(itertools.islice(small_cases(seed), count), itertools.cycle(engines)):
        print(f"case {number}", flush=True)
        result = engine.run_sync(pipeline, inputs)
        assert {name: array.shape for name, array in result.items()} == {
            name: output.shape for name, output in pipeline.infer(inputs).items()
        }
    for engine in engines:
        engine.close()


def _too_slow(*_):
    raise TimeoutError(f"the case took more than {SECONDS_PER_CASE} s of CPU time")


def fuzz(seed, numbers):
    make_case(seed, 0)
    if sys.platform == "linux":
        cap = psutil.Process().memory_info().vms + MEMORY_CAP
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, _too_slow)
    outcomes, slowest = collections.Counter(), (0.0, 0)
    with tempfile.TemporaryDirectory() as folder:
        for number in numbers:
            start = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_CASE)
            try:
                outcomes[try_case(seed, number, folder)[0]] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"case {number}: {make_case(seed, number).text[:2000]!r}", file=sys.stderr)
                traceback.print_exc(limit=-4)
            signal.setitimer(signal.ITIMER_PROF, 0)
            slowest = max(slowest, (time.process_time() - start, number))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return {**outcomes, "slowest seconds": round(slowest[0], 2), "slowest case": slowest[1], "peak MiB": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the first case's number, to repeat a failure")
    parser.add_argument("--run", action="store_true", help="run COUNT small accepted cases on the device")
    options = parser.parse_args()
    if options.run:
        return run_sample(options.seed, options.count)
    report = fuzz(options.seed, range(options.start, options.start + options.count))
    print(json.dumps(report))
    return "failed" in report


if __name__ == "__main__":
    sys.exit(main())
