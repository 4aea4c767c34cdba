"""Packed documents as a few padded batches, for a recurrence's kernel that cannot keep them apart within a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.rows import Rows

BUCKETS_PER_DOUBLING = 4  # of the length, so that padding adds less than a fifth


@dataclass(frozen=True)
class Buckets:
    """Documents of similar length share a batch. A causal kernel never lets the padding behind one reach it."""

    shapes: list[tuple[int, int]]  # each batch's documents and length
    padded: Rows  # the token for each entry of all batches, end to end
    real: Rows  # each token's entry

    def split(self, tokens: Tensor) -> list[Tensor]:
        """From `[tokens, ...]` to each batch's `[documents, length, ...]`."""
        parts = self.padded.take(tokens).split([documents * length for documents, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, batches: list[Tensor]) -> Tensor:
        return self.real.take(torch.cat([batch.flatten(0, 1) for batch in batches]))


def bucket_documents(cu_seqlens: Tensor) -> Buckets:
    lengths = cu_seqlens.diff()
    buckets = (BUCKETS_PER_DOUBLING * lengths.double().log2()).long()
    shapes, padded, offset = [], [], 0
    first_entries = torch.empty_like(lengths)
    for bucket in buckets.unique():
        documents = (buckets == bucket).nonzero().flatten()
        length = int(lengths[documents].max())
        columns = torch.arange(length).minimum(lengths[documents, None] - 1)  # the last token serves as padding
        shapes.append((len(documents), length))
        padded.append((cu_seqlens[documents, None] + columns).flatten())
        first_entries[documents] = offset + length * torch.arange(len(documents))
        offset += columns.numel()
    real = torch.arange(int(cu_seqlens[-1])) + (first_entries - cu_seqlens[:-1]).repeat_interleave(lengths)
    return Buckets(shapes, Rows(torch.cat(padded)), Rows(real))
