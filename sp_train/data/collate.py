"""From rows to a batch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from sp_train.data.encode import IGNORE, Sample, SampleEncoder
from sp_train.data.errors import BadRow, DataError
from sp_train.data.rows import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collator:
    """Takes items of the data sets here: each is the list of rows that make one row of the batch.

    Media are decoded here and not in the data set, so an item that a loader skips, on resuming or because it is
    another group's, costs no decoding.
    """

    encoder: SampleEncoder

    def __call__(self, items: Sequence[Sequence[Row]]) -> dict[str, torch.Tensor]:
        tokenizer = self.encoder.tokenizer
        pad = next((id_ for id_ in (tokenizer.pad_token_id, tokenizer.eos_token_id) if id_ is not None), 0)
        # An item whose rows were all skipped keeps its place, so that every group still takes the same steps.
        blank = Sample(np.full(2, pad), np.full(2, IGNORE))
        rows = [[sample for row in item if (sample := self._encode(row))] or [blank] for item in items]

        batch = {
            "input_ids": _pad([[sample.input_ids for sample in row] for row in rows], pad),
            "labels": _pad([[sample.labels for sample in row] for row in rows], IGNORE),
            "attention_mask": _pad([[np.ones_like(sample.input_ids) for sample in row] for row in rows], 0),
        }
        if self.encoder.options.pack:
            batch["position_ids"] = _pad([[np.arange(len(sample.input_ids)) for sample in row] for row in rows], 0)
        for key in self.encoder.vision.token_type_keys:
            batch[key] = _pad([[sample.token_types(key) for sample in row] for row in rows], 0)
        return batch | _join_media([[visual.tensors for sample in row for visual in sample.visuals] for row in rows])

    def _encode(self, row: Row) -> Sample | None:
        try:
            return self.encoder(row, "train")
        except BadRow as error:  # a video that is damaged past its first frame, or a file that has gone since the check
            if not self.encoder.options.skip_bad_rows:
                raise DataError(f"{row}: {error}. Fix the row, or pass --skip-bad-rows.") from None
            logger.warning("skipped %s: %s", row, error)
            return None


def _pad(rows: list[list[np.ndarray]], value: int) -> torch.Tensor:
    return pad_sequence([torch.from_numpy(np.concatenate(row)) for row in rows], batch_first=True, padding_value=value)


def _join_media(rows: list[list[dict[str, torch.Tensor]]]) -> dict[str, torch.Tensor]:
    keys = dict.fromkeys(key for row in rows for tensors in row for key in tensors)
    joined = {}
    for key in keys:
        found = [[tensors[key] for tensors in row if key in tensors] for row in rows]
        flat = [tensor for row in found for tensor in row]
        if "pixel_attention_mask" in keys:  # [batch, tiles, ...], as for SmolVLM, which passes over all-zero tiles
            flat = [_concatenate([tensor[0] for tensor in row])[None] if row else flat[0][:, :0] for row in found]
        joined[key] = _concatenate(flat)
    return joined


def _concatenate(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Along the first dimension, with the others padded by zeros."""
    rest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *rest)
    for part, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return joined
