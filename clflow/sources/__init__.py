"""Where pictures and frames come from: picture files, video files, cameras and network streams."""

from clflow.sources.clips import Clip, clip
from clflow.sources.decoded import DecodedFrame, as_frame
from clflow.sources.pictures import image
from clflow.sources.videos import Video, video

__all__ = ["Clip", "DecodedFrame", "Video", "as_frame", "clip", "image", "video"]
