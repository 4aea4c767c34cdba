"""Chooses a video's frames from its index, and decodes them only when asked."""

import contextlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from sp_train.data.conversation import Medium
from sp_train.data.errors import BadRow
from sp_train.data.media.files import Finder, MediaFile
from sp_train.data.media.images import check_pixels, load_image, shrink
from sp_train.data.options import DataOptions


@dataclass(frozen=True)
class Timing:
    total: int  # frames in the whole video
    fps: float  # of the whole video
    indices: tuple[int, ...]  # the frames taken


@dataclass(frozen=True)
class Clip:
    size: tuple[int, int]  # width and height of every decoded frame
    timing: Timing
    decode: Callable[[], list[Image.Image]]


def open_video(medium: Medium, finder: Finder, options: DataOptions) -> Clip:
    if isinstance(medium.reference, tuple):
        return _from_frames(medium.reference, medium.fps, finder, options)
    file = finder.find(medium.reference, "video")
    if isinstance(file.content, Path) and file.content.is_dir():
        known = Image.registered_extensions()
        frames = [path for path in file.content.iterdir() if path.suffix.lower() in known and path.name[0] != "."]
        if not frames:
            raise BadRow(f"{file.name} is a folder with no images")
        return _from_frames([str(path) for path in sorted(frames, key=_by_number)], medium.fps, finder, options)
    return _from_file(file, options)


def _timing(total: int, fps: float, options: DataOptions) -> Timing:
    """Frames at the wanted rate. Past the cap they are spread out, so that they still cover the whole video."""
    count = max(1, min(round(total / fps * options.fps), total, options.max_frames))
    return Timing(total, fps, tuple(step * total // count for step in range(count)))


def _from_frames(references: Sequence[Any], fps: float | None, finder: Finder, options: DataOptions) -> Clip:
    timing = _timing(len(references), fps or options.fps, options)
    frames = [load_image(finder.find(references[index], "frame"), options.max_pixels) for index in timing.indices]
    return Clip(frames[0].size, timing, lambda: [frame.resize(frames[0].size) for frame in frames])


def _from_file(file: MediaFile, options: DataOptions) -> Clip:
    with _video_stream(file) as (container, stream):
        check_pixels((stream.width, stream.height), file.name)
        first, stamps, keyframes, packets = None, [], [], 0
        for packet in container.demux(stream):
            if first is None:  # only a decoded frame tells its rotation
                first = next(iter(packet.decode()), None)
            packets += packet.size > 0
            if packet.size and not packet.is_discard:
                stamps.append(packet.pts)
                keyframes += [packet.pts] if packet.is_keyframe else []
        if first is None or not stamps:
            raise BadRow(f"{file.name} is broken: it has no frames")
        indexed = container.format.name.startswith(("mov", "matroska")) and None not in stamps
        if indexed and packets < len(stream.index_entries):
            raise BadRow(f"{file.name} is broken: it ends after {packets} of {len(stream.index_entries)} frames")
        fps = float(stream.average_rate or stream.guessed_rate or 25)
        if indexed and max(stamps) > min(stamps):
            fps = float((len(stamps) - 1) / ((max(stamps) - min(stamps)) * stream.time_base))
        size = shrink(_upright(first), options.max_pixels).size
    timing = _timing(len(stamps), fps, options)
    if not indexed:
        return Clip(size, timing, partial(_decode_in_order, file, timing.indices, size))
    # By time and not by number, since the rate may vary. Half a step allows for rounded time stamps.
    stamps.sort()
    step = (stamps[-1] - stamps[0]) / max(1, len(stamps) - 1)
    targets = [stamps[bisect_right(stamps, stamps[0] + (index + 0.5) * step) - 1] for index in timing.indices]
    return Clip(size, timing, partial(_decode_by_seeking, file, targets, sorted(keyframes), size))


def _decode_by_seeking(
    file: MediaFile, targets: list[int], keyframes: list[int], size: tuple[int, int]
) -> list[Image.Image]:
    images, frame = [], None
    with _video_stream(file) as (container, stream):
        frames = container.decode(stream)
        for target in targets:
            passed = bisect_right(keyframes, target)
            if frame is not None and passed and keyframes[passed - 1] > frame.pts:
                container.seek(keyframes[passed - 1], stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.pts < target:
                if (frame := next(frames, None)) is None:
                    raise BadRow(f"{file.name} is broken: it ends before {float(target * stream.time_base):.1f} s")
            images.append(_upright(frame).resize(size))
    return images


def _decode_in_order(file: MediaFile, indices: tuple[int, ...], size: tuple[int, int]) -> list[Image.Image]:
    images: list[Image.Image] = []
    with _video_stream(file) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index == indices[len(images)]:
                images.append(_upright(frame).resize(size))
                if len(images) == len(indices):
                    return images
    raise BadRow(f"{file.name} is broken: it ends before frame {indices[len(images)]}")


@contextlib.contextmanager
def _video_stream(file: MediaFile) -> Iterator[tuple[Any, Any]]:
    import av

    # A playlist is a "video" that names other files, and FFmpeg would fetch them.
    local = {"protocol_whitelist": "file"}
    try:
        with file.open() as data, av.open(data, "r", container_options=local, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise BadRow(f"{file.name} is broken: it has no video track that FFmpeg decodes")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise BadRow(f"{file.name} is broken: {error.strerror or error}") from None


def _upright(frame: Any) -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


def _by_number(path: Path) -> list[str]:
    """Sorts frame_2 before frame_10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path.name)]
