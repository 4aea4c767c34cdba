"""How each kind of audio tower takes its frames, and where a clip can be cut without changing its features.

A piece is `[frames, values]`, whichever way the batch lays its clips out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.media import Outline, Piece
from sp_train.compat.towers import omni_audio_tokens, use_varlen_attention
from sp_train.errors import SequenceParallelError
from sp_train.models.media.attention import attention_options, tower_attention
from sp_train.models.media.layout import ADVICE, Inputs
from sp_train.models.media.lockstep import tower_parts
from sp_train.models.media.towers import levels_of

FRAMES = "input_features"
SHORTEST_SPAN = 128  # features of a piece, for a tower that could cut anywhere


class AudioWindows:
    """Qwen's Omni thinkers: `[clips, mel bins, frames]`. The tower treats each window of a clip as a clip."""

    pixel_keys: ClassVar[dict[str, tuple[str, ...]]] = {"audio": (FRAMES,)}
    mask_key: ClassVar[str] = "feature_attention_mask"

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        config = backbone.config.audio_config
        chunk = 2 * config.n_window
        # Qwen3 attends across several chunks. Qwen2.5 attends within one, and then pools four frames into a feature.
        window = config.n_window_infer // chunk * chunk if hasattr(config, "n_window_infer") else math.lcm(chunk, 4)
        return [
            Piece("audio", clip[start : start + window], start=start)
            for clip in _clips(inputs, self.mask_key, config.num_mel_bins, time_axis=2)
            for start in range(0, len(clip), window)
        ]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int]:
        return omni_audio_tokens(backbone.audio_tower, [outline.shape[0] for outline in outlines])

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        clips, chunk = [piece.pixels for piece in pieces], 2 * backbone.config.audio_config.n_window
        lengths = self.lengths(backbone, [piece.outline for piece in pieces], 0)
        if max(map(len, clips)) < chunk:
            # Qwen3's convolutions read the padding of a short chunk, which goes as far as the call's longest chunk.
            mask = inputs.get(self.mask_key)  # a batch without audio has none, and runs a dummy
            longest = chunk if mask is None else min(chunk, int(mask.sum(1).max()))
            clips.append(clips[0].new_zeros(longest, clips[0].shape[1]))
        frames, mask = _padded(clips)
        use_varlen_attention([backbone.audio_tower], tower_attention)
        options = attention_options(backbone) | {"max_seqlen": max(frames.shape[1] // 2 + 1, *lengths)}
        features = backbone.get_audio_features(frames.transpose(1, 2), mask, **options).last_hidden_state
        return features[: sum(lengths), None].split(lengths)

    def hand_over(self, features: Tensor) -> tuple[SimpleNamespace, dict[str, Any]]:
        """What `get_audio_features` would return for `[features, hidden]`, and the arguments to go with it."""
        return SimpleNamespace(last_hidden_state=features), {self.mask_key: None}


class _Reach(NamedTuple):
    stride: int  # frames for each feature
    before: int  # how many of its neighbours' frames a feature depends on, in features
    after: int


@dataclass(frozen=True)
class AudioSpans:
    """Gemma 4: `[clips, frames, values]`. A feature depends on a bounded stretch of its clip.

    So a piece of a long clip takes that much of its neighbours along, and its detail says which features are its own.
    """

    pixel_keys: ClassVar[dict[str, tuple[str, ...]]] = {"audio": (FRAMES,)}
    mask_key: ClassVar[str] = "input_features_mask"
    conformer: bool = True  # otherwise each frame is projected alone

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        if inputs.get(FRAMES) is None:
            return []
        stride, before, after = self._reach(backbone)
        span = 4 * (before + after) or SHORTEST_SPAN  # the published tower takes 30 seconds in one piece
        pieces = []
        for clip in _clips(inputs, self.mask_key, self._width(backbone), time_axis=1):
            count = math.ceil(len(clip) / stride)
            for first in range(0, count, span):
                start, own = max(0, first - before), min(span, count - first)
                frames = clip[start * stride : (first + own + after) * stride]
                pieces.append(Piece("audio", frames, (first - start, own), start=start * stride))
        return pieces

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int]:
        return [outline.detail[1] for outline in outlines]

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        outputs = backbone.get_audio_features(*_padded([piece.pixels for piece in pieces]), return_dict=True)
        return [
            rows.narrow(0, *piece.detail)[:, None] for rows, piece in zip(outputs.pooler_output, pieces, strict=True)
        ]

    def hand_over(self, features: Tensor) -> tuple[SimpleNamespace, dict[str, Any]]:
        """What `get_audio_features` would return for `[features, hidden]`, and the arguments to go with it."""
        mask = torch.ones(1, len(features), dtype=torch.bool, device=features.device)
        return SimpleNamespace(pooler_output=features[None], attention_mask=mask), {self.mask_key: mask}

    def _width(self, backbone: Any) -> int:
        config = backbone.config.audio_config
        return config.subsampling_conv_channels[0] if self.conformer else config.audio_embed_dim

    def _reach(self, backbone: Any) -> _Reach:
        if not self.conformer:
            return _Reach(1, 0, 0)
        config = backbone.config.audio_config
        layers, block = config.num_hidden_layers, config.attention_chunk_size
        # Each layer attends and convolves. Before them, two convolutions with a stride of 2 look one feature back.
        before = layers * (config.attention_context_left - 1 + config.conv_kernel_size - 1) + 1
        after = layers * config.attention_context_right
        return _Reach(4, math.ceil(before / block) * block, math.ceil(after / block) * block)


@dataclass(frozen=True)
class AudioClips:
    """Any other tower that takes `[clips, frames, ...]` and a mask. The check proves that clips are independent.

    A piece is one clip with its padding, since towers differ in how much of that they need. Its detail is the number of
    its real frames. The tower is called on one piece at a time, as its output does not say where a clip ends.
    """

    key: str

    @property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        return {"audio": (self.key,)}

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        frames, mask = inputs.get(self.key), inputs.get(f"{self.key}_mask")
        if frames is None:
            return []
        if mask is None:
            return [Piece("audio", clip) for clip in frames]
        if frames.shape[:2] != mask.shape:
            raise SequenceParallelError(
                f"{self.key} has shape {tuple(frames.shape)} and its mask {tuple(mask.shape)}, but they must describe "
                f"the same clips. {ADVICE}"
            )
        counts = _real_frames(mask, f"{self.key}_mask")
        return [Piece("audio", clip, count) for clip, count in zip(frames, counts, strict=True)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> None:
        return None

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        (piece,) = pieces
        clip = piece.pixels.to(next(tower_parts(backbone, audio=True)[0].parameters()).dtype)
        mask = None if piece.detail is None else (torch.arange(len(clip), device=clip.device) < piece.detail)[None]
        return levels_of(backbone.get_audio_features(clip[None], mask, return_dict=True))

    def hand_over(self, features: Tensor) -> tuple[SimpleNamespace, dict[str, Any]]:
        """What `get_audio_features` would return for `[features, hidden]`, and the arguments to go with it."""
        return SimpleNamespace(pooler_output=features), {f"{self.key}_mask": None}


def _real_frames(mask: Tensor, mask_key: str) -> list[int]:
    real = mask.cpu().bool()
    if (real[:, 1:] > real[:, :-1]).any():
        raise SequenceParallelError(f"{mask_key} has padding before a clip's end. {ADVICE}")
    return real.sum(1).tolist()


def _clips(inputs: Inputs, mask_key: str, width: int, time_axis: int) -> Iterator[Tensor]:
    """Each clip without its padding, as a view `[frames, width]`."""
    frames, mask = inputs.get(FRAMES), inputs.get(mask_key)
    if frames is None:
        return
    frames = frames.movedim(time_axis, 1) if isinstance(frames, Tensor) and frames.ndim == 3 else None
    if frames is None or mask is None or tuple(frames.shape) != (*mask.shape, width):
        shapes = [tuple(getattr(inputs.get(key), "shape", ())) or None for key in (FRAMES, mask_key)]
        raise SequenceParallelError(
            f"{FRAMES} has shape {shapes[0]} and {mask_key} {shapes[1]}, but they must describe the same clips, with "
            f"{width} values in a frame. {ADVICE}"
        )
    for clip, count in zip(frames, _real_frames(mask, mask_key), strict=True):
        yield clip[:count]


def _padded(clips: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`[clips, frames, values]`, and which frames are real."""
    frames = pad_sequence(clips, batch_first=True)
    lengths = torch.tensor([len(clip) for clip in clips], device=frames.device)
    return frames, torch.arange(frames.shape[1], device=frames.device) < lengths[:, None]
