"""Opens a video file with FFmpeg, and indexes its frames without decoding them."""

import contextlib
import gc
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from sp_train.data import cache
from sp_train.data.errors import BadRow
from sp_train.data.media.files import MediaFile, cached_if_long
from sp_train.data.media.images import Size, check_pixels

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would draw the characters of any file with such a name
_STATES_ITS_DURATION = ("matroska", "flv", "asf")
_TS_PACKET_BYTES = (188, 192, 204)
_PACKED_B_FRAMES = re.compile(rb"DivX\d+(b|Build)\d+p")  # how an MPEG-4 stream says so
_NO_STAMP = -(2**63)
_INDEXES_KEPT = 8  # rows about one video tend to come together
DURATION_SLACK = 0.5  # seconds
CLOCK_SLACK = 0.1  # seconds. A smaller offset between tracks comes from a codec's delay, or from rounding.

# Some of FFmpeg's objects have threads, and become garbage only to the collector. A forked worker that collected one of
# its parent's would wait for those threads for ever.
os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class Track:
    """What a decoder has to know of a file."""

    file: MediaFile
    mirrored: bool  # left to right, before it is turned
    degrees: int  # anticlockwise
    stamped: bool  # whether time stamps tell its frames apart; otherwise they are counted from the start
    length: int  # of the file when it was indexed, in bytes

    def upright(self, picture: Image.Image) -> Image.Image:
        if self.mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return picture.rotate(self.degrees, expand=True)


class Keyframe(NamedTuple):
    stamp: int
    seek_to: int  # some containers seek by the time of decoding, which is earlier


@dataclass(frozen=True)
class VideoIndex:
    track: Track
    size: Size  # upright, in stored pixels: processors do not stretch those that are not square
    stamps: np.ndarray  # of each frame, in the order shown; or its number, if the track is not stamped
    seconds: np.ndarray  # when each is shown, by the container's clock
    keyframes: list[Keyframe]
    fps: float  # on average


class _Packet(NamedTuple):
    pts: int
    dts: int
    duration: int
    is_keyframe: bool
    is_shown: bool  # an edit list hides the frames that only lead up to a cut
    is_packed: bool  # it says that packets may hold two frames, whose stamps are then mixed up


@contextlib.contextmanager
def open_file(file: MediaFile) -> Iterator["InputContainer"]:
    """Opens a file with FFmpeg, whose errors inside the block become `BadRow`s."""
    import av

    # A playlist is a "video" that names other files, and FFmpeg would fetch them.
    local = {"protocol_whitelist": "file"}
    try:
        with file.open() as data, av.open(data, "r", container_options=local, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise BadRow(f"{file.name} is broken: {error.strerror or error}") from None


@contextlib.contextmanager
def open_container(file: MediaFile) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """The file and its video track."""
    with open_file(file) as container:
        videos = video_tracks(container)
        if not videos or videos[0].codec_context is None or container.format.name in _TEXT_FORMATS:
            raise BadRow(f"{file.name} is broken: it has no video track that FFmpeg decodes")
        # Ranks and workers are the parallelism. FFmpeg's own threads would not survive a fork, and hang the child.
        videos[0].codec_context.thread_count = 1
        yield container, videos[0]


def video_tracks(container: "InputContainer") -> list["VideoStream"]:
    import av

    cover_art = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover_art]


def clock_start(container: "InputContainer") -> float:
    """The time stamp, in seconds, that a player shows as 0:00."""
    return max(0, container.start_time or 0) / 1e6


def index_video(file: MediaFile) -> VideoIndex:
    """Reads the whole file and decodes its first frame, unless an earlier process has kept its index."""
    return _index(file, cache.stamp(file.content) if isinstance(file.content, Path) else None)


@lru_cache(maxsize=_INDEXES_KEPT)
def _index(file: MediaFile, version: cache.Stamp | None) -> VideoIndex:
    key = ["frames", cache.stamp(Path(__file__))]
    found = cached_if_long(file, key, partial(_read_index, file), lambda found: found["seconds"][-1])
    track, keyframes = Track(file, *found["track"]), list(map(Keyframe._make, found["keyframes"]))
    stamps, seconds = np.array(found["stamps"]), np.array(found["seconds"])
    return VideoIndex(track, tuple(found["size"]), stamps, seconds, keyframes, found["fps"])


