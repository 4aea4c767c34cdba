"""Writes the run's media options into the processor, which is then both trained with and saved.

So the processor's own rules choose frames and sizes, in training as in serving.
"""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from sp_train.data.errors import DataError
from sp_train.data.options import DataOptions
from sp_train.validation import refuse_unknown

logger = logging.getLogger(__name__)

Settings = dict[str, Any]
_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)  # tokens for a picture: the only numbers that it takes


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
    images = pixel_settings(processor.image_processor, None, options.max_pixels)
    images |= _known(processor.image_processor, options.image_kwargs, "--image-kwargs")
    served.image_processor = _configured(processor.image_processor, images)
    if videos := getattr(processor, "video_processor", None):
        given = _known(videos, options.video_kwargs, "--video-kwargs")
        served.video_processor = _configured(videos, _video_settings(videos, options, given) | given)

    # A processor's class has defaults that override its parts', such as Gemma 3's do_pan_and_scan=False. Of all that is
    # saved, only the tokenizer's settings override those in turn.
    served.tokenizer = copy.copy(processor.tokenizer)
    kept = {key: value for key, value in processor.tokenizer.init_kwargs.items() if not key.endswith("_pixels")}
    overridden = images.keys() & getattr(processor, "images_kwargs", {})
    served.tokenizer.init_kwargs = kept | {key: images[key] for key in sorted(overridden)}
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
    return settings | ({"size": _size(videos)} if video_size or options.max_pixels else {})


def is_of(part: Any, *families: str) -> bool:
    """Whether a processor, or a part of one, is one of these families', by the start of its class's name."""
    return any(base.__name__.startswith(families) for base in type(part).__mro__)


def is_omni(processor: Any) -> bool:
    return is_of(processor, "Qwen2_5Omni", "Qwen3Omni")


def caps_by_num_frames(videos: Any) -> bool:
    """Whether a video processor takes its `num_frames` as a limit, and not as a count."""
    return is_of(videos, "SmolVLM", "MuseGlimmer")


def has_grid(part: Any) -> bool:
    """Whether it keeps a picture's shape, and resizes it to whole patches within a budget of pixels."""
    return is_of(part, "Qwen2VL", "Qwen3VL", "Glm4v")


def has_fixed_size(part: Any) -> bool:
    """Whether every picture comes out at one size."""
    if getattr(part, "image_grid_pinpoints", None) or getattr(part, "max_patches", None):
        return False
    return is_of(part, "SmolVLMVideo") or "height" in _size(part) or bool(getattr(part, "do_center_crop", False))


