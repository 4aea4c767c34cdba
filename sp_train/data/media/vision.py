"""Runs the model's processor on one image or video at a time."""

import json
import math
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sp_train.data.media.files import Finder
from sp_train.data.media.frames import Frame, Still, decode
from sp_train.data.media.images import Size, check_pixels, image_size, load_image
from sp_train.data.media.items import Effort, MediaItem, process
from sp_train.data.media.sampling import Timing, choose_frames
from sp_train.data.media.served import Settings, has_fixed_size, has_grid, is_of, is_omni, pixel_settings
from sp_train.data.media.videos import Video, open_videos
from sp_train.data.options import DataOptions
from sp_train.data.rows.references import Medium, PartOptions

_REMEMBERED_SHAPES = 1024
_LONGEST_REMEMBERED_TEXT = 2**17  # characters
_SHAPE_ONLY = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
# The video processors that work on meta tensors.
_RUNS_ON_META = ("Qwen2VL", "Qwen3VL", "Glm4v", "SmolVLM", "InternVL", "LlavaOnevision", "Gemma4", "MuseGlimmer")


@dataclass(frozen=True)
class Footage:
    """The `Recording` of an image or a video."""

    kind: str
    frames: tuple[Frame, ...]
    size: Size  # to which a frame is resized before the processor sees it, unless it has that size
    settings: str  # for the processor, as JSON
    timing: Timing | None = None  # of a video

    @property
    def rate(self) -> float:
        """Of a video, the frames taken from each second."""
        return self.timing.rate if self.timing else 0

    def frames_from(self, start: int, count: int) -> "Footage":
        """A part of a video, for its pixels alone. They are the same as in the whole, whatever its times."""
        frames = self.frames[start : start + count]
        return replace(self, frames=frames, timing=Timing(len(frames), 1.0, tuple(range(len(frames))), 1.0))


