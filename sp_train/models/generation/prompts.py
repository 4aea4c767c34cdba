"""Which tokens of a batch's prompts are run. A token that several rows share is run once, by the first of them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sp_train.batch.prefixes import PrefixTree
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges
from sp_train.models.generation.key_map import KeyMap, key_number
from sp_train.models.sharding import Inputs, Sharding
from sp_train.models.step.prefixes import repeated_rows, shared_prefixes


@dataclass(frozen=True)
class Prompts:
    """A *token* is an index into `whole`. A *position* numbers the tokens that are run, in the batch's order."""

    whole: UnpaddedBatch  # one document a row
    originals: Tensor  # [batch]: for each row, the first that is the same
    distinct: UnpaddedBatch  # the rows that repeat no other
    tree: PrefixTree | None  # of `distinct`
    source: Tensor  # [tokens]: the token that is run in its place, which may be itself

    @classmethod
    def of(
        cls, sharding: Sharding, inputs: Inputs, whole: UnpaddedBatch, copies: int, scored_from: Tensor
    ) -> "Prompts":
        """The batch's last rows may be scored. Each runs its own tokens from its column in `scored_from` on."""
        batch, length = whole.shape
        row, column = whole.flat_index // length, whole.flat_index % length
        generating = batch - len(scored_from)
        # Scored rows may be equal but for their labels, so a batch with any is left to the tree.
        originals = torch.arange(batch) if len(scored_from) else repeated_rows(sharding, inputs, whole, copies)
        kept = (originals[row] == row).nonzero().flatten()
        distinct, source = whole.only(kept), torch.arange(len(whole))

        if tree := shared_prefixes(sharding, sharding.parts.model, inputs, distinct):
            first = torch.full_like(kept, len(whole)).scatter_reduce_(0, tree.position, kept, "amin")
            # A row's logits come from its own tokens, even where a longer row has the same ones.
            own_from = torch.cat([torch.full((generating,), length - 1), scored_from])
            source[kept] = torch.where(column[kept] < own_from[row[kept]], first[tree.position], kept)
        starts = whole.cu_seqlens[:-1]
        return cls(
            whole, originals, distinct, tree, source[torch.arange(len(whole)) + (starts[originals] - starts)[row]]
        )

    @cached_property
    def token(self) -> Tensor:
        """Of each position."""
        return (self.source == torch.arange(len(self.source))).nonzero().flatten()

    @cached_property
    def position(self) -> Tensor:
        """Of each token, or of the one that is run in its place."""
        return torch.searchsorted(self.token, self.source)

    @cached_property
    def run(self) -> UnpaddedBatch:
        """The batch, with all tokens that are not run counted as padding."""
        return self.whole.only(self.token)

    @cached_property
    def in_distinct(self) -> Tensor:
        """Each position's index in `distinct`."""
        return torch.searchsorted(self.distinct.flat_index, self.run.flat_index)

    @cached_property
    def keys(self) -> Tensor:
        """The number of each position's key."""
        return key_number(self.run.flat_index // self.whole.shape[1], self.run.flat_index % self.whole.shape[1])

    @cached_property
    def key_map(self) -> KeyMap:
        return KeyMap.of(self.whole, self.source)

    def mask(self, ranges: Ranges, positions: slice) -> Mask:
        """From a mask over `distinct` to the numbers of the keys that these `positions` see."""
        length, flat_index, queries = self.whole.shape[1], self.distinct.flat_index, self.in_distinct[positions]
        lo, last = flat_index[ranges.lo[queries]], flat_index[ranges.hi[queries] - 1]
        return self.key_map.prompt_keys(flat_index[queries] // length, lo % length, last % length + 1)

    def next_columns(self, position: int) -> Tensor:
        """For each row, the column at which it goes on once all tokens before `position` have run."""
        firsts, ends = self.run.cu_seqlens[:-1], self.run.cu_seqlens[1:]
        columns = self.run.flat_index[firsts.clamp(min=position).minimum(ends - 1)] % self.whole.shape[1]
        return (columns + (ends <= position))[self.originals.unique(return_inverse=True)[1]]

    def fill_shared(self, states: Tensor) -> Tensor:
        """From `[batch, tokens, ...]` that has only the tokens that were run, to the same with every real token."""
        return self.whole.spread(states.flatten(0, 1)[self.whole.flat_index[self.source].to(states.device)])
