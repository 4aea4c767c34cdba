"""Runs the model's processor on one image or video at a time."""

import json
import math
from collections.abc import Collection, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sp_train.batch.media import holds_pixels
from sp_train.data.errors import BadRow
from sp_train.data.media.files import Finder
from sp_train.data.media.frames import Frame, Still, decode
from sp_train.data.media.images import Size, check_pixels, image_size, load_image
from sp_train.data.media.items import Effort, MediaItem, process
from sp_train.data.media.sampling import SamplingKeys, Timing, choose_frames, sampling_keys
from sp_train.data.media.served import times_by_fps
from sp_train.data.media.sizing import Settings, Sizing
from sp_train.data.media.videos import Video, open_videos
from sp_train.data.options import DataOptions
from sp_train.data.rows.references import Medium, PartOptions

_SHAPE_ONLY = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
_TRIAL_SIZES = ((75, 53), (523, 301))  # which no processor leaves as they are


@dataclass(frozen=True)
class FrameSpec:
    """The `Recording` of an image or a video."""

    kind: str
    frames: tuple[Frame, ...]
    size: Size  # to which a frame is resized before the processor sees it, unless it has that size
    settings: str  # for the processor, as JSON
    timing: Timing | None = None  # of a video
    run: int = 0  # so many frames give the same pixels alone as in the whole video. With 0, no part does.
    among_several: bool = False  # whether it is processed as one of its sample's several images

    @property
    def rate(self) -> float:
        """Of a video, the frames taken from each second."""
        return self.timing.rate if self.timing else 0

    def frames_from(self, start: int, count: int) -> "FrameSpec":
        assert self.timing is not None
        return replace(self, frames=self.frames[start : start + count], timing=self.timing.part(start, count))


@dataclass(frozen=True)
class VideoTraits:
    """What a trial on a short video of noise shows about a processor."""

    only_resizes: bool  # so a frame can go straight to its final size, which may depend on the whole video's length
    treats_runs_alone: bool
    counts_by_content: bool  # its tokens depend on the pixels, as where it drops what does not move


