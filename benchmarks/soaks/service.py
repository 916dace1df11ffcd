"""Loads examples/service.py with concurrent clients, beside the same service on OpenCV in a thread pool.

Clients post NV12 frames over loopback, and one request in ten hangs up midway. Every answer is checked, and
clflow's server must keep its memory flat. The clients share the machine with the server.
"""

import argparse
import asyncio
import contextlib
import io
import os
import platform
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import cv2
import numpy as np
import psutil

from benchmarks import peers
from benchmarks.harness import ROOT

SIZES = [(1080, 1920), (720, 1280), (972, 1296)]
HANG_UPS = 0.1
# Pools and the allocator take a while to reach their size, so the first third of a run is not compared.
ALLOWED_GROWTH = 32 << 20


class OpenCVEngine:
    """What the service asks of an engine, done the quickest way we know in OpenCV: by a table, plane by plane."""

    empty = staticmethod(np.empty)

    def __init__(self, workers, threads):
        cv2.setNumThreads(threads)
        self._pool = ThreadPoolExecutor(workers)

    async def run(self, pipeline, frame):
        loop, nv12 = asyncio.get_running_loop(), frame.data.reshape(-1, frame.width)
        return {"tensor": await loop.run_in_executor(self._pool, peers.opencv_camera, nv12)}


def serve_with_opencv(port, workers, threads):
    import uvicorn

    from examples.service import app

    app.state.engine = OpenCVEngine(workers, threads)
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, lifespan="off")


@contextlib.contextmanager
def server(*arguments):
    """Starts `python ARGUMENTS --port N` on a free loopback port, and gives the process and the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    process = subprocess.Popen(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(ROOT)})
    try:
        watched, deadline = psutil.Process(process.pid), time.monotonic() + 120
        while not any(each.status == "LISTEN" and each.laddr.port == port for each in watched.net_connections()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start")
            time.sleep(0.1)
        yield watched, port
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def make_cases(count=12):
    """Pairs of a whole HTTP request and the body that must answer it."""
    rng, cases = np.random.default_rng(0), []
    for number in range(count):
        height, width = SIZES[number % len(SIZES)]
        nv12 = rng.integers(0, 256, (height * 3 // 2, width), np.uint8)
        np.save(answer := io.BytesIO(), peers.opencv_camera(nv12))
        head = f"POST /nv12?height={height}&width={width} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {nv12.size}"
        cases.append((head.encode() + b"\r\n\r\n" + nv12.tobytes(), answer.getvalue()))
    return cases


def is_right(answer, expected):
    if answer == expected:
        return True
    if platform.machine().lower() in ("x86_64", "amd64") or len(answer) != len(expected):
        return False
    # On Arm, OpenCV's resize rounds another way, by one level at most.
    ours, theirs = (np.load(io.BytesIO(body)).astype(np.float32) for body in (answer, expected))
    return bool(np.abs(ours - theirs).max() < 1.5 / 255)


@dataclass
class Report:
    seconds: float = 0
    cpu_seconds: float = 0
    latencies: list = field(default_factory=list)
    memory: list = field(default_factory=list)
    wrong: int = 0
    hung_up: int = 0

    @property
    def rate(self):
        return len(self.latencies) / self.seconds

    @property
    def thirds(self):
        """The server's median resident memory in the middle third of the run, and in the last."""
        third = len(self.memory) // 3
        return statistics.median(self.memory[third : 2 * third]), statistics.median(self.memory[2 * third :])

    @property
    def growth(self):
        return self.thirds[1] - self.thirds[0]


async def _receive(connection):
    """One response's status and body. Sockets are used bare, to leave the processor to the server."""
    loop, start = asyncio.get_running_loop(), b""
    while b"\r\n\r\n" not in start:
        if not (more := await loop.sock_recv(connection, 4096)):
            raise ConnectionError("the server hung up before answering")
        start += more
    head, _, first = start.partition(b"\r\n\r\n")
    body = bytearray(int(head.lower().split(b"content-length:")[1].split()[0]))
    body[: len(first)] = first
    rest = memoryview(body)[len(first) :]
    while rest:
        if not (count := await loop.sock_recv_into(connection, rest)):
            raise ConnectionError("the server hung up in its answer")
        rest = rest[count:]
    return int(head.split()[1]), body


