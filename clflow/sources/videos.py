"""Video files, cameras and network streams as frames, decoded by PyAV (the extra `video`)."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import stat
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Literal, Self

from clflow.errors import ClflowError, InputError
from clflow.sources import tracks
from clflow.sources.decoded import DecodedFrame, Reading, described
from clflow.sources.decoding import Decoding
from clflow.sources.hardware import checked_choice
from clflow.sources.timing import Selection
from clflow.util.reading import reader_has_left
from clflow.util.workers import cores

_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "udp")
_CAMERA_DEMUXERS = ("v4l2", "video4linux2", "avfoundation", "dshow")
# In seconds: the pause before the first try to reconnect, the longest that doubling makes it, and its steps.
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_STEP = 0.25, 8, 0.05
_log = logging.getLogger("clflow")
# The ids of the videos that are open.
_being_read: set[int] = set()


def _locate(source: str | int | os.PathLike[str]) -> tuple[str, str | None, bool]:
    """What FFmpeg opens, the demuxer that it needs if it cannot tell, and whether frames come in real time."""
    if isinstance(source, int):
        if sys.platform == "darwin":
            return str(source), "avfoundation", True
        if sys.platform == "win32":
            raise InputError("on Windows a camera goes by name: give 'video=NAME' with the demuxer 'dshow'")
        source = f"/dev/video{source}"
    if not isinstance(source, str | os.PathLike):
        hint = "; `sources.clip` takes a file's bytes" * isinstance(source, bytes)
        raise InputError(f"a video is a path, a URL or a camera's number, not {type(source).__name__}{hint}")
    name = os.fspath(source)
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+]*)://", name):
        return name, None, scheme[1].lower() in _LIVE_SCHEMES
    if os.path.exists(name):
        camera = stat.S_ISCHR(os.stat(name).st_mode) and os.path.realpath(name).startswith("/dev/video")
        # An absolute path keeps FFmpeg from taking "12:30.mp4" for a protocol.
        return os.path.abspath(name), "v4l2" if camera else None, camera
    return name, None, False


def is_connected_to(source: str | int | os.PathLike[str], demuxer: str | None) -> bool:
    """Whether it is a camera or a URL, which may be lost and come back."""
    address, _, live = _locate(source)
    return live or demuxer in _CAMERA_DEMUXERS or "://" in address


class _Lost(ClflowError):
    """The connection has failed, and another try may succeed."""


class Video:
    """An iterator of `DecodedFrame`s, which opens its source at the first frame and closes it at the last.

    `live` says whether frames come in real time, so that falling behind should drop them; a camera over HTTP is known
    for one only once it is open. From then on, `frames` and `rate` (per second) are what the source claims, or None.
    `skipped` counts the frames lost to damage, and `reconnects` the times that frames came again after a loss.
    """

    def __init__(
        self,
        place: tracks.Place,
        live: bool,
        reading: Reading,
        selection: Selection,
        errors: str | None,
        reconnect: bool,
    ) -> None:
        self._place, self._reading, self._selection, self._errors = place, reading, selection, errors
        self.live = live
        self.frames: int | None = None
        self.rate: float | None = None
        self.skipped = self.reconnects = 0
        self._closed = False
        self._iterator = self._read_again_and_again() if reconnect else self._read()

    def __iter__(self) -> Iterator[DecodedFrame]:
        # The generator itself, which a stream closes when it is left.
        return self._iterator

    def __next__(self) -> DecodedFrame:
        return next(self._iterator)

    def close(self) -> None:
        """If another thread is waiting for a frame, the video ends there, once its read or its pause is over."""
        self._closed = True
        with contextlib.suppress(ValueError):
            self._iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_wanted(self) -> bool:
        return not (self._closed or reader_has_left.get()())

    def _read_again_and_again(self) -> Generator[DecodedFrame, None, None]:
        pause, had_frames = _FIRST_PAUSE, False
        while self._is_wanted():
            cause = f"{self._place.label}: the stream has ended"
            try:
                with contextlib.closing(self._read(_Lost)) as frames:
                    for count, frame in enumerate(frames):
                        if not count:
                            self.reconnects += had_frames
                            pause, had_frames = _FIRST_PAUSE, True
                        yield frame
            except _Lost as error:
                cause = str(error)
            if self._is_wanted():
                _log.warning("%s; trying again in %g seconds", cause, pause)
            due, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            while self._is_wanted() and time.monotonic() < due:
                time.sleep(_PAUSE_STEP)

    def _count_loss(self, frames: int) -> None:
        self.skipped += frames

    def _chosen(self, track: tracks.Track) -> Iterator[DecodedFrame | None]:
        """None stands for a frame that is left out."""
        selection = self._selection
        self.live |= track.is_jpeg_camera
        self.frames = (selection.takes_all() and track.stream.frames) or None
        self.rate = min(filter(None, [not track.is_jpeg_camera and track.rate, selection.fps]), default=None)
        skips = self._errors == "skip" or (self._errors is None and self.live)
        # FFmpeg gives each decoder a thread for every core, which only costs memory and time when many are at work.
        track.start_decoder(self.live, 0 if len(_being_read) < 2 else min(max(cores() // len(_being_read), 2), 16))
        on_loss = self._count_loss if skips else None
        advice = "; errors='skip' or --errors skip would go on without those frames"
        for frame, seconds in Decoding(track, selection.start, on_loss, self._is_wanted if self.live else None, advice):
            self._closed |= selection.has_ended(seconds, track.tick)
            wanted = selection.takes(seconds, track.tick) and not self._closed
            yield described(frame, self._reading, seconds, track.aspect) if wanted else None

    def _read(self, lost: type[ClflowError] = ClflowError) -> Generator[DecodedFrame, None, None]:
        av, place = tracks.pyav(), self._place
        count, asked = 0, time.monotonic()
        _being_read.add(id(self))
        try:
            with tracks.opened(place) as track:
                for frame in self._chosen(track):
                    if self._closed or (frame is None and not self._is_wanted()):
                        return
                    if frame is not None:
                        yield frame
                    count, asked = count + 1, time.monotonic()
        except av.FFmpegError as error:
            # Each demuxer has its own error for having been cut off, so the clock tells.
            timed_out = place.timeout is not None and time.monotonic() - asked >= place.timeout
            if count and track.is_jpeg_camera and not timed_out:
                # Such a stream has no other end than the camera's hanging up.
                return
            cause = f"nothing came for {place.timeout:g} seconds" if timed_out else error.strerror
            # Another try would mend none of these, and a camera may lock out whoever repeats a wrong password.
            lasting = av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError, av.error.ProtocolNotFoundError
            is_stored = not (place.is_remote or self.live)
            kind = InputError if is_stored else ClflowError if isinstance(error, lasting) else lost
            doing = f"read past frame {count:,}" if count else "read it as video"
            raise kind(f"{place.label}: cannot {doing}: {cause}") from None
        finally:
            _being_read.discard(id(self))


def video(
    source: str | int | os.PathLike[str],
    *,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    hardware: bool | str = False,
    errors: Literal["raise", "skip"] | None = None,
    upright: bool = True,
    matrix: str | None = None,
    range: str | None = None,
    transfer: str | None = None,
    convert: str | None = None,
    demuxer: str | None = None,
    options: Mapping[str, str] | None = None,
    timeout: float | None = 10,
    reconnect: bool = False,
) -> Video:
    """The frames of a file, a URL, or a camera (an index or a device's path), as a source for `stream`.

    It gives those from `start` until just before `end`, in seconds. `fps` keeps the first at or after each multiple of
    1/fps. With `hardware`, a GPU decodes them if it can; that may name a device, as "cuda:1" or "vaapi" does.

    Damage raises InputError in the place of the frames that it ruins, and a file that is cut short does so after its
    whole frames. With `errors="skip"`, which is the default for live sources, such frames are left out and counted.

    Planes go in as decoded, and `upright` has a pipeline rotate and mirror them as a player does. `matrix`, `range` and
    `transfer` override the video's tags. `convert` names a pixel format, such as "rgb24", to bring every frame to on
    the CPU. `demuxer` and `options` go to FFmpeg, as its `-f` and input options do. `timeout` bounds, in seconds, each
    wait for a camera or the network.

    With `reconnect`, a camera or a URL is taken to be live, and is opened again whenever it fails, ends or falls
    silent, after a pause that doubles from 0.25 to 8 seconds. A refused password is still an error.

    Every frame has memory of its own, so `stream(..., copy=False)` is safe.
    """
    tracks.pyav()
    address, implied, live = _locate(source)
    demuxer, options, remote = demuxer or implied, dict(options or {}), "://" in address
    live |= demuxer in _CAMERA_DEMUXERS or reconnect
    if not (remote or demuxer or os.path.exists(address)):
        raise InputError(f"{address}: no such file or camera")
    if errors not in (None, "raise", "skip"):
        raise InputError(f"errors is 'raise' or 'skip', not {errors!r}")
    if reconnect and not is_connected_to(source, demuxer):
        raise InputError(f"{source}: reconnect is for cameras and live streams, and would play a file for ever")
    if address.lower().startswith("rtsp"):
        # Over UDP, a busy host loses packets, and with them each frame up to the next key frame.
        options.setdefault("rtsp_transport", "tcp")
    # Camera addresses often hold a password, which must stay out of logs.
    label = re.sub(r"(?<=://).*@|\?.*", "", address) if remote else str(source)
    place = tracks.Place(
        address, label, demuxer, options, timeout if remote or live else None, checked_choice(hardware)
    )
    reading = Reading.checked(matrix, range, transfer, upright, convert)
    return Video(place, live, reading, Selection(fps, start, end), errors, reconnect)
