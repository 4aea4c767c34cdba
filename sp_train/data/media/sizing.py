"""Which of a processor's settings hold a picture to a number of pixels.

The names of the settings give their units. What a name leaves open is found by running the processor on black pictures.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.media import holds_pixels
from sp_train.data.media.sampling import Timing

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