class Vision:
    def __init__(self, processor: Any, options: DataOptions, kinds: Collection[str]) -> None:
        """`processor` carries the options already, and takes media of these `kinds`."""
        self.options, self._processor = options, processor
        self._parts = {kind: getattr(processor, f"{kind}_processor") for kind in ("image", "video") if kind in kinds}
        self._measured: dict[tuple[Size, str, Timing | None], MediaItem] = {}

    @property
    def frames_per_patch(self) -> int:
        """How many of a video's frames the tower takes as one."""
        return getattr(self._parts.get("video"), "temporal_patch_size", 1)

    def see(self, medium: Medium, finder: Finder, effort: Effort) -> list[MediaItem]:
        """What stands for a medium in the text. A model with no video input sees a video's frames as images."""
        if medium.kind == "image":
            assert not isinstance(medium.reference, tuple)
            file = finder.find(medium.reference, "image")
            size = image_size(file) if effort == "train" else load_image(file).size
            return [self._measure("image", (Still(file),), size, medium.options)]
        videos = open_videos(medium, finder, self.options.fps)
        return [item for video in videos for item in self._see_video(video, medium.options, effort)]

    def read(self, footages: Sequence[Footage]) -> Generator[dict[str, Tensor], None, None]:
        """The processor's tensors for each. Footage that follows on in one file is decoded in one run."""
        with closing(decode(frame for footage in footages for frame in footage.frames)) as pictures:
            for footage in footages:
                frames = [self._resized(picture, footage) for picture in islice(pictures, len(footage.frames))]
                yield self._process(footage, torch.stack(frames)).tensors

    def _see_video(self, video: Video, part: PartOptions, effort: Effort) -> list[MediaItem]:
        timing = choose_frames(video, part, self.options, self._parts.get("video"))
        frames = tuple(map(video.frame, timing.numbers))
        if effort == "verify" or (effort == "measure" and video.listed):
            for _ in decode(frames):
                pass
        if "video" in self._parts:
            return [self._measure("video", frames, video.size, part, timing)]
        return [self._measure("image", (frame,), video.size, part) for frame in frames]

    def _measure(
        self, kind: str, frames: tuple[Frame, ...], size: Size, part: PartOptions, timing: Timing | None = None
    ) -> MediaItem:
        """Tokens depend on shapes and times alone, so no picture is decoded."""
        size, settings = self._sizing(kind, size, len(frames), part)
        footage = Footage(kind, frames, size, json.dumps(settings), timing)
        key = (size, footage.settings, timing)
        if (item := self._measured.get(key)) is None:
            item = self._blank(footage)
            if len(self._measured) == _REMEMBERED_SHAPES:
                del self._measured[next(iter(self._measured))]
            if len(item.text) <= _LONGEST_REMEMBERED_TEXT:
                self._measured[key] = item
        if timing and has_grid(self._parts[kind]):
            # The size depends on the whole video's length. Each frame goes straight to it, whichever rank reads it.
            _, rows, columns = item.tensors["video_grid_thw"][0].tolist()
            patch = self._parts[kind].patch_size
            footage = replace(footage, size=(columns * patch, rows * patch), settings=json.dumps({"do_resize": False}))
        return replace(item, recording=footage)

    def _blank(self, footage: Footage) -> MediaItem:
        """With pixels on the meta device, and no frames."""
        device = "meta" if footage.timing and is_of(self._parts[footage.kind], *_RUNS_ON_META) else "cpu"
        black = torch.zeros((), dtype=torch.uint8, device=device).expand(len(footage.frames), 3, *footage.size[::-1])
        item = self._process(footage, black, **_SHAPE_ONLY)
        tensors = {
            name: value.to("meta") if name.startswith("pixel_") else value for name, value in item.tensors.items()
        }
        if (name := "video_position_ids") in tensors:  # Gemma 4 makes them beside the pixels, and alike for all frames
            first = self._process(footage.frames_from(0, 1), torch.zeros(black[:1].shape, dtype=torch.uint8))
            tensors[name] = first.tensors[name].expand(tensors[name].shape)
        return replace(item, tensors=tensors, recording=replace(footage, frames=()))

    def _sizing(self, kind: str, size: Size, frames: int, part: PartOptions) -> tuple[Size, Settings]:
        """The size at which the processor gets a picture, and the settings that its part overrides."""
        processor = self._parts[kind]
        if part.resized_width and part.resized_height:
            size = (part.resized_width, part.resized_height)
            check_pixels(size, f"the resized {kind}")
            if not has_grid(processor):
                return size, {}
            token = processor.patch_size * processor.merge_size
            width, height = (max(1, round(side / token)) * token for side in size)
            return (width, height), {"do_resize": False}

        most = part.max_pixels or self.options.max_pixels
        if part.total_pixels and kind == "video":
            most = min(most or part.total_pixels, max(1, part.total_pixels * self.frames_per_patch // frames))
        if part.min_pixels:
            check_pixels((part.min_pixels, 1), f"the {kind}'s min_pixels")
        settings = pixel_settings(processor, part.min_pixels, most, frames)
        if settings or has_fixed_size(processor):
            overridden = part.min_pixels or most != self.options.max_pixels or is_of(processor, "Glm4vVideo")
            return size, settings if overridden else {}
        # This processor has no budget of its own.
        area = size[0] * size[1]
        scale = math.sqrt(min(max(area, part.min_pixels or 0), most or math.inf) / area)
        return (max(1, int(size[0] * scale)), max(1, int(size[1] * scale))), {}

    def _resized(self, picture: np.ndarray, footage: Footage) -> Tensor:
        """`[3, height, width]`, by the filter that the processor would use."""
        from torchvision.transforms.v2.functional import resize

        pixels = torch.from_numpy(picture).permute(2, 0, 1)
        resample = getattr(self._parts[footage.kind], "resample", None) or Image.Resampling.BICUBIC
        return resize(pixels, list(footage.size[::-1]), resample, antialias=True)

    def _process(self, footage: Footage, pixels: Tensor, **settings: Any) -> MediaItem:
        """`pixels` is `[frames, 3, height, width]`."""
        kind = footage.kind
        # Left to guess, a processor takes the rows of an image 1 or 3 pixels high for its channels.
        settings |= json.loads(footage.settings) | {"return_tensors": "pt", "input_data_format": "channels_first"}
        inputs: dict[str, Any]
        if footage.timing is None:
            inputs = {"images": [[pixels[0]]], "images_kwargs": settings}
        else:
            settings |= {"do_sample_frames": False, "video_metadata": [footage.timing.as_metadata()]}
            settings |= {"fps": footage.rate} if is_omni(self._processor) else {}  # its only source of times
            inputs = {"videos": [pixels], "videos_kwargs": settings}
        return process(
            self._processor, footage, f"the {kind} of {footage.size[0]} x {footage.size[1]} pixels", **inputs
        )
