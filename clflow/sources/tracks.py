"""Opens a video's track and its decoder."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from clflow.errors import ClflowError, InputError
from clflow.sources import avi_index, hardware
from clflow.util.releases import is_before

if TYPE_CHECKING:
    import av

# The codecs that give one frame for each packet, unless that is one field of an interlaced frame.
FRAME_PER_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg1video", "mpeg2video", "mjpeg", "prores", "dnxhd", "ffv1"}
_SELF_DESCRIBING = {*FRAME_PER_PACKET, "mpeg4", "vp8"}
# FFmpeg's own decoders leave a WebM file's alpha out.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_JPEG_STREAMS = ("mpjpeg", "mjpeg", "jpeg_pipe")
_STILL_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "mif2", "avif")
# Where the marks of tar and zip files lie. FFmpeg would play the JPEGs in either as a video.
_ARCHIVES = {b"ustar": 257, b"PK\x03\x04": 0}
_TIMESTAMPS_MAY_JUMP = 0x200
I_FRAME = 1
_log = logging.getLogger("clflow")


def pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise ClflowError("reading video needs PyAV: pip install 'clflow[video]'") from None
    return av


class Place(NamedTuple):
    """A video's address or its bytes, what messages call it, and how FFmpeg is to open it."""

    address: str | bytes
    label: str
    demuxer: str | None = None
    options: Mapping[str, str] = {}
    timeout: float | None = None
    hardware: bool | str = False

    @property
    def is_remote(self) -> bool:
        return isinstance(self.address, str) and "://" in self.address

    @property
    def size(self) -> int | None:
        """In bytes, if it is a file or in memory, and so can be read twice."""
        if isinstance(self.address, bytes):
            return len(self.address)
        return os.path.getsize(self.address) if os.path.isfile(self.address) else None

    def open(self) -> io.BufferedIOBase:
        return io.BytesIO(self.address) if isinstance(self.address, bytes) else open(self.address, "rb")