async def _client(port, cases, rng, deadline, report):
    loop = asyncio.get_running_loop()
    while time.monotonic() < deadline:
        with socket.socket() as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(connection, ("127.0.0.1", port))
            while time.monotonic() < deadline:
                request, expected = rng.choice(cases)
                if rng.random() < HANG_UPS:
                    moment = rng.choice(["upload", "work", "answer"])
                    sent = rng.randrange(200, len(request)) if moment == "upload" else len(request)
                    await loop.sock_sendall(connection, memoryview(request)[:sent])
                    if moment == "answer":
                        await loop.sock_recv(connection, 4096)
                    report.hung_up += 1
                    break
                began = time.monotonic()
                await loop.sock_sendall(connection, request)
                status, answer = await _receive(connection)
                report.latencies.append(time.monotonic() - began)
                report.wrong += status != 200 or not is_right(answer, expected)


async def _load(process, port, cases, clients, seconds):
    report, began, cpu_before = Report(), time.monotonic(), sum(process.cpu_times()[:2])
    async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(_client(port, cases, random.Random(seed), began + seconds, report))
        while time.monotonic() < began + seconds or len(report.memory) < 3:
            report.memory.append(process.memory_info().rss)
            await asyncio.sleep(0.1)
    report.seconds, report.cpu_seconds = time.monotonic() - began, sum(process.cpu_times()[:2]) - cpu_before
    return report


def measure(arguments, cases, clients, seconds):
    with server(*arguments) as (process, port):
        # Each size is planned once, and that is no part of the steady rate.
        warm_up = asyncio.run(_load(process, port, cases, 4, min(seconds, 2)))
        report = asyncio.run(_load(process, port, cases, clients, seconds))
    report.wrong += warm_up.wrong
    return report


def opencv_arguments(workers, threads):
    return ["-m", "benchmarks.soaks.service", "--serve-opencv", workers, threads]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--serve-opencv", type=int, nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve_opencv:
        return serve_with_opencv(args.port, *args.serve_opencv)

    cases, cores = make_cases(), os.cpu_count()
    settings = sorted({(1, 1), (1, cores), (cores, 1), (cores, cores), (2 * cores, 1)})
    trials = {each: measure(opencv_arguments(*each), cases, args.clients, args.seconds / 5) for each in settings}
    best = max(trials, key=lambda each: trials[each].rate)
    ours = measure(["examples/service.py"], cases, args.clients, args.seconds)
    theirs = measure(opencv_arguments(*best), cases, args.clients, args.seconds)

    print(f"\n{args.clients} clients for {args.seconds:g} s, on {cores} cores, with OpenCV {cv2.__version__}")
    print("OpenCV's answers/s by (workers, threads):", {each: round(trial.rate) for each, trial in trials.items()})
    print("\n| Service | Answers/s | Median, ms | 99th percentile, ms | CPU ms each | Wrong | Hang-ups | Memory, MiB |")
    print("|---" * 8 + "|")
    for name, report in {"clflow": ours, f"OpenCV, {best[0]} workers of {best[1]} threads": theirs}.items():
        median, slowest = np.percentile(report.latencies, [50, 99]) * 1000
        memory = " then ".join(f"{size / 2**20:.0f}" for size in report.thirds)
        cpu = 1000 * report.cpu_seconds / len(report.latencies)
        cells = [
            name,
            round(report.rate),
            round(median),
            round(slowest),
            f"{cpu:.1f}",
            report.wrong,
            report.hung_up,
            memory,
        ]
        print("|", " | ".join(map(str, cells)), "|")
    if ours.wrong or theirs.wrong:
        return "some answers were wrong"
    return "clflow's memory grew" if ours.growth > ALLOWED_GROWTH else None


if __name__ == "__main__":
    sys.exit(main())