class Vision:
    def __init__(self, processor: Any, options: DataOptions, kinds: Collection[str]) -> None:
        """`processor` carries the options already, and takes media of these `kinds`."""
        self.options, self._processor = options, processor
        self._parts = {kind: getattr(processor, f"{kind}_processor") for kind in ("image", "video") if kind in kinds}
        self._sizings = {kind: Sizing(part, is_video=kind == "video") for kind, part in self._parts.items()}
        self._sampling = sampling_keys(self._parts["video"]) if "video" in kinds else SamplingKeys()

    @property
    def kinds(self) -> Collection[str]:
        return self._parts.keys()

    @property
    def frames_per_patch(self) -> int:
        """How many of a video's frames the tower takes as one."""
        return self._sizings["video"].frames_per_patch if "video" in self._parts else 1

    @cached_property
    def traits(self) -> VideoTraits:
        run, generator = self.frames_per_patch, torch.Generator().manual_seed(0)
        only_resizes, alone, by_content = True, True, False
        for width, height in _TRIAL_SIZES:
            noise = torch.randint(256, (2 * run, 3, height, width), dtype=torch.uint8, generator=generator)
            spec = FrameSpec("video", (), (width, height), "{}", Timing.of_run(2 * run))
            whole, last = self._process(spec, noise), spec.frames_from(run, run)
            by_content |= whole.text != self._process(spec, torch.zeros_like(noise)).text
            alone &= _ends_with(whole, self._process(last, noise[run:]))
            if only_resizes := only_resizes and "video_grid_thw" in whole.tensors:
                last = self._presized(last, whole)
                frames = torch.stack([self._resized(frame.permute(1, 2, 0).numpy(), last) for frame in noise[run:]])
                only_resizes = False
                with suppress(BadRow):
                    only_resizes = _ends_with(whole, self._process(last, frames))
        return VideoTraits(only_resizes, only_resizes or alone, by_content)

    def measure(self, medium: Medium, finder: Finder, effort: Effort) -> list[MediaItem]:
        """What stands for a medium in the text. A model with no video input sees a video's frames as images."""
        if medium.kind == "image":
            assert not isinstance(medium.reference, tuple)
            file = finder.find(medium.reference, "image")
            size = image_size(file) if effort == "train" else load_image(file).size
            return [self._item("image", (Still(file),), size, medium.options)]
        videos = open_videos(medium, finder, self.options.fps, with_sound=self.options.use_audio_in_video)
        return [item for video in videos for item in self._measure_video(video, medium.options, effort)]

    def among_several(self, image: MediaItem) -> MediaItem:
        """The same image, as the processor makes it when its sample has others."""
        spec = image.recording
        assert isinstance(spec, FrameSpec)
        return self._remembered(replace(spec, frames=(), among_several=True), spec.frames)

    def read(self, specs: Sequence[FrameSpec]) -> Generator[dict[str, Tensor], None, None]:
        """The processor's tensors for each. Frames that follow on in one file are decoded in one run."""
        with closing(decode(frame for spec in specs for frame in spec.frames)) as pictures:
            for spec in specs:
                frames = [self._resized(picture, spec) for picture in islice(pictures, len(spec.frames))]
                yield self._process(spec, torch.stack(frames)).tensors

    def inputs_for(self, spec: FrameSpec, pixels: Sequence[Tensor], **settings: Any) -> dict[str, Any]:
        """The processor's arguments for a row of media like `spec`, each `[frames, 3, height, width]`."""
        # Left to guess, a processor takes the rows of an image 1 or 3 pixels high for its channels.
        settings |= json.loads(spec.settings) | {"return_tensors": "pt", "input_data_format": "channels_first"}
        if spec.timing is None:
            return {"images": [[frames[0] for frames in pixels]], "images_kwargs": settings}
        settings |= {"do_sample_frames": False, "video_metadata": [spec.timing.as_metadata() for _ in pixels]}
        settings |= {"fps": spec.rate} if times_by_fps(self._processor) else {}
        return {"videos": list(pixels), "videos_kwargs": settings}

    def _measure_video(self, video: Video, part: PartOptions, effort: Effort) -> list[MediaItem]:
        timing = choose_frames(video, part, self.options, self._parts.get("video"), self._sampling)
        frames = tuple(map(video.frame, timing.numbers))
        if effort == "verify" or (effort == "measure" and video.listed):
            for _ in decode(frames):
                pass
        if "video" in self._parts:
            return [self._item("video", frames, video.size, part, timing)]
        return [self._item("image", (frame,), video.size, part) for frame in frames]

    def _item(
        self, kind: str, frames: tuple[Frame, ...], size: Size, part: PartOptions, timing: Timing | None = None
    ) -> MediaItem:
        """Tokens depend on shapes and times alone, so no picture is decoded, unless the processor counts by content."""
        size, settings = self._sizing(kind, size, len(frames), part)
        by_content = timing is not None and self.traits.counts_by_content
        spec = FrameSpec(kind, frames if by_content else (), size, json.dumps(settings), timing)
        return self._remembered(spec, frames)

    def _remembered(self, spec: FrameSpec, frames: tuple[Frame, ...]) -> MediaItem:
        item = self._blank_video(spec) if spec.timing else self._blank_image(spec)
        assert isinstance(item.recording, FrameSpec)
        return replace(item, recording=replace(item.recording, frames=frames))

    def _blank(self, spec: FrameSpec, frames: int, device: str = "cpu") -> MediaItem:
        """With pixels on the meta device."""
        black = torch.zeros((), dtype=torch.uint8, device=device).expand(frames, 3, *spec.size[::-1])
        with suppress(BadRow):  # some processors can only go on with floats
            return self._process(spec, black, **_SHAPE_ONLY).without_pixels()
        return self._process(spec, black).without_pixels()

    @lru_cache(maxsize=1024)  # noqa: B019  (a run has few readers, and they last as long as it does)
    def _blank_image(self, spec: FrameSpec) -> MediaItem:
        return self._blank(spec, 1)

    @lru_cache(maxsize=32)  # noqa: B019  (fewer, since a long video's text has megabytes)
    def _blank_video(self, spec: FrameSpec) -> MediaItem:
        assert spec.timing is not None
        count, run = len(spec.timing.numbers), self.frames_per_patch
        item = self._on_meta(spec, count) or self._blank(spec, count)
        if self.traits.only_resizes:
            spec = replace(self._presized(spec, item), run=run)
        elif self.traits.treats_runs_alone:
            # A budget for the whole video may still make its frames smaller than they would be alone.
            whole, first = (one.pixels.numel() for one in (item, self._blank(spec.frames_from(0, run), run)))
            spec = replace(spec, run=run if whole in (first * math.ceil(count / run), first * count / run) else 0)
        if self.traits.counts_by_content:
            frames = [self._resized(picture, spec) for picture in decode(spec.frames)]
            item = self._process(spec, torch.stack(frames)).without_pixels()
        return replace(item, recording=spec)

    def _on_meta(self, spec: FrameSpec, count: int) -> MediaItem | None:
        """Costs nothing, however long the video. None for a processor that needs values."""
        try:
            item = self._blank(spec, count, "meta")
        except (BadRow, NotImplementedError, TypeError):
            return None
        unknown = [key for key, tensor in item.tensors.items() if tensor.is_meta and not holds_pixels(key)]
        if not unknown:
            return item
        # A table that is made beside the pixels, such as the patches' places, changes by equal steps with the frames.
        if count <= 3 or self.frames_per_patch > 1:
            return None
        start = self._blank(spec.frames_from(0, 3), 3).tensors
        for key in unknown:
            if len(start[key]) * count != 3 * len(item.tensors[key]):
                return None
            first, second, third = start[key].chunk(3)
            if not torch.equal(third - second, second - first):
                return None
            item.tensors[key] = torch.cat([first + (second - first) * number for number in range(count)])
        return item

    def _presized(self, spec: FrameSpec, item: MediaItem) -> FrameSpec:
        _, rows, columns = item.tensors["video_grid_thw"][0].tolist()
        patch = self._parts["video"].patch_size
        return replace(spec, size=(columns * patch, rows * patch), settings=json.dumps({"do_resize": False}))

    def _sizing(self, kind: str, size: Size, frames: int, part: PartOptions) -> tuple[Size, Settings]:
        """The size at which the processor gets a picture, and the settings that its part overrides."""
        sizing = self._sizings[kind]
        if part.resized_width and part.resized_height:
            size = (part.resized_width, part.resized_height)
            check_pixels(size, f"the resized {kind}")
            if not sizing.has_area_budget:
                return size, {}
            token = sizing.token_side
            width, height = (max(1, round(side / token)) * token for side in size)
            return (width, height), {"do_resize": False}

        most = part.max_pixels or self.options.max_pixels
        if part.total_pixels and kind == "video":
            most = min(most or part.total_pixels, max(1, part.total_pixels * self.frames_per_patch // frames))
        if part.min_pixels:
            check_pixels((part.min_pixels, 1), f"the {kind}'s min_pixels")
        if not (most or part.min_pixels):
            return size, {}
        settings = sizing.settings(part.min_pixels, most, frames)
        if settings or sizing.is_fixed:
            overridden = part.min_pixels or most != self.options.max_pixels or sizing.depends_on_length
            return size, settings if overridden else {}
        # This processor has no budget of its own.
        area = size[0] * size[1]
        scale = math.sqrt(min(max(area, part.min_pixels or 0), most or math.inf) / area)
        return (max(1, int(size[0] * scale)), max(1, int(size[1] * scale))), {}

    def _resized(self, picture: np.ndarray, spec: FrameSpec) -> Tensor:
        """`[3, height, width]`, by the filter that the processor would use."""
        from torchvision.transforms.v2.functional import resize

        pixels = torch.from_numpy(picture).permute(2, 0, 1)
        resample = getattr(self._parts[spec.kind], "resample", None) or Image.Resampling.BICUBIC
        return resize(pixels, list(spec.size[::-1]), resample, antialias=True)

    def _process(self, spec: FrameSpec, pixels: Tensor, **settings: Any) -> MediaItem:
        """`pixels` is `[frames, 3, height, width]`."""
        name = f"the {spec.kind} of {spec.size[0]} x {spec.size[1]} pixels"
        copies = 2 if spec.among_several else 1
        return process(self._processor, spec, name, copies, **self.inputs_for(spec, [pixels] * copies, **settings))


def _ends_with(whole: MediaItem, part: MediaItem) -> bool:
    """Whether the part's pixels are the last ones of the whole."""
    pixels, own = whole.pixels, part.pixels
    if own.ndim != pixels.ndim or 2 * own.numel() != pixels.numel():
        return False
    return torch.equal(pixels[tuple(slice(-size, None) for size in own.shape)], own)
