"""How cached keys are numbered, and which of them each row of a batch reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges

ROW = 1 << 32  # a key is numbered `row * ROW + column`, so a row can grow and what a query sees is still a range


def key_number(rows: Tensor, columns: Tensor | int) -> Tensor:
    return rows * ROW + columns


@dataclass(frozen=True)
class KeyMap:
    """A shared token's key belongs to the row that ran it. So a row reads a few spans of other rows, then its own."""

    spans: Tensor  # [spans of a prompt, 3, batch]: the first column, the end, and what turns a column into a key number
    prompt_length: int
    is_shared: bool  # whether any row reads another's keys

    @classmethod
    def of(cls, prompts: UnpaddedBatch, source: Tensor) -> "KeyMap":
        """`source` has, for each real token, the token that is run in its place."""
        batch, length = prompts.shape
        row, column = prompts.flat_index // length, prompts.flat_index % length
        shift = key_number(row[source], column[source]) - column
        starts_span = torch.cat([torch.tensor([True]), (shift.diff() != 0) | (row.diff() != 0)])
        first = starts_span.nonzero().flatten()
        last = torch.cat([first[1:], torch.tensor([len(row)])]) - 1
        span_row = row[first]
        place_in_row = torch.arange(len(first)) - torch.searchsorted(span_row, span_row)
        spans = torch.zeros(int(place_in_row.max()) + 1, 3, batch, dtype=torch.int64)
        spans[place_in_row, :, span_row] = torch.stack([column[first], column[last] + 1, shift[first]], 1)
        return cls(spans, length, not torch.equal(source, torch.arange(len(source))))

    def prompt_keys(self, rows: Tensor, lo: Tensor, hi: Tensor) -> Mask:
        """The keys that each of `rows` has in its prompt, in its own columns from `lo` to `hi`."""
        terms = []
        for span in self.spans:
            first, end, shift = span[:, rows]
            terms.append(Ranges(lo.clamp(first, end) + shift, hi.clamp(first, end) + shift))
        return Mask(tuple(terms))

    def keys(self, rows: Tensor, lo: Tensor, hi: Tensor) -> Mask:
        """The same, and the keys of the tokens that those rows have generated."""
        if not self.is_shared:  # one range is one kernel call, with no merge
            return Mask((Ranges(key_number(rows, lo.clamp(min=0)), key_number(rows, hi)),))
        generated = Ranges(*(key_number(rows, edge.clamp(min=self.prompt_length)) for edge in (lo, hi)))
        return Mask((*self.prompt_keys(rows, lo, hi).terms, generated))

    def are_read(self, keys: Tensor, rows: Tensor, first_columns: Tensor) -> Tensor:
        """Whether any of `rows` has each of the `keys`, from its entry of `first_columns` on."""
        read = self.keys(rows, first_columns, torch.full_like(rows, ROW)).union()
        return torch.searchsorted(read.lo, keys, right=True) > torch.searchsorted(read.hi, keys, right=True)
