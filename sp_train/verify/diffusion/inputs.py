"""Draws inputs for a diffusers model, by the names that its arguments usually have."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

HEADS, HEAD_DIM, WIDTH = 3, 32, 96
BATCH, WORDS = 2, 7
LAYOUTS = ("BCFHW", "BFCHW", "BLC", "BCHW", "BFHWC", "BCL")  # of the latents. L is for tokens.
_CHANNELS = ("in_channels", "in_visual_dim", "io_channels", "latent_dim", "in_dim", "input_dims")
_TEXT_WIDTHS = (
    *("caption_channels", "text_dim", "text_embed_dim", "joint_attention_dim", "cap_feat_dim", "in_text_dim"),
    *("context_in_dim", "text_in_dim", "cond_token_dim", "cross_attention_input_dim", "cross_attention_dim"),
)


class InputSampler:
    """The video is 5 x 1 x 7 patches, and an image 5 x 7, so that the tokens divide by neither two nor three."""

    def __init__(self, config: Mapping[str, Any], layout: str, seed: int) -> None:
        self.config, self.layout, self._generator = config, layout, torch.Generator().manual_seed(seed)
        self.grid = (5, 1, 7) if "F" in layout else (1, 5, 7)
        self.tokens = prod(self.grid)
        patch = self.size("patch_size", default=1)
        patch = [patch] * 2 if isinstance(patch, int) else list(patch)
        patch = [self.size("patch_size_t", default=1), *patch][-3:]
        self.frames, self.height, self.width = (count * side for count, side in zip(self.grid, patch, strict=True))

    def size(self, *names: str, default: Any = WIDTH) -> Any:
        """The first of these that the configuration has."""
        return next((self.config[name] for name in names if self.config.get(name)), default)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def steps(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def latents(self, channels: int | None = None, **sizes: int) -> Tensor:
        usual = {"B": BATCH, "F": self.frames, "H": self.height, "W": self.width, "L": self.tokens}
        sizes = usual | {"C": channels or self.size(*_CHANNELS, default=4)} | sizes
        return self.noise(*(sizes[axis] for axis in self.layout))

    def text(self, *names: str, words: int = WORDS) -> Tensor:
        return self.noise(BATCH, words, self.size(*names or _TEXT_WIDTHS))

    def mask(self, words: int = WORDS) -> Tensor:
        """The second text is padded."""
        return torch.arange(words) < torch.tensor([[words], [words // 2]])

    def places(self, tokens: int, axes: int | None = None) -> Tensor:
        axes = axes or len(self.size("axes_dims_rope", default="thw"))
        return torch.randint(8, (tokens, axes), generator=self._generator).float()

    def arguments(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: _BY_NAME[name](self) for name in names if name in _BY_NAME}


def _for_each(names: str, draw: Callable[[InputSampler], Any]) -> dict[str, Callable[[InputSampler], Any]]:
    return dict.fromkeys(names.split(), draw)


_BY_NAME: dict[str, Callable[[InputSampler], Any]] = {
    **_for_each("hidden_states controlnet_cond", lambda s: s.latents()),
    "encoder_hidden_states": lambda s: s.text(),
    **_for_each("timestep timesteps", lambda s: s.steps(BATCH)),
    **_for_each("encoder_attention_mask encoder_hidden_states_mask encoder_mask", lambda s: s.mask()),
    "pooled_projections": lambda s: s.noise(BATCH, s.size("pooled_projection_dim", "in_text_dim2")),
    "guidance": lambda s: s.steps(BATCH) if s.config.get("guidance_embeds") else None,
    "timestep_r": lambda s: s.steps(BATCH) if s.config.get("use_meanflow", True) else None,
    "img_ids": lambda s: s.places(s.tokens),
    "txt_ids": lambda s: s.places(WORDS),
    "img_shapes": lambda s: [[s.grid]] * BATCH,
    "num_frames": lambda s: s.grid[0],
    "height": lambda s: s.grid[1],
    "width": lambda s: s.grid[2],
    **_for_each("original_size target_size crop_coords", lambda s: s.steps(BATCH, 2)),
}
