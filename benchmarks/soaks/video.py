"""Multiplexes cameras that hang up every few seconds, decoded in hardware, to CUDA. Each frame is compared on the GPU.

It fails if a frame differs from that of software decoding, or if memory or descriptors grow after the warm-up.
"""

import argparse
import contextlib
import http.server
import logging
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import clflow
from benchmarks.harness import peer, videos

torch = peer("torch")

_CAMERAS, _FRAMES, _WARM_UP = 16, 90, 0.3
# Decoders come and go, within these bounds.
_GROWTH = {"GPU MiB": 256, "resident MiB": 128, "descriptors": 32}


def _server(data):
    class Camera(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _usage():
    process, (free, total) = psutil.Process(), torch.cuda.mem_get_info()
    return dict(zip(_GROWTH, (total - free >> 20, process.memory_info().rss >> 20, process.num_fds())))


def soak(seconds, path):
    with _server(path.read_bytes()) as server, clflow.Engine() as engine:
        right = torch.cat(
            [
                engine.run_sync("camera_nv12", frame, on_device="cuda").torch()["tensor"]
                for frame in clflow.sources.video(path)
            ]
        )
        address = f"http://127.0.0.1:{server.server_port}/"
        cameras = {str(at): clflow.sources.video(address, hardware=True, reconnect=True) for at in range(_CAMERAS)}
        start, count, wrong, usages = time.monotonic(), 0, 0, []
        with engine.multiplex("camera_nv12", cameras, on_device="cuda") as results:
            for result in results:
                numbers = [member.index % _FRAMES for member in result.members]
                wrong += (result.torch()["tensor"] != right[numbers]).flatten(1).any(1).sum()
                count, elapsed = count + len(numbers), time.monotonic() - start
                if elapsed > seconds * _WARM_UP + len(usages) / 10:
                    usages.append(_usage())
                if elapsed > seconds:
                    break
        server.shutdown()
    third = len(usages) // 3
    growth = {key: max(u[key] for u in usages[-third:]) - max(u[key] for u in usages[:third]) for key in _GROWTH}
    reconnects = sum(camera.reconnects for camera in cameras.values())
    print(f"{count:,} frames, {int(wrong)} wrong, {reconnects} reconnects; growth: {growth}; at the end: {usages[-1]}")
    return not wrong and reconnects and all(growth[key] <= bound for key, bound in _GROWTH.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    logging.getLogger("clflow").addFilter(lambda record: "trying again" not in record.msg)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not soak(parser.parse_args().seconds, videos.write(Path(folder, "camera.ts"), _FRAMES, 30)))
