"""Writes the run's media options into the processor, which is then both trained with and saved.

So the processor's own rules choose frames and sizes, in training as in serving.
"""

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sp_train.data.errors import DataError
from sp_train.data.media.items import run_processor
from sp_train.data.media.sampling import Timing, sampling_keys
from sp_train.data.media.sizing import Settings, Sizing
from sp_train.data.options import DataOptions
from sp_train.validation import refuse_unknown

logger = logging.getLogger(__name__)


def served_processor(processor: Any, options: DataOptions) -> Any:
    """The processor to save beside a model that is trained with these options. Logs what it cannot carry."""
    served = with_options(processor, options)
    for note in _not_carried(served, options):
        logger.warning("%s", note)
    return served


def with_options(processor: Any, options: DataOptions) -> Any:
    """A copy whose defaults are the options. A tokenizer is returned as it is."""
    if not hasattr(processor, "tokenizer"):
        return processor
    served = copy.copy(processor)
    # A processor's class has defaults that override its parts', such as Gemma 3's do_pan_and_scan=False. Of all that is
    # saved, only the tokenizer's settings override those in turn.
    overrides = {key: value for key, value in processor.tokenizer.init_kwargs.items() if not key.endswith("_pixels")}
    if supports_audio(processor):  # or some would take only the start of a long clip
        overrides["truncation"] = False
    if hasattr(processor, "image_processor"):
        overrides |= _configure_vision(served, options)
    served.tokenizer = copy.copy(processor.tokenizer)
    served.tokenizer.init_kwargs = overrides
    return served


def supports_audio(processor: Any) -> bool:
    return bool(extractor_of(processor) and getattr(processor, "audio_token", None))


def extractor_of(processor: Any) -> Any:
    return getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)


def times_by_fps(processor: Any) -> bool:
    """Whether it takes a video's times from the `fps` that it is handed, and not from the video's metadata."""
    return "video_second_per_grid" in processor.model_input_names


def _configure_vision(processor: Any, options: DataOptions) -> Settings:
    """Replaces its image and video processors. Returns those of their settings that its own defaults would override."""
    images = Sizing(processor.image_processor, is_video=False).settings(None, options.max_pixels)
    images |= _known(processor.image_processor, options.image_kwargs, "--image-kwargs")
    processor.image_processor = _configured(processor.image_processor, images)
    overridden = {key: images[key] for key in sorted(images.keys() & getattr(processor, "images_kwargs", {}))}
    if not (videos := getattr(processor, "video_processor", None)):
        return overridden
    given = _known(videos, options.video_kwargs, "--video-kwargs")
    processor.video_processor = videos = _configured(videos, _video_settings(videos, options, given) | given)
    if _needs_metadata(processor):
        processor.video_processor = _configured(videos, {"return_metadata": True})
    if times_by_fps(processor) and videos.fps:
        overridden["fps"] = videos.fps
    if "size" in getattr(processor, "videos_kwargs", {}) and (given.get("size") or options.max_pixels):
        if (options.image_kwargs or {}).get("size") != given.get("size"):
            raise DataError(
                f"{type(processor).__name__} keeps one `size` for images and video. Pass --max-pixels alone, or give "
                "the same `size` in --image-kwargs and --video-kwargs."
            )
        overridden["size"] = dict(videos.size)
    return overridden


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
    elif times_by_fps(served):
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
