"""Times clflow's own rows under an older checkout and under this one, in turn, and marks those that lose over 5%.

Each version has a process of its own, new for each round, and both must give the same bytes. Kernel times hardly
differ between processes, so after the first round they are taken again only where they seem to lose.
"""

import argparse
import contextlib
import multiprocessing
import re
import statistics
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ALLOWED = 1.05
TURNS = {"device": 3, "host": 4, "once": 1}
ROW_SECONDS = 90


def _serve(checkout, device, connection):
    """Answers None with the rows' clocks, a row's name with its checksum, and True with a measurement."""
    sys.path.insert(0, str(checkout))
    import clflow

    # The rows come from this checkout, whichever clflow they time.
    del sys.path[0]
    from benchmarks.harness.timing import empty_cache
    from benchmarks.rows import rows

    assert Path(clflow.__file__).parents[1] == checkout, f"clflow came from {clflow.__file__}"
    with empty_cache(), clflow.Engine(device) as engine, clflow.Engine(device, profile=True) as profiled:
        known = rows(engine, profiled)
        with contextlib.ExitStack() as row, contextlib.suppress(EOFError):
            while True:
                request = connection.recv()
                if request is None:
                    answer = {name: each.clock for name, each in known.items()}
                elif request is not True:
                    measure = None
                    row.close()
                    answer, measure = row.enter_context(known[request].set_up())
                else:
                    answer = float(measure())
                connection.send(answer)


class Version:
    """A checkout's process. Any failure ends it, and the next request starts another."""

    def __init__(self, checkout, device):
        self.checkout, self._device, self._process = checkout, device, None

    def send(self, request):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self.checkout, self._device, theirs), daemon=True)
            self._process.start()
            theirs.close()
        self._connection.send(request)

    def receive(self):
        with contextlib.suppress(EOFError):
            if self._connection.poll(ROW_SECONDS):
                return self._connection.recv()
        raise RuntimeError(f"it failed or hung under {self.checkout}")

    def measure(self):
        self.send(True)
        return self.receive()

    def stop(self):
        if self._process is not None:
            self._connection.close()
            self._process.join(10)
            self._process.kill()
            self._process = None


def _ask(versions, request):
    for version in versions:
        version.send(request)
    return [version.receive() for version in versions]


def _pairs(old, new, name, turns, first):
    """Pairs of seconds, old and new. The two take turns at going first."""
    checksums = _ask([old, new], name)
    if checksums[0] != checksums[1]:
        raise RuntimeError("the two outputs differ")
    for turn in range(first, first + turns):
        seconds = {version: version.measure() for version in ([new, old] if turn % 2 else [old, new])}
        yield seconds[old], seconds[new]


def ratio(pairs):
    return statistics.median(new / old for old, new in pairs)


def _line(name, pairs):
    old, new = (statistics.median(times) * 1e3 for times in zip(*pairs))
    low, high = (pick(b / a for a, b in pairs) for pick in (min, max))
    return f"{old:8.4g} {new:8.4g} {ratio(pairs):5.2f} {low:.2f}-{high:.2f} {name}{' LOSES' * (ratio(pairs) > ALLOWED)}"


def compare(old, new, only, rounds):
    """The pairs of seconds of each row that ran, and what went wrong in the others."""
    clocks = {name: clock for name, clock in _ask([old, new], None)[1].items() if re.search(only, name)}
    measured, failed, start = {}, {}, time.monotonic()
    for number in range(rounds):
        for name, clock in clocks.items():
            if name in failed or (number and clock == "device" and ratio(measured[name]) <= ALLOWED):
                continue
            try:
                measured[name] = [*measured.get(name, []), *_pairs(old, new, name, TURNS[clock], number)]
                print(f"{time.monotonic() - start:3.0f} s {_line(name, measured[name])}", file=sys.stderr, flush=True)
            except (RuntimeError, OSError) as error:
                traceback.print_exc(0)
                failed[name] = error
                old.stop()
                new.stop()
        old.stop()
        new.stop()
    return measured, failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("old", type=Path, help="the older checkout")
    parser.add_argument("--device", help="as for Engine; by default, the best")
    parser.add_argument("--only", default="", help="a pattern for the rows: kernel, ticker, run, stream, first call")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.old / "clflow" / "__init__.py").is_file():
        parser.error(f"{options.old} is not a checkout of clflow")
    old, new = (Version(checkout, options.device) for checkout in (options.old.resolve(), ROOT))
    measured, failed = compare(old, new, options.only, options.rounds)
    if not (measured or failed):
        parser.error(f"no row matches {options.only!r}")
    print("  old ms   new ms ratio its range row")
    # The worst come last, where they stay in sight.
    for name in sorted(measured, key=lambda name: ratio(measured[name])):
        print(_line(name, measured[name]))
    for name, error in failed.items():
        print(f"FAILED: {name}: {error}")
    losses = sum(ratio(pairs) > ALLOWED for pairs in measured.values())
    print(f"{losses} of {len(measured)} rows take over {ALLOWED - 1:.0%} longer, and {len(failed)} failed.")
    return int(bool(losses or failed))


if __name__ == "__main__":
    sys.exit(main())
