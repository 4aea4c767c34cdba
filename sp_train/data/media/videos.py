"""Sees any video as frames at an even rate: a file, an animated image, or a list or folder of images."""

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


@dataclass(frozen=True)
class Video:
    name: str  # for messages
    size: Size  # as it is shown
    fps: float
    numbers: range  # of its frames; number n is shown at n / fps seconds
    frame: Callable[[int], Frame]
    listed: bool = False  # whether it is a list or folder of images


def open_videos(medium: Medium, finder: Finder, default_fps: float) -> list[Video]:
    """One video, unless `medium` lists several animations. Listed frames are at `default_fps` if they give no rate."""
    part, found = medium.options, _find(medium, finder)
    if isinstance(found, MediaFile):
        videos = [_from_animation(found) or _from_file(found)]
    elif first := _from_animation(found[0]):
        videos = [first, *(_from_animation(file) or _from_file(file) for file in found[1:])]
    else:
        fps, numbers = part.sample_fps or part.fps or default_fps, range(len(found))
        videos = [Video("a list of frames", image_size(found[0]), fps, numbers, lambda n: Still(found[n]), True)]
    return [_clip(video, part) for video in videos]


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


def _from_file(file: MediaFile) -> Video:
    index = index_video(file)
    fps, shown = _at_even_rate(index.seconds, index.stated_fps)

    def frame(number: int) -> Frame:
        stamp = int(index.stamps[shown[number]])
        passed = bisect_right(index.keyframes, stamp, key=lambda keyframe: keyframe.stamp)
        return VideoFileFrame(index.track, stamp, index.keyframes[passed - 1] if passed else None)

    return Video(file.name, index.size, fps, range(len(shown)), frame)


def _from_animation(file: MediaFile) -> Video | None:
    if (delays := animation_delays(file)) is None:
        return None
    # Unlike a video file, it states how long its last frame stays.
    seconds, fps = np.cumsum([0, *delays[:-1]]), round(len(delays) / math.fsum(delays), 9)
    shown = _shown_at(np.arange(len(delays)) / fps, seconds)
    return Video(file.name, image_size(file), fps, range(len(shown)), lambda n: AnimationFrame(file, int(shown[n])))


def _at_even_rate(seconds: np.ndarray, stated_fps: float) -> tuple[float, np.ndarray]:
    """The mean rate, and the frame on the screen at each of its ticks. At a constant rate, that is each in turn."""
    steps, span = len(seconds) - 1, float(seconds[-1])
    if span == 0:
        return stated_fps, np.arange(len(seconds))
    # Stamps are rounded, so where the stated rate agrees with them it is the more exact.
    fps = stated_fps if abs(span * stated_fps - steps) < 0.5 else steps / span
    return fps, _shown_at(np.arange(len(seconds)) / fps, seconds)


def _shown_at(times: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The frame on the screen at each of the times, allowing half a frame for rounding and jitter."""
    slack = min(np.median(np.diff(seconds)), times[1]) / 2
    return np.searchsorted(seconds, times + slack, side="right") - 1


def _clip(video: Video, part: PartOptions) -> Video:
    """The frames from `video_start` to `video_end`, both included. They keep their numbers, and so their times."""
    start, end = part.video_start or 0, part.video_end
    first = math.ceil(round(start * video.fps, 6))
    stop = None if end is None else math.floor(round(end * video.fps, 6)) + 1
    if not (numbers := video.numbers[first:stop]):
        length = len(video.numbers) / video.fps
        wanted = f"video_start={start:g}" + ("" if end is None else f" to video_end={end:g}")
        raise BadRow(f"{video.name} is {length:.1f} s long, and has no frame from {wanted}")
    return replace(video, numbers=numbers)


def _by_number(path: Path) -> list[str]:
    """Sorts frame_2 before frame_10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path.name)]
