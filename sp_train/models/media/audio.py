"""Calls the model's own audio tower on some of a batch's clips, or on stretches of them.

A processor gives audio as rows of frames beside a mask. A row is a clip, or one of the windows that a long clip is cut
into. The check proves that rows are independent. Where a row can be cut further, families/audio.py says so.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.media import Outline, Piece
from sp_train.compat.towers import as_input_features, use_varlen_attention
from sp_train.errors import SequenceParallelError
from sp_train.models.media.attention import attention_options, tower_attention
from sp_train.models.media.layout import ADVICE, Inputs
from sp_train.models.media.lockstep import tower_parts
from sp_train.models.media.towers import in_tower_dtype, levels_of


class Cuts(NamedTuple):
    """Where a clip can be cut without changing its features. The lengths are in frames."""

    width: int  # values in a frame
    span: int  # that one piece gives the features of
    count_features: Callable[[Sequence[int]], list[int]]  # of clips with these lengths
    before: int = 0  # of its neighbours' frames, on which those features depend too
    after: int = 0
    chunk: int = 0  # if the tower cuts its clips into chunks of this length, and packs them end to end


class RowLength(NamedTuple):
    """The detail of a piece that is a whole row. It keeps its padding, since towers differ in how much they need."""

    real: int
    padded: int


class OwnFrames(NamedTuple):
    """The detail of a piece `[frames, values]` that has been cut out of a row. The rest are its neighbours'."""

    start: int
    length: int


@dataclass(frozen=True)
class AudioTower:
    key: str  # of the frames
    mask_key: str
    cuts: Callable[[Any], Cuts] | None = None  # from the backbone
    time_axis: int = 1  # of the frames, if they are cut
    unread: tuple[str, ...] = ()  # the large tensors that `get_audio_features` asks for, and does not use

    @property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        return {"audio": (self.key, *self.unread)}

    @property
    def mixes_outlines(self) -> bool:
        """A tower's output does not say where a row ends, so that is known only for cuts, or among rows of one size."""
        return self.cuts is not None

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        frames, mask = inputs.get(self.key), inputs.get(self.mask_key)
        if frames is None:
            return []
        if self.cuts is None and mask is None:
            return [Piece("audio", row) for row in frames]
        cuts = self.cuts(backbone) if self.cuts else None
        rows = zip(frames, self._real_frames(frames, mask, cuts), strict=True)
        assert mask is not None
        if cuts is None:
            return [Piece("audio", row, RowLength(real, mask.shape[1])) for row, real in rows]
        return [piece for row, real in rows for piece in _cut(row.movedim(self.time_axis - 1, 0)[:real], cuts)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        if self.cuts:
            return self.cuts(backbone).count_features([outline.detail.length for outline in outlines])
        return [tokens // len(outlines)] * len(outlines) if len(set(outlines)) == 1 else None

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        if self.cuts:
            return self._encode_stretches(backbone, pieces, inputs, self.cuts(backbone))
        frames = in_tower_dtype(backbone, torch.stack([piece.pixels for piece in pieces]), audio=True)
        length = pieces[0].detail
        mask = _mask([length.real] * len(pieces), length.padded, frames.device) if length else None
        return torch.cat(list(levels_of(self._call(backbone, frames, mask)))).chunk(len(pieces))

    def hand_over(self, backbone: Any, features: Tensor) -> dict[str, Any]:
        """The arguments with which the backbone merges these `[features, hidden]`, and runs no tower."""
        real = torch.ones(len(features), dtype=torch.bool, device=features.device)
        outputs = SimpleNamespace(last_hidden_state=features, pooler_output=features, attention_mask=real)
        return {self.key: as_input_features(backbone, outputs), self.mask_key: real[None]}

    def _call(self, backbone: Any, frames: Tensor, mask: Tensor | None, **options: Any) -> Any:
        return backbone.get_audio_features(frames, mask, return_dict=True, **dict.fromkeys(self.unread), **options)

    def _encode_stretches(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs, cuts: Cuts) -> list[Tensor]:
        clips, options = [piece.pixels for piece in pieces], {}
        if max(map(len, clips)) < cuts.chunk:
            # Qwen3's convolutions read the padding of a short chunk, which goes as far as the call's longest chunk.
            mask = inputs.get(self.mask_key)  # a batch without audio has none, and runs a dummy
            longest = cuts.chunk if mask is None else min(cuts.chunk, int(mask.sum(1).max()))
            clips.append(clips[0].new_zeros(longest, cuts.width))
        frames, lengths = pad_sequence(clips, batch_first=True), [len(clip) for clip in clips]
        counts = cuts.count_features(lengths)
        if cuts.chunk:
            use_varlen_attention(tower_parts(backbone, audio=True), tower_attention)
            options = attention_options(backbone) | {"max_seqlen": max(max(lengths) // 2 + 1, *counts)}
        real = _mask(lengths, max(lengths), frames.device)
        outputs = self._call(backbone, frames.movedim(1, self.time_axis), real, **options)
        rows = outputs.last_hidden_state.split(counts) if cuts.chunk else outputs.pooler_output
        owns = (cuts.count_features(piece.detail) for piece in pieces)
        return [row.narrow(0, *own)[:, None] for row, own in zip(rows, owns, strict=False)]

    def _real_frames(self, frames: Any, mask: Any, cuts: Cuts | None) -> list[int]:
        """Of each row. It refuses a bad batch on all ranks, where otherwise one would fail and the others wait."""
        shape, masked = (tuple(getattr(tensor, "shape", ())) for tensor in (frames, mask))
        fits = len(masked) == 2 and shape[:1] == masked[:1]
        if fits and cuts:
            fits = len(shape) == 3 and (shape[self.time_axis], shape[-self.time_axis]) == (masked[1], cuts.width)
        if not fits:
            width = f", with {cuts.width} values in a frame" if cuts else ""
            raise SequenceParallelError(
                f"{self.key} has shape {shape or None} and {self.mask_key} {masked or None}, but they must describe "
                f"the same clips{width}. {ADVICE}"
            )
        real = mask.cpu().bool()
        if (real[:, 1:] > real[:, :-1]).any():
            raise SequenceParallelError(f"{self.mask_key} has padding before a clip's end. {ADVICE}")
        return real.sum(1).tolist()


def _cut(clip: Tensor, cuts: Cuts) -> list[Piece]:
    pieces = []
    for first in range(0, len(clip), cuts.span):
        start, length = max(0, first - cuts.before), min(cuts.span, len(clip) - first)
        frames = clip[start : first + cuts.span + cuts.after]
        pieces.append(Piece("audio", frames, OwnFrames(first - start, length), start=start))
    return pieces


def _mask(real: Sequence[int], padded: int, device: torch.device) -> Tensor:
    return torch.arange(padded, device=device) < torch.tensor(real, device=device)[:, None]
