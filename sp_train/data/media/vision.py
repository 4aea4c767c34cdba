"""Runs the model's processor on one image or video at a time.

Taken singly, media can be measured without their pixels, left out by a cut, and mixed freely in a packed row.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from sp_train.data.conversation import Medium
from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.files import Finder
from sp_train.data.media.images import load_image
from sp_train.data.media.videos import Clip, Timing, open_video
from sp_train.data.options import DataOptions
from sp_train.errors import suggest

_REMEMBERED_SHAPES = 1024
_SHAPE_ONLY = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}

# "skim" parses a row and looks for its files, and gives no sample. "measure" gives the tokens, decoding images but only
# one frame of a video file. "verify" also decodes the videos. "train" gives the pixels as well.
Effort = Literal["skim", "measure", "verify", "train"]


@dataclass(frozen=True)
class Visual:
    kind: str
    text: str  # what the processor writes in place of the template's placeholder
    token_types: dict[str, dict[int, int]]  # for a key such as mm_token_type_ids, the value of each token id
    tensors: dict[str, torch.Tensor]  # pixel_values and its companions; empty when only measured


class Vision:
    def __init__(self, processor: Any, options: DataOptions) -> None:
        self._processor, self.options = processor, options
        self.placeholders = {
            kind: token
            for kind in ("image", "video")
            if hasattr(processor, f"{kind}_processor") and (token := getattr(processor, f"{kind}_token", None))
        }
        self._measured: dict[Any, Visual] = {}
        self.token_type_keys: list[str] = []
        if self.placeholders:
            self._image_kwargs = _image_kwargs(processor.image_processor, options)
            self.token_type_keys = [key for key in processor(text=["."]) if key.endswith("token_type_ids")]
        if "video" in self.placeholders:
            self._video_kwargs = _known_kwargs(processor.video_processor, options.video_kwargs, "--video-kwargs")

    def see(self, medium: Medium, finder: Finder, effort: Effort) -> list[Visual]:
        if medium.kind == "image":
            assert not isinstance(medium.reference, tuple)
            image = load_image(finder.find(medium.reference, "image"), self.options.max_pixels)
            return [self.image(image) if effort == "train" else self.measure(image.size)]
        clip = open_video(medium, finder, self.options)
        native = "video" in self.placeholders  # other models see a video's frames as images
        if effort == "train":
            return [self.video(clip)] if native else [self.image(frame) for frame in clip.decode()]
        if effort == "verify":
            clip.decode()
        if native:
            return [self.measure(clip.size, clip.timing)]
        return [self.measure(clip.size)] * len(clip.timing.indices)

    def image(self, image: Image.Image) -> Visual:
        return self._process("image", [image], None)

    def video(self, clip: Clip) -> Visual:
        return self._process("video", clip.decode(), clip.timing)

    def measure(self, size: tuple[int, int], timing: Timing | None = None) -> Visual:
        """The text of an image, or with `timing` of a video. It depends on the shape alone, so a blank one will do."""
        if (size, timing) not in self._measured:
            if len(self._measured) == _REMEMBERED_SHAPES:
                del self._measured[next(iter(self._measured))]
            frames = [Image.new("RGB", size)] * (len(timing.indices) if timing else 1)
            visual = self._process("video" if timing else "image", frames, timing, **_SHAPE_ONLY)
            self._measured[size, timing] = replace(visual, tensors={})
        return self._measured[size, timing]

    def _process(self, kind: str, frames: list[Image.Image], timing: Timing | None, **kwargs: Any) -> Visual:
        # Left to guess, a processor takes the rows of an image 1 or 3 pixels high for its channels.
        kwargs |= {"return_tensors": "pt", "input_data_format": "channels_first"}
        stacked = np.stack([np.asarray(frame) for frame in frames])
        pixels = torch.from_numpy(stacked).permute(0, 3, 1, 2).contiguous()  # [frames, 3, height, width]
        inputs: dict[str, Any]
        if timing is None:
            inputs = {"images": [[pixels[0]]], "images_kwargs": self._image_kwargs | kwargs}
        else:
            indices = list(timing.indices)
            if (missing := getattr(self._processor.video_processor, "temporal_patch_size", 1) - len(indices)) > 0:
                pixels, indices = torch.cat([pixels, *[pixels[-1:]] * missing]), indices + indices[-1:] * missing
            metadata = {"total_num_frames": timing.total, "fps": timing.fps, "duration": timing.total / timing.fps}
            kwargs |= {"do_sample_frames": False, "video_metadata": [metadata | {"frames_indices": indices}]}
            inputs = {"videos": [pixels], "videos_kwargs": self._video_kwargs | kwargs}
        try:
            output = dict(
                self._processor(text=[self.placeholders[kind]], return_text_replacement_offsets=True, **inputs)
            )
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            size = f"{frames[0].width} x {frames[0].height}"
            raise BadRow(f"the model's processor refuses the {kind} of {size} pixels: {error}") from None
        if not (replaced := output.pop("text_replacement_offsets", [[]])[0]):
            raise DataError(f"{type(self._processor).__name__} is not supported: it does not report its {kind} tokens.")
        ids = np.array(output.pop("input_ids")[0])
        types = {key: np.array(output.pop(key)[0]) for key in self.token_type_keys}
        output.pop("attention_mask", None)
        return Visual(
            kind,
            replaced[0]["replacement"],
            {key: dict(zip(ids[row > 0].tolist(), row[row > 0].tolist(), strict=True)) for key, row in types.items()},
            {key: torch.as_tensor(value) for key, value in output.items()},
        )


def _known_kwargs(processor: Any, given: Any, flag: str) -> dict[str, Any]:
    known = list(processor.valid_kwargs.__annotations__)
    for key in set(given or {}) - set(known):
        raise DataError(f"{flag}: {type(processor).__name__} has no {key!r}.{suggest(key, known)}")
    return dict(given or {})


def _image_kwargs(image_processor: Any, options: DataOptions) -> dict[str, Any]:
    given = _known_kwargs(image_processor, options.image_kwargs, "--image-kwargs")
    if options.max_pixels is None:
        return given
    # A processor that cuts tiles would enlarge a shrunken image again, so the budget has to limit its tiles too.
    size = image_processor.size
    if tile := getattr(image_processor, "max_image_size", None):
        tiles = max(1, math.isqrt(options.max_pixels) // tile["longest_edge"])
        return {"size": {"longest_edge": min(size["longest_edge"], tiles * tile["longest_edge"])}} | given
    if most := getattr(image_processor, "max_patches", None):
        return {"max_patches": min(most, max(1, options.max_pixels // (size["height"] * size["width"])))} | given
    return given
