"""A batch's real tokens: rows end to end, padding dropped, and the documents marked by `cu_seqlens`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sp_train.errors import SequenceParallelError

IGNORED = -100
logger = logging.getLogger("sp_train")


@dataclass(frozen=True)
class UnpaddedBatch:
    """Host tensors, the same on every rank."""

    shape: tuple[int, int]  # [batch, tokens], with padding
    flat_index: Tensor  # of each real token, in the flattened `[batch, tokens]`; rising
    cu_seqlens: Tensor  # of the documents
    # The tokens inside a document whose position id is not the last one's plus one, as in PoSE or interpolation.
    jumps: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    attends_across_jumps: bool = True

    def __len__(self) -> int:
        return len(self.flat_index)

    @property
    def padded(self) -> bool:
        return len(self) < self.shape[0] * self.shape[1]

    @property
    def packed(self) -> bool:
        """Whether any row holds more than one document."""
        return bool(((self.flat_index[self.cu_seqlens[:-1]] // self.shape[1]).diff() == 0).any())

    @property
    def real(self) -> Tensor:
        """`[batch, tokens]`, true where it is not padding."""
        return self.spread(torch.ones(len(self), dtype=torch.bool))

    @property
    def attention_cu_seqlens(self) -> Tensor:
        """The runs of tokens that no attention leaves."""
        return self.cu_seqlens if self.attends_across_jumps else torch.cat([self.cu_seqlens, self.jumps]).unique()

    def per_token(self, per_document: Tensor) -> Tensor:
        return per_document.repeat_interleave(self.cu_seqlens.diff())

    def pick(self, whole: Tensor) -> Tensor:
        """The real tokens' entries of `[..., batch or 1, tokens]`, as `[..., real tokens]` on the host."""
        return whole.cpu().expand(*whole.shape[:-2], *self.shape).flatten(-2)[..., self.flat_index]

    def spread(self, values: Tensor) -> Tensor:
        """`[real tokens, ...]` as `[batch, tokens, ...]`, with zeros for padding."""
        whole = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:])
        return whole.index_copy(0, self.flat_index.to(values.device), values).unflatten(0, self.shape)

    def only(self, tokens: Tensor) -> "UnpaddedBatch":
        """The same batch, with all but these real `tokens` (rising) counted as padding."""
        return UnpaddedBatch(self.shape, self.flat_index[tokens], torch.searchsorted(tokens, self.cu_seqlens).unique())

    def default_positions(self) -> Tensor:
        """`[batch, tokens]`: as a model counts by itself, padding included, or from 0 in each packed document."""
        if self.packed:
            return self.spread(torch.arange(len(self)) - self.per_token(self.cu_seqlens[:-1]))
        return torch.arange(self.shape[1]).expand(self.shape)

    def targets(self, inputs: Mapping[str, Any]) -> Tensor:
        """`[batch, tokens]`: the label that each position predicts. Padding and a document's end have none."""
        name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
        labels, ignored = inputs[name], inputs.get("ignore_index", IGNORED)
        if tuple(labels.shape) != self.shape:
            raise SequenceParallelError(f"{name} has shape {tuple(labels.shape)}, but the batch has {self.shape}.")
        labels = labels.to("cpu", torch.int64)
        targets = labels.masked_fill(labels == ignored, IGNORED).contiguous()
        if name == "labels":
            targets = torch.nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED)
        if self.padded:
            from_padding = (targets != IGNORED) & ~self.real
            if from_padding.any():
                _warn_of_padding_labels()
                targets[from_padding] = IGNORED
        if name == "labels":
            firsts = self.flat_index[self.cu_seqlens[:-1]]
            targets.view(-1)[firsts[firsts > 0] - 1] = IGNORED
        return targets