def _read_index(file: MediaFile) -> dict[str, Any]:
    """The fields of a `VideoIndex`, as JSON."""
    with open_container(file) as (container, stream):
        check_pixels((stream.width, stream.height), file.name)
        first, packets = _scan(container, stream, file)
        packets = packets[next((at for at, packet in enumerate(packets) if packet.is_keyframe), 0) :]
        shown = [packet for packet in packets if packet.is_shown]
        if first is None or not shown:
            raise BadRow(f"{file.name} is broken: it has no frames")

        fps = float(stream.average_rate or stream.guessed_rate or 25)
        tick = float(stream.time_base or 1)  # seconds
        stamped = _is_stamped(container, stream, packets)
        keyframes = []
        if stamped:
            # A recording that starts in the middle of a stream has frames before the first that can be decoded.
            stamps = np.array(sorted(packet.pts for packet in shown if packet.pts >= (first.pts or 0)))
            keys = (packet for packet in packets if packet.is_keyframe)
            keyframes = sorted(Keyframe(key.pts, key.dts) for key in keys)
        else:
            stamps = np.arange(len(shown))

        if container.format.name == "avi":
            ticks = _avi_times(shown, stream.codec_context.reorder_depth)[-len(stamps) :]
        elif stamped:
            ticks = stamps
        else:
            ticks = np.cumsum([packet.duration or 1 / (fps * tick) for packet in shown])
        seconds = (ticks - ticks[0]) * tick
        # An MP4 file states its true average. Other containers state a nominal rate, which is exact if it is kept to.
        keeps_to_it = abs(seconds[-1] * fps - (len(seconds) - 1)) < 0.5
        if not container.format.name.startswith("mov") and not keeps_to_it and seconds[-1]:
            fps = round(len(seconds) / float(seconds[-1] + np.median(np.diff(seconds))), 9)
        delay = (first.pts or 0) * tick - clock_start(container)
        if delay > CLOCK_SLACK and container.format.name != "avi":
            seconds += delay

        track = *_orientation(first), stamped, file.length()
        check_pixels((first.width, first.height), file.name)
        size = Track(file, *track).upright(Image.new("1", (first.width, first.height))).size
        times = {"stamps": stamps.tolist(), "seconds": seconds.tolist(), "keyframes": keyframes, "fps": fps}
        return {"track": track, "size": size, **times}


def _scan(
    container: "InputContainer", stream: "VideoStream", file: MediaFile
) -> tuple["VideoFrame | None", list[_Packet]]:
    """The first frame, and the video's packets in the order of the file. Refuses a file that is cut short."""
    first, packets, end = None, [], 0.0
    started = torn = False
    is_mpeg4, headers = stream.codec_context.name == "mpeg4", stream.codec_context.extradata or b""
    for packet in container.demux():
        if packet.pts is not None:  # the stated duration is that of the longest track, which may be the sound
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index != stream.index:
            continue
        started = started or packet.is_keyframe
        if started and first is None:
            first = next(iter(stream.decode(packet)), None)
        if packet.size:
            torn = packet.is_corrupt
            pts = _NO_STAMP if packet.pts is None else packet.pts
            dts = pts if packet.dts is None else packet.dts
            packed = is_mpeg4 and packet.is_keyframe and bool(_PACKED_B_FRAMES.search(headers + bytes(packet)[:256]))
            packets.append(_Packet(pts, dts, packet.duration or 0, packet.is_keyframe, not packet.is_discard, packed))

    name, stated = container.format.name, (container.duration or 0) / 1e6
    if name.startswith("mov") and len(packets) < len(stream.index_entries):
        raise BadRow(f"{file.name} is broken: it ends after {len(packets)} of {len(stream.index_entries)} frames")
    if name == "avi":  # FFmpeg shortens its duration to suit the file's size
        stated = stream.frames * float(stream.time_base or 0)
    if name.startswith((*_STATES_ITS_DURATION, "avi")) and end + DURATION_SLACK + end / (len(packets) or 1) < stated:
        raise BadRow(f"{file.name} is broken: it ends after {end:.1f} of {stated:.1f} seconds")
    if name == "mpegts":  # it states no length at all
        torn = all(file.length() % size for size in _TS_PACKET_BYTES)
    if torn:
        raise BadRow(f"{file.name} is broken: it ends in the middle of a frame")
    return first, packets


def _is_stamped(container: "InputContainer", stream: "VideoStream", packets: list[_Packet]) -> bool:
    codec = stream.codec_context
    if any(packet.pts == _NO_STAMP or packet.is_packed for packet in packets):  # a raw stream has no stamps
        return False
    if container.format.name == "avi":  # it has no stamps, and FFmpeg cannot work out these codecs' reordering
        return not (codec.has_b_frames and codec.name in ("h264", "hevc"))
    decoded_at = [packet.dts for packet in packets]
    # The clock of joined MPEG streams starts again with each.
    return not container.format.name.startswith("mpeg") or decoded_at == sorted(decoded_at)


def _avi_times(packets: list[_Packet], delay: int) -> np.ndarray:
    """AVI has only times of decoding. A frame is shown when the one that comes `delay` later is decoded."""
    times = [packet.dts for packet in packets]
    return np.array([*times, *(times[-1] + 1 + extra for extra in range(delay))][delay:])


def _orientation(frame: "VideoFrame") -> tuple[bool, int]:
    """The display matrix as a mirroring and a turn. `frame.rotation` would read a mirror as half a turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 0
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    mirrored = a * d < b * c
    if mirrored:
        a, b = -a, -b
    return mirrored, round(-math.degrees(math.atan2(b, a))) % 360
