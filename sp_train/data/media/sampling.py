"""Chooses a video's frames, by the rule of the model's own processor."""

import copy
import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from sp_train.data.media.videos import Video
from sp_train.data.options import DataOptions
from sp_train.data.rows.references import PartOptions


@dataclass(frozen=True)
class Timing:
    """What a processor writes time stamps from."""

    total: int  # frames to choose from
    fps: float  # their rate
    numbers: tuple[int, ...]  # the frames taken, counted from the start of the file
    rate: float  # frames taken from each second: the rate that was asked for, unless a cap or a count has overruled it

    @classmethod
    def of_run(cls, frames: int) -> "Timing":
        """Of frames that are a second apart."""
        return cls(frames, 1.0, tuple(range(frames)), 1.0)

    def as_metadata(self) -> dict[str, Any]:
        lengths = {"total_num_frames": self.total, "duration": self.total / self.fps}
        return lengths | {"fps": self.fps, "frames_indices": list(self.numbers)}

    def part(self, start: int, count: int) -> "Timing":
        return replace(self, numbers=self.numbers[start : start + count])


class SamplingKeys(NamedTuple):
    """The names of the settings that a video processor's rule obeys."""

    rate: str | None = None  # frames taken from each second
    cap: str | None = None  # the most frames

    def settings(self, rate: float, cap: int) -> dict[str, Any]:
        return {key: value for key, value in ((self.rate, rate), (self.cap, cap)) if key}


def sampling_keys(videos: Any) -> SamplingKeys:
    """Tries the usual names on the processor's rule, for a long video and a short one."""

    def count(keys: SamplingKeys, seconds: int, rate: float, cap: int) -> int:
        least = {"min_frames": 2} if hasattr(videos, "min_frames") else {}
        return len(_by_own_rule(videos, 8 * seconds, 8.0, (64, 64), **keys.settings(rate, cap), **least))

    def obeys(keys: SamplingKeys) -> bool:
        by_rate = not keys.rate or 0 < count(keys, 24, 0.5, 100) < count(keys, 24, 1, 100)
        return by_rate and (not keys.cap or 0 < count(keys, 4, 1, 16) < count(keys, 100, 1, 16) <= 16)

    rates = ["fps", *(["max_fps"] if hasattr(videos, "max_fps") else []), None]
    caps = [key for key in ("max_frames", "max_num_frames", "num_frames") if hasattr(videos, key)]
    candidates = sorted(product(rates, [*caps, None]), key=lambda keys: keys.count(None))
    return next(filter(obeys, map(SamplingKeys._make, candidates)))


def choose_frames(video: Video, part: PartOptions, options: DataOptions, videos: Any, keys: SamplingKeys) -> Timing:
    """The processor of `videos` carries the options already. It is None for a model that sees frames as images."""
    total = len(video.numbers)
    settings = videos.to_dict() if videos else {}
    fps = settings.get(keys.rate) or options.fps
    most = part.max_frames or settings.get(keys.cap) or options.max_frames
    count = None if keys.cap == "num_frames" else settings.get("num_frames")
    if part_fps := _rate_to_take(video, part):
        fps, count = part_fps, None
    least = min(part.min_frames or 1, most)

    if count := part.nframes or count:
        chosen = _exactly(count, video, videos)
    elif video.listed and math.isclose(fps, video.fps) and total <= most:  # they have been chosen already
        chosen = list(range(total))
    else:
        chosen = _by_own_rule(videos, total, video.fps, video.size, **keys.settings(fps, most))
        wanted = len(chosen) or round(total / video.fps * fps)
        if not least <= len(chosen) <= most:
            chosen = _exactly(min(max(wanted, least), most), video, videos)
    # A processor refuses a video that does not fill one temporal patch.
    patch, seconds = settings.get("temporal_patch_size", 1), total / video.fps
    chosen += chosen[-1:] * (patch - len(chosen))
    rate = fps if abs(len(chosen) - seconds * fps) <= patch else len(chosen) / seconds
    return Timing(total, video.fps, tuple(video.numbers[index] for index in chosen), rate)


def _rate_to_take(video: Video, part: PartOptions) -> float | None:
    if video.listed and not part.sample_fps:  # `fps` is then the rate of the list
        return None
    return part.fps or part.sample_fps


def _exactly(count: int, video: Video, videos: Any) -> list[int]:
    """This many frames, or all there are. Qwen2-VL rounds the number to whole temporal patches."""
    total = len(video.numbers)
    count = min(count, total)
    chosen = _by_own_rule(videos, total, video.fps, video.size, num_frames=count)
    if chosen and abs(len(chosen) - count) < getattr(videos, "temporal_patch_size", 1):
        return chosen
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _by_own_rule(videos: Any, total: int, rate: float, size: tuple[int, int], **settings: Any) -> list[int]:
    """Empty where the processor has no rule, or its rule gives up, as most do on a video of too few frames."""
    from transformers.video_utils import VideoMetadata

    if videos is None:
        return []
    metadata = VideoMetadata(total, rate, *size, duration=total / rate)
    # The rules fall back on their processor's attributes, so a setting cannot be turned off by passing None.
    rule = copy.copy(videos)
    vars(rule).update({"fps": None, "num_frames": None} | settings)
    settings |= {name: value for name in ["temporal_patch_size"] if (value := getattr(rule, name, None))}
    try:
        chosen = rule.sample_frames(metadata=metadata, **settings)
    except (ValueError, TypeError, RuntimeError, ZeroDivisionError):
        return []
    return [min(int(index), total - 1) for index in chosen]