class Track:
    """A container's best video stream. Its timestamps count `tick`s of a second, and the video starts at `origin`."""

    def __init__(self, container: av.container.InputContainer, place: Place, quietly: bool) -> None:
        self.container, self.place = container, place
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{place.label}: it holds no video that FFmpeg can decode")
        self.stream = cast(Any, stream)
        self.decoder: Any = stream.codec_context
        self.demuxer, self.codec = container.format.name.partition(",")[0], self.decoder.codec.canonical_name
        self.tick, self.origin = float(stream.time_base or 0), (container.start_time or 0) / 1e6
        # Dividing by this gives 0.3 where multiplying by a tick gives 0.30000000000000004.
        self.ticks_a_second = float(1 / stream.time_base) if stream.time_base else math.inf
        # The container's start is rounded to a microsecond.
        if self.stream.start_time is not None and abs(self.stream.start_time * self.tick - self.origin) < 1e-6:
            self.origin = self.stream.start_time / self.ticks_a_second
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 0) or None
        self.may_jump = bool(container.format.flags & _TIMESTAMPS_MAY_JUMP)
        # JPEGs that follow each other with no end carry no times, and FFmpeg would assume 25 a second.
        self.is_jpeg_camera = place.is_remote and self.demuxer in _JPEG_STREAMS and (container.size or 0) <= 0
        # The seconds that the packets of all streams reach so far, as the sound may outlast the pictures.
        self.end = 0.0
        self._told_of_software = quietly or not place.hardware

    @property
    def aspect(self) -> float:
        """A pixel's width over its height. The container's word wins over that of the frames decoded so far."""
        return float(self.stream.sample_aspect_ratio or self.decoder.sample_aspect_ratio or 1)

    def start_decoder(self, live: bool = False, threads: int = 0) -> None:
        """With no number of threads, FFmpeg chooses."""
        av, own = pyav(), self.decoder
        has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in self.stream.metadata.items())
        if has_alpha and _ALPHA_DECODERS.get(self.codec) in av.codecs_available:
            self.decoder = av.CodecContext.create(_ALPHA_DECODERS[self.codec], "r")
            for tag in ("colorspace", "color_range", "color_trc", "color_primaries"):
                setattr(self.decoder, tag, getattr(own, tag))
        # Decoding several frames at once is faster, but holds each one back, which a live source cannot afford.
        self.decoder.thread_type = "SLICE" if live or self.decoder.is_hwaccel else "AUTO"
        self.decoder.thread_count = threads
        if self.codec == "mjpeg":
            # Otherwise a broken JPEG gives a frame that is partly the one before, with no flag.
            self.decoder.options = {**self.decoder.options, "err_detect": "explode"}
        self.decoder.open()

    @property
    def delay(self) -> int:
        """How many more packets the decoder's threads take before they report on one."""
        decoder = self.decoder
        has_threads = decoder.codec.capabilities & pyav().codec.Capabilities.frame_threads
        return max(decoder.thread_count - 1, 0) if has_threads and decoder.thread_type.name == "AUTO" else 0

    def decode(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        """With no packet, it gives the frames that the decoder still holds."""
        frames: list[av.VideoFrame] = self.decoder.decode(packet)
        if frames and not self._told_of_software:
            self._told_of_software = True
            # A profile or a size that the hardware lacks shows only now.
            if not self.decoder.is_hwaccel or self.decoder.pix_fmt == (self.decoder.sw_format or frames[0].format).name:
                has_none = hardware.working_device(self.place.hardware) is None
                cause = "no hardware decoder works here" if has_none else f"the hardware lacks this {self.codec}"
                _log.warning("%s: it is decoded in software, as %s", self.place.label, cause)
        return frames

    def _spare_decoder(self) -> Any:
        """It has one thread, and so holds back no error."""
        own = self.stream.codec_context
        decoder = pyav().CodecContext.create(own.name, "r")
        decoder.extradata, decoder.width, decoder.height, decoder.thread_count = own.extradata, own.width, own.height, 1
        return decoder

    def starts_refresh(self, key: av.Packet[Any]) -> bool:
        """Whether a packet that is marked as a key frame gives no whole picture, but only starts a gradual refresh."""
        if self.codec not in ("h264", "hevc"):
            return False
        decoder = self._spare_decoder()
        try:
            frames = [*decoder.decode(key), *decoder.decode(None)]
        except pyav().FFmpegError:
            return True
        return not frames or frames[0].is_corrupt or frames[0].pict_type != I_FRAME

    def fails_on(self, packets: Sequence[av.Packet[Any]]) -> bool:
        """Whether these, from a key frame on, hold an error."""
        av, decoder, decoded = pyav(), self._spare_decoder(), 0
        try:
            for packet in packets:
                decoded += len(decoder.decode(packet))
        except av.FFmpegError:
            # Some codecs need more from their container than this decoder was told, and give nothing at all.
            return decoded > 0 or self.codec in _SELF_DESCRIBING
        return False

    def packets(self) -> Iterator[av.Packet[Any]]:
        """From where the container stands."""
        is_avi = self.demuxer == "avi"
        return avi_index.with_losses(self._demuxed(), self.stream.index_entries) if is_avi else self._demuxed()

    def _demuxed(self) -> Iterator[av.Packet[Any]]:
        """An empty packet is left out, as it only says that the frame before stays on show."""
        index = self.stream.index
        for packet in self.container.demux():
            if not packet.buffer_ptr and packet.pts is None:
                # These are PyAV's own, for the end. It fails on them if a stream has turned up since the start.
                return
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                tick = self.tick if packet.stream_index == index else float(packet.time_base or 0)
                self.end = max(self.end, (start + (packet.duration or 0)) * tick)
            if packet.stream_index == index and packet.size:
                yield packet

    def seek(self, stamp: int) -> None:
        self.container.seek(stamp, stream=self.stream)
        self.decoder.flush_buffers()


def _refuse_picture(container: av.container.InputContainer, place: Place) -> None:
    """FFmpeg would give one tile of a HEIC file, and other pixels for a JPEG than a picture's reader does."""
    demuxer = container.format.name
    piped = demuxer.endswith("_pipe")
    if demuxer == "jpeg_pipe":
        # JPEGs that follow each other are a video, but a photo may have a second one after it, such as a gain map.
        with opened(place._replace(demuxer=demuxer, hardware=False)) as track:
            piped = len(list(itertools.islice(track.packets(), 3))) < 3
    if demuxer == "image2" or piped or container.metadata.get("major_brand") in _STILL_BRANDS:
        raise InputError(f"{place.label}: it is a picture, not a video; pass it to a pipeline as it is")


@contextlib.contextmanager
def opened(place: Place, to_seek: bool = False, quietly: bool = False) -> Iterator[Track]:
    """Raises PyAV's errors. Opened `quietly`, a track does not log that it lacks the hardware that was asked for."""
    av, options = pyav(), dict(place.options)
    if place.demuxer:
        try:
            av.ContainerFormat(place.demuxer, "r")
        except ValueError:
            raise InputError(f"this FFmpeg has no demuxer {place.demuxer!r}") from None
    if is_guessed := not place.demuxer and place.size is not None:
        with place.open() as start:
            head = start.read(512)
        if any(head.startswith(mark, at) for mark, at in _ARCHIVES.items()):
            raise InputError(f"{place.label}: it is an archive, not a video")
        if to_seek and head.startswith(b"ftyp", 4):
            # FFmpeg would decode the first frames to learn about them, but an MP4's header says all that seeking needs.
            options["skip_frame"] = "all"
    if isinstance(place.address, bytes):
        # They may be a stranger's playlist, which names files and URLs to open.
        options["protocol_whitelist"] = "none"
    # Before version 19, PyAV by default refuses a file whose title is not UTF-8.
    lenient = {"metadata_errors": "replace"} if is_before("av", 19) else {}
    file = place.open() if isinstance(place.address, bytes) else place.address
    with hardware.opening(place.hardware) as accelerator:
        container = av.open(
            file, format=place.demuxer, options=options, timeout=place.timeout, hwaccel=accelerator, **lenient
        )
    with container:
        if is_guessed:
            _refuse_picture(container, place)
        yield Track(container, place, quietly)
