"""From rows to a batch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.unpadded import IGNORED
from sp_train.data.encode import Sample, SampleEncoder
from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.items import Recording
from sp_train.data.records import Row, batch_rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collator:
    """Takes items of the data sets here: each is the list of rows that make one row of the batch.

    Media are decoded here and not in the data set, so an item that a loader skips, on resuming or because it is
    another group's, costs no decoding.
    """

    encoder: SampleEncoder

    def __call__(self, items: Sequence[Sequence[Row]]) -> dict[str, Tensor]:
        read: dict[Recording, dict[str, Tensor]] = {}  # so that what occurs twice is decoded once

        def with_pixels(sample: Sample) -> Sample:
            unread = [*dict.fromkeys(one.recording for one in sample.media if one.recording not in read)]
            read.update(zip(unread, self.encoder.media.read(unread), strict=True))
            return replace(sample, media=[replace(one, tensors=read[one.recording]) for one in sample.media])

        rows = [[sample for _, sample in samples] for samples in self.samples(items, with_pixels)]
        media = [[(one.kind, one.tensors) for sample in row for one in sample.media] for row in rows]
        return self.tokens(rows) | self.encoder.media.join(media)

    def samples(
        self, items: Sequence[Sequence[Row]], finish: Callable[[Sample], Sample] = lambda sample: sample
    ) -> list[list[tuple[Row, Sample]]]:
        """The samples in each row of the batch. Bad rows are raised or left out, also those that fail in `finish`."""
        batch: list[list[tuple[Row, Sample]]] = []
        for item in batch_rows(items, self.encoder.options.preference):
            batch.append([])
            for row in item:
                try:
                    if sample := self.encoder(row, "train"):
                        batch[-1].append((row, finish(sample)))
                except BadRow as error:  # damage past a video's first frame, or a file that has gone since the check
                    self.skip_or_raise(str(row), str(error))
        return batch

    def tokens(self, rows: list[list[Sample]]) -> dict[str, Any]:
        """The batch's `[rows, tokens]` tensors, and how the model is to read them."""
        tokenizer = self.encoder.tokenizer
        pad = next((id_ for id_ in (tokenizer.pad_token_id, tokenizer.eos_token_id) if id_ is not None), 0)
        # An item whose rows were all skipped keeps its place, so that every group still takes the same steps.
        rows = [row or [Sample(np.full(2, pad), np.full(2, IGNORED))] for row in rows]
        batch: dict[str, Any] = {
            "input_ids": _pad([[sample.input_ids for sample in row] for row in rows], pad),
            "labels": _pad([[sample.labels for sample in row] for row in rows], IGNORED),
            "attention_mask": _pad([[np.ones_like(sample.input_ids) for sample in row] for row in rows], 0),
        }
        if self.encoder.options.joins_samples:
            batch["position_ids"] = _pad([[np.arange(len(sample.input_ids)) for sample in row] for row in rows], 0)
        types = [[self.encoder.media.token_types(sample.input_ids) for sample in row] for row in rows]
        for key in types[0][0]:
            batch[key] = _pad([[sample[key] for sample in row] for row in types], 0)
        if any(one.track for row in rows for sample in row for one in sample.media):
            batch["use_audio_in_video"] = True
        return batch

    def skip_or_raise(self, row: str, fault: str) -> None:
        if not self.encoder.options.skip_bad_rows:
            raise DataError(f"{row}: {fault}. Fix the row, or pass --skip-bad-rows.") from None
        logger.warning("skipped %s: %s", row, fault)


def _pad(rows: list[list[np.ndarray]], value: int) -> Tensor:
    return pad_sequence([torch.from_numpy(np.concatenate(row)) for row in rows], batch_first=True, padding_value=value)