def pixel_settings(part: Any, least: int | None, most: int | None, frames: int = 1) -> Settings:
    """What holds an image, or each of a video's `frames`, to this many pixels. Empty where the processor has no way."""
    size = _size(part)
    if has_grid(part) and (least or most):
        # Qwen2-VL's budget is for one frame. The others' is for all, with the copies that fill the last temporal patch.
        scale = 1 if is_of(part, "Qwen2VL") else _round_up(frames, part.temporal_patch_size)
        longest = most * scale if most else size["longest_edge"]
        shortest = least * scale if least else min(size["shortest_edge"], longest)
        settings = {"size": {"shortest_edge": shortest, "longest_edge": max(shortest, longest)}}
        return settings | _if_known(part, cap_pixels_per_frame=False)
    if not most or has_fixed_size(part):
        return {}
    if is_of(part, "MuseGlimmer"):
        tokens = max(1, most // (part.patch_size * part.merge_size) ** 2)
        return _if_known(part, max_image_tokens=tokens, max_video_frame_tokens=tokens)
    if is_of(part, "Gemma4"):  # it scales every picture to its budget, up as well as down
        tokens = min(part.max_soft_tokens, most // (part.patch_size * part.pooling_kernel_size) ** 2)
        return {"max_soft_tokens": max((n for n in _GEMMA4_BUDGETS if n <= tokens), default=_GEMMA4_BUDGETS[0])}
    if tile := getattr(part, "max_image_size", None):  # SmolVLM cuts a square of tiles
        tiles = max(1, math.isqrt(most) // tile["longest_edge"])
        return {"size": {"longest_edge": min(size["longest_edge"], tiles * tile["longest_edge"])}}
    if tiles := getattr(part, "max_patches", 0):  # InternVL
        return {"max_patches": min(tiles, max(1, most // (size["height"] * size["width"])))} if "height" in size else {}
    return {}


def _video_settings(videos: Any, options: DataOptions, given: Mapping[str, Any]) -> Settings:
    most_frames = max(given.get("max_frames", options.max_frames), getattr(videos, "temporal_patch_size", 1))
    settings: Settings = {"do_sample_frames": True, "fps": options.fps, "num_frames": None}
    if caps_by_num_frames(videos):
        settings["num_frames"] = most_frames
    elif given.get("num_frames"):
        settings["fps"] = None
    if is_of(videos, "MuseGlimmer"):  # its processor writes time stamps from the metadata, and does not ask for it
        settings["return_metadata"] = True
    if hasattr(videos, "min_frames"):
        settings |= _if_known(videos, max_frames=most_frames, min_frames=min(videos.min_frames, most_frames))

    settings |= pixel_settings(videos, None, options.max_pixels, most_frames)
    if not is_of(videos, "Qwen2VL", "Qwen3VL"):
        return settings
    if not options.max_pixels:  # stated, since transformers is about to change the default
        return settings | _if_known(videos, cap_pixels_per_frame=bool(getattr(videos, "cap_pixels_per_frame", False)))
    # With the cap, Qwen3-VL limits one frame, and Qwen2-VL all. It never goes below 1.05 x the smallest size.
    settings["size"]["shortest_edge"] = min(settings["size"]["shortest_edge"], int(options.max_pixels / 1.05))
    tokens = options.max_pixels / (videos.patch_size * videos.merge_size) ** 2
    if is_of(videos, "Qwen2VL"):  # which spends 90% of what it is given
        tokens = math.ceil(tokens * most_frames / videos.temporal_patch_size / 0.9) + 1
    return settings | _if_known(videos, cap_pixels_per_frame=True, max_video_tokens=max(1, int(tokens)))


def _not_carried(served: Any, options: DataOptions) -> Iterator[str]:
    if not hasattr(served, "image_processor"):
        return
    name, videos = type(served).__name__, getattr(served, "video_processor", None)
    if videos is None:
        yield (
            f"{name} takes no video, so it cannot carry --fps and --max-frames. To serve a video as it is trained, "
            f"pass its frames as images: {options.fps:g} a second and at most {options.max_frames}, from first to last."
        )
    elif not videos.num_frames and not getattr(videos, "max_frames", None):
        yield (
            f"{name} cannot carry --max-frames. To serve a video longer than {options.max_frames / videos.fps:g} "
            f"seconds as it is trained, pass num_frames={options.max_frames} and fps=None."
        )
    elif is_omni(served):
        yield (
            f"{name} times a video by its `fps` alone. To serve one of which --max-frames or a count takes fewer "
            "frames, pass fps=frames/seconds."
        )
    if options.use_audio_in_video:
        yield f"{name} cannot carry --use-audio-in-video. To serve a video's sound, pass load_audio_from_video=True."
    for kind, part in (("image", served.image_processor), ("frame", videos)) if options.max_pixels else ():
        if part is None:
            continue
        if has_fixed_size(part):
            yield f"--max-pixels has no effect on {kind}s: {name} makes them all one size."
        elif not pixel_settings(part, None, options.max_pixels) or is_of(part, "Glm4vVideo"):
            yield f"{name} cannot carry --max-pixels. To serve {kind}s as they are trained, shrink them to it first."


def _configured(part: Any, settings: Settings) -> Any:
    if not settings:
        return part
    saved = part.to_dict()
    saved.pop("video_sampling", None)  # SmolVLM2's older spelling of its rate, cap and size, which would override ours
    return type(part).from_dict(saved | settings)


def _known(part: Any, given: Mapping[str, Any] | None, flag: str) -> Settings:
    refuse_unknown(given or {}, part.valid_kwargs.__annotations__, f"{flag} for {type(part).__name__}", error=DataError)
    return dict(given or {})


def _if_known(part: Any, **settings: Any) -> Settings:
    return {key: value for key, value in settings.items() if key in part.valid_kwargs.__annotations__}


def _size(part: Any) -> dict[str, int]:
    return dict(getattr(part, "size", None) or {})


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
