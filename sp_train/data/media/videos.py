"""Opens any video as numbered frames with a rate: a file, an animated image, or a list or folder of images.

A file's frames are numbered as a processor numbers them when the model is served: one after another, at their average
rate. Only beside sound do they follow the container's clock instead, so that the two stay in step.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from sp_train.data.errors import BadRow
from sp_train.data.media.containers import index_video
from sp_train.data.media.files import Finder, MediaFile
from sp_train.data.media.frames import AnimationFrame, Frame, Still, VideoFileFrame
from sp_train.data.media.images import Size, animation_delays, image_size
from sp_train.data.rows.references import Medium, PartOptions

_ROUNDING = 5e-4  # seconds: many containers keep times in milliseconds


@dataclass(frozen=True)
class Video:
    name: str  # for messages
    size: Size  # upright
    fps: float
    numbers: range  # of its frames; the model is told that number n is at n / fps seconds
    frame: Callable[[int], Frame]
    listed: bool = False  # whether it is a list or folder of images


def open_videos(medium: Medium, finder: Finder, default_fps: float, with_sound: bool = False) -> list[Video]:
    """One video, unless `medium` lists several animations. Listed frames are at `default_fps` if they give no rate."""
    part, found = medium.options, _find(medium, finder)
    if isinstance(found, list) and animation_delays(found[0]) is None:
        fps, numbers = part.sample_fps or part.fps or default_fps, range(len(found))
        video = Video("a list of frames", image_size(found[0]), fps, numbers, lambda n: Still(found[n]), listed=True)
        return [_clip(video, part)]
    files = found if isinstance(found, list) else [found]
    return [_from_animation(file, part) or _from_file(file, part, with_sound) for file in files]


def _find(medium: Medium, finder: Finder) -> MediaFile | list[MediaFile]:
    """The file, or the files of a list or folder of frames."""
    if isinstance(medium.reference, tuple):
        return [finder.find(reference, "frame") for reference in medium.reference]
    file = finder.find(medium.reference, "video")
    if not isinstance(file.content, Path) or not file.content.is_dir():
        return file
    known = Image.registered_extensions()
    paths = [path for path in file.content.iterdir() if path.suffix.lower() in known and path.name[0] != "."]
    if not paths:
        raise BadRow(f"{file.name} is a folder with no images")
    return [MediaFile(f"frame {str(path)!r}", path) for path in sorted(paths, key=_by_number)]


def _from_file(file: MediaFile, part: PartOptions, with_sound: bool) -> Video:
    index = index_video(file)
    shown = np.arange(len(index.stamps))
    if with_sound:
        shown = _on_screen(index.seconds, index.fps, round(index.seconds[-1] * index.fps) + 1)

    def frame(number: int) -> Frame:
        stamp = int(index.stamps[shown[number]])
        passed = bisect_right(index.keyframes, stamp, key=lambda keyframe: keyframe.stamp)
        return VideoFileFrame(index.track, stamp, index.keyframes[passed - 1] if passed else None)

    video = Video(file.name, index.size, index.fps, range(len(shown)), frame)
    return _clip(video, part, None if with_sound else index.seconds)


def _from_animation(file: MediaFile, part: PartOptions) -> Video | None:
    if (delays := animation_delays(file)) is None:
        return None
    fps = round(len(delays) / math.fsum(delays), 9)
    shown = _on_screen(np.cumsum([0, *delays[:-1]]), fps, len(delays))
    video = Video(file.name, image_size(file), fps, range(len(shown)), lambda n: AnimationFrame(file, int(shown[n])))
    return _clip(video, part)


def _on_screen(seconds: np.ndarray, fps: float, ticks: int) -> np.ndarray:
    """The frame on the screen at each tick of an even rate, allowing half a frame for rounding and jitter."""
    slack = min(np.median(np.diff(seconds)), 1 / fps) / 2 if len(seconds) > 1 else 0
    return (np.searchsorted(seconds, np.arange(ticks) / fps + slack, side="right") - 1).clip(0)


def _clip(video: Video, part: PartOptions, seconds: np.ndarray | None = None) -> Video:
    """The frames from `video_start` to `video_end`, both included. `seconds` are their times, if those are uneven."""
    seconds = np.arange(len(video.numbers)) / video.fps if seconds is None else seconds
    start, end = part.video_start or 0, math.inf if part.video_end is None else part.video_end
    first = int(np.searchsorted(seconds, start - _ROUNDING))
    stop = int(np.searchsorted(seconds, end + _ROUNDING, side="right"))
    if 0 < first < len(seconds) and start <= end and seconds[first] - start > 1 / video.fps + _ROUNDING:
        first -= 1  # an earlier frame is still on the screen
    if not (numbers := video.numbers[first:stop]):
        wanted = f"video_start={start:g}" + ("" if part.video_end is None else f" to video_end={end:g}")
        raise BadRow(f"{video.name} is {seconds[-1] + 1 / video.fps:.1f} s long, and has no frame from {wanted}")
    return replace(video, numbers=numbers)


def _by_number(path: Path) -> list[str]:
    """Sorts frame_2 before frame_10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path.name)]
