"""Chooses a video's frames, by the rule of the model's own processor."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sp_train.data.media.served import caps_by_num_frames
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

    def as_metadata(self) -> dict[str, Any]:
        lengths = {"total_num_frames": self.total, "duration": self.total / self.fps}
        return lengths | {"fps": self.fps, "frames_indices": list(self.numbers)}


def choose_frames(video: Video, part: PartOptions, options: DataOptions, video_processor: Any) -> Timing:
    """`video_processor` carries the options already. It is None for a model that sees frames as images."""
    total = len(video.numbers)
    settings = video_processor.to_dict() if video_processor else {}
    fps, count = settings.get("fps") or options.fps, settings.get("num_frames")
    most = settings.get("max_frames") or options.max_frames
    if caps_by_num_frames(video_processor):
        most, count = count, None
    if part_fps := _rate_to_take(video, part):
        fps, count = part_fps, None
    most = part.max_frames or most
    least = min(part.min_frames or 1, most)

    if count := part.nframes or count:
        chosen = _exactly(count, video, video_processor)
    elif video.listed and math.isclose(fps, video.fps) and total <= most:  # they have been chosen already
        chosen = list(range(total))
    else:
        limits = {"num_frames": most} if caps_by_num_frames(video_processor) else {}
        chosen = _by_own_rule(video, video_processor, fps=fps, max_frames=most, **limits)
        wanted = len(chosen) or round(total / video.fps * fps)
        if not least <= len(chosen) <= most:
            chosen = _exactly(min(max(wanted, least), most), video, video_processor)
    # A processor refuses a video that does not fill one temporal patch.
    patch, seconds = settings.get("temporal_patch_size", 1), total / video.fps
    chosen += chosen[-1:] * (patch - len(chosen))
    rate = fps if abs(len(chosen) - seconds * fps) <= patch else len(chosen) / seconds
    return Timing(total, video.fps, tuple(video.numbers[index] for index in chosen), rate)


def _rate_to_take(video: Video, part: PartOptions) -> float | None:
    if video.listed and not part.sample_fps:  # `fps` is then the rate of the list
        return None
    return part.fps or part.sample_fps


def _exactly(count: int, video: Video, video_processor: Any) -> list[int]:
    """This many frames, or all there are. Qwen2-VL rounds the number to whole temporal patches."""
    total = len(video.numbers)
    count = min(count, total)
    chosen = _by_own_rule(video, video_processor, num_frames=count)
    if chosen and abs(len(chosen) - count) < getattr(video_processor, "temporal_patch_size", 1):
        return chosen
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _by_own_rule(video: Video, video_processor: Any, **settings: Any) -> list[int]:
    """Empty where the processor has no rule, or its rule gives up, as most do on a video of too few frames."""
    from transformers.video_utils import VideoMetadata

    if video_processor is None:
        return []
    total = len(video.numbers)
    metadata = VideoMetadata(total, video.fps, *video.size, duration=total / video.fps)
    # The rules fall back on their processor's attributes, so a setting cannot be turned off by passing None.
    rule = copy.copy(video_processor)
    vars(rule).update({"fps": None, "num_frames": None} | settings)
    settings |= {name: value for name in ["temporal_patch_size"] if (value := getattr(rule, name, None))}
    try:
        chosen = rule.sample_frames(metadata=metadata, **settings)
    except (ValueError, TypeError, RuntimeError, ZeroDivisionError):
        return []
    return [min(int(index), total - 1) for index in chosen]
