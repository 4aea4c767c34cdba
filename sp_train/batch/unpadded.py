"""A batch as one stream of real tokens: rows end to end, padding dropped, and the documents' borders marked."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sp_train.errors import SequenceParallelError

IGNORED = -100
logger = logging.getLogger("sp_train")


@dataclass(frozen=True)
class UnpaddedBatch:
    """Host tensors, the same on every rank. A *slot* is an index into the flattened `[batch, tokens]`."""

    shape: tuple[int, int]
    flat_index: Tensor  # of the real tokens, rising
    cu_seqlens: Tensor  # of the documents, in the stream: from 0 to its length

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

    def per_token(self, per_document: Tensor) -> Tensor:
        return per_document.repeat_interleave(self.cu_seqlens.diff())

    def spread(self, values: Tensor) -> Tensor:
        """`[stream, ...]` as `[batch, tokens, ...]`, with zeros for padding."""
        whole = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:])
        return whole.index_copy(0, self.flat_index.to(values.device), values).unflatten(0, self.shape)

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
        targets = labels.to("cpu", torch.int64).masked_fill(labels.cpu() == ignored, IGNORED).contiguous()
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
    if inputs.get("cu_seq_lens_q") is not None:
        starts |= _starts_from_lengths(torch.as_tensor(inputs["cu_seq_lens_q"]).cpu().long(), flat_index, shape)
    elif inputs.get("position_ids") is not None:
        starts |= _starts_from_positions(inputs["position_ids"].cpu(), flat_index, shape, masked=mask is not None)
    return UnpaddedBatch(shape, flat_index, torch.cat([starts.nonzero().flatten(), torch.tensor([len(flat_index)])]))


def _starts_from_lengths(cu_seqlens: Tensor, flat_index: Tensor, shape: tuple[int, int]) -> Tensor:
    cu_seqlens = cu_seqlens.flatten()
    totals = shape[0] * shape[1], len(flat_index)
    if (
        len(cu_seqlens) < 2
        or cu_seqlens[0] != 0
        or bool((cu_seqlens.diff() < 0).any())
        or int(cu_seqlens[-1]) not in totals
    ):
        raise SequenceParallelError(
            f"cu_seq_lens_q must rise from 0 to the batch's {totals[0]} tokens, or to its {totals[1]} unpadded ones, "
            f"but it is {cu_seqlens}."
        )
    counted = flat_index if cu_seqlens[-1] == totals[0] else torch.arange(len(flat_index))
    return torch.searchsorted(cu_seqlens, counted, right=True).diff(prepend=torch.tensor([0])) > 0


def _starts_from_positions(positions: Tensor, flat_index: Tensor, shape: tuple[int, int], masked: bool) -> Tensor:
    if positions.ndim not in (2, 3) or tuple(positions.shape[-2:]) not in (shape, (1, shape[1])):
        raise SequenceParallelError(f"position_ids has shape {tuple(positions.shape)}, but the batch has {shape}.")
    if positions.ndim == 3 and len(positions) != 4:  # multimodal axes alone: they are all 0 only where a sample begins
        return (positions == 0).all(0).expand(shape).flatten()[flat_index]
    text = (positions[0] if positions.ndim == 3 else positions).expand(shape).flatten()[flat_index]
    steps = text.diff(prepend=text[:1])
    # Beside a mask, a plain model reads a jump ahead as one document. Without one, it reads any jump as a border.
    return steps < 1 if masked else steps != 1


@cache
def _warn_of_padding_labels() -> None:
    logger.warning(
        "Some labels are predicted from padding, as the first token after left padding is. They are ignored, and are "
        "not counted. Set them to -100 to silence this."
    )
