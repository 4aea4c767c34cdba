"""Writes the run's media options into the processor, which is then both trained with and saved.

So the processor's own rules choose frames and sizes, in training as in serving.
"""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.media import holds_pixels
from sp_train.data.errors import DataError
from sp_train.data.media.items import run_processor
from sp_train.data.media.sampling import Timing, sampling_keys
from sp_train.data.options import DataOptions
from sp_train.validation import refuse_unknown

logger = logging.getLogger(__name__)

Settings = dict[str, Any]
_TOKEN_BUDGETS = ("max_image_tokens", "max_video_frame_tokens", "max_soft_tokens")
_TILE_BUDGETS = ("max_patches", "max_crops", "max_tiles", "max_num_tiles")


class Sizing:
    """Of an image processor or a video processor."""

    def __init__(self, part: Any, is_video: bool) -> None:
        self.part, self.is_video = part, is_video
        self._size: dict[str, int] = dict(getattr(part, "size", None) or {})
        merge = getattr(part, "merge_size", None) or getattr(part, "pooling_kernel_size", None)
        # The side of a token in pixels, or 0 if the processor does not count in tokens.
        self.token_side = part.patch_size * merge if merge and isinstance(getattr(part, "patch_size", None), int) else 0
        self.frames_per_patch: int = getattr(part, "temporal_patch_size", None) or 1 if is_video else 1

    @property
    def has_area_budget(self) -> bool:
        """Whether it keeps a picture's shape, and resizes it to whole tokens between a least and a most of pixels."""
        return bool(self.token_side) and self._size.keys() == {"shortest_edge", "longest_edge"}

    @cached_property
    def is_fixed(self) -> bool:
        """Whether every picture comes out at one size."""
        if self.has_area_budget or self._known(**dict.fromkeys((*_TOKEN_BUDGETS, *_TILE_BUDGETS))):
            return False
        small, large = (self._made(size, {}) for size in ((64, 48), (1200, 500)))
        return all(
            x.shape == large[key].shape and (holds_pixels(key) or torch.equal(x, large[key]))
            for key, x in small.items()
        )

    @cached_property
    def covers_video(self) -> bool:
        """Whether its budget is for all of a video's frames together, and not for each."""
        if not self.is_video or not self.token_side:
            return False
        settings = self._budget(None, 64 * self.token_side**2, 1)
        short, long = (self._pixels_of_a_frame(runs, 16 * self.token_side, settings) for runs in (1, 4))
        return long < short

    @property
    def depends_on_length(self) -> bool:
        """Whether no one setting holds the frames of short and long videos alike to a number of pixels."""
        return self.covers_video and not self._known(cap_pixels_per_frame=True)

    def settings(self, least: int | None, most: int | None, frames: int = 1) -> Settings:
        """What holds an image, or each of a video's `frames`, to this many pixels. Empty where there is no way."""
        if not (most or least):
            return {}
        # The copies that fill the last temporal patch count too.
        scale = math.ceil(frames / self.frames_per_patch) * self.frames_per_patch if self.covers_video else 1
        return self._budget(least, most, scale)

    def frame_cap(self, most: int, settings: Settings) -> Settings:
        """What keeps a short video from spending a long one's budget on its few frames. Empty where there is no way."""
        tokens = max(1, most // self.token_side**2)
        if not (cap := self._known(cap_pixels_per_frame=True, max_video_tokens=tokens)):
            return {}
        # Processors raise a cap to a little above the least size, so that has to lie well below it.
        return cap | {"size": settings["size"] | {"shortest_edge": min(settings["size"]["shortest_edge"], most // 2)}}

    def _budget(self, least: int | None, most: int | None, scale: int) -> Settings:
        part, size = self.part, self._size
        if self.has_area_budget:
            longest = most * scale if most else size["longest_edge"]
            shortest = least * scale if least else min(size["shortest_edge"], longest)
            limits = {"shortest_edge": shortest, "longest_edge": max(shortest, longest)}
            return {"size": limits} | self._known(cap_pixels_per_frame=False)
        if not most:
            return {}
        if self.token_side and (budgets := self._known(**dict.fromkeys(_TOKEN_BUDGETS))):
            return {key: self._accepted(key, max(1, most * scale // self.token_side**2)) for key in budgets}
        if self.token_side and self._known(max_patches=None):
            return {"max_patches": max(1, most * scale // part.patch_size**2)}
        if "height" in size and (budgets := self._known(**dict.fromkeys(_TILE_BUDGETS))):
            tiles = max(1, most // (size["height"] * size["width"]))
            return {key: min(getattr(part, key) or tiles, tiles) for key in budgets}
        if (tile := getattr(part, "max_image_size", None)) and "longest_edge" in size and not self.is_fixed:
            tiles = max(1, math.isqrt(most) // tile["longest_edge"])  # it cuts a square of tiles
            return {"size": {"longest_edge": min(size["longest_edge"], tiles * tile["longest_edge"])}}
        return {}

    def _accepted(self, key: str, tokens: int) -> int:
        """Gemma 4 takes only a few budgets, and scales a picture up to its budget as well as down."""
        if key != "max_soft_tokens":
            return tokens
        taken = [budget for budget in self._soft_token_budgets if budget <= tokens]
        return max(taken, default=self._soft_token_budgets[0])

    @cached_property
    def _soft_token_budgets(self) -> list[int]:
        def accepts(budget: int) -> bool:
            with suppress(ValueError):
                return bool(self._made((self.token_side,) * 2, {"max_soft_tokens": budget}))
            return False

        own = self.part.max_soft_tokens
        return [*filter(accepts, (own >> halvings for halvings in range(own.bit_length() - 1, 0, -1))), own]

    def _known(self, **settings: Any) -> Settings:
        return {key: value for key, value in settings.items() if key in self.part.valid_kwargs.__annotations__}

    def _pixels_of_a_frame(self, runs: int, side: int, settings: Settings) -> float:
        frames = runs * self.frames_per_patch
        pixels = next(x for key, x in self._made((side, side), settings, frames).items() if holds_pixels(key))
        return pixels.numel() / 3 / frames

    def _made(self, size: tuple[int, int], settings: Settings, frames: int = 0) -> dict[str, Tensor]:
        """Of a black picture."""
        black = torch.zeros(frames or self.frames_per_patch, 3, size[1], size[0], dtype=torch.uint8)
        settings = settings | {"return_tensors": "pt", "input_data_format": "channels_first"}
        if self.is_video:
            metadata = Timing.of_run(len(black)).as_metadata()
            made = self.part([black], do_sample_frames=False, video_metadata=[metadata], **settings)
        else:
            made = self.part([black[0]], **settings)
        return {key: value for key, value in made.items() if isinstance(value, Tensor)}


def served_processor(processor: Any, options: DataOptions) -> Any:
    """The processor to save beside a model that is trained with these options. Logs what it cannot carry."""
    served = with_options(processor, options)
    for note in _not_carried(served, options):
        logger.warning("%s", note)
    return served


def with_options(processor: Any, options: DataOptions) -> Any:
    """A copy whose defaults are the options. A tokenizer is returned as it is."""
    if not hasattr(processor, "image_processor"):
        return processor
    served = copy.copy(processor)
    images = Sizing(processor.image_processor, is_video=False).settings(None, options.max_pixels)
    images |= _known(processor.image_processor, options.image_kwargs, "--image-kwargs")
    served.image_processor = _configured(processor.image_processor, images)
    if videos := getattr(processor, "video_processor", None):
        given = _known(videos, options.video_kwargs, "--video-kwargs")
        served.video_processor = _configured(videos, _video_settings(videos, options, given) | given)
        if _needs_metadata(served):
            served.video_processor = _configured(served.video_processor, {"return_metadata": True})

    # A processor's class has defaults that override its parts', such as Gemma 3's do_pan_and_scan=False. Of all that is
    # saved, only the tokenizer's settings override those in turn.
    served.tokenizer = copy.copy(processor.tokenizer)
    kept = {key: value for key, value in processor.tokenizer.init_kwargs.items() if not key.endswith("_pixels")}
    overridden = images.keys() & getattr(processor, "images_kwargs", {})
    served.tokenizer.init_kwargs = kept | {key: images[key] for key in sorted(overridden)}
    if is_omni(processor) or is_of(processor, "Gemma4"):  # or it would serve only the start of a long audio clip
        served.tokenizer.init_kwargs["truncation"] = False
    if is_omni(processor):
        served.tokenizer.init_kwargs |= _omni_settings(served, options)
    return served


def _omni_settings(served: Any, options: DataOptions) -> Settings:
    """Omni overrides its video processor's size, and takes a video's times from the `fps` that it is handed."""
    videos = served.video_processor
    image_size, video_size = ((given or {}).get("size") for given in (options.image_kwargs, options.video_kwargs))
    if image_size != video_size and (video_size or options.max_pixels):
        raise DataError(
            f"{type(served).__name__} keeps one `size` for images and video. Pass --max-pixels alone, or give the same "
            "`size` in --image-kwargs and --video-kwargs."
        )
    settings = {"fps": videos.fps} if videos.fps else {}
    return settings | ({"size": dict(videos.size)} if video_size or options.max_pixels else {})


def is_of(part: Any, *families: str) -> bool:
    """Whether a processor, or a part of one, is one of these families', by the start of its class's name."""
    return any(base.__name__.startswith(families) for base in type(part).__mro__)


def is_omni(processor: Any) -> bool:
    return is_of(processor, "Qwen2_5Omni", "Qwen3Omni")


def _video_settings(videos: Any, options: DataOptions, given: Mapping[str, Any]) -> Settings:
    keys, sizing = sampling_keys(videos), Sizing(videos, is_video=True)
    most_frames = max(given.get("max_frames", options.max_frames), sizing.frames_per_patch)
    settings: Settings = {"do_sample_frames": True, "fps": None, "num_frames": None}
    settings |= keys.settings(options.fps, most_frames)
    if given.get("num_frames") and keys.cap != "num_frames":
        settings["fps"] = None
    if hasattr(videos, "min_frames"):
        settings["min_frames"] = min(videos.min_frames, most_frames)
    if hasattr(videos, "cap_pixels_per_frame"):  # stated, since transformers is about to change the default
        settings["cap_pixels_per_frame"] = bool(videos.cap_pixels_per_frame)
    settings |= sizing.settings(None, options.max_pixels, most_frames)
    if options.max_pixels and sizing.covers_video:
        settings |= sizing.frame_cap(options.max_pixels, settings)
    return settings


def _needs_metadata(processor: Any) -> bool:
    """Whether it writes time stamps from a video's metadata, and forgets to ask its video processor for that."""
    black = torch.zeros(getattr(processor.video_processor, "temporal_patch_size", 1), 3, 64, 64, dtype=torch.uint8)
    settings = {"do_sample_frames": False, "video_metadata": [Timing.of_run(len(black)).as_metadata()]}
    try:
        run_processor(processor, "video", 1, videos=[black], videos_kwargs=settings | {"return_tensors": "pt"})
    except Exception as error:  # any other fault is reported for the first video, if the data has one
        return isinstance(error, KeyError) and error.args == ("video_metadata",)
    return False


def _not_carried(served: Any, options: DataOptions) -> Iterator[str]:
    if not hasattr(served, "image_processor"):
        return
    name, videos = type(served).__name__, getattr(served, "video_processor", None)
    if videos is None:
        yield (
            f"{name} takes no video, so it cannot carry --fps and --max-frames. To serve a video as it is trained, "
            f"pass its frames as images: {options.fps:g} a second and at most {options.max_frames}, from first to last."
        )
    else:
        yield from _frames_not_carried(served, options)
    if options.use_audio_in_video:
        yield f"{name} cannot carry --use-audio-in-video. To serve a video's sound, pass load_audio_from_video=True."
    for kind, part in (("image", served.image_processor), ("frame", videos)) if options.max_pixels else ():
        if part is None:
            continue
        sizing = Sizing(part, is_video=kind == "frame")
        if sizing.is_fixed:
            yield f"--max-pixels has no effect on {kind}s: {name} makes them all one size."
        elif not sizing.settings(None, options.max_pixels) or sizing.depends_on_length:
            yield f"{name} cannot carry --max-pixels. To serve {kind}s as they are trained, shrink them to it first."


def _frames_not_carried(served: Any, options: DataOptions) -> Iterator[str]:
    name, videos = type(served).__name__, served.video_processor
    keys = sampling_keys(videos)
    if not keys.rate:
        yield f"--fps has no effect on video files: {name} chooses its own rate, in training as in serving."
    if not keys.cap and not keys.rate:
        yield (
            f"{name} cannot carry --max-frames. To serve a video of which it would take more, pass "
            f"{options.max_frames} evenly spaced frames with their video_metadata, and do_sample_frames=False."
        )
    elif not keys.cap and not videos.num_frames:
        yield (
            f"{name} cannot carry --max-frames. To serve a video longer than {options.max_frames / videos.fps:g} "
            f"seconds as it is trained, pass num_frames={options.max_frames} and fps=None."
        )
    elif is_omni(served):
        yield (
            f"{name} times a video by its `fps` alone. To serve one of which --max-frames or a count takes fewer "
            "frames, pass fps=frames/seconds."
        )


def _configured(part: Any, settings: Settings) -> Any:
    if not settings:
        return part
    saved = part.to_dict()
    saved.pop("video_sampling", None)  # SmolVLM2's older spelling of its rate, cap and size, which would override ours
    return type(part).from_dict(saved | settings)


def _known(part: Any, given: Mapping[str, Any] | None, flag: str) -> Settings:
    refuse_unknown(given or {}, part.valid_kwargs.__annotations__, f"{flag} for {type(part).__name__}", error=DataError)
    return dict(given or {})