def unpad(inputs: Mapping[str, Any]) -> UnpaddedBatch:
    """Reads padding and packing from a model's arguments. transformers itself sees packing only without a mask."""
    tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    if tokens is None or tokens.ndim < 2 or 0 in tokens.shape:
        raise SequenceParallelError("A parallelized model needs input_ids [batch, tokens] or inputs_embeds, not empty.")
    shape = tokens.shape[0], tokens.shape[1]

    mask = inputs.get("attention_mask")
    if mask is not None and (not isinstance(mask, Tensor) or tuple(mask.shape) != shape):
        raise SequenceParallelError(
            f"attention_mask must be a padding mask of shape {shape}, not {getattr(mask, 'shape', type(mask))}. "
            "Mark packed documents by position_ids that restart at 0, or by cu_seq_lens_q."
        )
    flat_index = torch.arange(shape[0] * shape[1]) if mask is None else mask.cpu().flatten().nonzero().flatten()
    starts = (flat_index // shape[1]).diff(prepend=torch.tensor([-1])) > 0
    rows = UnpaddedBatch(shape, flat_index, _cu_seqlens(starts))

    lengths, positions = inputs.get("cu_seq_lens_q"), inputs.get("position_ids")
    if lengths is not None:
        starts |= _starts_from_lengths(torch.as_tensor(lengths).cpu().long().flatten(), rows)
    if positions is None or not len(rows):
        return replace(rows, cu_seqlens=_cu_seqlens(starts))

    if positions.ndim not in (2, 3) or tuple(positions.shape[-2:]) not in (shape, (1, shape[1])):
        raise SequenceParallelError(f"position_ids has shape {tuple(positions.shape)}, but the batch has {shape}.")
    axes = rows.pick(positions).view(-1, len(rows))
    axes = axes[:1] if len(axes) == 4 else axes  # the first of four counts tokens, and the others are multimodal
    if lengths is None:
        starts |= _restarts(axes, rows)
    jumps = (axes[0].diff(prepend=axes[0, :1]) != 1) & ~starts & (len(axes) == 1)
    return UnpaddedBatch(shape, flat_index, _cu_seqlens(starts), jumps.nonzero().flatten())


def _cu_seqlens(starts: Tensor) -> Tensor:
    return torch.cat([starts.nonzero().flatten(), torch.tensor([len(starts)])])


def _starts_from_lengths(given: Tensor, rows: UnpaddedBatch) -> Tensor:
    padded, unpadded = rows.shape[0] * rows.shape[1], len(rows)
    if len(given) < 2 or given[0] != 0 or bool((given.diff() < 0).any()) or int(given[-1]) not in (padded, unpadded):
        raise SequenceParallelError(
            f"cu_seq_lens_q must rise from 0 to the batch's {padded} tokens, or to its {unpadded} unpadded ones, "
            f"but it is {given}."
        )
    counted = rows.flat_index if given[-1] == padded else torch.arange(unpadded)
    return torch.searchsorted(given, counted, right=True).diff(prepend=torch.tensor([0])) > 0


def _restarts(axes: Tensor, rows: UnpaddedBatch) -> Tensor:
    """Which tokens begin a document, by their positions `[1 or multimodal axes, tokens]`.

    The lowest position twice in a row is a one-token document. But positions that are divided and rounded, as in
    `arange // 4`, repeat the lowest one too, and are known by repeating the others as well.
    """
    steps = axes.diff(prepend=axes[:, :1] - 1)
    lowest = (axes == (axes.min() if len(axes) == 1 else 0)).all(0)
    repeats = (steps == 0).all(0).index_fill_(0, rows.cu_seqlens[:-1], False)
    row = rows.flat_index // rows.shape[1]
    rounded = torch.isin(row, row[repeats & ~lowest])
    # Multimodal axes also fall inside an image, and are all 0 only where a sample begins.
    falls = steps[0] < 0 if len(axes) == 1 else lowest & ~repeats
    return falls | (repeats & lowest & ~rounded)


@cache
def _warn_of_padding_labels() -> None:
    logger.warning(
        "Some labels are predicted from padding, as the first token after left padding is. They are ignored, and are "
        "not counted. Set them to -100 to silence this."
    )
