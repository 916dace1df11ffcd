"""H.264 files of a camera that pans across the photo."""

import numpy as np
from PIL import Image

from benchmarks.harness import PHOTO, peer

RATE = 30
av = peer("av")


def write(path, frames, group=250, size=(1080, 1920)):
    """With x264's preset `veryfast`, B-frames included, at about 5 Mbit/s for 1080p."""
    height, width = size
    scene = np.asarray(Image.open(PHOTO).resize((width + 4 * frames, height + 2 * frames)))
    grain = np.random.default_rng(0).integers(-12, 13, (*scene.shape[:2], 1), np.int16)
    scene = av.VideoFrame.from_ndarray((scene + grain).clip(0, 255).astype("uint8"), "rgb24").reformat(format="yuv420p")
    planes = [np.frombuffer(plane, "uint8").reshape(plane.height, -1) for plane in scene.planes]
    with av.open(str(path), "w") as file:
        options = {"preset": "veryfast", "x264-params": f"keyint={group}:scenecut=0"}
        stream = file.add_stream("libx264", RATE, options, width=width, height=height, bit_rate=height * width * 5 // 2)
        stream.thread_type = "FRAME"
        for at in range(frames):
            parts = [
                p[2 * at // by :, 4 * at // by :][: height // by, : width // by] for p, by in zip(planes, (1, 2, 2))
            ]
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.concatenate(parts, None).reshape(-1, width), "yuv420p"))
            )
        file.mux(stream.encode())
    return path


def repeat(source, path, times):
    """A long file, made without encoding."""
    with av.open(str(path), "w") as file:
        for turn in range(times):
            with av.open(str(source)) as short:
                stream = file.streams[0] if turn else file.add_stream_from_template(short.streams.video[0])
                shift = turn * short.streams.video[0].duration
                for packet in short.demux(video=0):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        file.mux(packet)
    return path
